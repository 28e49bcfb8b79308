"""A release installs from its wheel, and opens the files that earlier releases stored."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import PreferenceDM
from datamodules.resume.run_record import RunRecord, StepOrder
from tasks import DPO
from tests.helpers import ROOT, distance, fit, metric, read_jsonl, write_jsonl


def test_a_wheel_holds_three_packages_and_finds_its_configs_and_samples(tiny):
    for name in ("packlight", "datamodules", "tasks", "configs"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "packlight",
            "datamodules",
            "tasks",
        }
        wheel.extractall("site")
    script = "import tasks.cli; print(tasks.cli.__file__); tasks.cli.main()"
    flags = ["--config", "reward", "--data.model_name", tiny, "--trainer.accelerator", "cpu"]
    env = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    output = subprocess.check_output(
        [sys.executable, "-c", script, "fit", *flags], env=env, stderr=subprocess.STDOUT, text=True
    )
    assert "site/tasks/cli" in output and "Finished after 6 steps" in output


@pytest.mark.parametrize("release", sorted(path.name for path in (ROOT / "tests/fixtures").iterdir()))
def test_a_run_stored_by_an_earlier_release_opens(cli, release):
    """Each fixture is a run stopped after 2 of its 4 steps, with its predictions and the whole run's metrics."""
    shutil.copytree(ROOT / "tests/fixtures" / release, ".", dirs_exist_ok=True)
    cli("predict", "--ckpt_path", "run/last.ckpt", "--output", "again.jsonl")
    for got, stored in zip(read_jsonl("again.jsonl"), read_jsonl("predictions.jsonl"), strict=True):
        assert got == pytest.approx(stored, abs=1e-3)
    cli("export", "--ckpt_path", "run/last.ckpt", "--output", "exported")
    cli("fit", "--ckpt_path", "run/last.ckpt")
    cli("fit", "--config", "run/config.yaml", "--trainer.max_steps", -1, "--trainer.default_root_dir", "anew")
    for folder in ("run", "anew"):
        assert metric(folder, "train/loss") == pytest.approx(metric("whole", "train/loss"), abs=1e-4)


def unpack_from_second_release(run):
    stored = ROOT / "tests/release/0.2.0/stored"
    shutil.copytree(stored / "model", "model")
    shutil.copytree(stored / run, ".", dirs_exist_ok=True)


def assert_stored_predictions(path):
    for got, stored in zip(read_jsonl(path), read_jsonl("predictions.jsonl"), strict=True):
        numbers = {name: value for name, value in stored.items() if name.endswith(("logprob", "logprobs", "reward"))}
        assert got == stored | {name: pytest.approx(value, 1e-5, 1e-3) for name, value in numbers.items()}


@pytest.mark.parametrize("run", ["holdout", "long_rows", "stored_logprobs", "groups", "lora"])
@pytest.mark.sampled(2)
def test_a_run_that_rests_on_a_default_of_the_second_release_predicts_exports_and_keeps_its_curve(cli, run):
    """Each was stopped after its second step, and has its predictions and the whole run's metrics beside it."""
    unpack_from_second_release(run)
    cli("predict", "--ckpt_path=run/last.ckpt", "--output=again.jsonl")
    assert_stored_predictions("again.jsonl")
    cli("export", "--ckpt_path=run/last.ckpt", "--output=exported")
    cli("fit", "--ckpt_path=run/last.ckpt")
    assert len(metric("whole", "train/loss")) > 2
    for name in ("train/loss", "train/examples"):
        assert metric("run", name) == pytest.approx(metric("whole", name), abs=1e-4)
    assert metric("run", "val/loss")[-1:] == pytest.approx(metric("whole", "val/loss"), abs=1e-4)


@pytest.mark.parametrize("flags", [[], ["--data=PreferenceDM", "--model=RewardModel"]])
def test_an_export_of_the_second_release_scores_as_its_checkpoint_did(cli, log, flags):
    unpack_from_second_release("lora")
    cli("predict", *flags, "--data.model_name=export", "--data.predict_data=rows.jsonl", "--output=again.jsonl")
    assert_stored_predictions("again.jsonl")
    assert "did not record any --data.defaults" in log.text


def test_a_run_of_the_second_release_keeps_its_stored_logprobs_in_python_too(cli):
    unpack_from_second_release("stored_logprobs")
    stored = torch.load("run/last.ckpt")["packlight"]
    module, data = DPO(**stored["model"]["init_args"]), PreferenceDM(**stored["data"]["init_args"])
    watch = fit(module, data, ckpt_path="run/last.ckpt", gradient_clip_val=1.0)
    assert watch.losses == pytest.approx(metric("whole", "train/loss")[2:], abs=1e-4)
    module.trainer.save_checkpoint("new.ckpt")
    assert torch.load("new.ckpt")["packlight"]["data"]["init_args"]["stored_logprobs"] == "use"


@pytest.mark.parametrize("run, tolerance", [("bucketed", 1e-5), ("lora_bf16_mixed", 3e-3), ("bf16_true", 2e-2)])
@pytest.mark.sampled(1)
def test_a_run_of_the_first_release_keeps_its_curve(cli, log, run, tolerance):
    """Each was stored after its second step. It is resumed twice, so that its new checkpoint is tried too.

    bf16 rounds differently on different processors, and the release also rounded its logged loss under `bf16-true`.
    """
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/release/0.1.0/stored" / run, "stored")
    shutil.copytree("model", "bloom")
    shutil.copytree("stored", "bloom", dirs_exist_ok=True)  # The model of the `bucketed` run has the same tokenizer.
    saver = {"class_path": "ModelCheckpoint", "init_args": {"every_n_train_steps": 3, "dirpath": "third"}}
    cli(
        "fit",
        "--ckpt_path=stored/step=2.ckpt",
        "--trainer.default_root_dir=a",
        "--trainer.callbacks",
        json.dumps(saver),
    )
    cli("fit", "--ckpt_path", next(Path("third").iterdir()), "--trainer.default_root_dir=b")
    assert metric("a", "train/loss") == pytest.approx(metric("stored", "train/loss")[2:], abs=tolerance)
    assert metric("a", "train/examples") == metric("stored", "train/examples")[2:]
    assert metric("b", "train/loss") == metric("a", "train/loss")[1:]
    assert ("Using the shared layout" in log.text) == (run != "bucketed")


def test_a_run_whose_packs_cannot_be_made_again_keeps_its_state_and_begins_its_epoch_anew(cli):
    """The first release counted shared tokens in full. The schedule must still end where the run does."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    path = ROOT / "tests/release/0.1.0/stored/max_tokens/step=2.ckpt"
    stored = torch.load(path)
    options = stored["packlight"]["data"]["init_args"] | {"packing": "shared"}

    def resume(checkpoint, *callbacks):
        module = DPO(**stored["packlight"]["model"]["init_args"] | {"schedule": "linear"})
        watch = fit(module, PreferenceDM(**options), callbacks, checkpoint, enable_checkpointing=bool(callbacks))
        return module, watch

    class AtTheStart(Callback):
        def on_train_start(self, trainer, module):
            adapters = {name: module.state_dict()[name] for name in stored["state_dict"]}
            assert distance(adapters, stored["state_dict"]) == 0 and trainer.global_step == 2
            assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {2}

    with pytest.warns(UserWarning, match="begins this epoch anew"):
        module, watch = resume(
            path, AtTheStart(), ModelCheckpoint("anew", "{step}", every_n_train_steps=1, save_top_k=-1)
        )
    assert sorted(row for step in watch.rows for row in step) == list(range(16))
    assert module.global_step == 2 + len(watch.rows) and module.trainer.optimizers[0].param_groups[0]["lr"] == 0
    again, rest = resume("anew/step=3.ckpt")
    assert rest.rows == watch.rows[1:] and distance(again.state_dict(), module.state_dict()) == 0


def test_a_run_whose_rows_are_now_read_differently_goes_on_once(cli):
    """The first release ignored a `history` column, so with one it would have stored this very checkpoint."""
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    rows = read_jsonl("pairs.jsonl")
    write_jsonl("pairs.jsonl", [{**row, "history": [["Hi", "Hello"]]} for row in rows])
    assert "the seed was 0" in cli("fit", "--ckpt_path=run/last.ckpt", "--data.seed=1", fails=True)
    with pytest.warns(UserWarning, match="begins this epoch anew"):
        cli("fit", "--ckpt_path", "run/last.ckpt")
    assert metric("run", "step") == list(range(2 + 4))
    write_jsonl("pairs.jsonl", [{**row, "history": [["Hi", "Go"]]} for row in rows])
    assert "the training data changed" in cli("fit", "--ckpt_path", "run/last.ckpt", fails=True)


def test_a_run_of_the_second_release_is_refused_on_other_data(cli):
    unpack_from_second_release("holdout")
    write_jsonl("rows.jsonl", read_jsonl("rows.jsonl")[1:])
    assert "the training data changed" in cli("fit", "--ckpt_path=run/last.ckpt", fails=True)


@pytest.mark.parametrize(
    "order, global_batch, options",
    [
        (
            "bucketed (shared, in multiples of 1)",
            "2 batches of 300 tokens",
            {"order": "bucketed", "layout": "bucketed"},
        ),
        (
            "grouped by prompt (shared, in multiples of 1), with shared tokens counted once",
            "2 batches of 300 tokens",
            {"order": "grouped by prompt", "layout": "shared", "shares_tokens": True},
        ),
    ],
)
def test_the_sentences_of_the_second_format_become_fields(order, global_batch, options):
    checkpoint = torch.load(ROOT / "tests/fixtures/format-2/run/last.ckpt")
    checkpoint["PreferenceDM"]["identity"].update(order=order, global_batch=global_batch, data="digest")
    expected = StepOrder("digest", seed=0, per_step=2, max_tokens=300, multiple=1, **options)
    assert RunRecord.read(checkpoint).progress["PreferenceDM"].identity == expected


def test_a_checkpoint_from_a_later_format_is_refused(cli):
    checkpoint = torch.load(ROOT / "tests/fixtures/format-1/run/last.ckpt", weights_only=True)
    checkpoint["packlight"]["format_version"] += 99
    torch.save(checkpoint, "later.ckpt")
    assert "Upgrade packlight" in cli("validate", "--ckpt_path", "later.ckpt", fails=True)
