"""A mixture's balancing loss, against stock transformers on one sequence at a time."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from datamodules import PacklightError, PreferenceDM
from tasks import DPO
from tests.cli.flags import RUN
from tests.distributed.processes import TRAIN, two_ranks
from tests.helpers import LAYOUTS, distance, fit, gradients, metric, pair_flags, pairs, save_tiny

MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": MIXTURE,
    "phimoe": {**MIXTURE, "sliding_window": 8},
    "qwen3_moe": {**MIXTURE, "num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {**MIXTURE, "head_dim": 8},
}


class Steps(Callback):
    def __init__(self):
        self.gradients, self.losses = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        found = {k: p.grad.clone() for k, p in module.backbone.model.named_parameters() if p.grad is not None}
        self.gradients.append(found)

    def on_train_batch_end(self, trainer, *args):
        self.losses.append(trainer.callback_metrics.get("train/balancing_loss"))


def routing(model, data, rows):
    """Each expert's share of these rows' tokens, and its mean probability."""
    sequences = [torch.tensor(tokens.ids.tolist()) for row in rows for tokens in data.dataset("train")[row].sequences]
    probabilities = torch.cat([layer for ids in sequences for layer in model(ids[None]).router_logits]).softmax(-1)
    return probabilities.topk(2).indices.flatten().bincount(minlength=4) / len(probabilities), probabilities.mean(0)


def assert_adds_the_gradient(name, layout="auto", accumulation=1, prepare=lambda module: None, **options):
    """At a learning rate of 0, the second step's gradient must differ by that of the formula."""

    def train(**more):
        data = PreferenceDM(name, pairs(8), val_fraction=0, batch_size=4 // accumulation, packing=layout)
        prepare(module := DPO(name, lr=0, **options, **more))
        return data, fit(module, data, [steps := Steps()], accumulate_grad_batches=accumulation).rows, steps

    (data, rows, balanced), (_, _, plain) = train(), train(balancing_weight=0)
    model = AutoModelForCausalLM.from_pretrained(name)
    (before, _), (shares, probabilities) = (routing(model, data, step) for step in rows)
    (0.5 * 4 * before @ probabilities).backward()
    expected = gradients(model)
    assert distance(balanced.gradients[0], plain.gradients[0]) < 1e-5 and plain.losses[-1] is None
    assert distance({k: balanced.gradients[1][k] - plain.gradients[1][k] for k in expected}, expected) < 2e-3
    assert balanced.losses[-1].item() == pytest.approx((4 * shares @ probabilities).item(), rel=1e-4)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory, tokenizer):
    return save_tiny(tmp_path_factory.mktemp("mixtral"), tokenizer, "mixtral", **MIXTURE)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_adds_the_same_gradient(mixtral, layout):
    assert_adds_the_gradient(mixtral, layout, accumulation=2)


@pytest.mark.parametrize("options", [{"forward_tokens": 60}, {"forward_tokens": 150}, {"gradient_checkpointing": True}])
def test_a_pass_that_is_repeated_counts_once(mixtral, options):
    assert_adds_the_gradient(mixtral, **options)


@pytest.mark.parametrize("family", list(FAMILIES)[1:])
def test_other_families_and_routes(tokenizer, family):
    assert_adds_the_gradient(save_tiny("model", tokenizer, family, **FAMILIES[family]))


def test_sequences_that_run_alone(mixtral):
    def add_hook(module):
        module.configure_model()
        module.backbone.model.register_forward_hook(lambda *args: None)

    assert_adds_the_gradient(mixtral, prepare=add_hook)


def test_a_resumed_run_has_the_shares_of_its_last_step(mixtral):
    def train(*callbacks, **options):
        fit(
            module := DPO(lr=1e-3), PreferenceDM(mixtral, pairs(12), val_fraction=0, batch_size=4), callbacks, **options
        )
        return module.state_dict()

    whole = train(ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1), enable_checkpointing=True)
    assert distance(train(ckpt_path="run/step=1.ckpt"), whole) < 1e-7


def test_two_ranks_train_as_one(cli, mixtral):
    flags = [*pair_flags(mixtral, 13), "--data.val_fraction=0", "--model.lr=1e-3"]
    cli("fit", *flags, "--data.batch_size=4", *RUN)
    two = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--data.batch_size=2", "--trainer.default_root_dir=two"]
    with two_ranks(TRAIN, "fit", *flags, *two):
        pass
    for name in ("train/loss", "train/balancing_loss"):
        assert metric("two", name) == pytest.approx(metric("run", name), abs=1e-4)
    assert distance(*(torch.load(f"{folder}/last.ckpt")["state_dict"] for folder in ("two", "run"))) < 1e-4


def test_only_a_config_that_asks_for_it_gets_the_loss(tiny, tokenizer):
    name = save_tiny("model", tokenizer, "mixtral", **MIXTURE | {"output_router_logits": False})
    fit(DPO(), PreferenceDM(name, pairs(2)), [steps := Steps()])
    assert steps.losses == [None]
    with pytest.raises(PacklightError, match="names no routers"):
        fit(DPO(balancing_weight=0.1), PreferenceDM(tiny, pairs(2)))
