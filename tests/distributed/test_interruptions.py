"""Signals, kills and full disks."""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from tests.distributed.processes import TRAIN, Process
from tests.helpers import distance, metric, pair_flags, read_jsonl, write_jsonl


@pytest.mark.parametrize("target", ["second rank", "process group"])
@pytest.mark.sampled(1)
def test_sigterm_saves_at_a_step_boundary_and_the_run_continues_exactly(cli, shallow, target):
    flags = [*pair_flags(shallow, 40), "--model.lr=1e-4", "--trainer.accelerator=cpu"]
    two = "--trainer.devices 2 --data.batch_size 2 --trainer.accumulate_grad_batches 2 --trainer.max_epochs 999".split()
    workers = ["--data.num_workers", int(target == "process group")]
    with Process(TRAIN, "fit", *flags, *two, *workers, "--trainer.default_root_dir", "run") as job:
        job.wait_until(Path("run/metrics.csv").exists)
        if target == "process group":
            os.killpg(job.process.pid, signal.SIGTERM)
        else:
            next(child for child in psutil.Process(job.process.pid).children() if TRAIN in child.cmdline()).terminate()
        output = job.finish(status=143)
    step = torch.load("run/last.ckpt")["global_step"]
    assert f"SIGTERM after step {step}" in output and "Traceback" not in output

    cli("fit", "--ckpt_path", "run/last.ckpt", "--data.batch_size", 8, "--trainer.max_steps", step + 3)
    cli("fit", *flags, "--trainer.max_steps", step + 3, "--trainer.default_root_dir", "whole")
    assert metric("run", "train/loss") == pytest.approx(metric("whole", "train/loss"), abs=1e-4)
    assert distance(*(torch.load(f"{folder}/last.ckpt")["state_dict"] for folder in ("run", "whole"))) < 1e-4


def test_a_killed_preparation_leaves_nothing_whole_and_two_jobs_then_both_succeed(shallow):
    command = [
        TRAIN,
        "inspect",
        *pair_flags(shallow, 6000),
        "--data.val_fraction=0",
        "--data.cache_dir=cache",
        "--json",
    ]
    with Process(*command) as killed:
        killed.wait_until(lambda: any(file.stat().st_size > 300_000 for file in Path().glob("cache/*.partial/ids")))
        killed.process.kill()  # Only the parent: its workers must not keep the lock.
        killed.finish(status=-signal.SIGKILL)
        assert not list(Path().glob("cache/*/meta.json"))
        with Process(*command) as first, Process(*command) as second:
            assert all('"rows": 6000, "examples": 6000' in job.finish() for job in (first, second))
    assert sorted(path.suffix for path in Path("cache").iterdir() if path.is_dir()) == [""]


def test_a_killed_prediction_leaves_the_earlier_output(shallow):
    write_jsonl("out.jsonl", [{"earlier": 1}])
    flags = [*pair_flags(shallow, 3000, "predict"), "--data.batch_size=64", "--output=out.jsonl"]
    with Process(TRAIN, "predict", *flags) as job:
        job.wait_until(lambda: list(Path().glob(".out.jsonl.*.partial")))
        job.process.kill()
        job.finish(status=-signal.SIGKILL)
    assert len(read_jsonl("out.jsonl")) in (1, 3000)


@contextmanager
def files_up_to(size):
    """Writes fail as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_gives_a_clear_error_and_loses_nothing(cli, shallow):
    flags = [*pair_flags(shallow, 700), "--data.cache_dir=cache", "--model=RewardModel"]
    flags += ["--trainer.default_root_dir=run", "--trainer.max_steps=1"]
    with files_up_to(100_000):
        assert "Cannot write cache" in cli("fit", *flags, fails=True)
    cli("fit", *flags)
    with files_up_to(100_000):
        assert "disk space" in cli("fit", "--ckpt_path", "run/last.ckpt", "--trainer.max_steps", 2, fails=True)
        assert "disk space" in cli("export", "--ckpt_path", "run/last.ckpt", "--output", "run/model", fails=True)
    assert torch.load("run/last.ckpt")["global_step"] == 1
    assert sorted(os.listdir("run")) == ["config.yaml", "last.ckpt", "metrics.csv", "report.html"]
