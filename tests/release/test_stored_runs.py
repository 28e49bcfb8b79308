"""A release installs from its wheel, and opens the files that earlier releases stored."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, metric, read_jsonl


def test_a_wheel_holds_two_packages_and_finds_its_configs_and_samples(tiny):
    for name in ("datamodules", "tasks", "configs"):
        shutil.copytree(ROOT / name, f"source/{name}")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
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


def test_a_checkpoint_from_a_later_format_is_refused(cli):
    checkpoint = torch.load(ROOT / "tests/fixtures/format-1/run/last.ckpt", weights_only=True)
    checkpoint["packlight"]["format_version"] += 99
    torch.save(checkpoint, "later.ckpt")
    assert "Upgrade packlight" in cli("validate", "--ckpt_path", "later.ckpt", fails=True)
