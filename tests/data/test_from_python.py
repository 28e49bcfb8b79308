"""A DataModule without Lightning: its dataset in a stock `DataLoader`, a model's needs, and its report."""

import json
import pickle

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from datamodules import (
    BaseDM,
    Column,
    Example,
    Needs,
    PacklightError,
    PreferenceDM,
    SupervisedDM,
    TaskDataset,
    TokenCollator,
)
from tasks import DPO
from tests.helpers import LAYOUTS, fit, pairs, sample, user, write_jsonl
from tests.tasks_table import TASKS


def as_lists(batch):
    return {
        key: str(as_lists(value) if isinstance(value, dict) else value.tolist() if torch.is_tensor(value) else value)
        for key, value in batch.items()
    }


@pytest.mark.parametrize("task", TASKS)
def test_the_collator_gives_the_batches_of_the_datamodules_own_loader(tiny, task):
    data_class, _, rows = TASKS[task]
    for layout in ("auto", *LAYOUTS):
        data = data_class(tiny, *[rows()[:7]] * 4, overlap="allow", packing=layout, batch_size=4)
        for split in ("train", "test", "predict"):
            collate = data.collator(split)
            for batch in getattr(data, f"{split}_dataloader")():
                assert as_lists(collate([data.dataset(split)[index] for index in batch["index"]])) == as_lists(batch)


def test_a_stock_loader_with_workers_takes_the_pickled_collator(tiny):
    data = SupervisedDM(tiny, sample("supervised")[:10], val_fraction=0, packing="shared")
    dataset, collate = pickle.loads(pickle.dumps((data.dataset("train"), data.collator("train"))))
    batches = list(DataLoader(dataset, 4, shuffle=True, collate_fn=collate, num_workers=1))
    assert sorted(row for batch in batches for row in batch["row"].tolist()) == list(range(10))
    assert [(batch["loss_scale"] * len(batch["target_ids"])).item() for batch in batches] == pytest.approx([1] * 3)


def test_a_served_example_has_its_prompt(tiny):
    rows = [{**row, "prompt": f"é {row['prompt']}"} for row in pairs(20)]
    data = PreferenceDM(tiny, rows, val_fraction=0.2)
    for example in (*data.dataset("train"), *data.dataset("val")):
        assert example.prompt == rows[example.row]["prompt"]
    assert SupervisedDM(tiny, predict_data=[{"messages": [user("Why?")]}]).dataset("predict")[0].prompt == "Why?"


class Replies(TaskDataset):
    """Each target's `own_id` is its own token id, so a batch shows where the values have gone."""

    token_values = ("own_id",)

    def examples(self, row):
        sequences = self.text.replies("Q", row.items("replies"))
        ids = [token for tokens in sequences for token in tokens.ids[tokens.supervised]]
        return [Example(sequences, {"own_id": ids[int(row.number("lost", default=0)) :], "joined": ids})]


class RepliesDM(BaseDM):
    dataset_class, collator_class = Replies, TokenCollator


REPLIES = [{"replies": ["red stone", "blue", "green river bread"]}, {"replies": ["horse"]}, {"replies": ["a b", "c"]}]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_token_values_follow_the_targets_and_other_values_stay_joined(tiny, layout):
    data = RepliesDM(tiny, REPLIES, packing=layout)
    examples = list(data.dataset("train"))
    batch = data.collator("train")(examples)
    assert batch["own_id"].tolist() == batch["target_ids"].tolist() != batch["joined"].tolist()
    assert batch["joined"].tolist() == [number for example in examples for number in example.values["joined"]]


def test_a_token_value_of_the_wrong_length_is_a_bad_row(tiny):
    with pytest.raises(PacklightError, match=r"row 1, the token value 'own_id' has \d+ numbers for \d+ targets"):
        RepliesDM(tiny, [REPLIES[0], {**REPLIES[1], "lost": 1}]).dataset("train")


def test_a_misspelt_token_value_or_split_is_named(tiny, monkeypatch):
    monkeypatch.setattr(Replies, "token_values", "own_ids")
    with pytest.raises(PacklightError, match=r"token_values names 'own_ids'.* They have: own_id, joined"):
        RepliesDM(tiny, REPLIES, cache_dir="cache").dataset("train")
    with pytest.raises(PacklightError, match="choose one of: train, val, test, predict"):
        RepliesDM(tiny, REPLIES).collator("validation")


def test_selected_sequences_alone_are_costed_batched_and_averaged(tiny):
    data = RepliesDM(tiny, REPLIES * 4, val_fraction=0, max_tokens=150)
    data.declare_needs(Needs(layout="packed", select=lambda example: [len(example.sequences) - 1], loss_term="target"))
    batches = list(data.train_dataloader())
    assert 1 < len(batches) < 12 and all(batch["input_ids"].numel() <= 150 for batch in batches)
    for batch in batches:
        expected = "".join(REPLIES[row % 3]["replies"][-1] + "<|im_end|>" for row in batch["row"])
        assert data.tokenizer.decode(batch["target_ids"]) == data.tokenizer.decode(batch["own_id"].long()) == expected
        assert batch["loss_scale"].item() == pytest.approx(1 / len(batch["target_ids"]))


@pytest.mark.parametrize(
    "needs, message",
    [
        ({"sequences": 3}, "row 1 gives an example whose number of sequences is 1"),
        ({"keys": ("own_id", "rating")}, r"lack the keys \['rating'\]"),
        ({"select": lambda example: []}, "None of the . training examples has a sequence"),
        ({"select": lambda example: [0.5]}, "must list the numbers of sequences"),
        ({"select": lambda example: [2]}, r"gave \[2\] for an example with 1 sequences"),
        ({"select": lambda example: [True]}, "must list the numbers"),
        ({"keys": "own_id"}, "is a tuple of names"),
        ({"layout": "tight"}, "choose one of: padded"),
    ],
)
def test_needs_that_cannot_be_met_get_a_message(tiny, needs, message):
    data = RepliesDM(tiny, REPLIES)
    with pytest.raises(PacklightError, match=message):
        data.declare_needs(Needs(**needs))
        data.train_dataloader()


def test_a_models_layout_does_not_pass_to_the_next_module(tiny):
    class Silent(LightningModule):
        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return None

    data = PreferenceDM(tiny, pairs(4))
    assert "shared_ids" in fit(DPO(), data).batches[0] and "shared_ids" in next(iter(data.train_dataloader()))
    (batch,) = fit(Silent(), data).batches
    assert "attention_mask" in batch and batch["reference_chosen"].isnan().all()
    data.declare_needs(Needs(layout="shared"))
    assert "shared_ids" in fit(Silent(), data).batches[0]


def test_inspect_gives_the_report_that_the_command_prints(cli, tiny):
    path = write_jsonl("a.jsonl", pairs(30))
    printed = cli("inspect", "--data=PreferenceDM", "--data.model_name", tiny, "--data.train_data", path, "--json")
    data = PreferenceDM(tiny, path)
    assert data.inspect(show=2) == json.loads(printed) and data.inspect()["splits"]["train"]["shown"] == []


class TopTwo(Replies):
    """At each target, its own id and a number that float32 would round."""

    token_values = ()
    value_columns = {"top": Column("target", "int64", (2,))}  # noqa: RUF012

    def examples(self, row):
        (example,) = super().examples(row)
        return [Example(example.sequences, {"top": [[token, 2**24 + 1] for token in example.values["own_id"]]})]


class TopTwoDM(RepliesDM):
    dataset_class = TopTwo


@pytest.mark.parametrize("select", [None, lambda example: [-1]])
def test_a_column_keeps_its_dtype_and_shape_and_follows_the_targets(tiny, select):
    data = TopTwoDM(tiny, REPLIES)
    data.declare_needs(Needs(layout="shared", select=select))
    (batch,) = data.train_dataloader()
    assert batch["top"].tolist() == [[token, 2**24 + 1] for token in batch["target_ids"].tolist()]
    with pytest.raises(PacklightError, match=r"'top' has \d+ numbers for \d+ targets of shape \(2,\)"):
        TopTwoDM(tiny, [{**REPLIES[1], "lost": 1}]).dataset("train")
