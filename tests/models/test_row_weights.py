"""A row's weight multiplies its loss. So a whole weight must train as that many copies of the row do."""

import pytest
import torch

import datamodules as d
from tasks import DPO, SFT, Distill, Groups, Outcome, RewardModel
from tests.cli.flags import RUN
from tests.distributed.processes import TRAIN, two_ranks
from tests.helpers import LAYOUTS, distance, examples, fit, groups, metric, pairs, rollouts, validate, write_jsonl
from tests.tasks_table import TASKS

WEIGHTS = [3, 1, 0, 2, 1]
ROWS = [{"prompt": f"{n}", "completion": "the " * n} for n in range(1, 6)]


@pytest.mark.parametrize(
    "task, layout", [*((task, "auto") for task in TASKS), *(("supervised", own) for own in LAYOUTS[:3])]
)
@pytest.mark.sampled(5)
def test_the_loss_is_the_weighted_mean(shallow, task, layout):
    data_class, model_class, make = TASKS[task]
    rows, options = make()[:5], {"kl": False} if task == "kto" else {}
    weighted = [{**row, "sample_weight": weight / 4} for row, weight in zip(rows, WEIGHTS, strict=True)]
    copied = [row for row, weight in zip(rows, WEIGHTS, strict=True) for _ in range(weight)]
    results = []
    for given, size, accumulation in ((weighted, 2, 2), (copied, 7, 1)):
        module = model_class(lr=1e-3, **options)
        data = data_class(shallow, given, given, overlap="allow", batch_size=size, packing=layout)
        results.append((fit(module, data, accumulate_grad_batches=accumulation), validate(module, data)["loss"]))
    (got, got_after), (expected, after) = results
    assert got.losses == pytest.approx(expected.losses, rel=1e-4, abs=1e-6) and len(got.losses) == 1
    assert distance(got.gradients, expected.gradients) < 1e-4 and got_after == pytest.approx(after, rel=2e-2, abs=1e-4)


def test_the_mean_is_the_one_worked_out_from_each_rows_own_loss(shallow):
    weights = [0.5, 0.1, 2.5, 1, 7]
    alone = [validate(SFT(), d.SupervisedDM(shallow, val_data=[row]))["loss"] for row in ROWS]
    counts = [int(own.sequences[0].supervised.sum()) for own in examples(d.SupervisedDM, ROWS, model_name=shallow)[0]]
    terms = torch.tensor(weights) * torch.tensor(counts)
    rows = [{**row, "weight": weight} for row, weight in zip(ROWS, weights, strict=True)]
    assert fit(SFT(), d.SupervisedDM(shallow, rows)).losses == pytest.approx(
        [float(terms @ torch.tensor(alone) / terms.sum())]
    )


def test_two_ranks_train_as_one(cli, shallow):
    path = write_jsonl("a.jsonl", [{**row, "weight": 1 + n * n} for n, row in enumerate(ROWS)])
    flags = ["--data=SupervisedDM", f"--data.model_name={shallow}", f"--data.train_data={path}", "--model.lr=1e-3"]
    cli("fit", *flags, "--data.batch_size=4", *RUN)
    with two_ranks(
        TRAIN, "fit", *flags, "--data.batch_size=2", "--trainer.devices=2", "--trainer.default_root_dir=two"
    ):
        pass
    assert metric("two", "train/loss") == pytest.approx(metric("run", "train/loss"), abs=1e-5)
    assert distance(*(torch.load(f"{folder}/last.ckpt")["state_dict"] for folder in ("two", "run"))) < 1e-4


def test_spellings(tiny):
    marks = [
        {"Weight": "0,5"},
        {"weight": 0},
        {"train": False},
        {"loss_weight": False},
        {"train": "IC 5", "weight": ""},
    ]
    rows = [row | mark for row, mark in zip(ROWS, marks, strict=True)]

    def weights(split="train", **options):
        return {own.row: own.weight for own in examples(d.SupervisedDM, rows, split, model_name=tiny, **options)[0]}

    assert weights() == {0: 0.5, 4: 1} and weights("test") == {0: 0.5, 2: 1, 4: 1}
    assert weights("predict") == weights(row_weights=False) == dict.fromkeys(range(5), 1)
    rows = [{**row, "importance": 2, "weight": "70 kg"} for row in ROWS[:1]]
    assert weights(columns={"weight": "importance"}) == {0: 2} and weights(columns={"weight": None}) == {0: 1}
    for weight in ("70 kg", -1, [1, 2]):
        rows = [{**ROWS[0], "weight": weight}]
        with pytest.raises(d.PacklightError, match=r"row 0, field 'weight'.*--data.columns '\{weight: null\}'"):
            weights()


def test_the_rows_of_a_group_have_one_weight(tiny):
    rows = [{**row, "weight": 2} for row in rollouts(groups(4)[3:])]
    (example,), _ = examples(d.GroupDM, [*rows, {**rows[0], "weight": 0}], model_name=tiny)
    assert (example.weight, len(example.sequences)) == (2, len(rows))
    with pytest.raises(d.PacklightError, match="different weights"):
        examples(d.GroupDM, [*rows, {**rows[0], "weight": 1}], model_name=tiny)


def test_a_loop_of_ones_own_gets_the_weights(tiny, log):
    data = d.SupervisedDM(tiny, [{**row, "weight": 2} for row in ROWS])
    batch = next(iter(data.train_dataloader()))
    assert batch["loss_scale"] == pytest.approx(1 / len(batch["target_ids"])) and "Needs(weighted=True)" in log.text
    data.declare_needs(d.Needs(weighted=True))
    for batch in (next(iter(data.train_dataloader())), data.collator("train")(list(data.dataset("train")))):
        assert batch["example_weights"].tolist() == [2] * 5
        assert batch["loss_scale"] == pytest.approx(0.5 / len(batch["target_ids"]))


class OnPairs(RewardModel):
    unit = None

    def outcome(self, batch):
        found = Groups(batch)
        gaps = found.gaps(found.last(self.scores(batch)[:, 0]))
        losses = batch["answer_scores"][batch["ordered_pairs"][:, 0]] + 0 * gaps  # The better answer's score.
        return Outcome(losses, unit=self.unit)


def test_a_loss_on_ordered_pairs_is_weighted_by_its_unit_and_never_by_a_guess(shallow):
    def loss(sizes, unit):
        rows = [
            {"prompt": f"{at}", "completions": list("abcd"[:size]), "scores": list(range(size)), "weight": at + 1}
            for at, size in enumerate(sizes)
        ]
        terms = [(better, at + 1) for at, size in enumerate(sizes) for better in range(size) for _ in range(better)]
        module = type("Declared", (OnPairs,), {"unit": unit})()
        expected = sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)
        return validate(module, d.GroupDM(shallow, val_data=rows))["loss"] / expected

    assert loss([4, 2, 2], "pair") == pytest.approx(1) == loss([4, 2], None)
    with pytest.raises(d.PacklightError, match=r"the 8 that `outcome` gave could be one for each .*pair.*unit='pair'"):
        loss([4, 2, 2], None)
    assert loss([4, 2], "example") == pytest.approx(1)  # A unit that does not fit, as one inherited from a parent.


def test_the_reference_pass_does_not_say_that_weights_are_ignored(shallow, tiny, log):
    fit(DPO(), d.PreferenceDM(shallow, [row | {"weight": 1 + at} for at, row in enumerate(pairs(3, 77))]))
    fit(Distill(teacher_name=tiny), d.SupervisedDM(shallow, [row | {"weight": 1 + at} for at, row in enumerate(ROWS)]))
    assert "weight" in log.text and "has not declared" not in log.text
