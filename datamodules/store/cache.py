"""Fills the cache: runs a task over its records on all cores, once, however many jobs ask at the same time."""

import gc
import multiprocessing
import os
import shutil
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from datamodules.core.errors import PacklightError
from datamodules.core.writing import explained
from datamodules.store.storage import Entry, Store, is_whole, write_store

Bundle = list[Entry]
"""Rows that are converted together. For most tasks that is a single row."""
Convert = Callable[[list[Bundle]], Any]

_CHUNK_CHARS = 100_000
_MAX_WORKERS = 32
_worker_convert: Convert


def open_or_build(folder: Path, bundles: Iterable[Bundle], convert: Convert, title: str) -> Store:
    """The store at `folder`, built first if it is not there. `convert` turns bundles into a sealed `Chunk`."""
    if not is_whole(folder):
        with explained(folder.parent):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not is_whole(folder):
                    _build(folder, bundles, convert, title)
    return Store(folder)


def _build(folder: Path, bundles: Iterable[Bundle], convert: Convert, title: str) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (partial, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    for other in folder.parent.glob("[!.]*.partial"):  # A killed job leaves one behind, and holds its lock no longer.
        with suppress(OSError), FileLock(other.with_suffix(".lock"), timeout=0):
            shutil.rmtree(other)
    partial.mkdir()
    try:
        progress = tqdm(desc=title, unit=" rows", delay=1, leave=False, mininterval=0.5)
        with progress, closing(_mapped(convert, _chunks(bundles, progress.update))) as chunks:
            write_store(partial, chunks)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _chunks(bundles: Iterable[Bundle], count: Callable[[int], Any]) -> Iterator[list[Bundle]]:
    chunk, chars = [], 0
    for bundle in bundles:
        chunk.append(bundle)
        chars += sum(len(entry.record.text) for entry in bundle)
        count(len(bundle))
        if chars >= _CHUNK_CHARS:
            yield chunk
            chunk, chars = [], 0
    if chunk:
        yield chunk


def _mapped(convert: Convert, chunks: Iterator[list[Bundle]]) -> Any:
    """Converts the chunks in worker processes, in order. Few are in flight, so memory does not grow with the data."""
    # Forked workers inherit the task and its tokenizer. Only Linux forks safely.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    cores = min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if can_fork else 1
    head = list(islice(chunks, cores + 1))
    yield from map(convert, head[:1])  # The first runs here, so the workers inherit a compiled template.
    workers = min(cores, len(head) - 1)
    if workers < 2:
        yield from map(convert, chain(head[1:], chunks))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (convert,))
    pending: deque[Future[Any]] = deque()
    try:
        for chunk in chain(head[1:], chunks):
            pending.append(pool.submit(_convert_in_worker, chunk))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise PacklightError(
            "A process that prepares the data was killed, most likely for lack of memory, so nothing was cached. Run "
            "this again with more memory, or on fewer cores, as with `taskset -c 0-3`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(convert: Convert) -> None:
    global _worker_convert
    _worker_convert = convert
    gc.freeze()  # Otherwise the garbage collector would touch, and so copy, all that the parent has imported.

    def leave_with_parent() -> None:
        """Ends this worker if its parent is killed, because it would otherwise hold the cache's lock for ever."""
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _convert_in_worker(chunk: list[Bundle]) -> Any:
    return _worker_convert(chunk)
