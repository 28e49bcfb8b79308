"""What keeps a GPU busy: a host that does not wait for it, few kernels, and none that plans anew for each shape."""

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM, GenerationConfig

from datamodules import CriticDM, PreferenceDM
from packlight.batch_helpers import move_batch
from packlight.model_view import ModelView
from tasks import DPO, Backbone, Critic
from tasks.backbone.sampling import Sampling, generate
from tasks.training.adamw_bf16 import AdamWForBf16
from tests.gpu.devices import DEVICE, ONE_TASK_FOR_EACH_MODEL, model, needs_gpu, needs_real_gpu
from tests.helpers import fit, pairs, sample, trainer
from tests.meters import Calls, Waits
from tests.tasks_table import Undeclared

pytestmark = needs_gpu


class WaitsInSteps(Callback):
    """Records the waits from the start of each step to its backward pass. A real GPU also raises an error at any."""

    def __init__(self):
        self.meter, self.before_backward = Waits(), []

    def on_train_batch_start(self, *_):
        self.meter.waits.clear()
        torch.cuda.set_sync_debug_mode("error")

    def on_before_backward(self, *_):
        torch.cuda.set_sync_debug_mode("default")
        self.before_backward.append(list(self.meter.waits))

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


def waits_in_training(module, data):
    waits = WaitsInSteps()
    with waits.meter:
        fit(module, data, [waits], accelerator="cuda", precision="bf16-mixed", max_steps=2, gradient_clip_val=1.0)
    assert waits.meter.waits, "logging waits after the backward pass, and the meter has to notice that"
    return waits.before_backward


@pytest.mark.parametrize("model_class", ONE_TASK_FOR_EACH_MODEL, ids=lambda cls: cls.__name__)
def test_no_model_waits_before_its_backward_pass(model_class):
    data_class, rows = ONE_TASK_FOR_EACH_MODEL[model_class]
    data = data_class(model(), rows()[:4], val_fraction=0, batch_size=2)
    assert waits_in_training(model_class(), data) == [[], []]


def test_a_critic_with_classes_does_not_wait():
    data = CriticDM(model(), sample("critic")[:6], val_fraction=0, batch_size=3)
    assert waits_in_training(Critic(objective="classes"), data) == [[], []]


@pytest.mark.parametrize("model_class", [DPO, Undeclared])
@pytest.mark.parametrize("limit", [30, 150])
def test_a_batch_in_parts_does_not_wait(model_class, limit):
    module = model_class(forward_tokens=limit)
    data = PreferenceDM(model(), pairs(16), val_fraction=0, chat_template="none")
    assert waits_in_training(module, data) == [[], []]


@needs_real_gpu
def test_batches_are_pinned():
    run = trainer(accelerator="cuda", precision="bf16-mixed")
    run.fit(DPO(), datamodule=PreferenceDM(model(), pairs(16), val_fraction=0))
    batch = next(iter(run.train_dataloader))
    assert batch["shared_ids"].is_pinned() and batch["paths"]["keys"].is_pinned()


def test_the_bf16_optimizer_takes_as_many_kernels_for_many_weights_as_for_one():
    def kernels(count):
        weights = [torch.ones(8, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for _ in range(count)]
        optimizer = AdamWForBf16(weights, 0.5, weight_decay=0.0)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        with Waits() as meter:
            optimizer.step()
        assert not meter.waits and all(weight.abs().max() < 0.01 for weight in weights)
        return meter.calls.total() - meter.calls["add_"] - meter.calls["_local_scalar_dense"]  # The host counts steps.

    assert kernels(40) == kernels(1)


def sampled(device, samples):
    name = model()
    stock = ModelView(AutoModelForCausalLM.from_pretrained(name, use_kernels=False).to(device))
    (batch,) = PreferenceDM(name, pairs(1), val_fraction=0).train_dataloader()
    move_batch(batch, stock.device)
    config = GenerationConfig(max_new_tokens=5, min_new_tokens=5, pad_token_id=0)
    with Waits() as meter:
        return generate(stock, batch, config, Sampling(samples, 1.0))[0].tolist(), meter.calls.total()


def test_sampling_takes_as_many_kernels_for_many_samples_as_for_two_and_draws_as_a_cpu_does():
    (few, kernels), (many, more_kernels) = sampled("cuda", 2), sampled("cuda", 16)
    assert more_kernels < kernels + 5 * 14 and few == sampled("cpu", 2)[0] and few[:2] == many[:2]


def test_generation_in_mixed_precision_casts_each_weight_once():
    class WeightCasts(Calls):
        def note(self, name, args, kwargs, result):
            self.calls["weights"] += name in ("to", "_to_copy") and isinstance(args[0], torch.nn.Parameter)

    name = model()
    stock = ModelView(AutoModelForCausalLM.from_pretrained(name, use_kernels=False).cuda())
    (batch,) = PreferenceDM(name, pairs(1), val_fraction=0).train_dataloader()
    move_batch(batch, stock.device)

    def casts(tokens):
        config = GenerationConfig(max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False), WeightCasts() as seen:
            generate(stock, batch, config, Sampling())
        return seen.calls["weights"]

    assert casts(1) > casts(6) == casts(1) > 0  # The first call includes the proof.


@pytest.mark.parametrize(
    "packing, family", [("padded", "llama"), ("shared", "lfm2"), ("shared", "falcon"), ("shared", "mistral")]
)
def test_sdpa_may_not_choose_cudnn_in_any_pass_and_the_setting_comes_back(monkeypatch, packing, family):
    allowed, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*args, **kwargs),
    )
    name = model(family)
    stock = AutoModelForCausalLM.from_pretrained(name, use_kernels=False).cuda().train()
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    (batch,) = PreferenceDM(name, pairs(2), val_fraction=0, packing=packing).train_dataloader()
    Backbone(stock).logprobs(batch).sum().backward()
    generate(ModelView(stock), batch, GenerationConfig(max_new_tokens=2, pad_token_id=0), Sampling())
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()
