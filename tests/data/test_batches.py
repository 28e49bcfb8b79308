import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from transformers import AutoModelForCausalLM

from datamodules import CriticDM, PreferenceDM, PretokenizedDM
from packlight import layouts
from tests.helpers import LAYOUTS, SMOL, examples, pairs, shared, stock_logprobs

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8)


@given(SEQUENCES, st.sampled_from(["right", "left", "packed", "shared"]), st.integers(1, 8))
def test_a_layout_gives_back_every_sequence_at_its_true_positions(sequences, kind, multiple):
    arrays = [np.array(ids, np.int32) * 151_643 for ids in sequences]
    arranged = layouts.arrange(arrays, kind if kind in layouts.FLAT_LAYOUTS else "padded", 0, multiple, kind == "left")
    ids = arranged.inputs["shared_ids" if kind == "shared" else "input_ids"]
    assert ids.flatten()[arranged.slots].tolist() == np.concatenate(arrays).tolist()
    assert arranged.inputs["position_ids"].flatten()[arranged.slots].tolist() == [
        i for s in sequences for i in range(len(s))
    ]
    assert ids.shape == arranged.shape and ids.shape[1] % multiple == 0
    if kind == "shared":
        prefixes = {tuple(s[: i + 1]) for s in sequences for i in range(len(s))}
        assert len(set(arranged.slots)) == len(prefixes) > ids.shape[1] - multiple


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_is_what_stock_models_take(tiny, side):
    found, data = examples(
        PreferenceDM, pairs(3), model_name=tiny, padding_side=side, max_length=99, pad_to_max_length=True
    )
    (batch,) = data.train_dataloader()
    sequences = [found[row].sequences[side] for side in (0, 1) for row in batch["row"]]
    assert batch["input_ids"].shape == (6, 99) and data.tokenizer.pad_token_id == data.tokenizer.eos_token_id
    for ids, mask, labels, tokens in zip(
        batch["input_ids"], batch["attention_mask"], batch["labels"], sequences, strict=True
    ):
        assert ids[mask.bool()].tolist() == tokens.ids.tolist() and mask[0 if side == "right" else -1]
        assert labels[mask.bool()].tolist() == np.where(tokens.supervised, tokens.ids, -100).tolist()
        assert labels[labels != -100][-1] == data.tokenizer.eos_token_id and (labels[~mask.bool()] == -100).all()
    assert data.dataset("train").source_row(int(batch["row"][0])).text("prompt") == pairs(3)[batch["row"][0]]["prompt"]


def test_a_stock_model_is_right_on_a_packed_batch_and_fails_on_a_shared_one(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    found, data = examples(PreferenceDM, pairs(3), model_name=tiny, packing="packed", pad_to_multiple_of=64)
    expected = -torch.cat([stock_logprobs(model, tokens) for e in found for tokens in e.sequences]).mean()
    assert model(**next(iter(data.train_dataloader()))).loss.item() == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(ValueError, match="input_ids"):
        model(**next(iter(PreferenceDM(tiny, pairs(3), packing="shared").train_dataloader())))


def test_a_users_own_module_trains_with_a_default_trainer(tiny):
    losses = []

    class Mine(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(tiny).train()

        def training_step(self, batch):
            loss = self.model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    Trainer(max_epochs=2).fit(Mine(), PreferenceDM(tiny))
    assert len(losses) == 12 and losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("options", [{}, {"max_tokens": 500, "pad_to_multiple_of": 8}, {"group_prompts": True}])
def test_inspect_counts_the_slots_that_loaders_really_send(tiny, options):
    report = PreferenceDM(tiny, pairs(60), **options).inspect()["splits"]
    for layout in LAYOUTS:
        data = PreferenceDM(tiny, pairs(60), packing=layout, **options)
        for split, loader in (("train", data.train_dataloader()), ("val", data.val_dataloader())):
            sizes = [batch["position_ids"].numel() for batch in loader]
            assert report[split]["computed_tokens"][layout] == sum(sizes)
            assert max(sizes) <= options.get("max_tokens", np.inf)


def test_a_plain_loop_gets_a_new_order_in_each_epoch(tiny):
    rows = [{"ids": [5, 6, 7 + i], "prompt_ids": [5]} for i in range(8)]
    loaders = [PretokenizedDM(tiny, rows, packing="padded", batch_size=1).train_dataloader() for _ in range(2)]
    orders = [[[int(batch["row"]) for batch in loader] for _ in range(2)] for loader in loaders]
    assert orders[0] == orders[1] and orders[0][0] != orders[0][1]


def test_sharing_on_real_data():
    data = PreferenceDM(SMOL, shared("data/preference/hh_helpful.jsonl"), val_fraction=0)
    train = data.inspect()["splits"]["train"]
    assert (train["rows"], train["examples"], train["dropped"]) == (1137, 1124, {"identical_replies": 13})
    assert train["computed_tokens"]["padded"] >= 2.6 * train["computed_tokens"]["shared"]

    path = shared("data/critic/prm800k_steps.jsonl")
    for split in CriticDM(SMOL, path, path, overlap="allow", group_prompts=True).inspect()["splits"].values():
        assert split["computed_tokens"]["packed"] >= 5 * split["computed_tokens"]["shared"]
