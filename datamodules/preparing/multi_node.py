"""Divides the preparation of files among the ranks of torch.distributed, and gathers the results in rank 0's cache.

The ranks need no disk in common. Each keeps its own parts in its own cache, so a job that is stopped loses few.
"""

import os
import shutil
import socket
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist

from datamodules.core.atomic_writes import replacing_folder
from datamodules.core.ranks import from_first_rank, gathered, together
from datamodules.preparing.cache import SplitCache
from datamodules.preparing.cache_parts import Part, prepare_all
from datamodules.sources.source import Source
from datamodules.store.memory_mapped import is_current
from datamodules.store.task_dataset import TaskDataset
from packlight.errors import PacklightError
from packlight.rank_logging import Log, rank_and_count

_BLOCK_BYTES = 1 << 26


def cores_of_this_rank(cores: int) -> int:
    """The number of cores for this rank. Ranks that a launcher has put on the same cores divide them."""
    place = socket.gethostname(), sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return max(1, cores // gathered(place).count(place))


def prepare_together(converter: SplitCache, dataset: TaskDataset, sources: list[Source], log: Log) -> list[Part]:
    """Prepares the sources on all ranks, which must all call this. Afterwards rank 0's cache has every part."""
    rank, count = rank_and_count()
    _check_same([source.name for source in sources])
    parts = converter.parts(dataset, sources, _divided)
    _check_same([part.folder.name for part in parts])
    cached_by_rank = gathered([is_current(part.folder) for part in parts])
    owners = _owners(parts, cached_by_rank)
    is_new = [not any(cached[at] for cached in cached_by_rank) for at in range(len(parts))]
    new = sum(len(part.sources) for part, todo in zip(parts, is_new, strict=True) if todo)
    log.once(
        f"{dataset.split}: {len(sources) - new} of {len(sources)} files are prepared already"
        + f", and {count} ranks divide the rest" * (count > 1 and new > 0)
        + "."
    )
    with together():
        if assigned := [
            part for part, owner, todo in zip(parts, owners, is_new, strict=True) if todo and owner == rank
        ]:
            prepare_all(
                assigned, dataset, converter.cores, f"Preparing {dataset.split}" + f" on rank {rank}" * (count > 1)
            )
    lacking = from_first_rank(
        [at for at, part in enumerate(parts) if rank == 0 and owners[at] and not is_current(part.folder)]
    )
    for at in lacking:
        if rank == owners[at]:
            _send(parts[at].folder)
        elif rank == 0:
            _receive(parts[at].folder, owners[at])
    gathered(None)  # A rank that has sent its last part must not leave before that has arrived.
    return parts


def _divided(results_for: Callable[[Sequence[int]], list[Any]], count: int) -> list[Any]:
    rank, ranks = rank_and_count()
    with together():
        local_results = results_for(range(count * rank // ranks, count * (rank + 1) // ranks))
    return list(chain.from_iterable(gathered(local_results)))


def _check_same(names: list[str]) -> None:
    if any(rank_names != names for rank_names in gathered(names)):
        raise PacklightError(
            "The ranks do not see the same files, options and libraries. Run the same command on each, from the same "
            "folder and environment."
        )


def _owners(parts: list[Part], cached_by_rank: list[list[bool]]) -> list[int]:
    """The rank for each part: one that has it cached or else, from the largest part down, the least loaded rank."""
    owners, loads = [0] * len(parts), [0] * len(cached_by_rank)
    for at in sorted(range(len(parts)), key=lambda at: -parts[at].size):
        holders = [rank for rank, cached in enumerate(cached_by_rank) if cached[at]]
        owners[at] = holders[0] if holders else loads.index(min(loads))
        loads[owners[at]] += 0 if holders else parts[at].size + 1
    return owners


def _send(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            for block in chain([b""], iter(partial(file.read, _BLOCK_BYTES), b"")):
                dist.send_object_list([(path.name, block)], 0)
    dist.send_object_list([None], 0)


def _receive(folder: Path, owner: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with replacing_folder(folder) as incoming:
        box: list[Any] = [None]
        while True:
            dist.recv_object_list(box, owner)
            if box[0] is None:
                break
            name, block = box[0]
            with (incoming / name).open("ab") as file:
                file.write(block)
