"""Mistakes that could cost a user a finished run."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules.core.atomic_writes import replacing
from tests.cli.flags import LAST, RUN
from tests.helpers import metric, pair_flags, user

TEMPLATE = "{% for m in messages %}FIRST {{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def flags(cli, shallow):
    """Those of a run that has finished in `run`, whose checkpoint must outlive the test."""
    flags = [*pair_flags(shallow, 17), "--model.loss=simpo", *RUN]
    cli("fit", *flags)
    before = Path("run/last.ckpt").read_bytes()
    yield flags
    assert Path("run/last.ckpt").read_bytes() == before


def test_a_trial_run_writes_nothing(cli, flags):
    before = {file.name: file.read_bytes() for file in Path("run").iterdir()}
    cli("fit", *flags, "--trainer.fast_dev_run=true")
    assert {file.name: file.read_bytes() for file in Path("run").iterdir()} == before


def test_a_run_may_not_replace_what_it_reads(cli, flags):
    assert "would overwrite" in cli("fit", *flags, "--model.init_from=run/last.ckpt", fails=True)
    assert "is an input" in cli("predict", *LAST, "--output=run/last.ckpt", fails=True)


@pytest.mark.parametrize(
    "lr, steps, symptom",
    [(1e39, 3, "weights are not finite"), (1e39, 4, "train/loss is nan at step 3"), (1e30, 3, "val/loss is nan")],
)
def test_a_run_that_diverges_stops_before_it_saves(cli, flags, lr, steps, symptom):
    validation = ["--trainer.val_check_interval=0.5"] * ("val" in symptom)
    assert symptom in cli(
        "fit", *LAST, "--model.lr", f"{lr:.1e}", "--trainer.max_steps", steps, *validation, fails=True
    )


def test_a_run_that_saves_nothing_does_not_point_to_an_earlier_checkpoint(cli, shallow, log):
    cli("fit", *(flags := [*pair_flags(shallow, 4), *RUN]))
    log.clear()
    cli("fit", *flags, "--trainer.enable_checkpointing=false", "--overwrite=true")
    assert "already holds a run" in cli("fit", *flags, fails=True)
    assert "Finished" in log.text and "--ckpt_path" not in log.text


def test_results_that_are_not_finite_are_not_written(cli, shallow, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(shallow)
    model.model.norm.weight.data.fill_(torch.nan)
    model.save_pretrained("broken")
    tokenizer.save_pretrained("broken")
    assert "a.jsonl, line 1 is not finite" in cli("predict", *pair_flags("broken", 1, "predict"), fails=True)
    assert not Path("predictions.jsonl").exists()


@pytest.mark.parametrize("callback", ["EarlyStopping", "ModelCheckpoint"])
def test_a_mistyped_metric_keeps_the_epoch(cli, shallow, callback):
    stopping = [f"--trainer.callbacks+={callback}", "--trainer.callbacks.monitor=val_loss", "--trainer.max_epochs=2"]
    assert "val/loss" in cli("fit", *pair_flags(shallow, 17), *stopping, *RUN, fails=True)
    cli("fit", *LAST)
    assert len(metric("run", "train/loss")) == 4


def test_a_checkpoint_holds_the_text_of_its_template(cli, shallow):
    Path("t.jinja").write_text(TEMPLATE)
    cli("fit", *pair_flags(shallow, 9), "--data.chat_template=t.jinja", *RUN)
    Path("t.jinja").unlink()
    cli("export", *LAST, "--output=out")
    cli("fit", *LAST, "--trainer.max_epochs=2")
    assert AutoTokenizer.from_pretrained("out").apply_chat_template([user("q")], tokenize=False).startswith("FIRST")
    for source in (LAST, ["--config=run/config.yaml"], [*pair_flags(shallow, 9), "--data.chat_template", TEMPLATE]):
        assert "FIRST user" in str(json.loads(cli("inspect", *source, "--json"))["splits"]["train"]["shown"])


def test_resuming_from_weights_alone_points_to_init_from(cli, shallow):
    saver = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.save_weights_only=true"]
    cli("fit", *pair_flags(shallow, 9), *saver, *RUN)
    assert "--model.init_from" in cli("fit", "--ckpt_path", next(Path("run").rglob("epoch*.ckpt")), fails=True)


def test_a_place_that_cannot_be_written_is_found_before_any_work(cli, shallow):
    Path("file").touch()
    flags = ["--data=PreferenceDM", "--data.model_name=no/such-model"]
    for command, flag in (("fit", "--trainer.default_root_dir"), ("predict", "--output"), ("test", "--output")):
        assert "Cannot write file/a" in cli(command, *flags, flag, "file/a", fails=True)
        assert ("is a URL" if command == "fit" else "cannot be written") in cli(
            command, *flags, flag, "nowhere://a/b", fails=True
        )
    assert "model_name" in cli("fit", *flags, fails=True) and [path.name for path in Path().iterdir()] == ["file"]


def test_what_a_killed_writer_left_is_removed_but_not_what_is_being_written(cli, shallow):
    for leftover in (
        "run/.last.ckpt.0a1b2c3d.partial",
        "run/.model.0a1b2c3d.partial/config.json",
        "cache/.ab.0a1b2c3d.partial/ids",
    ):
        Path(leftover).parent.mkdir(parents=True, exist_ok=True)
        Path(leftover).write_text("half")
    with replacing(Path("run/notes")) as file:
        file.write(b"a" * 99_999)
        cli("fit", *pair_flags(shallow, 2), "--data.cache_dir=cache", "--trainer.default_root_dir=run")
    assert Path("run/notes").stat().st_size == 99_999 and not list(Path().rglob("*.partial*"))


def test_a_run_says_what_it_decides_and_gives_loggers_its_options(cli, shallow, log):
    logger = '{"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}'
    flags = [
        "--data.max_tokens=200",
        "--trainer.precision=bf16-mixed",
        "--model.beta=0.3",
        f"--trainer.logger={logger}",
    ]
    cli("fit", *pair_flags(shallow, 2), *flags, "--trainer.default_root_dir=run")
    options = yaml.safe_load(next(Path().rglob("hparams.yaml")).read_text())
    assert (options["beta"], options["lr"], options["max_tokens"]) == (0.3, 5e-6, 200)
    assert "batch_size is not used" in log.text
    log.clear()
    cli("predict", "--ckpt_path=run/last.ckpt", "--data.predict_data=a.jsonl")
    assert "Using bfloat16 Automatic Mixed Precision" in log.text
    assert "Give --data.val_data" in cli("fit", *pair_flags(shallow, 2), "--config=best", fails=True)
