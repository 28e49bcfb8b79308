"""Runs of 0.2.0 and 0.3.0 on each route and with each kind of plan, and what else those releases stored.

Each run was stopped after its second step. Beside it are its rows, its `predictions.jsonl` for `predict.jsonl`, the
numbers of the rows that it validated on in `held_out.json`, and the metrics of the `whole` run. The released code made
them all, from the models in `0.2.0/stored`, and they are never made again.
"""

import json
import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

import datamodules
from datamodules import PreferenceDM
from datamodules.resume import legacy_holdout
from datamodules.resume.run_record import RunRecord
from tasks import DPO, RewardModel
from tests.helpers import fit, metric, predict, read_jsonl, write_jsonl

RELEASES = Path(__file__).parent
OF_BOTH = (
    "tokenwise tokenwise_max_tokens lfm2 lfm2_shared_max_tokens qwen3_5 encoder bucketed group_prompts "
    "max_tokens_shared max_tokens_bucketed weighted_mix"
)
OF_THE_SECOND = "lfm2_shared lfm2_max_tokens lfm2_packed_max_tokens qwen3_5_grouped_max_tokens max_tokens_packed"
OF_THE_THIRD = (
    "holdout folds holdout_by_column token_share_mix lora prepared no_stop_token last_turn critic_template think_tags"
)
RUNS = [
    *(f"0.2.0/{name}" for name in f"{OF_BOTH} {OF_THE_SECOND}".split()),
    *(f"0.3.0/{name}" for name in f"{OF_BOTH} {OF_THE_THIRD}".split()),
]
LAST = "--ckpt_path=run/last.ckpt"


def unpack(run):
    release, name = run.split("/")
    for models in ("model", "models"):
        shutil.copytree(RELEASES / "0.2.0/stored" / models, models)
    shutil.copytree(RELEASES / release / "stored" / name, ".", dirs_exist_ok=True)


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, 1e-5, 1e-3) if isinstance(value, float) else value


def assert_predicts(cli, *flags, stored="predictions.jsonl"):
    cli("predict", *flags, "--data.predict_data=predict.jsonl", "--output=again.jsonl")
    assert read_jsonl("again.jsonl") == approximately(read_jsonl(stored))


def is_dropped_today(row):
    return row.get("completion") == "" or any("action" in turn for turn in row.get("messages", ()))


def assert_validates_on_its_rows(cli):
    """Those that are dropped today are left out."""
    cli("validate", LAST, "--output=validated.jsonl")
    rows = read_jsonl("rows.jsonl") if Path("rows.jsonl").exists() else []  # A prepared folder has no sources.
    held = json.loads(Path("held_out.json").read_text())
    kept = [number for number in held if not (number < len(rows) and is_dropped_today(rows[number]))]
    assert [line["row"] for line in read_jsonl("validated.jsonl")] == kept != []


def assert_whole_curve():
    assert len(metric("whole", "train/loss")) > 2
    for name in ("train/loss", "train/examples"):
        assert metric("run", name) == pytest.approx(metric("whole", name), abs=1e-4)
    assert metric("run", "val/loss")[-1] == pytest.approx(metric("whole", "val/loss")[-1], abs=1e-4)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("run", RUNS)
def test_a_run_predicts_exports_and_keeps_its_curve_and_its_held_out_rows(cli, run):
    unpack(run)
    assert_predicts(cli, LAST)
    cli("export", LAST, "--output=exported")
    assert Path("exported/model.safetensors").exists()
    cli("fit", LAST)
    assert_whole_curve()
    assert_validates_on_its_rows(cli)


@pytest.mark.parametrize(
    "run", ["0.2.0/blank_completions", "0.3.0/blank_completions", "0.3.0/dropped_as_overlap", "0.3.0/tool_turns"]
)
@pytest.mark.sampled(2)
def test_a_run_whose_examples_have_changed_resumes_and_keeps_its_held_out_rows(cli, run):
    """A quarter of the completions are blank; sound rows were dropped for sharing an instruction with `val_data`; tool
    results are out of order, and some empty turns have their call under unknown keys."""
    unpack(run)
    assert_validates_on_its_rows(cli)
    with pytest.warns(UserWarning, match="begins this epoch anew"):
        cli("fit", LAST, "--trainer.max_steps=3")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*begins this epoch anew")
        cli("fit", LAST)
    assert torch.load("run/last.ckpt")["global_step"] == len(metric("run", "train/loss")) > 3
    assert_validates_on_its_rows(cli)
    assert "seen_in_training" not in Path("validated.jsonl").read_text()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "name", [run[6:] for run in RUNS if run.startswith(("0.2.0/lfm2", "0.2.0/qwen", "0.2.0/max_tokens_packed"))]
)
def test_a_run_keeps_the_plan_of_the_second_release_in_python_and_when_it_is_resumed_again(name):
    """That release padded the flat batches of a hybrid again, and planned them so. Those of a Llama it did not."""
    unpack(f"0.2.0/{name}")
    stored, curve = torch.load("run/last.ckpt")["packlight"], metric("whole", "train/loss")
    for path, step in (("run/last.ckpt", 2), ("again/step=3.ckpt", 3)):
        module, data = DPO(**stored["model"]["init_args"]), PreferenceDM(**stored["data"]["init_args"])
        saver = ModelCheckpoint("again", "{step}", every_n_train_steps=3, save_top_k=-1)
        options = {"max_epochs": int(metric("whole", "epoch")[-1]) + 1, "gradient_clip_val": 1.0}
        watch = fit(module, data, [saver], path, enable_checkpointing=True, **options)
        assert watch.losses == pytest.approx(curve[step:], abs=1e-4)
        assert all("paths" in batch for batch in watch.batches)


def test_a_hybrids_run_of_the_second_release_resumes_with_its_config_too(cli):
    unpack("0.2.0/lfm2")
    cli("fit", "--config=run/config.yaml", LAST, "--trainer.max_steps=-1")
    assert_whole_curve()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name, batch", [("lfm2", "batch_size=2"), ("lfm2_shared_max_tokens", "max_tokens=800")])
def test_a_hybrids_run_of_the_second_release_is_refused_for_a_users_change(cli, name, batch):
    unpack(f"0.2.0/{name}")
    assert "the seed was 0" in cli("fit", LAST, "--data.seed=1", fails=True)
    assert "the global batch" in cli("fit", LAST, f"--data.{batch}", "--trainer.accumulate_grad_batches=1", fails=True)
    assert "the order of examples" in cli("fit", LAST, "--data.packing=packed", fails=True)
    write_jsonl("rows.jsonl", [row | {"chosen": "yes"} for row in read_jsonl("rows.jsonl")])
    assert "the training data changed" in cli("fit", LAST, fails=True)


@pytest.mark.parametrize(
    "name, folder",
    [("lora", "export"), ("lora", "adapter"), ("no_stop_token", "export"), ("critic_template", "export")],
)
def test_an_export_of_the_third_release_scores_as_it_did_and_as_its_checkpoint(cli, name, folder):
    unpack(f"0.3.0/{name}")
    assert_predicts(cli, f"--data.model_name={folder}", stored=f"{folder}.jsonl")
    assert read_jsonl("again.jsonl") == approximately(read_jsonl("predictions.jsonl"))


def test_removed_options_live_on_in_a_runs_later_checkpoints_and_exports_and_in_python(cli):
    unpack("0.3.0/no_stop_token")
    rewards = [line["chosen_reward"] for line in read_jsonl("predictions.jsonl")]
    stored = torch.load("run/last.ckpt")["packlight"]["data"]["init_args"]
    module = RewardModel.load_from_checkpoint("run/last.ckpt")
    for data in (
        PreferenceDM.load_from_checkpoint("run/last.ckpt", predict_data="predict.jsonl"),
        PreferenceDM(
            predict_data="predict.jsonl", **{k: stored[k] for k in ("model_name", "chat_template", "overlong")}
        ),
    ):
        assert [line["chosen_reward"] for line in predict(module, data)] == approximately(rewards)
    cli("fit", "--config=run/config.yaml", LAST, "--trainer.max_steps=3", "--model.lr=0")
    cli("export", LAST, "--output=later")
    for flag in (LAST, "--data.model_name=later"):
        assert_predicts(cli, flag)
    assert "add_stop_token" in cli("predict", LAST, "--data.add_stop_token=false", fails=True)


@pytest.mark.parametrize("name", ["no_stop_token", "last_turn", "critic_template"])
def test_a_config_with_removed_options_starts_a_run_under_todays_rules(cli, log, name):
    unpack(f"0.3.0/{name}")
    cli("fit", "--config=run/config.yaml", "--trainer.default_root_dir=anew", "--trainer.max_steps=1")
    assert (
        "no longer apply: add_stop_token" in log.text and not torch.load("anew/last.ckpt")["packlight"]["conventions"]
    )


def test_an_export_validates_on_the_rows_that_its_run_of_the_third_release_held_out(cli):
    unpack("0.3.0/holdout")
    fraction = torch.load("run/last.ckpt")["packlight"]["data"]["init_args"]["val_fraction"]
    cli("fit", LAST, "--trainer.max_steps=3")
    cli("export", LAST, "--output=later")
    data = ["--data.model_name=later", "--data.train_data=rows.jsonl", f"--data.val_fraction={fraction}"]
    cli("validate", *data, "--output=validated.jsonl")
    assert [line["row"] for line in read_jsonl("validated.jsonl")] == json.loads(Path("held_out.json").read_text())


def test_rows_that_a_run_dropped_for_its_test_data_do_not_join_its_held_out_rows():
    """The run is made to look as if it had dropped a conversation for its `test_data`, beside an `exclude` file."""
    unpack("0.3.0/holdout")
    record, held = RunRecord.read(torch.load("run/last.ckpt")), json.loads(Path("held_out.json").read_text())
    options = record.data.arguments_for(cls := getattr(datamodules, record.data.class_path.rpartition(".")[2]))
    tested = next(row for number, row in enumerate(read_jsonl("rows.jsonl")) if number not in held)
    data = cls(**options | {"test_data": [tested], "exclude": [{"prompt": "Nothing like it"}]})
    openings = data.prepared_splits.other_keys(data.prepared_splits["test"], legacy_holdout.openings_of)[0]
    known = np.frombuffer(record.trained_conversations, "<u8")
    rest = known[~np.isin(known, openings & ~np.uint64(3))]
    assert len(rest) < len(known)
    data.follow_run(replace(record, trained_conversations=rest.tobytes()))
    assert data.prepared_splits["val"].row_numbers.tolist() == held


def test_ones_own_module_keeps_the_defaults_and_the_rows_of_the_second_release_in_its_later_checkpoints():
    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * len(batch["row"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def data():
        given = ("model_name", "train_data", "val_fraction", "batch_size", "seed")
        return PreferenceDM(**{name: options[name] for name in given}, packing="shared")

    unpack("0.2.0/holdout")
    stored = torch.load("run/last.ckpt")
    options, own = stored.pop("packlight")["data"]["init_args"], Own()
    stored |= {"state_dict": own.state_dict(), "optimizer_states": [own.configure_optimizers().state_dict()]}
    torch.save(stored | {"lr_schedulers": [], "callbacks": {}}, "2.ckpt")
    held = []
    for step in (2, 3):
        fit(own := Own(), resumed := data(), ckpt_path=f"{step}.ckpt", max_steps=step + 1)
        own.trainer.save_checkpoint(f"{step + 1}.ckpt")
        held.append(resumed.prepared_splits["val"].row_numbers.tolist())
    assert held[0] == held[1] != data().prepared_splits["val"].row_numbers.tolist() and own.global_step == 4


def test_a_run_of_the_third_release_knows_its_training_rows_and_is_refused_on_others(cli):
    unpack("0.3.0/holdout")
    cli("test", LAST, "--data.test_data=rows.jsonl", "--output=tested.jsonl")
    unseen = [line["row"] for line in read_jsonl("tested.jsonl") if not line.get("seen_in_training")]
    assert unseen == json.loads(Path("held_out.json").read_text())
    write_jsonl("rows.jsonl", read_jsonl("rows.jsonl")[1:])
    assert "the training data changed" in cli("fit", LAST, fails=True)


def test_a_prepared_folder_of_the_third_release_has_its_test_split_and_trains_a_new_run(cli):
    unpack("0.3.0/prepared")
    cli("test", LAST, "--output=again.jsonl")
    assert read_jsonl("again.jsonl") == approximately(read_jsonl("tested.jsonl"))
    cli("fit", "--config=run/config.yaml", "--trainer.max_steps=-1", "--overwrite=true")
    assert_whole_curve()
    assert_validates_on_its_rows(cli)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_pickled_model_of_the_third_release_gives_its_logits_and_still_shares(log, family):
    folder = RELEASES / "0.3.0/stored/pickled"
    model, stored = pickle.loads((folder / f"{family}.pkl").read_bytes()), torch.load(folder / "logits.pt")
    ids = stored["input_ids"]
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    torch.testing.assert_close(logits[:, -4:], stored[family], atol=1e-4, rtol=1e-4)
    assert "computes each shared prefix once" in log.text
