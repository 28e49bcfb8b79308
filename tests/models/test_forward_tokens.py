"""`forward_tokens` bounds the activations, and changes neither the loss nor the gradients."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from datamodules import PreferenceDM
from tasks import DPO, Outcome, RewardModel
from tasks.backbone import routes
from tasks.training import splitting
from tests.helpers import LAYOUTS, distance, fit, pair_flags, pairs, trainer
from tests.tasks_table import TASKS


class Slots(Callback):
    """Records the token slots of each forward pass in training, and of each one that a backward pass repeats."""

    def __init__(self):
        self.forward, self.repeated = [], []

    def on_train_start(self, trainer, module):
        def note(layer, inputs, output):
            in_backward = torch._C._current_graph_task_id() >= 0
            (self.repeated if in_backward else self.forward).append(inputs[0].numel())

        module.backbone.model.get_input_embeddings().register_forward_hook(note)


def run(module, data, **options):
    slots = Slots()
    return fit(module, data, [slots], **options), slots


def assert_same_training(got, expected):
    assert got.losses == pytest.approx(expected.losses, rel=1e-4) and len(got.losses) > 1
    assert distance(got.gradients, expected.gradients) < 1e-4


@pytest.mark.parametrize("number, task", enumerate(TASKS))
def test_every_model_trains_in_parts_as_it_does_whole(shallow, number, task):
    data_class, model_class, rows = TASKS[task]

    def train(limit):
        data = data_class(shallow, rows()[:16], val_fraction=0, batch_size=4, packing=LAYOUTS[-number % 4])
        return run(model_class(lr=1e-3, forward_tokens=limit), data, accumulate_grad_batches=2)

    whole, unsplit = train(0)
    limit = max(unsplit.forward) // 2
    split, slots = train(limit)
    assert_same_training(split, whole)
    assert len(slots.forward) > len(unsplit.forward) and max(slots.forward) < max(unsplit.forward)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "lora_rank": 2}], ids=["full", "lora"])
def test_only_an_example_above_the_limit_pays_for_a_second_forward_pass(tiny, options):
    long = {"prompt": "q", "chosen": "red " * 55, "rejected": "stone " * 30}

    def train(rows, limit):
        return run(DPO(lr=1e-3, forward_tokens=limit, **options), PreferenceDM(tiny, rows, val_fraction=0))

    _, slots = train(pairs(10), 170)
    assert max(slots.forward) <= 170 and len(slots.forward) > 2 and slots.repeated == []
    split, slots = train([*pairs(10), long], 170)
    assert max(slots.forward) <= 170 and len(slots.repeated) == 1
    assert_same_training(split, train([*pairs(10), long], 0)[0])


class Centred(RewardModel):
    """Its loss couples the examples of a batch."""

    def outcome(self, batch):
        scores = self.scores(batch)[:, 0].chunk(2)[0]
        return Outcome((scores - scores.mean()) ** 2)


def test_only_our_own_models_split_by_default(shallow, monkeypatch):
    monkeypatch.setitem(splitting._DEFAULT_ACTIVATIONS, "cpu", 0)
    monkeypatch.setitem(splitting._DEFAULT_AT_LEAST, "cpu", 50)
    ours, theirs = (run(cls(), PreferenceDM(shallow, pairs(8), val_fraction=0))[1] for cls in (RewardModel, Centred))
    assert (len(ours.forward), ours.repeated, len(theirs.forward)) == (8, [], 1)


def test_a_batch_that_a_hook_has_changed_keeps_the_change(shallow, log):
    class Wider(PreferenceDM):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "margin": batch["margin"] + 3}

    def train(limit):
        return run(RewardModel(lr=1e-3, forward_tokens=limit), Wider(shallow, pairs(16), val_fraction=0))

    split, slots = train(150)
    assert_same_training(split, train(0)[0])
    assert max(slots.forward) <= 150 and "cannot be split between examples" in log.text


def test_parts_are_scaled_as_a_gradient_scaler_asks(shallow):
    def train(limit):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        return fit(RewardModel(forward_tokens=limit), PreferenceDM(shallow, pairs(8), val_fraction=0), plugins=plugin)

    assert distance(train(150).gradients, train(0).gradients) < 0.01


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_parts_add_up_in_half_precision(shallow, precision):
    def train(limit):
        data = PreferenceDM(shallow, pairs(32), val_fraction=0, batch_size=32)
        return fit(RewardModel(forward_tokens=limit), data, precision=precision).gradients

    assert distance(train(100), train(0)) < 0.05


def test_evaluation_keeps_to_the_limit_too(shallow):
    def validate(module):
        return trainer().validate(module, PreferenceDM(shallow, val_data=pairs(8)), verbose=False)[0]

    module, sizes = RewardModel(forward_tokens=100), []
    validate(module)
    module.backbone.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    assert validate(module) == pytest.approx(validate(RewardModel()), abs=1e-5) and 0 < max(sizes) <= 100


def test_running_out_of_memory_names_the_flags_to_try(cli, shallow, monkeypatch):
    tree = routes.tree
    monkeypatch.setattr(routes, "tree", lambda *args: torch.empty(1 << 50) if torch.is_grad_enabled() else tree(*args))
    message = cli("fit", *pair_flags(shallow, 4), "--model.forward_tokens=600", "--model.lora_rank=2", fails=True)
    flags = ["forward_tokens 300", "gradient_checkpointing", "precision bf16-mixed", "quantize nf4", "max_length"]
    assert sorted(flags, key=message.index) == flags and "lora_rank" not in message
    with pytest.raises(RuntimeError, match=r"(?s)1\. --model.forward_tokens.*can't allocate memory"):
        fit(RewardModel(), PreferenceDM(shallow, pairs(4)))
