"""DPO with shared prefixes in the three loops that the docs show. tests/distributed runs them on two ranks."""

import pytest
import torch

from packlight import routes
from tests.backbone.loops import LOOPS, run_loop
from tests.guides import blocks
from tests.helpers import SMOL, gradients, pairs, write_jsonl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stock answers are worked out on the CPU")


@pytest.fixture(autouse=True)
def six_pairs():
    write_jsonl("pairs.jsonl", pairs(6))


@pytest.fixture
def precisions(monkeypatch):
    """The precision of each training pass that took the tree route."""
    found, tree = [], routes.tree

    def spy(stock, *args):
        found.extend([stock.precision] * torch.is_grad_enabled())
        return tree(stock, *args)

    monkeypatch.setattr(routes, "tree", spy)
    return found


@pytest.mark.parametrize("variant", ["", "peft", "checkpointing", "peft and checkpointing"])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.sampled(4)
def test_the_loss_and_gradients_are_those_of_single_stock_sequences(tiny, loop, variant, precisions):
    loss, expected, gradient_error = run_loop(LOOPS[loop], tiny, variant)
    assert loss == pytest.approx(expected, abs=1e-5) and abs(expected - 0.6931) > 1e-4
    assert gradient_error < 1e-4 and precisions == [torch.float32]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_takes_at_most_15_lines(loop):
    assert len([line for line in LOOPS[loop].splitlines() if line and not line.startswith(("import", "from"))]) <= 15


def test_the_program_for_token_ids(tiny):
    exec(blocks("own-loop.md", "python")[4].replace(SMOL, tiny), names := {})
    assert names["logprobs"].shape == names["entropy"].shape == (5,) and gradients(names["backbone"])


@pytest.mark.parametrize("packing", ["shared", "padded"])
def test_a_transformers_trainer_accumulates_to_the_same_step(tiny, packing):
    code = LOOPS["transformers"].replace("batch_size=8", "batch_size=3, gradient_accumulation_steps=2")
    loss, expected, gradient_error = run_loop(code.replace('"shared"', repr(packing)), tiny)
    assert loss == pytest.approx(expected, abs=1e-5) and gradient_error < 1e-4


def test_a_transformers_trainer_gives_its_precision_to_the_shared_route(tiny, precisions):
    code = LOOPS["transformers"].replace("batch_size=8", "batch_size=8, bf16=True, use_cpu=True")
    loss, expected, gradient_error = run_loop(code, tiny)
    assert precisions == [torch.bfloat16] and loss == pytest.approx(expected, abs=0.01) and gradient_error < 0.1


def test_a_transformers_trainer_may_be_given_the_backbone(tiny):
    loss, expected, gradient_error = run_loop(
        LOOPS["transformers"].replace("Trainer(model,", "Trainer(Backbone(model),"), tiny
    )
    assert loss == pytest.approx(expected, abs=1e-5) and gradient_error < 1e-4


def test_a_transformers_trainer_evaluates(tiny):
    names = {"__name__": __name__}
    exec(LOOPS["transformers"].replace(SMOL, tiny).replace("5e-6", "1e-2"), names)
    assert 0 < names["trainer"].evaluate(names["data"].dataset("train"))["eval_loss"] < 0.6


def test_the_guide_to_asking_for_other_batches(tiny):
    names = {}
    exec(blocks("own-loop.md", "python")[3].replace(SMOL, tiny), names)
    batch, chosen = names["batch"], [row["chosen"] + "<|im_end|>" for row in pairs(6)]
    trained = [batch["target_ids"][batch["target_sequence"] == number] for number in range(6)]
    assert names["data"].tokenizer.batch_decode(trained) == [chosen[row] for row in batch["row"]]
    assert "shared_ids" in batch and batch["loss_scale"].item() == pytest.approx(1 / len(batch["target_ids"]))
