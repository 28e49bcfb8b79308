"""A run has its folder to itself, and is saved there often enough to survive `kill -9`."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from datamodules import PreferenceDM
from tasks import RewardModel, SaveOnSigterm
from tests.cli.flags import LAST, RUN
from tests.distributed.processes import TRAIN, Process, two_ranks
from tests.helpers import distance, fit, groups, metric, pair_flags, pairs, read_jsonl, write_jsonl

FAST_CLOCK = """
import os, signal, time
from lightning.pytorch import Callback

class FourMinuteSteps(Callback):
    '''Only the last rank's clock runs fast. All ranks are killed in their eleventh step.'''

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == trainer.world_size - 1:
            time.monotonic = lambda before=time.monotonic: before() + 240
        if trainer.global_step == 10:
            trainer.strategy.barrier()
            os.killpg(0, signal.SIGKILL)
"""


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sampled(1)
def test_a_killed_run_loses_less_than_an_interval_and_goes_on_exactly(cli, shallow, ranks):
    Path("clock.py").write_text(FAST_CLOCK)
    flags = [*pair_flags(shallow, 56), "--data.val_fraction=0", "--model.lr=1e-3"]
    own = [f"--trainer.devices={ranks}", f"--data.batch_size={4 // ranks}", "--trainer.accelerator=cpu"]
    with Process(TRAIN, "fit", *flags, *own, *RUN, "--trainer.callbacks=clock.FourMinuteSteps") as job:
        job.finish(status=-signal.SIGKILL)
    assert torch.load("run/last.ckpt")["global_step"] == 8
    cli("fit", *LAST, "--data.batch_size=4")
    cli("fit", *flags, "--data.batch_size=4", "--trainer.default_root_dir=whole")
    assert metric("run", "train/loss") == pytest.approx(metric("whole", "train/loss"), abs=1e-4)
    assert distance(*(torch.load(f"{folder}/last.ckpt")["state_dict"] for folder in ("run", "whole"))) < 1e-4


def test_a_program_saves_less_often_if_that_is_slow_and_keeps_another_runs_file(shallow, monkeypatch):
    clock, saved = [0.0], []

    class Slow(Callback):
        def on_train_batch_start(self, *args):
            clock[0] += 600

        def on_save_checkpoint(self, trainer, module, checkpoint):
            clock[0] += 100
            saved.append(trainer.global_step)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    Path("last.ckpt").write_text("Another run's.")
    data = PreferenceDM(shallow, pairs(12), val_fraction=0, batch_size=1)
    fit(RewardModel(), data, [Slow()], enable_checkpointing=True)
    assert saved[:3] == [2, 6, 10] and torch.load("last-v1.ckpt")["global_step"] == 12
    assert Path("last.ckpt").read_text() == "Another run's."
    saved.clear()
    fit(RewardModel(), data, [Slow(), SaveOnSigterm(minutes=1)])
    assert saved == []


def files(folder="run"):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_second_fit_is_refused_unless_it_overwrites_the_whole_run(cli, shallow):
    flags = [*pair_flags(shallow, 24), "--model=RewardModel", "--trainer.max_epochs=1"]
    cli("fit", "--config=best", *flags, *RUN)
    cli("fit", *flags, "--trainer.default_root_dir=other")
    before = files()
    assert "--overwrite true" in cli("fit", *flags, *RUN, fails=True)
    assert "--overwrite true" in cli("fit", "--ckpt_path=other/last.ckpt", *RUN, fails=True)
    assert "from which it starts" in cli(
        "fit", *flags, *RUN, "--overwrite", "--model.init_from=run/best.ckpt", fails=True
    )
    assert "missing.jsonl" in cli("fit", *flags, *RUN, "--overwrite", "--data.val_data=missing.jsonl", fails=True)
    assert files() == before
    cli("fit", *flags, *RUN, "--overwrite", "--trainer.max_steps=1")
    assert sorted(os.listdir("run")) == ["config.yaml", "last.ckpt", "metrics.csv", "report.html"]
    assert len(metric("run", "train/loss")) == 1
    assert "already holds a run" in cli("fit", "--config=run/config.yaml", fails=True)


def test_a_folder_in_use_is_refused_until_its_run_is_dead(cli, shallow):
    flags = [*pair_flags(shallow, 4000), "--model=RewardModel", "--data.batch_size=1", *RUN]
    with Process(TRAIN, "fit", *flags, "--trainer.accelerator=cpu") as job:
        job.wait_until(Path("run/metrics.csv").exists)
        assert "Another run is writing to run" in cli("fit", *flags, "--overwrite", fails=True)
        job.process.kill()
        job.finish(status=-signal.SIGKILL)
    cli("fit", *flags, "--trainer.max_steps=1")
    assert len(metric("run", "train/loss")) == 1


@pytest.mark.parametrize("folder", [RUN, []], ids=["named", "new"])
def test_a_runs_config_evaluates_its_checkpoint(cli, shallow, folder):
    cli("fit", *pair_flags(shallow, 24), "--data.val_data=a.jsonl", "--data.overlap=allow", "--model.lr=1e-2", *folder)
    (run,) = [file.parent for file in Path().rglob("config.yaml")]
    trained, config = metric(run, "val/loss")[-1], f"--config={run}/config.yaml"
    assert f"{trained:.4f}" in cli("validate", config) and trained < 0.69
    before = files(run)
    assert "0.6931" in cli("validate", config, "--ckpt_path=null") and files(run) == before
    (run / "last.ckpt").unlink()
    assert "has no last.ckpt" in cli("validate", config, fails=True)


def test_writing_predictions_may_take_longer_than_the_ranks_timeout(shallow):
    Path("slow.py").write_text("""
import time
from datetime import timedelta
import torch.distributed as dist
from datamodules import GroupDM
from lightning.pytorch import Callback

class Rows(GroupDM.dataset_class):
    def row_result(self, *args):
        time.sleep(3)
        return super().row_result(*args)

class Slow(GroupDM):
    dataset_class = Rows

class Impatient(Callback):
    def on_predict_end(self, trainer, module):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
""")
    flags = ["--data=slow.Slow", f"--data.model_name={shallow}", "--trainer.callbacks=slow.Impatient"]
    flags += ["--data.predict_data", write_jsonl("rows.jsonl", groups(3))]
    with two_ranks(TRAIN, "predict", *flags, "--trainer.devices=2", "--trainer.accelerator=cpu"):
        pass
    assert len(read_jsonl("predictions.jsonl")) == 3


def test_another_runs_checkpoint_in_the_folder_does_not_make_it_ones_own(cli, shallow):
    cli("fit", *pair_flags(shallow, 4), *RUN)
    cli("fit", *pair_flags(shallow, 4), "--model.lr=1e-2", "--trainer.default_root_dir=run/other")
    Path("run/copy.ckpt").write_bytes(Path("run/other/last.ckpt").read_bytes())
    for file in ("run/other/last.ckpt", "run/copy.ckpt"):
        assert "already holds a run" in cli("fit", "--ckpt_path", file, *RUN, "--trainer.max_epochs=2", fails=True)
    Path("run/copy.ckpt").write_bytes(Path("run/last.ckpt").read_bytes())
    cli("fit", "--ckpt_path", "run/copy.ckpt", "--trainer.max_epochs=2")


def test_a_config_finds_the_checkpoint_beside_it_without_a_logger(cli, shallow):
    cli("fit", *pair_flags(shallow, 8), "--data.val_fraction=0.25", "--model.lr=1e-2", "--trainer.logger=false")
    (folder,) = Path("runs").iterdir()
    by_config, by_checkpoint = (
        cli("validate", "--config", folder / "config.yaml"),
        cli("validate", "--ckpt_path", folder / "last.ckpt"),
    )
    assert by_config.splitlines()[-2:] == by_checkpoint.splitlines()[-2:]
