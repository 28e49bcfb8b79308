"""Runs a function on all cores, in forked processes that inherit the task and its tokenizer."""

import gc
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any

from packlight.errors import PacklightError

_MAX_WORKERS = 32
_function: Callable[[Any], Any]


def available_cores() -> int:
    """The number of cores to use, which is 1 if this process cannot fork. Only Linux forks safely."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def mapped(
    function: Callable[[Any], Any], items: Iterable[Any], cores: int, warm_up: bool = True
) -> Generator[Any, None, None]:
    """Yields `function(item)` for each item, in order. Few are in flight, so memory does not grow with their number.

    With `warm_up`, the first item runs in this process, so that the workers inherit what it has compiled and loaded.
    """
    items = iter(items)
    head = list(islice(items, min(cores, _MAX_WORKERS) + warm_up))
    yield from map(function, head[:warm_up])
    workers, items = len(head) - warm_up, chain(head[warm_up:], items)
    if workers < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise PacklightError(
            "A process that prepares the data was killed, most likely for lack of memory, so nothing was cached of its "
            "file. Run this again with more memory, or on fewer cores, as with `taskset -c 0-3`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # Otherwise the garbage collector would touch, and so copy, all that the parent has imported.

    def leave_with_parent() -> None:
        """Ends this worker if its parent is killed, because it would otherwise hold the cache's lock for ever."""
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function(item)
