"""The cache: gives the split that a task makes of some sources, and fills it once, on all cores, if it is not there."""

import gc
import inspect
import json
import multiprocessing
import os
import shutil
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError
from datamodules.core.writing import explained, replacing_folder
from datamodules.options import DataOptions
from datamodules.sources.source import Source
from datamodules.store.borrowing import next_with_other_prompt, revised_chunk
from datamodules.store.dataset import MultiRowDataset, TaskDataset, columns_of
from datamodules.store.divisions import Holdout
from datamodules.store.grouping import grouped
from datamodules.store.runner import TaskRunner
from datamodules.store.split import Split
from datamodules.store.storage import Bundle, Entry, Sealed, Store, is_whole, write_store
from datamodules.text.tokenization import Tokenization

_SHAPING_FOLDERS = ("core", "sources", "formats", "text", "store")
_WITHOUT_SOURCE: WeakKeyDictionary[type, str] = WeakKeyDictionary()
Convert = Callable[[list[Bundle]], Sealed]

_PRIVATE = 0o700
_CHUNK_CHARS = 100_000
_MAX_WORKERS = 32
_worker_convert: Convert


@dataclass
class Converter:
    """Gives the split that a task makes of some sources, from the cache if it has been made before."""

    tokenization: Tokenization
    options: DataOptions

    @property
    def _cache_dir(self) -> Path:
        return cache_folder(self.options.cache_dir)

    def load(self, dataset: TaskDataset, sources: list[Source]) -> Split:
        def entries() -> Iterator[Entry]:
            records = ((at, record) for at, source in enumerate(sources) for record in source.records(dataset.fields))
            yield from (Entry(number, source, record) for number, (source, record) in enumerate(records))
            for source, before in zip(sources, digests, strict=True):
                if isinstance(source.data, Path) and source.digest() != before:
                    raise PacklightError(
                        f"{source.name} changed while it was being read, so nothing was cached. Run this again once "
                        "nothing writes to it."
                    )

        digests = [source.digest() for source in sources]
        store = self._store(dataset, sources, entries(), digests)
        return Split(dataset.split, store, sources)

    def hold_out(self, train: Split, dataset: TaskDataset, holdout: Holdout) -> list[Split]:
        """Moves whole conversations to a validation split. They are prepared again, as evaluation may differ."""
        held = holdout.rows(train)
        if not held.any():
            return [train]
        entries = map(train.entry, train.rows[held[train.rows]].tolist())
        store = self._store(dataset, train.sources, entries, [train.folder.name, holdout])
        return [train.keeping(~held), Split(dataset.split, store, train.sources)]

    def with_other_examples(self, train: Split, dataset: TaskDataset) -> Split:
        """The split after the task's `with_other_example`, if it has one and there is more than one prompt."""
        if dataset.with_other_example is None or (others := next_with_other_prompt(train)) is None:
            return train
        folder = self._cache_dir / digest_of([train.folder.name, train.digest])
        bundles = ([train.entry(row)] for row in np.sort(train.rows))
        store = open_or_build(folder, bundles, partial(revised_chunk, train, dataset, others), dataset)
        return Split(train.name, store, train.sources)

    def _store(self, dataset: TaskDataset, sources: list[Source], entries: Iterable[Entry], key: Any) -> Store:
        options = [sorted(group.items()) for group in (self.options.cache_key, vars(dataset.options))]
        task = [code_digest(type(dataset)), json.dumps(options, default=repr), dataset.split]
        task += ["text"] * ("completion_ids" in dataset.fields and dataset.text.prefers_text)
        folder = self._cache_dir / digest_of([self.tokenization.digest, *task, *key])
        runner = TaskRunner(dataset, sources, self.tokenization, self.options)
        if isinstance(dataset, MultiRowDataset):
            bundles = grouped(entries, dataset, runner.row, self._cache_dir)
        else:
            bundles = ([entry] for entry in entries)
        return open_or_build(folder, bundles, runner.chunk, dataset)


def cache_folder(given: str | None) -> Path:
    """Makes the cache's folder. It holds copies of rows, so it is private unless the user has made it."""
    folder = Path(given or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlight").expanduser()
    with explained(folder):
        folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not given:
        with suppress(OSError):  # A folder that is read-only or another user's can still be read from.
            folder.chmod(folder.stat().st_mode & _PRIVATE)
    return folder


@cache
def _shared_code_digest() -> str:
    package = Path(__file__).parents[1]
    return digest_of(
        file_digest(file) for folder in _SHAPING_FOLDERS for file in sorted(package.glob(f"{folder}/*.py"))
    )


def code_digest(dataset_class: type) -> str:
    """A digest of the code that shapes examples: our readers and encoders, and the files of the dataset class."""
    parts = [_shared_code_digest()]
    for cls in dataset_class.__mro__[: dataset_class.__mro__.index(TaskDataset)]:
        parts += [cls.__qualname__, source_digest(cls)]
    return digest_of(parts)


def source_digest(cls: type) -> str:
    """A digest of the file that defines a class or, in a notebook, of its methods' source.

    A class with no source at all gets a random one, so that nothing is taken from the cache of another program.
    """
    with suppress(TypeError, OSError, PacklightError):
        return file_digest(Path(inspect.getfile(cls)))
    with suppress(OSError):
        return digest_of(map(inspect.getsource, filter(inspect.isfunction, vars(cls).values())))
    return _WITHOUT_SOURCE.setdefault(cls, uuid.uuid4().hex)


def open_or_build(folder: Path, bundles: Iterable[Bundle], convert: Convert, dataset: TaskDataset) -> Store:
    """The store at `folder`, built first if it is missing or damaged."""
    if not is_whole(folder):
        with explained(folder.parent), FileLock(f"{folder}.lock"):
            if not is_whole(folder):
                _build(folder, bundles, convert, dataset)
    return Store(folder)


def _build(folder: Path, bundles: Iterable[Bundle], convert: Convert, dataset: TaskDataset) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    progress = tqdm(desc=f"Preparing {dataset.split}", unit=" rows", delay=1, leave=False, mininterval=0.5)
    chunks = _mapped(convert, _chunks(bundles, progress.update))
    with progress, replacing_folder(folder) as partial, closing(chunks):
        write_store(partial, chunks, columns_of(dataset))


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
