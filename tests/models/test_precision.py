"""Half precision and four bits: which weights have which dtype, and that no update or metric is rounded away."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from packlight import attention, exactness_proof
from tasks import DPO, SFT, RewardModel
from tasks.training import adamw_bf16
from tasks.training.adamw_bf16 import AdamWForBf16
from tasks.weights import quantization
from tests.backbone.test_attention import plain_varlen
from tests.families import FAMILIES
from tests.helpers import distance, fit, metric, pair_flags, pairs, predict, read_jsonl, sample, save_tiny, trainer


def dtypes(module):
    """The dtypes of the frozen weights, and those of the trained ones."""
    return [{p.dtype for p in module.parameters() if p.requires_grad == trained} for trained in (False, True)]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", ["policy", "reward", "encoder"])
def test_lora_holds_frozen_weights_in_the_compute_dtype_and_trained_ones_in_float32(shallow, encoder, precision, kind):
    module = (DPO if kind == "policy" else RewardModel)(lora_rank=2, lr=1e-2)
    data = PreferenceDM(encoder if kind == "encoder" else shallow, pairs(4), val_fraction=0)
    losses = fit(module, data, precision=precision, max_epochs=4).losses
    assert dtypes(module) == [{torch.bfloat16}, {torch.float32}] and losses[-1] < losses[0]


def test_after_lora_in_bf16_the_module_exports_and_predicts_as_its_checkpoint_does(cli, shallow):
    module, run = RewardModel(lora_rank=2, lr=1e-2), trainer(precision="bf16-mixed")
    run.fit(module, PreferenceDM(shallow, pairs(8), predict_data=pair_flags(shallow, 3)[-1].partition("=")[2]))
    run.save_checkpoint("a.ckpt")
    module.export("from_python")
    cli("export", "--ckpt_path=a.ckpt", "--output=from_command", "--trainer.precision=bf16-mixed")
    assert distance(*(load_file(f"{name}/model.safetensors") for name in ("from_python", "from_command"))) == 0
    cli("predict", "--ckpt_path=a.ckpt", "--trainer.precision=32-true")
    rewards = [line["chosen_reward"] for line in predict(module, PreferenceDM(shallow, predict_data=pairs(3)))]
    assert rewards == pytest.approx([line["chosen_reward"] for line in read_jsonl("predictions.jsonl")], abs=1e-6)


def test_a_module_that_has_only_evaluated_in_bf16_is_the_named_model_again_in_float32(shallow):
    module, data = DPO(), PreferenceDM(shallow, predict_data=pairs(2))
    predict(module, data, precision="bf16-true")
    assert predict(module, data) == predict(DPO(), data)


def test_a_module_that_was_loaded_in_float32_trains_as_a_fresh_one_does(shallow):
    def train(module):
        watch = fit(module, PreferenceDM(shallow, pairs(16), val_fraction=0), precision="bf16-mixed")
        return watch.losses, module.reference_models.starts, dtypes(module)

    used = DPO(lora_rank=2, lr=1e-2)
    predict(used, PreferenceDM(shallow, predict_data=pairs(1)))
    (losses, *rest), (expected, *expected_rest) = train(used), train(DPO(lora_rank=2, lr=1e-2))
    assert losses == pytest.approx(expected, abs=1e-2) and rest == expected_rest


def with_remainders_at_zero(optimizer):
    """They start at random, and with a seed for each place in the optimizer, which would hide small differences."""
    for weight in optimizer.param_groups[0]["params"]:
        optimizer._state_of(weight, 0).get("remainder", torch.zeros(0)).zero_()
    return optimizer


@pytest.mark.parametrize("dithered", [False, True])
def test_the_bf16_optimizer_follows_adamw_in_float32(dithered):
    """The gradients shrink late in the run, which a second moment that is rounded to the nearest would not follow."""
    generator = torch.Generator().manual_seed(0)
    start = torch.cat(
        [torch.randn(2000, generator=generator) * 0.1, torch.full([2000], 1.5), torch.zeros(96)]
    ).bfloat16()
    half, full = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float())
    ours, exact = AdamWForBf16([half], 5e-6, weight_decay=0.1), torch.optim.AdamW([full], 5e-6, weight_decay=0.1)
    if not dithered:
        with_remainders_at_zero(ours)
    for step in range(2000):
        half.grad = ((1 + torch.randn(4096, generator=generator)) * (1 if step < 500 else 0.1)).bfloat16()
        full.grad = half.grad.float()
        ours.step(), exact.step()
    expected = full - start
    assert ((half - full).abs() <= full.abs() * 2**-7 + 0.03 * expected.abs()).all()
    if dithered:  # The bf16 weights themselves are right on average.
        assert (half.float() - start).mean().item() == pytest.approx(expected.mean().item(), rel=0.03)
    else:  # With its remainder, each weight is right.
        bits = half.float().view(torch.int32) + ours.state[half]["remainder"].view(torch.int16)[:, 0]
        torch.testing.assert_close(bits.view(torch.float32) - start, expected, rtol=0.03, atol=0)


def test_the_bf16_optimizer_updates_each_weight_as_it_would_alone_and_hides_no_nan(monkeypatch):
    """The weights cross the buckets' bounds. One is float32, and one lacks a gradient in the first step."""

    def train(together):
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(size, generator=generator).bfloat16() for size in (3, 150, 40, 64, 7)]
        weights = [torch.nn.Parameter(weight.float() if len(weight) == 40 else weight) for weight in weights]
        optimizers = [AdamWForBf16(own, 1e-2, weight_decay=0.1) for own in ([weights] if together else zip(weights))]
        optimizers = list(map(with_remainders_at_zero, optimizers))
        for step in range(3):
            for weight in weights[not step :]:
                weight.grad = torch.randn(weight.shape, generator=generator).to(weight.dtype)
            weights[-1].grad[0] = torch.nan
            for optimizer in optimizers:
                optimizer.step()
        return torch.cat([weight.detach().float() for weight in weights])

    alone = train(together=False)
    monkeypatch.setitem(adamw_bf16._BUCKET, "cpu", 64)
    torch.testing.assert_close(train(together=True), alone, equal_nan=True)
    assert (~alone.isfinite()).nonzero().tolist() == [[len(alone) - 7]]


def test_a_small_learning_rate_trains_in_bf16_as_it_does_in_float32(shallow):
    """Both runs are judged in float32, from the same starting weights, which bf16 can hold."""
    AutoModelForCausalLM.from_pretrained(shallow, dtype=torch.bfloat16).save_pretrained("model")
    rows = sample("supervised")[:2]

    def loss_after(steps, precision):
        module = SFT("model", lr=5e-6)
        fit(module, SupervisedDM(shallow, rows, val_fraction=0), precision=precision, max_epochs=steps)
        data = SupervisedDM(shallow, val_data=rows, overlap="allow")  # The loss on the training rows is meant.
        return trainer().validate(module.float(), data, verbose=False)[0]["val/loss"]

    start = loss_after(0, "32-true")
    assert start - loss_after(50, "bf16-true") == pytest.approx(start - loss_after(50, "32-true"), rel=0.1)


@pytest.mark.parametrize(
    "options, precision", [({}, "bf16-true"), ({"lora_rank": 2, "quantize": "nf4"}, "bf16-mixed")], ids=["bf16", "nf4"]
)
def test_a_run_in_low_precision_resumes_exactly(tiny, options, precision):
    def train(folder, ckpt_path=None):
        module, saver = DPO(lr=1e-4, **options), ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
        data = PreferenceDM(tiny, pairs(16), val_fraction=0, batch_size=4, cache_dir=folder)
        return fit(module, data, [saver], ckpt_path, precision=precision, enable_checkpointing=True).losses, module

    (losses, whole), (later, resumed) = train("whole"), train("resumed", "whole/step=2.ckpt")
    assert later == losses[2:] and distance(resumed.state_dict(), whole.state_dict()) == 0


def test_metrics_are_not_rounded_by_the_precision(cli, shallow):
    flags = [
        *pair_flags(shallow, 301),
        "--data.val_data=a.jsonl",
        "--data.overlap=allow",
        "--data.batch_size=301",
        "--model=RewardModel",
    ]
    cli("fit", *flags, "--trainer.precision=bf16-true", "--trainer.default_root_dir=run")
    assert metric("run", "train/examples") == metric("run", "val/examples") == [301]
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert metric("run", name) != torch.tensor(metric("run", name)).bfloat16().tolist()


@pytest.mark.parametrize(
    "options, symptom",
    [
        ({"max_epochs": 2, "limit_val_batches": 0}, "skipped all 2 optimizer steps"),
        ({"max_epochs": 99, "limit_val_batches": 0}, "skipped the last 24"),
        ({}, "val/loss is nan"),
    ],
)
def test_a_16_mixed_run_whose_steps_are_all_skipped_stops(shallow, options, symptom):
    model = AutoModelForCausalLM.from_pretrained(shallow)
    model.model.norm.weight.data *= 1e6
    model.save_pretrained("model")
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(PacklightError, match=f"{symptom}.*overflow float16.*bf16-mixed"):
        fit(RewardModel("model"), PreferenceDM(shallow, pairs(2), pairs(2), overlap="allow"), plugins=plugin, **options)


def test_a_16_mixed_run_may_skip_steps_while_its_scale_settles(shallow):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**24))
    data = PreferenceDM(shallow, pairs(2), val_fraction=0)
    losses = fit(RewardModel(lr=1e-2), data, plugins=plugin, max_epochs=16).losses
    assert losses[0] == losses[1] > losses[-1]


@pytest.mark.parametrize("family, model", [("llama", "DPO"), ("llama", "RewardModel"), ("gpt2", "DPO")])
@pytest.mark.sampled(1)
def test_a_quantized_run_exports_the_model_that_it_trained(cli, tokenizer, family, model):
    name = save_tiny("model", tokenizer, family, hidden_size=64, num_hidden_layers=1)
    flags = [*pair_flags(name, 8), f"--model={model}", "--data.predict_data=a.jsonl"]
    lora = ["--model.lora_rank=2", "--model.lora_modules=[v_proj, c_attn]", "--model.quantize=nf4", "--model.lr=1e-2"]
    cli("fit", *flags, *lora, "--trainer.precision=bf16-mixed", "--trainer.default_root_dir=run")
    cli("predict", "--ckpt_path=run/last.ckpt", "--output=trained.jsonl", "--trainer.precision=32-true")
    cli("export", "--ckpt_path=run/last.ckpt", "--output=export")
    assert "was quantized" in cli("fit", "--ckpt_path=run/last.ckpt", "--model.quantize=null", fails=True)
    cli("predict", *flags, "--data.model_name=export", "--output=exported.jsonl")
    for got, expected in zip(read_jsonl("exported.jsonl"), read_jsonl("trained.jsonl"), strict=True):
        key = "chosen_logprob" if model == "DPO" else "chosen_reward"
        assert got[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-4)

    if family == "llama":
        key = "model.layers.0.mlp.up_proj.weight"
        original, exported = (load_file(f"{folder}/model.safetensors")[key] for folder in (name, "export"))
        torch.testing.assert_close(exported, dequantize_4bit(*quantize_4bit(original, None, None, 64, True, "nf4")))


def test_a_quantized_module_exports_from_python_and_goes_on_training(cli, tiny):
    module, run = DPO(lora_rank=2, quantize="nf4", lr=1e-2, gradient_checkpointing=True), trainer(precision="bf16-true")
    run.fit(module, PreferenceDM(tiny, pairs(4)))
    run.save_checkpoint("a.ckpt")
    module.export("from_python")
    cli("export", "--ckpt_path=a.ckpt", "--output=from_command")
    assert distance(*(load_file(f"{name}/model.safetensors") for name in ("from_python", "from_command"))) == 0
    cli("export", "--ckpt_path=a.ckpt", "--output=half", "--trainer.precision=bf16-true")
    assert {weight.dtype for weight in load_file("half/model.safetensors").values()} == {torch.bfloat16}
    assert torch.uint8 in dtypes(module)[0] and fit(module, PreferenceDM(tiny, pairs(4))).losses[0] < 0.69


@pytest.mark.parametrize("family", ["mamba", "phimoe"])
def test_every_default_adapter_of_a_quantized_hybrid_gets_a_gradient(tokenizer, family):
    name = save_tiny("model", tokenizer, family, num_hidden_layers=1, **FAMILIES[family][1])
    module = DPO(lora_rank=2, quantize="nf4")
    gradients = fit(module, PreferenceDM(name, pairs(2)), precision="bf16-mixed").gradients
    assert gradients.keys() == {name for name, weight in module.named_parameters() if weight.requires_grad}


def test_a_quantized_model_in_float32_does_not_inherit_the_half_precision_kernel(shallow, monkeypatch):
    seen = []
    monkeypatch.setattr(attention, "varlen_attn", lambda q, *a, **k: seen.append(q.dtype) or plain_varlen(q, *a, **k))
    monkeypatch.setattr(exactness_proof, "_FUSED_DEVICES", ("cpu",))
    module = RewardModel(lora_rank=2, quantize="nf4")
    fit(module, PreferenceDM(shallow, pairs(2)), precision="bf16-mixed")
    predict(module, PreferenceDM(shallow, predict_data=pairs(2)))
    assert set(seen) == {torch.bfloat16}


@pytest.mark.parametrize("hook", ["setup", "configure_optimizers"])
def test_a_weight_that_a_subclass_unfreezes_is_trained_in_float32(shallow, hook):
    def unfreezing(self, *args, **kwargs):
        result = getattr(DPO, hook)(self, *args, **kwargs)
        self.backbone.model.lm_head.requires_grad_(True)
        return result

    module = type("Unfreezing", (DPO,), {hook: unfreezing})(lora_rank=2, lr=0.0)
    fit(module, PreferenceDM(shallow, pairs(2)), precision="bf16-mixed")
    assert torch.equal(
        module.backbone.model.lm_head.weight, load_file(f"{shallow}/model.safetensors")["lm_head.weight"]
    )


def test_quantize_says_what_it_needs(shallow, monkeypatch):
    with pytest.raises(PacklightError, match="lora_rank"):
        DPO(quantize="nf4")
    with pytest.raises(PacklightError, match="choose one of: nf4"):
        DPO(quantize="int3", lora_rank=2)
    monkeypatch.setattr(quantization, "find_spec", lambda name: None)
    with pytest.raises(PacklightError, match=r"packlight\[quantize\]"):
        fit(DPO(quantize="nf4", lora_rank=2), PreferenceDM(shallow, pairs(2)))
