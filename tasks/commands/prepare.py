"""The `prepare` command: joins the ranks of a launcher, and puts the prepared folder in its place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from datamodules import BaseDM, PacklightError
from datamodules.core.atomic_writes import check_writable, partial_folder
from datamodules.core.ranks import together
from datamodules.core.url_upload import check_reachable, files_at, send
from datamodules.core.urls import is_url, reaching, redacted
from datamodules.preparing.benchmark_exclusion import Exclusion
from datamodules.preparing.cache import cache_folder
from datamodules.preparing.prepared_folder import (
    Manifest,
    PreparedFolder,
    earlier_place,
    fixed_options,
    is_file_of_folder,
    write_folder,
)
from datamodules.resume.run_record import class_path
from datamodules.sources.source import PREPARED_MARK
from packlight.errors import first_line
from packlight.rank_logging import rank_and_count

_JOIN_TIMEOUT, _WORK_TIMEOUT = timedelta(minutes=15), timedelta(days=30)
_FIRST_PORT = 15_000
"""The base of the rendezvous port. As in Lightning, the last four digits of the SLURM job's id are added to it."""


def prepare(data: BaseDM, output: str, overwrite: bool) -> None:
    if data.base_options.prepared is not None:
        raise PacklightError(
            "prepare reads sources, and --data.prepared is a folder that it has written. Leave that out."
        )
    output = output.removeprefix("file://")
    with _ranks_joined():
        is_first = rank_and_count()[0] == 0
        with together():
            splits = data.prepared_splits
            if is_first:
                _check_destination(output, overwrite)
        splits.prepare_together()
    if not is_first:
        return
    found, options = splits.for_folder(), data.base_options
    head: Manifest = {"data": class_path(type(data)), "dataset": data.dataset_class.__name__}
    head |= {
        "model": {"model_name": options.model_name, "revision": options.revision},
        "options": fixed_options(options, data.task_options),
    }
    if options.exclude is not None:
        head["excluded"] = Exclusion(options.exclude, cache_folder(options.cache_dir)).digest
    place = cache_folder(options.cache_dir) / "outgoing" if is_url(output) else Path(output).expanduser().resolve()
    with partial_folder(place) as folder:
        manifest = write_folder(folder, found, head, data.tokenization)
        if not overwrite:
            _check_nothing_is_lost(output, manifest)
        if is_url(output):
            _upload(folder, output)
        else:
            _move(folder, place)
    rank_zero_info(f"The prepared data is in {redacted(output)}. Train on it with --data.prepared {redacted(output)}")


@contextmanager
def _ranks_joined() -> Iterator[None]:
    """Joins the processes that torchrun or srun has started, if there are several.

    A batch script has `SLURM_NTASKS` too, though it is one process. Only srun sets the variables of a job step.
    """
    env = os.environ
    rank, count = (
        (env.get("RANK"), env.get("WORLD_SIZE"))
        if "RANK" in env
        else (env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS"))
    )
    if dist.is_initialized() or rank is None or int(count or 1) == 1:
        yield
        return
    if "RANK" not in env:
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
        env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        env.setdefault("MASTER_PORT", str(_FIRST_PORT + int(env.get("SLURM_JOB_ID", "0")[-4:])))
    rank_zero_info(f"Waiting for {count} ranks.")
    try:
        store, number, size = next(dist.rendezvous("env://", int(rank), int(count or 1), timeout=_JOIN_TIMEOUT))
        dist.init_process_group("gloo", store=store, rank=number, world_size=size, timeout=_WORK_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise PacklightError(
            f"The {count} ranks could not join: {first_line(error)}. Start all of them with torchrun or srun."
        ) from None
    try:
        yield
    finally:
        dist.destroy_process_group()


def _check_destination(output: str, overwrite: bool) -> None:
    """Refuses an output that holds anything but an earlier prepared folder, or the rest of its interrupted upload."""
    if is_url(output):
        check_reachable(output)
        names = files_at(output)
    else:
        check_writable(output)
        path = Path(output).expanduser()
        if path.exists() and (path.samefile(".") or path.is_mount()):
            raise PacklightError(f"{output} cannot be replaced by the prepared folder. Name a new folder inside it.")
        names = (
            [""]
            if path.is_file()
            else [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        )
    is_ours, has_manifest = not names, False
    with suppress(PacklightError):
        is_ours, has_manifest = set(names) <= {PREPARED_MARK, *PreparedFolder(output).manifest["files"]}, True
    is_remnant = overwrite or (is_url(output) and (has_manifest or PREPARED_MARK not in names))
    if not is_ours and not (is_remnant and all(map(is_file_of_folder, names))):
        raise PacklightError(
            f"{redacted(output)} is not empty, and is no prepared folder. Choose a new folder or, if it is a damaged "
            "one, give --overwrite true."
        )


def _check_nothing_is_lost(output: str, new: Manifest) -> None:
    """Refuses to replace a prepared folder, whose sources may be gone, by one with other options or without them."""

    def files(manifest: Manifest) -> set[tuple[Any, ...]]:
        splits = manifest["splits"].items()
        return {
            (split, file[-1], entry["weight"], entry["token_share"])
            for split, entries in splits
            for entry in entries
            for file in entry["files"]
        }

    try:
        old = PreparedFolder(output).manifest
    except PacklightError:  # There is none, or `_check_destination` would have refused it.
        return
    is_alike = all(old[key] == new[key] for key in ("dataset", "options"))
    if not (is_alike and files(old) <= files(new) and old["tokenizer"].items() <= new["tokenizer"].items()):
        raise PacklightError(
            f"{redacted(output)} holds data that was prepared from other files or with other options. Choose a new "
            "folder, or replace it with --overwrite true. The work is cached, so either is quick."
        )


def _move(folder: Path, place: Path) -> None:
    for file in (file for file in folder.rglob("*") if file.is_file()):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    earlier = earlier_place(place)
    if place.exists():
        rmtree(earlier, ignore_errors=True)
        place.rename(earlier)
    folder.rename(place)
    rmtree(earlier, ignore_errors=True)


def _upload(folder: Path, url: str) -> None:
    """Uploads the folder, with its manifest last. Until then, the old manifest's checksums refuse a mix of the two."""
    stale = [name for name in files_at(url) if not (folder / name).exists()]
    with reaching(url, "written") as (system, path):
        for name in stale:
            system.rm_file(f"{path.rstrip('/')}/{name}")
    send(folder, url, last=PREPARED_MARK)
