"""The paths that differ on a GPU. They download nothing, and without a GPU most of them run on the CPU."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from transformers import AutoModelForCausalLM

from datamodules import PreferenceDM
from packlight.exactness_proof import Proof
from packlight.in_forward_routes import BodyView
from packlight.kernel_checks import kernel_fault
from packlight.model_view import ModelView
from packlight.routes import tree
from tasks import DPO, Backbone, RewardModel, add_reference, share_prefixes
from tests.backbone.trainers import check_same_training, padded
from tests.gpu.devices import DEVICE, model, needs_gpu, needs_real_gpu
from tests.helpers import distance, fit, pairs
from tests.meters import Calls

needs_trl = pytest.mark.skipif(find_spec("trl") is None, reason="needs TRL")

# Each letter is a token. The long replies cross a kernel's blocks, and the long prompt is shared by eight sequences.
ROWS = [{**row, "prompt": "why? " * 90} for row in pairs(4)]
ROWS += [{"prompt": "how? " * 7, "chosen": "so. " * 70, "rejected": "no " * 50}, *pairs(3)]


def gradients(name, packing, precision="32-true", rows=ROWS, **options):
    module, data = DPO(loss="orpo", **options), PreferenceDM(name, rows, packing=packing, val_fraction=0)
    plugins = None
    if precision == "16-mixed":  # The default scale overflows on the first step.
        plugins, precision = MixedPrecision(precision, DEVICE, torch.amp.GradScaler(DEVICE, init_scale=64.0)), None
    return fit(module, data, accelerator=DEVICE, precision=precision, plugins=plugins).gradients


@pytest.mark.parametrize(
    "family, precision",
    [("mistral", "bf16-mixed"), ("llama", "bf16-true")]
    + [
        pytest.param(*case, marks=needs_gpu)
        for case in (
            ("gpt2", "16-mixed"),
            ("lfm2", "bf16-mixed"),
            ("qwen3_5_text", "bf16-mixed"),
            ("gemma2", "bf16-mixed"),
        )
    ],
)
def test_sharing_is_as_close_to_float32_as_stock_attention_is(family, precision, log):
    name = model(family)
    exact = gradients(name, "padded")
    assert distance(gradients(name, "shared"), exact) < 1e-4
    error = distance(gradients(name, "shared", precision), exact)
    assert error < 2 * distance(gradients(name, "padded", precision), exact)
    assert ("with fused attention" in log.text) == (DEVICE == "cuda" and family != "gemma2")


@pytest.mark.parametrize(
    "rows, options",
    [
        (ROWS[:4], {"gradient_checkpointing": True}),
        (ROWS, {"forward_tokens": 300}),
        pytest.param(ROWS, {"compile": True, "gradient_checkpointing": True}, marks=needs_real_gpu),
    ],
    ids=["keys gathered again", "in parts", "compiled"],
)
def test_the_ways_to_save_memory_keep_the_gradient(rows, options):
    name = model()
    assert (
        distance(gradients(name, "shared", "bf16-mixed", rows, **options), gradients(name, "padded", rows=rows)) < 0.05
    )


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_quantized_model_learns_and_exports():
    module, data = DPO(lora_rank=4, quantize="nf4", lr=1e-2), PreferenceDM(model(), pairs(4), val_fraction=0)
    losses = fit(module, data, accelerator=DEVICE, precision="bf16-mixed", max_epochs=4).losses
    module.export("exported")
    assert losses[0] == pytest.approx(0.693, abs=0.02) and losses[-1] < 0.6


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(12, 2, 128), (9, 3, 64), (8, 8, 256)])
def test_the_fused_kernel_passes_forward_and_backward(shape, dtype):
    assert kernel_fault(shape, dtype, torch.device("cuda")) == ""


@needs_gpu
def test_gradient_checkpointing_runs_the_fused_kernel_twice_and_no_kernel_comes_from_the_hub():
    module = RewardModel(gradient_checkpointing=True)
    data = PreferenceDM(model(), pairs(2), val_fraction=0)
    fit(module, data, accelerator="cuda", precision="bf16-mixed")
    with Calls() as meter:  # The proof is over by now.
        fit(module, data, accelerator="cuda", precision="bf16-mixed")
    assert (meter.calls["_varlen_attn"], meter.calls["_varlen_attn_backward"]) == (4, 2)
    assert not module.backbone.model.use_kernels


@needs_gpu
def test_a_model_that_the_user_has_loaded_takes_the_fused_kernel_and_stays_in_training_mode():
    name = model()
    stock = AutoModelForCausalLM.from_pretrained(name).train().cuda()
    data, backbone = PreferenceDM(name, pairs(2), val_fraction=0, packing="shared"), Backbone(stock)
    with torch.autocast("cuda", torch.bfloat16):
        add_reference(data, backbone)
        (batch,) = data.train_dataloader()
        ratios = backbone.logprobs(batch) - batch["reference_logprobs"]
    with Calls() as meter:
        ratios.sum().backward()
    assert meter.calls["_varlen_attn_backward"] == 2 and stock.training and ratios.abs().max() < 0.1


@needs_gpu
def test_a_subclass_with_its_own_setup_gets_the_fused_kernel_and_the_same_new_head(log):
    class Mine(RewardModel):
        def setup(self, stage):
            pass

    def loss(module):
        return fit(module, PreferenceDM(model(), pairs(4)), accelerator="cuda", precision="bf16-mixed").losses

    got = loss(Mine())
    assert "with fused attention" in log.text and got == pytest.approx(loss(RewardModel()), abs=1e-3)


@pytest.fixture
def tf32():
    """What `TrainingArguments(tf32=True)` does. Afterwards both of torch's settings are as they were."""
    torch.backends.fp32_precision = "tf32"
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@needs_gpu
def test_a_run_allows_for_tf32(tf32, recwarn):
    name = model()
    data = PreferenceDM(name, pairs(2), val_fraction=0)
    add_reference(data, Backbone(AutoModelForCausalLM.from_pretrained(name, use_kernels=False).cuda()))
    stored = [data.dataset("train")[at].values for at in range(2)]
    rows = [
        row | {f"{side}_logprob": values[f"reference_{side}"].item() for side in ("chosen", "rejected")}
        for row, values in zip(pairs(2), stored, strict=True)
    ]
    data = PreferenceDM(name, rows, val_fraction=0)
    add_reference(data, Backbone(AutoModelForCausalLM.from_pretrained(name, use_kernels=False).cuda()))
    assert fit(DPO(), data, accelerator="cuda").losses == pytest.approx([0.693], abs=5e-3)
    assert not [warning for warning in recwarn if "do not fit" in str(warning.message)]


@needs_gpu
def test_the_proof_allows_for_the_rounding_of_tf32_and_only_then(request, monkeypatch):
    monkeypatch.setattr("packlight.routes.tree", lambda *args: tree(*args) * (1 + 2**-11))
    stock = ModelView(AutoModelForCausalLM.from_pretrained(model(), use_kernels=False).cuda())
    assert "its outputs differ" in Proof(stock).verdict("shared", 64).fault
    request.getfixturevalue("tf32")
    assert not Proof(stock).verdict("shared", 64).fault


@needs_gpu
def test_the_default_limit_follows_the_devices_memory_and_lora_and_checkpointing(monkeypatch):
    """The device is made to seem so small that the tiny model's weights count."""
    name, real = (
        model(hidden_size=256, intermediate_size=1024, num_hidden_layers=4),
        torch.cuda.get_device_properties(0),
    )
    monkeypatch.setattr("tasks.training.activation_limit.most_logits", lambda device: 0)

    def limit(megabytes, **options):
        properties = SimpleNamespace(major=real.major, minor=real.minor, total_memory=megabytes << 20)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
        module = RewardModel(**options)
        fit(module, PreferenceDM(name, pairs(1), val_fraction=0), accelerator="cuda", precision="bf16-mixed")
        return module.backbone.forward_tokens

    plain = limit(300)
    assert 1024 < plain < limit(600) / 2 and limit(300, lora_rank=2) > 1.2 * plain
    assert limit(300, gradient_checkpointing=True) > 2 * plain and limit(300, forward_tokens=0) == 0


@needs_gpu
@pytest.mark.parametrize(
    "name", ["plain", pytest.param("DPO", marks=needs_trl), pytest.param("Reward", marks=needs_trl)]
)
def test_a_stock_trainer_keeps_its_training_with_shared_prefixes(name):
    check_same_training(name, model(), use_cpu=False, gradient_checkpointing=True)


@needs_gpu
def test_shared_prefixes_use_the_fused_kernel_under_a_trainers_autocast():
    stock, shared = (AutoModelForCausalLM.from_pretrained(model(), use_kernels=False).cuda().train() for _ in range(2))
    call = {name: tensor.cuda() for name, tensor in padded([[*range(9, 60), n] for n in range(4)] + [[5, 6]]).items()}
    with torch.autocast("cuda", torch.bfloat16):
        assert share_prefixes(shared)(**call).loss.item() == pytest.approx(stock(**call).loss.item(), rel=0.01)
        assert Proof(BodyView(shared)).verdict("shared", 52).fused
        assert torch.equal(*shared(**call).logits[-1, -2:])  # Padding was not computed.
