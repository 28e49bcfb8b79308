"""Mistakes that could cost a user a finished run."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def test_a_run_that_saves_nothing_does_not_point_to_an_earlier_checkpoint(cli, flags, log):
    log.clear()
    with pytest.warns(UserWarning, match="will replace"):
        cli("fit", *flags, "--trainer.enable_checkpointing=false")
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
