"""Prepares a split in parts, each with its own folder in the cache, and joins the parts into one store.

A part is one file or, where groups run across files, all the files that they span.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from datamodules.core.atomic_writes import explained, replacing_folder
from datamodules.core.digests import digest_of
from datamodules.preparing.worker_pool import mapped
from datamodules.sources.source import Source
from datamodules.store.memory_mapped import Bundle, Sealed, Store, is_current, write_store
from datamodules.store.task_dataset import TaskDataset, columns_of

_CHUNK_CHARS = 100_000


@dataclass(frozen=True)
class Part:
    """One cached part of a split. Its rows and sources count from 0, so adding files before it does not change it."""

    folder: Path
    sources: list[Source]
    bundles: Callable[[], Iterable[Bundle]]
    convert: Callable[[list[Bundle]], Sealed]
    size: int
    """About how many bytes of text the part has."""
    first_source: int = 0
    first_number: int | None = None
    """The number of the part's first row in the split, if its rows do not simply follow those of the previous part."""
    digests: Sequence[str] = ()
    """The digests of the part's sources."""


def joined(parts: Sequence[Part], sources: list[Source], dataset: TaskDataset, cores: int) -> Store:
    """The store of a whole split. Only the parts that the cache lacks are prepared."""
    if len(parts) == 1 and len(parts[0].sources) == len(sources):
        _prepare(parts[0], dataset, cores, shows_progress=True)
        return _with_class_names(Store(parts[0].folder), sources)

    def chunks() -> Iterator[Sealed]:
        prepare_all([part for part in parts if not is_current(part.folder)], dataset, cores)
        count = 0
        for part in parts:
            if len((store := _with_class_names(Store(part.folder), part.sources)).rows):
                yield store.as_chunk(count if part.first_number is None else part.first_number, part.first_source)
                count += len(store.rows)

    key = digest_of([len(sources), *((part.folder.name, part.first_source, part.first_number) for part in parts)])
    folder = parts[0].folder.with_name(key)
    _build(folder, chunks(), dataset, sources)
    return _with_class_names(Store(folder), sources)


def prepare_all(parts: Sequence[Part], dataset: TaskDataset, cores: int, title: str = "") -> None:
    """Prepares the parts. A large part is spread over the cores, and small ones get a core each."""
    total = sum(part.size for part in parts)
    cores = cores if total > 2 * _CHUNK_CHARS else 1
    bar = tqdm(
        desc=title or f"Preparing {dataset.split}",
        total=sum(len(part.sources) for part in parts),
        unit=" files",
        delay=0 if title else 1,
        leave=bool(title),
    )
    with bar:
        for is_large, run in groupby(parts, lambda part: part.size > max(total / (2 * cores), 4 * _CHUNK_CHARS)):
            group = list(run)

            def prepare(at: int, group: list[Part] = group, is_large: bool = is_large) -> int:
                _prepare(group[at], dataset, cores if is_large else 1, shows_progress=is_large)
                return len(group[at].sources)

            with closing(mapped(prepare, range(len(group)), 1 if is_large else cores, warm_up=False)) as counts:
                for count in counts:
                    bar.update(count)


def _prepare(part: Part, dataset: TaskDataset, cores: int, shows_progress: bool) -> None:
    def chunks() -> Iterator[Sealed]:
        options = {"unit": " rows", "delay": 1, "leave": False, "mininterval": 0.5, "disable": not shows_progress}
        with tqdm(desc=f"Preparing {dataset.split}", **options) as bar:
            yield from mapped(part.convert, _chunks(part.bundles(), bar.update), cores)

    _build(part.folder, chunks(), dataset, part.sources)


def _build(folder: Path, chunks: Any, dataset: TaskDataset, sources: list[Source]) -> None:
    """Writes a store unless a complete one exists. If several jobs want the same store, only one writes it."""
    if not is_current(folder):
        with explained(folder.parent), FileLock(f"{folder}.lock"):
            if not is_current(folder):
                shutil.rmtree(folder, ignore_errors=True)
                with replacing_folder(folder) as partial, closing(chunks):
                    write_store(partial, chunks, columns_of(dataset), sources)


def _with_class_names(store: Store, sources: list[Source]) -> Store:
    """Returns the store, after giving its class names to the sources, which this process may not have read."""
    for source, names in zip(sources, store.class_names, strict=True):
        source.class_names.update(names)
    return store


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
