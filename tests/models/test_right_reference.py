"""A run's reference is the model that it starts from, whatever its rows bring and however its weights got there."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from transformers import AutoModelForCausalLM

from datamodules import NashPreferenceDM, PacklightError, PreferenceDM, SupervisedDM
from tasks import DPO, INPO, SFT, Backbone, RewardModel, add_reference
from tests.backbone.test_reference import LOG_2, assert_holds
from tests.distributed.processes import run
from tests.helpers import distance, fit, pairs, predict, save_tiny, trainer, validate, with_own_head
from tests.tasks_table import TASKS

LONG = [{**row, "chosen": row["chosen"] * 30, "rejected": row["rejected"] * 30} for row in pairs(6)]


@pytest.fixture(scope="module")
def other(tmp_path_factory, tokenizer):
    return save_tiny(tmp_path_factory.mktemp("other"), tokenizer, seed=1)


def stored_by(module, name, rows, **options):
    results = predict(module, PreferenceDM(name, predict_data=rows, packing="padded"), **options)
    return [row | result for row, result in zip(rows, results, strict=True)]


def test_another_models_logprobs_are_refused_used_or_ignored(tiny, other):
    rows = stored_by(DPO(), other, pairs(4))

    def data(**options):
        return PreferenceDM(tiny, rows, val_fraction=0, **options)

    with pytest.raises(PacklightError, match=r"4 of the 4 train pairs are not those of the starting model.*row \d"):
        fit(DPO(), data())
    with pytest.raises(PacklightError, match="stored_logprobs ignore"):
        add_reference(data(), Backbone(AutoModelForCausalLM.from_pretrained(tiny)))
    for module, own, name in [
        (DPO(), data(stored_logprobs="use"), other),
        (DPO(), data(stored_logprobs="ignore"), tiny),
        (DPO(reference_name=other), data(), other),
    ]:
        assert_holds(AutoModelForCausalLM.from_pretrained(name), own, fit(module, own).batches[0])
    with pytest.raises(PacklightError, match="are not those of " + other):
        fit(DPO(reference_name=other), PreferenceDM(tiny, stored_by(DPO(), tiny, pairs(4))))


@pytest.mark.parametrize(
    "stored, trained", [("32-true", "32-true"), ("bf16-mixed", "32-true"), ("32-true", "bf16-mixed")]
)
def test_a_models_own_logprobs_pass_in_any_precision(tiny, stored, trained):
    rows = stored_by(DPO(), tiny, [*LONG, *pairs(26, 1)], precision=stored)
    watch = fit(DPO(), PreferenceDM(tiny, rows), precision=trained, max_steps=1)
    assert watch.losses == pytest.approx([0.6931], abs=1e-4 if trained == "32-true" else 0.02)


def test_every_row_is_checked(tiny):
    rows = stored_by(DPO(), tiny, [*pairs(20), LONG[0], *pairs(20, 1)])
    with pytest.raises(PacklightError, match=r"of 1 of the 41 .*row 20 .*which this run's max_length cuts"):
        fit(DPO(), PreferenceDM(tiny, rows, val_fraction=0, max_length=200))
    rows[7]["rejected_logprob"] -= 0.1
    with pytest.raises(PacklightError, match=r"of 1 of the 41 .*row 7 .* for its rejected reply"):
        fit(DPO(), PreferenceDM(tiny, rows, val_fraction=0))


def test_logprobs_of_a_barely_trained_policy_never_become_the_reference(tiny):
    """They differ by less than bf16 would explain, so they pass, and the model's own are what the run uses."""
    fit(trained := DPO(lr=1e-6), PreferenceDM(tiny, LONG))
    data = PreferenceDM(tiny, stored_by(trained, tiny, LONG))
    assert fit(DPO(), data).losses == [pytest.approx(np.log(2), abs=1e-5)]


def test_columns_of_trl_and_of_inpo_train(tiny, other):
    rows = [{**row, "ref_chosen_logps": -3.0, "ref_rejected_logps": -50.0} for row in pairs(4)]
    assert fit(DPO(), PreferenceDM(tiny, rows)).losses == [LOG_2]
    columns = {"chosen_logprob": "ref_chosen_logps", "rejected_logprob": "ref_rejected_logps"}
    (batch,) = fit(DPO(), PreferenceDM(tiny, rows, columns=columns, stored_logprobs="use")).batches
    assert set(batch["reference_rejected"].tolist()) == {-50}
    rows = [
        {**row, "ref_chosen_logprob": -3.0, "ref_rejected_logprob": -50.0} for row in stored_by(DPO(), tiny, pairs(4))
    ]
    with pytest.raises(PacklightError, match="stored reference log-probs"):
        fit(INPO(), NashPreferenceDM(tiny, rows))
    assert fit(INPO(), NashPreferenceDM(tiny, rows, stored_logprobs="use")).losses


@pytest.mark.parametrize("task", ["dpo", "inpo", "kto", "grpo"])
def test_weights_that_are_loaded_before_fit_are_the_reference(tiny, other, task):
    data_class, model_class, make = TASKS[task]
    named, loaded = model_class(other, lr=1e-3), model_class(tiny, lr=1e-3)
    named.configure_model()
    loaded.load_state_dict(named.state_dict())
    expected, got = (fit(module, data_class(tiny, make()[:16], val_fraction=0)) for module in (named, loaded))
    assert got.losses == pytest.approx(expected.losses, rel=1e-5) and distance(got.gradients, expected.gradients) < 1e-5


def test_a_reference_that_was_only_in_memory_stays_with_the_run_and_is_never_replaced(tiny, other):
    def data():
        return PreferenceDM(tiny, pairs(8), pairs(3, 1), batch_size=4, cache_dir="cache")

    module, source = DPO(tiny, lr=1e-3), DPO(other)
    source.configure_model()
    module.load_state_dict(source.state_dict())
    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(module, data(), [saver], enable_checkpointing=True)
    loss = validate(module, data())["loss"]
    shutil.rmtree("cache")
    assert fit(DPO(lr=1e-3), data(), ckpt_path="run/step=1.ckpt").losses == pytest.approx(whole.losses[1:], abs=1e-6)
    restored = DPO.load_from_checkpoint("run/step=2.ckpt")
    assert validate(restored, data())["loss"] == pytest.approx(loss, abs=1e-6)
    assert validate(restored, data(), precision="bf16-mixed")["loss"] == pytest.approx(loss, abs=0.02)
    with pytest.raises(PacklightError, match=r"existed only in memory.*reference_name"):
        validate(restored, PreferenceDM(tiny, val_data=pairs(2, 5)))


def test_cached_logprobs_are_found_in_the_folder_of_other_code(tiny, other):
    """Earlier releases kept them beside the examples, with no checksum, in a folder named for their source code."""

    def data():
        return PreferenceDM(tiny, pairs(4), pairs(3, 1), cache_dir="cache")

    module, source = DPO(tiny, lr=1e-3), DPO(other)
    source.configure_model()
    module.load_state_dict(source.state_dict())
    fit(module, data())
    module.trainer.save_checkpoint("a.ckpt")
    torch.save({k: v for k, v in torch.load("a.ckpt").items() if k != "packlight_reference"}, "a.ckpt")
    found = {file.name: np.load(file) for file in Path("cache").glob("*/logprobs-*.npy")}
    shutil.rmtree("cache")
    Path("cache/earlier").mkdir(parents=True)
    for name, logprobs in found.items():
        np.save(f"cache/earlier/{name}", logprobs)
    assert validate(DPO.load_from_checkpoint("a.ckpt"), data()) == validate(module, data())


def test_adapters_on_files_that_have_changed_are_refused(tokenizer):
    name = save_tiny("model", tokenizer)
    fit(module := DPO(lora_rank=2), PreferenceDM(name, pairs(2)))
    module.trainer.save_checkpoint("a.ckpt")
    save_tiny("model", tokenizer, seed=1)
    with pytest.raises(PacklightError, match="trained on other weights"):
        trainer().predict(DPO(lora_rank=2), PreferenceDM(name, predict_data=pairs(2)), ckpt_path="a.ckpt")


def test_the_main_process_of_ddp_spawn_keeps_the_runs_reference(tiny):
    Path("spawned.py").write_text(f"""
from datamodules import PreferenceDM
from tasks import DPO
from tests.helpers import pairs, trainer, validate

module = DPO({tiny!r}, lr=1e-3)
trainer(devices=2, strategy="ddp_fork").fit(module, PreferenceDM({tiny!r}, pairs(8), batch_size=2))
print("margin", validate(module, PreferenceDM({tiny!r}, val_data=pairs(4, 1)))["margin"])
""")
    fit(module := DPO(lr=1e-3), PreferenceDM(tiny, pairs(8), batch_size=4))
    expected = validate(module, PreferenceDM(tiny, val_data=pairs(4, 1)))["margin"]
    assert float(run("spawned.py").rpartition("margin")[2].split()[0]) == pytest.approx(expected, rel=1e-2) != 0


@pytest.mark.parametrize("way", ["tuner", "validation"])
def test_a_checkpoint_that_has_no_reference_does_not_settle_one(tiny, way):
    data, module = PreferenceDM(tiny, pairs(8), pairs(2, 1), batch_size=4), DPO(tiny, lr=1e-3)
    if way == "tuner":
        Tuner(trainer()).lr_find(with_own_head(module), datamodule=data, num_training=2, update_attr=False)
    else:
        fit(earlier := SFT(lr=1e-2), SupervisedDM(tiny, [{"prompt": "Q", "completion": "A"}]))
        earlier.trainer.save_checkpoint("sft.ckpt")
        trainer().validate(module, data, ckpt_path="sft.ckpt", verbose=False)
    assert fit(module, data).losses[0] == pytest.approx(LOG_2, abs=1e-5)


def test_frozen_weights_from_a_checkpoint_are_saved_again(tiny):
    module = RewardModel(tiny, lora_rank=4)
    module.configure_model()
    name, norm = next((name, weight) for name, weight in module.named_parameters() if "norm" in name)
    norm.data *= 1.3
    fit(module, PreferenceDM(tiny, pairs(2)))
    module.trainer.save_checkpoint("first.ckpt")
    for later in (RewardModel(lora_rank=4, init_from="first.ckpt"), RewardModel.load_from_checkpoint("first.ckpt")):
        validate(later, PreferenceDM(tiny, val_data=pairs(2)))
        later.trainer.save_checkpoint("again.ckpt")
        assert torch.load("again.ckpt")["state_dict"][name].equal(norm)
