"""Runs that nobody watches: early stopping and best checkpoints through any interruption, and passes that go on."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from tests.distributed.processes import TRAIN, Process, free_port, run
from tests.helpers import distance, metric, pair_flags, pairs, write_jsonl

POINTS = {
    "mid-epoch": "on_train_batch_start 10",
    "validation": "on_validation_batch_start 5",
    "end": "on_train_epoch_end 3",
}
STATUS = {"SIGTERM": 143, "SIGINT": 130, "SIGKILL": -9}
COVERING = [("mid-epoch", "SIGKILL", 1), ("validation", "SIGINT", 2), ("end", "SIGTERM", 1)]
EVERY = [(point, name, ranks) for point in POINTS for name in STATUS for ranks in (1, 2)]
SIGNAL = "--trainer.callbacks+=tests.distributed.stopped.Signal"


def on_ranks(ranks, *words, status=0, **env):
    """The first rank's output. Each rank is a process with the variables that torchrun sets."""
    if ranks == 1:
        return run(TRAIN, *words, status=status, env=env)
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "a"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    first, second = (
        Process(TRAIN, *words, "--trainer.devices=2", env={**env, "RANK": n, "LOCAL_RANK": n}) for n in "01"
    )
    with first, second:
        output = first.finish(status)
        second.finish(status)
    return output


def stopping_flags(name, ranks):
    """A quarter of the validation pairs are the wrong way round, so the run overfits and stops early."""
    val = [
        row | ({"chosen": row["rejected"], "rejected": row["chosen"]} if at % 4 == 0 else {})
        for at, row in enumerate(pairs(8, 1))
    ]
    flags = [*pair_flags(name, 16), "--data.val_data", write_jsonl("val.jsonl", val), f"--data.batch_size={4 // ranks}"]
    return [*flags, "--model=tests.distributed.stopped.OnPlateau", "--config=best", "--trainer.accelerator=cpu"]


def assert_same_end(folder, whole):
    for name in ("last.ckpt", "best.ckpt"):
        got, expected = (torch.load(Path(own, name)) for own in (folder, whole))
        assert (
            got["global_step"] == expected["global_step"] and distance(got["state_dict"], expected["state_dict"]) < 1e-4
        )
    for name in ("train/lr", "val/loss"):
        assert metric(folder, name) == pytest.approx(metric(whole, name), abs=1e-4)


@pytest.mark.parametrize("point, name, ranks", EVERY if os.environ.get("ALL_CASES") else COVERING)
def test_a_run_that_stops_early_ends_alike_after_any_interruption(cli, shallow, point, name, ranks):
    cli("fit", *stopping_flags(shallow, 1), "--trainer.default_root_dir=whole")
    assert 12 < len(metric("whole", "train/lr")) < 40 and len(set(metric("whole", "train/lr"))) > 1

    flags = [*stopping_flags(shallow, ranks), SIGNAL, "--trainer.default_root_dir=run"]
    output = on_ranks(ranks, "fit", *flags, status=STATUS[name], STOP_AT=f"{POINTS[point]} {name}")
    assert "Traceback" not in output and ("Continue with --ckpt_path run/last.ckpt" in output) == (name != "SIGKILL")
    output = on_ranks(ranks, "fit", "--ckpt_path=run/last.ckpt", "--trainer.accelerator=cpu")
    assert "resuming:  run/last.ckpt, after step " in output
    assert "The best checkpoint is run/best.ckpt" in output and "export --ckpt_path run/best.ckpt" in output
    assert_same_end("run", "whole")
    cli("fit", "--ckpt_path=run/last.ckpt", "--data.batch_size=4")
    assert_same_end("run", "whole")


def test_a_second_ctrl_c_stops_at_once(shallow):
    flags = [*stopping_flags(shallow, 1), SIGNAL, "--trainer.default_root_dir=run"]
    output = on_ranks(1, "fit", *flags, status=1, STOP_AT="on_train_batch_start 2 SIGINT SIGINT")
    assert "Press Ctrl-C again" in output and not Path("run/last.ckpt").exists()


def test_ctrl_c_reaches_the_loaders_workers_too_and_the_run_is_saved(shallow):
    flags = [*pair_flags(shallow, 40), "--trainer.accelerator=cpu", "--trainer.max_epochs=999", "--data.num_workers=1"]
    with Process(TRAIN, "fit", *flags, "--trainer.default_root_dir=run") as job:
        job.wait_until(Path("run/metrics.csv").exists)
        os.killpg(job.process.pid, signal.SIGINT)
        assert "Stopped by Ctrl-C" in job.finish(status=130)


@pytest.mark.parametrize("command, ranks", [("predict", 1), ("predict", 2), ("generate", 1)])
@pytest.mark.sampled(1)
def test_a_killed_prediction_goes_on_and_gives_the_same_file(shallow, command, ranks):
    flags = [*pair_flags(shallow, 40, "predict"), "--data.batch_size=2", "--trainer.accelerator=cpu", SIGNAL]
    flags += ["--temperature=1", "--max_new_tokens=3"] * (command == "generate")
    on_ranks(ranks, command, *flags, "--output=whole.jsonl")
    on_ranks(ranks, command, *flags, "--output=out.jsonl", status=-9, STOP_AT="on_predict_batch_start 6 SIGKILL")
    assert not Path("out.jsonl").exists()
    with open(".out.jsonl.progress", "a") as journal:
        journal.write('{"row": 7, "ind')
    # A run that began again from nothing would reach this batch.
    output = on_ranks(
        ranks, command, *flags, "--output=out.jsonl", STOP_AT=f"on_predict_batch_start {20 // ranks - 3} SIGKILL"
    )
    assert "Going on from an earlier attempt" in output and not list(Path().glob(".*"))
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_other_weights_do_not_take_over_a_stopped_prediction(cli, shallow, tiny):
    flags = [*pair_flags(shallow, 8, "predict"), "--data.batch_size=2", "--output=out.jsonl"]
    on_ranks(1, "predict", *flags, SIGNAL, status=-15, STOP_AT="on_predict_batch_start 3 SIGTERM")
    cli("predict", *flags, "--model.model_name", tiny)
    cli("predict", *flags, "--model.model_name", tiny, "--output=whole.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


def test_a_killed_reference_pass_goes_on_and_a_cut_cache_is_rebuilt(cli, shallow, log):
    flags = [*pair_flags(shallow, 500), "--data.val_fraction=0", "--data.batch_size=2", "--trainer.max_steps=1"]
    cli("fit", *flags, "--data.cache_dir=whole")
    with Process(TRAIN, "fit", *flags, "--data.cache_dir=cache") as job:
        job.wait_until(lambda: any(file.stat().st_size > 999 for file in Path().glob("cache/*/*.progress")))
        job.process.kill()
        job.finish(status=-signal.SIGKILL)
    (expected,) = Path().glob("whole/*/*.npy")
    for _ in range(2):
        cli("fit", *flags, "--data.cache_dir=cache")
        (file,) = Path().glob("cache/*/logprobs*")
        assert file.read_bytes() == expected.read_bytes() and log.text.count("going on from an earlier attempt") == 1
        file.write_bytes(expected.read_bytes()[:-9])


def test_a_killed_preparation_worker_gives_one_message(shallow):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core has no workers")
    with Process(TRAIN, "inspect", *pair_flags(shallow, 20_000), "--data.cache_dir=cache") as job:
        job.wait_until(lambda: len(psutil.Process(job.process.pid).children()) > 1)
        psutil.Process(job.process.pid).children()[-1].kill()
        output = job.finish(status=1)
    assert "prepares the data was killed" in output and "Traceback" not in output
    assert not list(Path().glob("cache/*.partial"))


def test_two_runs_that_start_in_the_same_second_have_their_own_folders(shallow):
    Path("same_second.py").write_text("import time, tasks.cli\ntime.strftime = lambda *_: 'now'\ntasks.cli.main()\n")
    words = ["same_second.py", "fit", *pair_flags(shallow, 4), "--trainer.accelerator=cpu"]
    with Process(*words) as first, Process(*words) as second:
        first.finish(), second.finish()
    assert sorted(file.parent.name for file in Path().glob("runs/*/last.ckpt")) == [
        "PreferenceDM-now",
        "PreferenceDM-now-2",
    ]


def test_a_slurm_requeue_keeps_the_metrics(cli, shallow):
    """The `scontrol` here is a script that ends the job, as SLURM would."""
    Path("scontrol").write_text("#!/bin/sh\nkill -9 $PPID\n")
    Path("scontrol").chmod(0o755)
    slurm = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
    slurm |= {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "a", "SLURM_NODELIST": "127.0.0.1"}
    slurm["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    flags = [*stopping_flags(shallow, 1), SIGNAL]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    on_ranks(
        1, "fit", *flags, "--trainer.default_root_dir=run", status=-9, STOP_AT="on_train_batch_start 7 SIGUSR1", **slurm
    )
    assert "will replace" not in on_ranks(1, "fit", *flags, "--trainer.default_root_dir=run", **slurm)
    assert_same_end("run", "whole")


def test_a_moved_run_keeps_its_best_its_times_of_validation_and_its_callbacks_beside_new_ones(cli, shallow):
    flags = [
        *stopping_flags(shallow, 1),
        "--model=RewardModel",
        "--model.lr=1e-2",
        "--trainer.check_val_every_n_epoch=2",
    ]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    after_best = torch.load("whole/best.ckpt")["global_step"] + 2
    on_ranks(
        1,
        "fit",
        *flags,
        SIGNAL,
        "--trainer.default_root_dir=run",
        status=143,
        STOP_AT=f"on_train_batch_start {after_best} SIGTERM",
    )
    Path("run").rename("moved")
    cli("fit", "--ckpt_path=moved/last.ckpt", "--config=checkpoints", "--config=best")
    assert_same_end("moved", "whole")
    assert "would overwrite" in cli(
        "fit", *flags, "--model.init_from=moved/best.ckpt", "--trainer.default_root_dir=moved", fails=True
    )
