"""Gives each run a folder to itself, so that no other run replaces its files or writes between its lines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from datamodules import PacklightError
from datamodules.core.atomic_writes import check_writable, claiming, explained
from datamodules.resume.run_record import RunRecord, read_checkpoint
from tasks.evaluation.html_pages import REPORT_FILE
from tasks.evaluation.replies import REPLIES_FILE

_CHECKPOINTS = ("last.ckpt", "best.ckpt", "checkpoints/*.ckpt")


@contextmanager
def new_folder(name: str) -> Iterator[str]:
    """Creates a folder under `runs/` that no other run has, and removes it again if the run leaves nothing in it."""
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    if rank_zero_only.rank != 0:  # type: ignore[attr-defined]
        yield stem  # Only the first rank writes there.
        return
    check_writable(f"{stem}/last.ckpt")
    for number in count(1):
        folder = Path(stem if number == 1 else f"{stem}-{number}")
        with explained(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)  # Of two runs that ask at once, this succeeds for only one.
            break
    try:
        yield str(folder)
    finally:
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


def is_requeued(folder: str) -> bool:
    """Whether Lightning will resume by itself, from the checkpoint that it saved when SLURM requeued the job."""
    return SLURMEnvironment.detect() and any(Path(folder).expanduser().glob("hpc_ckpt_*.ckpt"))


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps other runs out of the folder for as long as this block or its process lasts."""
    folder = Path(name).expanduser()
    made = [part for part in (folder, *folder.parents) if not part.exists()]
    try:
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with claiming(folder / ".run") as is_free:
            if not is_free:
                raise PacklightError(f"Another run is writing to {name}. Stop that one, or choose another folder.")
            yield
    finally:
        with suppress(OSError):
            for part in made:
                part.rmdir()


def checkpoints_in(folder: str | Path) -> list[Path]:
    return [file for pattern in _CHECKPOINTS for file in Path(folder).expanduser().glob(pattern)]


def results_file(checkpoint: str | None, folder: str) -> Path:
    """Where `test` writes its metrics by default. Each checkpoint of a run has a file of its own."""
    path = Path(checkpoint).expanduser() if checkpoint else Path(folder, "last.ckpt")
    return path.with_name("test_results" + f".{path.stem}" * (path.stem != "last") + ".json")


def holds_run(folder: str | Path) -> bool:
    """Whether the folder holds work that could be lost. A run that failed before its first checkpoint left none."""
    keeps_only_metrics = False
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        config = yaml.safe_load(Path(folder, "config.yaml").expanduser().read_bytes())
        keeps_only_metrics = config["trainer"]["enable_checkpointing"] is False
    return bool(checkpoints_in(folder)) or (keeps_only_metrics and Path(folder, "metrics.csv").expanduser().exists())


def checkpoint_of_run(configs: list[Path], named_folder: str | None) -> str | None:
    """The `last.ckpt` of the run that wrote one of these configs, or that is in the folder which they name."""
    beside = [file.parent for file in configs if file.name == "config.yaml"]
    folders = [folder for folder in beside if checkpoints_in(folder) or (folder / "metrics.csv").exists()]
    folders += [Path(named_folder).expanduser()] if named_folder and holds_run(named_folder) else []
    if folders and not (folders[0] / "last.ckpt").exists():
        raise PacklightError(
            f"This config is that of the run in {folders[0]}, which has no last.ckpt. Name a checkpoint with "
            "--ckpt_path or, for the untrained model, give --ckpt_path null."
        )
    return str(folders[0] / "last.ckpt") if folders else None


def is_from_run_in(folder: str, file: str | None, record: RunRecord) -> bool:
    """Whether the checkpoint is one of the run in this folder. Another run's may lie there too, or in a subfolder."""
    root, path = Path(folder).expanduser().resolve(), Path(file or "/").expanduser().resolve()
    between = [parent for parent in path.parents if root in parent.parents]
    if root not in path.parents or any((parent / "config.yaml").exists() for parent in between):
        return False
    if path in checkpoints_in(root):
        return True
    try:
        return _run_identity(RunRecord.read(read_checkpoint(root / "last.ckpt"))) == _run_identity(record)
    except PacklightError:  # A file that cannot be read holds no work to lose.
        return True


def _run_identity(run: RunRecord) -> list[object]:
    """Returns the values that all checkpoints of one run have in common."""
    identities = [progress.identity for progress in run.progress.values()]
    return [run.model and run.model.class_path, run.weights, run.optimization, identities]


def check_replaceable(folder: str, may_overwrite: bool, start: str | None) -> None:
    """Refuses to replace the run in `folder` without `may_overwrite`, or if it holds the new run's `start` file."""
    if start and Path(start).expanduser().resolve() in map(Path.resolve, checkpoints_in(folder)):
        raise PacklightError(f"This run would overwrite {start}, from which it starts. Choose a new folder.")
    if not may_overwrite:
        raise PacklightError(
            f"{folder} already holds a run. Continue it with --ckpt_path, choose another --trainer.default_root_dir, "
            "or replace it with --overwrite true."
        )


class RemoveEarlierRun(Callback):
    """Deletes the files of the folder's earlier run, but only when training starts, so a refused run deletes none."""

    def __init__(self, folder: str) -> None:
        self._events = list(Path(folder).expanduser().glob("tensorboard/events.*"))  # The new run's are not there yet.

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        patterns = ("test_results*.json", REPLIES_FILE, REPORT_FILE)
        others = [file for pattern in patterns for file in Path(trainer.default_root_dir).glob(pattern)]
        for file in (*checkpoints_in(trainer.default_root_dir), *others, *self._events):
            with explained(file):
                file.unlink(missing_ok=True)
