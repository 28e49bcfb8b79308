"""What a run tells of itself: its figures of progress, its loggers, its first screen and its report."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import PreferenceDM
from tasks import DPO
from tests.distributed.processes import TRAIN, run
from tests.evaluation.test_compare import Page
from tests.helpers import fit, flat, metric, pair_flags, pairs, sequences_of, write_jsonl

RUN = ["--trainer.default_root_dir=run"]


@pytest.mark.parametrize("packing", ["shared", "padded"])
def test_the_norm_the_speed_and_the_token_ratio_are_those_of_the_step(shallow, packing, monkeypatch):
    class Clock(Callback):
        now = 100.0

        def on_before_backward(self, *args):
            self.now += 0.25

    clock, data = Clock(), PreferenceDM(shallow, pairs(8), batch_size=4, packing=packing, val_fraction=0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    watch = fit(module := DPO(), data, [clock], accumulate_grad_batches=2)
    lengths = [[len(tokens.ids) for tokens in sequences_of(data, batch)] for batch in watch.batches]
    padded, slots = sum(len(own) * max(own) for own in lengths), sum(b["position_ids"].numel() for b in watch.batches)
    logged = {name: float(value) for name, value in module.trainer.callback_metrics.items()}
    assert logged["train/grad_norm"] == pytest.approx(float(flat(watch.gradients).norm()), rel=1e-5)
    assert logged["train/tokens_per_second"] == pytest.approx(sum(map(sum, lengths)) / 0.5)
    assert logged["train/token_ratio"] == pytest.approx(padded / slots) and (padded == slots) == (packing == "padded")


def test_tensorboard_by_name_and_in_a_config(cli, shallow):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    Path("board.yaml").write_text("trainer: {logger: [TensorBoard]}")
    cli("fit", *pair_flags(shallow, 24), "--trainer.logger=tensorboard", *RUN)
    cli("fit", *pair_flags(shallow, 24), "--config=board.yaml", "--trainer.default_root_dir=second")
    cli("fit", "--config=run/config.yaml", "--trainer.default_root_dir=third")
    for folder in ("run", "second", "third"):
        events = EventAccumulator(f"{folder}/tensorboard").Reload()
        assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(metric(folder, "train/loss"))
    assert "Choose one of tensorboard, wandb" in cli(
        "fit", *pair_flags(shallow, 2), "--trainer.logger=wand", fails=True
    )


def test_wandb_offline_and_mlflow_in_a_local_store(shallow, monkeypatch):
    pytest.importorskip("wandb"), pytest.importorskip("mlflow")
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (quiet | dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), os.getcwd())).items():
        monkeypatch.setenv(name, value)
    loggers = ["--trainer.logger+=mlflow", "--trainer.logger+=wandb", "--trainer.logger.project=mine"]
    run(TRAIN, "fit", *pair_flags(shallow, 24), *loggers, "--model.beta=0.3", "--trainer.accelerator=cpu", *RUN)

    from mlflow import MlflowClient
    from wandb.proto.wandb_internal_pb2 import Record

    client = MlflowClient("sqlite:///mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("packlight").experiment_id])
    history = client.get_metric_history(found.info.run_id, "train/loss")
    assert [point.value for point in history] == pytest.approx(metric("run", "train/loss"))
    assert (found.info.run_name, found.data.params["beta"], found.info.status) == ("run", "0.3", "FINISHED")

    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    data, at, records = file.read_bytes(), 7, []
    while at + 7 <= len(data) and data[at + 6] == 1:  # A whole record has a checksum, a length and the type 1.
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        records.append(Record.FromString(data[at + 7 : end]))
        at = end
    items = [item for record in records for item in record.history.item if "train/loss" in (item.key, *item.nested_key)]
    assert [json.loads(item.value_json) for item in items] == pytest.approx(metric("run", "train/loss"))
    assert "mine" in {record.run.project for record in records}


def test_the_first_screen_has_the_run_and_no_librarys_notice(shallow):
    rows = write_jsonl("rows.jsonl", [*pairs(40), {"prompt": "Same", "chosen": "a", "rejected": "a"}])
    flags = ["--data=PreferenceDM", f"--data.model_name={shallow}", f"--data.train_data={rows}"]
    said = run(TRAIN, "fit", *flags, "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", *RUN)
    lines = said.splitlines()
    assert lines[:2] == [f"Training DPO on PreferenceDM, from {shallow}", "train_data: rows.jsonl"]
    assert "1 dropped (identical_replies)" in lines[2] and "AdamW at 5e-06" in said
    assert not any(notice in said for notice in ("GPU available", "Seed set", "Loading weights", "`Trainer.fit`"))


def test_the_report_has_the_start_the_data_the_options_and_the_first_validation(cli, shallow):
    write_jsonl("val.jsonl", pairs(6, 1))
    flags = [*pair_flags(shallow, 40), "--data.val_data=val.jsonl", "--model.lr=0.01", "--data.max_length=48"]
    cli("fit", *flags, "--ckpt_path=run", "--trainer.max_steps=2")
    cli("fit", "--ckpt_path=run")
    text = " ".join(Page("run/report.html").text.split())
    truncated = len(
        PreferenceDM(shallow, "a.jsonl", "val.jsonl", max_length=48).prepared_splits["train"].row_report.truncated
    )
    assert shallow in text and "a.jsonl" in text and f"Truncated: {truncated}." in text and truncated
    assert "model.lr 0.01 from the checkpoint" in text
    assert f"loss{torch.tensor(2.0).log():.4g}{metric('run', 'val/loss')[-1]:.4g}" in text and "accuracy0.5" in text
