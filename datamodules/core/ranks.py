"""Keeps the ranks of a distributed run in step: gathers and broadcasts values, and raises errors on all ranks."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from datamodules.core.errors import UnreadableRow
from packlight.errors import PacklightError
from packlight.rank_logging import rank_and_count

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1


def global_seed() -> int:
    """The seed that was given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def gathered(value: T) -> list[T]:
    """Gives every rank the list of all ranks' values. All ranks must call it."""
    values: list[Any] = [value] * rank_and_count()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def from_first_rank(value: T) -> T:
    """Gives every rank the first rank's value. All ranks must call it."""
    box = [value]
    if rank_and_count()[1] > 1:
        dist.broadcast_object_list(box, 0)
    return box[0]


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on any rank, all ranks raise that error, so that none is left waiting for the others."""
    failure = None
    try:
        yield
    except PacklightError as error:
        # A subclass may take other arguments, and could then not be sent.
        failure = (UnreadableRow if isinstance(error, UnreadableRow) else PacklightError)(str(error))
    if first := next(filter(None, gathered(failure)), None):
        raise first


def on_first_rank(work: Callable[[], object]) -> None:
    """Runs `work` on the first rank, which broadcasts a heartbeat so that the waiting ranks do not time out."""
    rank, count = rank_and_count()
    with together():
        if count == 1:
            work()
        elif rank > 0:
            while from_first_rank(True):
                pass
        else:
            with ThreadPoolExecutor(1) as pool:
                working = pool.submit(work)
                while from_first_rank(not wait([working], _HEARTBEAT_SECONDS).done):
                    pass
            working.result()
