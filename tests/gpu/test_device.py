"""The paths that differ on a GPU. They download nothing, and without a GPU most of them run on the CPU."""

from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from transformers import AutoTokenizer

from datamodules import PreferenceDM
from tasks import DPO
from tasks.backbone.kernel_check import kernel_fault
from tests.families import FAMILIES
from tests.helpers import ROOT, distance, fit, pairs, save_tiny, trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
# Each letter is a token. The long replies cross a kernel's blocks, and the long prompt is shared by eight sequences.
ROWS = [{**row, "prompt": "why? " * 90} for row in pairs(4)]
ROWS += [{"prompt": "how? " * 7, "chosen": "so. " * 70, "rejected": "no " * 50}, *pairs(3)]


def model(family="llama"):
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "tests/fixtures/format-1/model")
    options = {**FAMILIES[family][1], "hidden_size": 128 if DEVICE == "cuda" else 32, "initializer_range": 0.05}
    return save_tiny(family, tokenizer, family, **options)


def gradients(name, packing, precision="32-true", rows=ROWS, **options):
    module, data = DPO(loss="orpo", **options), PreferenceDM(name, rows, packing=packing, val_fraction=0)
    plugins = None
    if precision == "16-mixed":  # The default scale overflows on the first step.
        plugins, precision = MixedPrecision(precision, DEVICE, torch.amp.GradScaler(DEVICE, init_scale=64.0)), None
    return fit(module, data, accelerator=DEVICE, precision=precision, plugins=plugins).gradients


@pytest.mark.parametrize(
    "family, precision",
    [("mistral", "bf16-mixed"), ("llama", "bf16-true")]
    + [pytest.param(*case, marks=needs_gpu) for case in (("gpt2", "16-mixed"), ("lfm2", "bf16-mixed"))],
)
def test_sharing_is_as_close_to_float32_as_stock_attention_is(family, precision, log):
    name = model(family)
    exact = gradients(name, "padded")
    assert distance(gradients(name, "shared"), exact) < 1e-4
    error = distance(gradients(name, "shared", precision), exact)
    assert error < 2 * distance(gradients(name, "padded", precision), exact)
    assert ("with fused attention" in log.text) == (DEVICE == "cuda" and family != "lfm2")


@pytest.mark.parametrize(
    "rows, options",
    [
        (ROWS[:4], {"gradient_checkpointing": True}),
        (ROWS, {"forward_tokens": 300}),
        pytest.param(ROWS, {"compile": True, "gradient_checkpointing": True}, marks=needs_gpu),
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
def test_the_forward_pass_never_waits_for_the_gpu_and_batches_are_pinned(log):
    class Strict(DPO):
        def training_step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.outcome(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            return super().training_step(batch, batch_idx)

    run = trainer(accelerator="cuda", precision="bf16-mixed")
    run.fit(Strict(), datamodule=PreferenceDM(model(), pairs(16), val_fraction=0))
    batch = next(iter(run.train_dataloader))
    assert "with fused attention" in log.text
    assert batch["shared_ids"].is_pinned() and batch["paths"]["keys"].is_pinned()
