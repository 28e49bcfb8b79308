"""The reference pass: `add_reference` in a user's program, and the fixed models of DPO and INPO."""

import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from datamodules import GSM8KDM, CriticDM, NashPreferenceDM, PacklightError, PreferenceDM, SupervisedDM
from tasks import DPO, INPO, Backbone, add_reference
from tasks.reference.logprobs import ReferencePass
from tests.helpers import (
    LAYOUTS,
    TEMPLATES,
    Watch,
    assistant,
    distance,
    fit,
    pairs,
    perturb,
    sample,
    sequences_of,
    stock_logprobs,
    trainer,
    user,
    write_jsonl,
)

LOG_2 = pytest.approx(0.69315, abs=1e-4)


def assert_holds(model, data, batch, key="reference_logprobs", split="train"):
    expected = [stock_logprobs(model, tokens).sum().item() for tokens in sequences_of(data, batch, split)]
    assert batch[key].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny)


@pytest.fixture
def passes(monkeypatch):
    """The splits over which a model has really been run."""
    found, run = [], ReferencePass._run_pass

    def recording(reference, selection, *rest):
        found.append(selection.split.name)
        return run(reference, selection, *rest)

    monkeypatch.setattr(ReferencePass, "_run_pass", recording)
    return found


@pytest.mark.parametrize("layout", ["auto", *LAYOUTS])
def test_every_labelled_split_carries_stock_logprobs(tiny, model, layout):
    data = PreferenceDM(tiny, pairs(12), None, pairs(3), pairs(2), val_fraction=0.25, packing=layout, cache_dir="c")
    collate = data.collator("train")
    add_reference(data, Backbone(model))
    batches = {split: next(iter(getattr(data, f"{split}_dataloader")())) for split in ("val", "test", "predict")}
    batches["train"] = pickle.loads(pickle.dumps(collate))([data.dataset("train")[index] for index in (4, 0, -1)])
    assert "reference_logprobs" not in batches.pop("predict")
    for split, batch in batches.items():
        assert_holds(model, data, batch, split=split)
        assert torch.equal(
            batch["reference_logprobs"], torch.cat([batch["reference_chosen"], batch["reference_rejected"]])
        )
    assert ("attention_mask" in batch) == (layout in ("auto", "padded", "bucketed"))


def test_examples_may_have_any_number_of_sequences_and_prompts_are_left_out(tiny, model):
    turns = [turn for i in range(3) for turn in (user(f"Q{i}"), assistant(f"A{i}", reasoning_content=f"R{i}"))]
    rows = [{"messages": turns[:length]} for length in (4, 2, 6)]
    data = SupervisedDM(tiny, rows, chat_template=str(TEMPLATES / "qwen3.jinja"), packing="shared")
    add_reference(data, Backbone(model))
    (batch,) = data.train_dataloader()
    assert len(batch["last_index"]) == 6 and "reference_chosen" not in batch
    assert_holds(model, data, batch)

    data = GSM8KDM(tiny, sample("gsm8k")[:2], test_data=sample("gsm8k")[:2], overlap="allow")
    add_reference(data, Backbone(model))
    assert ["reference_logprobs" in next(iter(own)) for own in (data.train_dataloader(), data.test_dataloader())] == [
        1,
        0,
    ]


def test_the_cache_is_keyed_by_what_the_model_would_compute(tiny, model, passes):
    def is_miss(model):
        passes.clear()
        data = PreferenceDM(tiny, pairs(3), cache_dir="cache")
        add_reference(data, Backbone(model))
        if not torch.is_autocast_enabled("cpu"):
            assert_holds(model, data, next(iter(data.train_dataloader())))
        return bool(passes)

    assert is_miss(model) and not is_miss(AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny, "copy")))
    with torch.autocast("cpu", torch.bfloat16):
        assert is_miss(model)
    assert is_miss(AutoModelForCausalLM.from_pretrained(tiny, rms_norm_eps=0.1))
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1
    assert is_miss(model) and not is_miss(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    assert is_miss(adapted)
    with adapted.disable_adapter():
        assert is_miss(adapted)
    for file in Path("cache").glob("*/logprobs-*"):
        file.write_bytes(file.read_bytes()[:-5])
    assert is_miss(adapted)


def test_the_pass_has_no_dropout_and_leaves_the_model_training(tiny):
    model, data = (
        AutoModelForCausalLM.from_pretrained(tiny, attention_dropout=0.5).train(),
        PreferenceDM(tiny, pairs(3)),
    )
    add_reference(data, Backbone(model))
    assert all(module.training for module in model.modules())
    assert_holds(model.eval(), data, next(iter(data.train_dataloader())))


def test_what_cannot_have_a_reference_gets_a_clear_error(tiny, encoder, model):
    cases = [
        (PreferenceDM(encoder, pairs(2)), AutoModelForMaskedLM.from_pretrained(encoder), "no log-probs"),
        (PreferenceDM(encoder, pairs(2)), model, "more tokens than the 2000 embeddings"),
        (PreferenceDM(tiny, predict_data=pairs(2)), model, "needs train, val or test data"),
        (CriticDM(tiny), model, "TokenCollator"),
        (pairs(2), model, "DataModule is needed"),
    ]
    for data, own, message in cases:
        with pytest.raises(PacklightError, match=message):
            add_reference(data, Backbone(own))


class Reader(LightningModule):
    def validation_step(self, batch):
        self.batch = batch


def test_added_logprobs_last_through_runs_until_the_data_changes(tiny, model):
    perturb(model)
    data, reader = PreferenceDM(tiny, pairs(4), write_jsonl("val.jsonl", pairs(2))), Reader()
    add_reference(data, Backbone(model))
    with pytest.raises(PacklightError, match="DPO computes its own reference"):
        fit(DPO(), data)
    same = DPO(tiny)
    same.configure_model()
    same.backbone.model.load_state_dict(model.state_dict())
    assert fit(same, data).losses == [LOG_2]
    trainer().validate(reader, data, verbose=False)
    assert_holds(model, data, reader.batch, split="val")
    write_jsonl("val.jsonl", pairs(3))
    with pytest.warns(UserWarning, match="Call add_reference again"):
        trainer().validate(reader, data, verbose=False)
    assert "reference_logprobs" not in reader.batch


def test_loader_workers_see_the_reference_of_a_sanity_check_and_of_a_test(tiny):
    module, data = DPO(), PreferenceDM(tiny, pairs(4), pairs(2), pairs(3), num_workers=1)
    assert trainer().test(module, data, verbose=False)[0]["test/loss"] == LOG_2
    assert fit(module, data, num_sanity_val_steps=1).losses == [LOG_2]


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true"])
def test_a_trained_module_finds_its_reference_for_new_data(tiny, precision):
    module = DPO(tiny, lr=0)
    fit(module, PreferenceDM(tiny, pairs(2)), precision=precision)
    (metrics,) = trainer(precision=precision).test(module, PreferenceDM(tiny, test_data=pairs(2, 1), cache_dir="c"))
    assert metrics["test/loss"] == LOG_2


def test_loaders_that_a_program_borrows_from_another_split_have_their_reference(tiny):
    class Crossed(PreferenceDM):
        def test_dataloader(self):
            return self.train_dataloader()

    class Scoring(Callback):
        def on_fit_start(self, trainer, module):
            trainer.datamodule.setup("test")

        def on_train_epoch_end(self, trainer, module):
            self.losses = [module.outcome(batch).losses.mean().item() for batch in trainer.datamodule.test_dataloader()]

    assert trainer().test(DPO(), Crossed(tiny, pairs(3), test_data=pairs(1)), verbose=False)[0]["test/loss"] == LOG_2
    scoring = Scoring()
    watch = fit(DPO(lr=0), PreferenceDM(tiny, pairs(3), test_data=pairs(2, 1)), [scoring])
    assert scoring.losses == [LOG_2] and "shared_ids" in watch.batches[0]
    assert fit(DPO(), PreferenceDM(tiny, pairs(3), test_data="not yet written.jsonl")).losses == [LOG_2]


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_the_learning_rate_finder_has_a_reference_and_leaves_the_run_as_it_was(tiny, schedule):
    module, data, run = DPO(schedule=schedule), PreferenceDM(tiny, pairs(32)), trainer(callbacks=[watch := Watch()])
    finder = Tuner(run).lr_find(module, datamodule=data, num_training=3, max_lr=1e-6, update_attr=False)
    assert finder.results["loss"] and all(0 < loss < 0.7 for loss in finder.results["loss"])  # They are smoothed.
    run.fit(module, data)
    assert watch.losses[0] == pytest.approx(0.6931, abs=1e-4) and run.global_step >= 1


def test_making_a_loader_runs_no_model(tiny, monkeypatch):
    calls, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: calls.append(1) or embed(self, ids))

    class Watched(PreferenceDM):
        def train_dataloader(self):
            before, loader = len(calls), super().train_dataloader()
            assert len(calls) == before
            return loader

    (batch,) = fit(DPO(), Watched(tiny, pairs(4), cache_dir="cache")).batches
    assert calls and "shared_ids" in batch and batch["reference_chosen"].isfinite().all()


def test_weights_that_were_changed_in_memory_are_not_cached_as_the_named_model(tiny, passes):
    def first_loss(module):
        return fit(module, PreferenceDM(tiny, pairs(4), cache_dir="cache")).losses[0]

    changed = DPO(tiny)
    changed.configure_model()
    perturb(changed, 0.1)
    assert [first_loss(module) for module in (changed, DPO(), DPO(lora_rank=2))] == [LOG_2] * 3
    assert len(passes) == 2


def test_adapters_on_a_base_that_was_changed_in_memory_are_stored_with_the_change(tiny):
    module, fitting = DPO(tiny, lora_rank=2), trainer()
    module.configure_model()
    module.backbone.model.model.norm.weight.data += 1
    fitting.fit(module, PreferenceDM(tiny, pairs(2)))
    fitting.save_checkpoint("a.ckpt")
    assert [name for name in torch.load("a.ckpt")["state_dict"] if "lora" not in name] == [
        "backbone.model.model.norm.weight"
    ]
    assert distance(DPO.load_from_checkpoint("a.ckpt", weights_only=True).state_dict(), module.state_dict()) == 0


def test_a_second_fit_keeps_the_reference_and_starts_a_new_round_of_inpo(tiny, model):
    def data():
        return NashPreferenceDM(tiny, pairs(8), pairs(2), pairs(3), overlap="allow", batch_size=4, cache_dir="cache")

    module, rounds = INPO(lr=1e-2, eta=0.1), data()
    fit(module, rounds)
    previous = AutoModelForCausalLM.from_pretrained(tiny)
    previous.load_state_dict(module.backbone.model.state_dict())
    saver = ModelCheckpoint("second", "{step}", every_n_train_steps=1, save_top_k=-1)
    for batch in fit(module, rounds, [saver], enable_checkpointing=True).batches:
        assert_holds(model, rounds, batch)
        assert_holds(previous, rounds, batch, "previous_logprobs")
        assert torch.equal(batch["previous_chosen"], batch["previous_logprobs"][:4])
    assert trainer().test(module, rounds, verbose=False)[0]["test/examples"] == 3
    with pytest.raises(PacklightError, match="existed only in memory"):
        trainer().test(module, NashPreferenceDM(tiny, test_data=pairs(2, seed=5)), verbose=False)

    shutil.rmtree("cache")
    resumed = INPO(lr=1e-2, eta=0.1)
    fit(resumed, data(), ckpt_path="second/step=1.ckpt")
    assert distance(resumed.state_dict(), module.state_dict()) < 1e-6
