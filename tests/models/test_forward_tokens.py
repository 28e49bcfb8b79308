"""`forward_tokens` bounds the activations, and changes neither the loss nor the gradients."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from datamodules import GroupDM, PacklightError, PreferenceDM
from packlight import routes
from packlight.model_view import ModelView
from tasks import DPO, Outcome, RewardModel
from tasks.training import activation_limit as memory_budget
from tests.families import FAMILIES
from tests.helpers import LAYOUTS, distance, fit, pair_flags, pairs, save_tiny, trainer, wide_group
from tests.meters import cost
from tests.tasks_table import TASKS, Undeclared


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
@pytest.mark.sampled(6)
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
def test_examples_that_fit_the_limit_pay_for_no_second_forward_pass(tiny, options):
    def train(limit):
        data = PreferenceDM(tiny, pairs(16), val_fraction=0, batch_size=16, chat_template="none")
        return cost(DPO(forward_tokens=limit, **options), data)

    (got, split), (expected, whole) = train(100), train(0)
    assert split.products < 1.02 * whole.products and split.peak < whole.peak / 2 and distance(got, expected) < 1e-4


@pytest.mark.parametrize("limit", [1, 300, 450])
@pytest.mark.parametrize(
    "family, model_class, count",
    [("llama", DPO, 1), ("llama", DPO, 2), ("llama", Undeclared, 2), ("lfm2", DPO, 2), ("bloom", DPO, 2)],
)
@pytest.mark.sampled(3)
def test_a_group_above_the_limit_keeps_its_prompt_and_pays_for_one_forward_pass(
    tokenizer, family, model_class, count, limit
):
    layers = {"layer_types": FAMILIES[family][1]["layer_types"] * 2} if family == "lfm2" else {}
    name = save_tiny("model", tokenizer, family, num_hidden_layers=4, intermediate_size=256, **layers)

    def train(limit):
        data = GroupDM(name, [wide_group(number) for number in range(count)], val_fraction=0)
        return cost(model_class(loss="simpo", forward_tokens=limit), data)

    (got, limited), (expected, whole) = train(limit), train(0)
    assert distance(got, expected) < 1e-4
    assert whole.products < limited.products <= 1.4 * whole.products and limited.peak < 0.9 * whole.peak


@pytest.mark.parametrize("model_class", [DPO, Undeclared])
@pytest.mark.parametrize("limit", [1, 100, 320, 400])
@pytest.mark.sampled(4)
def test_examples_that_share_a_long_prompt_are_not_cut_apart(tiny, model_class, limit):
    rows = [{**row, "prompt": "the " * 280 + row["prompt"]} for row in pairs(8)]
    (got, limited), (expected, whole) = (
        cost(model_class(forward_tokens=own), PreferenceDM(tiny, rows, val_fraction=0)) for own in (limit, 0)
    )
    assert distance(got, expected) < 1e-4 and limited.products <= 1.4 * whole.products


class Centred(RewardModel):
    """Its loss couples the examples of a batch."""

    def outcome(self, batch):
        scores = self.scores(batch)[:, 0].chunk(2)[0]
        return Outcome((scores - scores.mean()) ** 2)


class CentredScores(RewardModel):
    def scores(self, batch):
        return super().scores(batch) * super().scores(batch).mean()


class Doubled(RewardModel):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


def sixteen_pairs(name, data_class=PreferenceDM):
    return data_class(name, pairs(16), val_fraction=0, chat_template="none")


@pytest.mark.parametrize("model_class", [Centred, CentredScores, Doubled])
def test_a_subclass_that_changes_the_loss_is_right_under_any_limit(shallow, model_class):
    (split, slots), (whole, _) = (run(model_class(lr=1e-3, forward_tokens=n), sixteen_pairs(shallow)) for n in (90, 0))
    assert_same_training(split, whole)
    assert max(slots.forward) <= 90 and slots.repeated


def test_only_a_loss_that_is_declared_a_sum_gets_a_default(shallow):
    modules = RewardModel(), type("Mine", (RewardModel,), {})(), Centred()
    for module in modules:
        fit(module, PreferenceDM(shallow, pairs(2), val_fraction=0))
    ours, inherited, unknown = (module.backbone.forward_tokens for module in modules)
    assert ours == inherited > unknown == 0


@pytest.mark.parametrize("packing", ["packed", "padded"])
def test_a_group_that_shares_nothing_is_cut_between_its_answers(tiny, packing):
    def train(limit):
        data = GroupDM(tiny, [wide_group(0)], val_fraction=0, packing=packing)
        return run(RewardModel(lr=1e-3, forward_tokens=limit), data, max_epochs=2)

    split, slots = train(800)
    assert_same_training(split, train(0)[0])
    assert max(slots.forward) <= 800 and sum(slots.repeated) < sum(slots.forward)


def test_a_subclass_that_keeps_the_loss_is_cut_as_its_parent_is(shallow):
    class Mine(RewardModel):
        pass

    ours, theirs = (run(cls(forward_tokens=90), sixteen_pairs(shallow))[1] for cls in (RewardModel, Mine))
    assert theirs.forward == ours.forward and len(ours.forward) > 2 and theirs.repeated == []


@pytest.mark.parametrize("parent, fault", [(Centred, "depends on another example"), (CentredScores, "more than once")])
def test_a_loss_that_is_wrongly_declared_a_sum_is_refused_before_any_update(shallow, parent, fault):
    module = type("Wrong", (parent,), {"sums_over_examples": True})(forward_tokens=90)
    with pytest.raises(PacklightError, match=f"{fault}.*sums_over_examples = False"):
        fit(module, sixteen_pairs(shallow))
    assert module.trainer.global_step == 0


def test_a_batch_that_a_hook_has_changed_keeps_the_change(shallow):
    class Changed(PreferenceDM):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "margin": batch["margin"] + 3, "shared_ids": batch["shared_ids"] + 1}

    def train(limit):
        return run(RewardModel(lr=1e-3, forward_tokens=limit), sixteen_pairs(shallow, Changed))

    split, slots = train(90)
    assert_same_training(split, train(0)[0])
    assert max(slots.forward) <= 90 and slots.repeated == []


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("options", [{}, {"lora_rank": 8}, {"gradient_checkpointing": True}], ids=str)
@pytest.mark.sampled(2)
def test_the_default_knows_what_a_slot_takes(tokenizer, precision, options):
    """Two sizes of batch are metered, so that what does not grow with the slots drops out."""
    shape = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 8, "num_key_value_heads": 1}
    name = save_tiny("model", tokenizer, **shape)

    def peak(words):
        module = RewardModel(forward_tokens=0, **options)
        data = PreferenceDM(name, [{**pairs(1)[0], "prompt": " the" * words}], val_fraction=0)
        return cost(module, data, precision=precision)[1].peak, ModelView(module.backbone)

    (small, _), (large, stock) = peak(500), peak(1000)
    assert 1 <= memory_budget.bytes_for_a_slot(stock, precision) / ((large - small) / 500) < 1.8


def test_parts_are_scaled_as_a_gradient_scaler_asks(shallow):
    def train(limit):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        return fit(RewardModel(forward_tokens=limit), sixteen_pairs(shallow), plugins=plugin)

    assert distance(train(90).gradients, train(0).gradients) < 0.01


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_parts_add_up_in_half_precision(shallow, precision):
    def train(limit):
        data = PreferenceDM(shallow, pairs(32), val_fraction=0, batch_size=32, chat_template="none")
        return fit(
            RewardModel(forward_tokens=limit, lora_rank=2 * (precision == "16-true")), data, precision=precision
        ).gradients

    assert distance(train(100), train(0)) < 0.05


def test_evaluation_keeps_to_the_limit_too(shallow):
    def validate(module):
        return trainer().validate(
            module, PreferenceDM(shallow, val_data=pairs(8), chat_template="none"), verbose=False
        )[0]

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
    with pytest.raises(RuntimeError, match="forward_tokens 300"):
        fit(Centred(forward_tokens=600), PreferenceDM(shallow, pairs(4)))
