"""Caches the split that a task makes of some sources. A split that is missing is prepared once, on all cores."""

import inspect
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from datamodules.core.atomic_writes import explained, replacing
from datamodules.core.digests import digest_of, file_digest
from datamodules.core.example import Example
from datamodules.options import DataOptions
from datamodules.preparing.benchmark_exclusion import Exclusion
from datamodules.preparing.cache_parts import Part, joined
from datamodules.preparing.example_builder import ExampleBuilder
from datamodules.preparing.kto_kl_pairs import next_with_other_prompt, revised_chunk
from datamodules.preparing.row_groups import grouped, key_of, spans_of
from datamodules.preparing.worker_pool import available_cores, mapped
from datamodules.sources.source import Source
from datamodules.store.memory_mapped import Bundle, Entry, bounds_of, store_in_memory
from datamodules.store.split import RowKeys, Split
from datamodules.store.task_dataset import MultiRowDataset, TaskDataset, columns_of
from datamodules.text.tokenizer_setup import Tokenization
from packlight import errors, layouts
from packlight.errors import PacklightError

_FOLDERS_IN_CODE_DIGEST = ("core", "sources", "formats", "text", "store", "splitting", "preparing")
_RANDOM_DIGESTS: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_PRIVATE_MODE, _BYTES_WORTH_A_FORK = 0o700, 1_000_000
Each = Callable[[Callable[[Sequence[int]], list[Any]], int], list[Any]]
"""`each(results_for, count)` gives the results for `range(count)`. `results_for` computes any range of them."""


def _compute_locally(results_for: Callable[[Sequence[int]], list[Any]], count: int) -> list[Any]:
    return results_for(range(count))


@dataclass
class SplitCache:
    """Gives the split that a task makes of some sources, from the cache as far as it has been made before."""

    tokenization: Tokenization
    options: DataOptions
    cores: int = field(default_factory=available_cores)

    @cached_property
    def cache(self) -> Path:
        return cache_folder(self.options.cache_dir)

    def parts(self, dataset: TaskDataset, sources: list[Source], each: Each = _compute_locally) -> list[Part]:
        """The parts into which the sources are divided. `each` may spread the work of finding them over machines."""
        digests = each(lambda numbers: [sources[at].digest() for at in numbers], len(sources))
        runner = self._runner(dataset, sources)
        key, bounds = self._key(runner), list(range(len(sources) + 1))
        if isinstance(dataset, MultiRowDataset) and len(sources) > 1:

            def group_keys(at: int) -> NDArray[np.uint64]:
                return self._group_keys(replace(runner, sources=[sources[at]]), digests[at], key)

            cores = self.cores if sum(source.size for source in sources) > _BYTES_WORTH_A_FORK else 1
            bounds = spans_of(each(lambda numbers: list(mapped(group_keys, numbers, cores)), len(sources)))
        parts = []
        for start, end in pairwise(bounds):
            part_sources = sources[start:end]
            entries = partial(self._entries, dataset, part_sources, digests[start:end])
            # Image paths are relative, so the key needs the folder of each source that has images.
            image_folders = [source.folder for source in part_sources if source.rules.images == "read"]
            folder = self.cache / digest_of([key, *digests[start:end], *image_folders])
            size = sum(source.size for source in part_sources)
            part = self._part(replace(runner, sources=part_sources), folder, entries, size, start)
            parts.append(replace(part, digests=digests[start:end]))
        return parts

    def load(self, dataset: TaskDataset, parts: list[Part]) -> Split:
        sources = [source for part in parts for source in part.sources]
        return Split(dataset.split, joined(parts, sources, dataset, self.cores), sources, self.cache)

    def in_memory(self, dataset: TaskDataset, sources: list[Source], groups_rows: bool) -> Split:
        """The split of rows that are in memory, made in this process and without the cache."""
        runner = ExampleBuilder(
            dataset, sources, self.tokenization, self.options, False, None, None, lambda example: []
        )
        records = ((at, record) for at, source in enumerate(sources) for record in source.records(dataset.fields, None))
        entries = [Entry(number, source, record) for number, (source, record) in enumerate(records)]
        bundles = [[entry] for entry in entries]
        if groups_rows and isinstance(dataset, MultiRowDataset):
            bundles = list(grouped(entries, dataset, runner.row, None))
        store = store_in_memory([runner.chunk(bundles)] if bundles else [], columns_of(dataset), sources)
        return Split(dataset.split, store, sources, Path())

    def hold_out(self, train: Split, parts: list[Part], dataset: TaskDataset, held: NDArray[np.bool_]) -> list[Split]:
        """Moves the `held` rows to a validation set. They are prepared again, as evaluation may read them differently.

        Each of the training split's `parts` gives a part of its own, so a new file changes only a few of them.
        """
        held = train.with_partners(held) & (train.row_status == 0)
        if not held.any():
            return [train]
        runner, found = self._runner(dataset, train.sources), []
        key, starts = self._key(runner), [part.first_source for part in parts]
        bounds = train.row_sources[train.rows].searchsorted([*starts, len(train.sources)]).tolist()
        for part, (first, end) in zip(parts, pairwise(bounds), strict=True):
            if len(numbers := np.flatnonzero(held[train.rows[first:end]])):

                def entries(
                    numbers: Any = numbers, first: int = first, source: int = part.first_source
                ) -> Iterator[Entry]:
                    for entry in map(train.entry, train.rows[first + numbers].tolist()):
                        yield Entry(entry.number - first, entry.source - source, entry.record)

                folder = self.cache / digest_of([key, part.folder.name, numbers.tolist()])
                size = part.size * len(numbers) // (end - first)
                found.append(
                    replace(
                        self._part(replace(runner, sources=part.sources), folder, entries, size, part.first_source),
                        first_number=first,
                    )
                )
        store = joined(found, train.sources, dataset, self.cores)
        return [train.keeping(~held), Split(dataset.split, store, train.sources, self.cache)]

    def with_other_examples(self, train: Split, dataset: TaskDataset) -> Split:
        """The split after the task's `with_other_example`, if it has one and there is more than one prompt."""
        if dataset.with_other_example is None or (others := next_with_other_prompt(train)) is None:
            return train
        key = [train.key, train.digest, train.row_status.tobytes(), code_digest(type(dataset)), dataset.text.max_length]
        convert = partial(revised_chunk, train, dataset, others)
        part = Part(
            self.cache / digest_of(key),
            train.sources,
            lambda: ([train.entry(row)] for row in np.sort(train.rows)),
            convert,
            0,
        )
        revised = Split(train.name, joined([part], train.sources, dataset, self.cores), train.sources, self.cache)
        revised.images = train.images
        return revised

    def other_keys(self, split: Split, dataset: TaskDataset, keys_of: Callable[[Example], list[int]]) -> RowKeys:
        """Runs the task on a split's rows again, for keys that its store does not have."""
        options = replace(self.options, bad_rows="skip", overlong=self.options.overlong and "truncate")
        runner = ExampleBuilder(dataset, split.sources, self.tokenization, options, False, None, self.cache, keys_of)
        order = np.argsort(split.numbers)
        folder = self.cache / digest_of([self._key(runner), split.key, keys_of.__name__])
        part = self._part(runner, folder, lambda: map(split.entry, order.tolist()), 0, 0)
        again = Split(split.name, joined([part], split.sources, dataset, self.cores), split.sources, self.cache)
        (keys, counts), places = again.keys, np.argsort(again.numbers)[np.argsort(order)]
        starts, counts = bounds_of(counts)[places], counts[places]
        return keys[np.repeat(starts - bounds_of(counts)[:-1], counts) + np.arange(len(keys))], counts

    def _runner(self, dataset: TaskDataset, sources: list[Source]) -> ExampleBuilder:
        excludes = dataset.split == "train" and self.options.exclude is not None
        exclusion = Exclusion(self.options.exclude, self.cache) if excludes else None
        # Among several sources, `columns` may name a column that is meant for another.
        checks_columns = len(sources) == 1 and dataset.split != "predict" and bool(sources[0].rules.mapped)
        return ExampleBuilder(dataset, sources, self.tokenization, self.options, checks_columns, exclusion, self.cache)

    def _key(self, runner: ExampleBuilder) -> str:
        """A digest of everything that decides what a row becomes, except the row's source."""
        dataset = runner.dataset
        options = [sorted(group.items()) for group in (self.options.cache_key, vars(dataset.options))]
        task = [code_digest(type(dataset)), json.dumps(options, default=repr), dataset.split, runner.checks_columns]
        reading = [
            "completion_ids" in dataset.fields and dataset.text.prefers_text,
            runner.exclusion and runner.exclusion.digest,
        ]
        return digest_of([self.tokenization.digest, *task, *reading])

    def _part(
        self, runner: ExampleBuilder, folder: Path, entries: Callable[[], Iterable[Entry]], size: int, first_source: int
    ) -> Part:
        def bundles() -> Iterable[Bundle]:
            if isinstance(runner.dataset, MultiRowDataset):
                return grouped(entries(), runner.dataset, runner.row, self.cache)
            return ([entry] for entry in entries())

        return Part(folder, runner.sources, bundles, runner.chunk, size, first_source)

    def _entries(self, dataset: TaskDataset, sources: list[Source], digests: list[str]) -> Iterator[Entry]:
        records = (
            (at, record) for at, source in enumerate(sources) for record in source.records(dataset.fields, self.cache)
        )
        yield from (Entry(number, source, record) for number, (source, record) in enumerate(records))
        for source, before in zip(sources, digests, strict=True):
            source.check_unchanged(before)

    def _group_keys(self, runner: ExampleBuilder, digest: str, key: str) -> NDArray[np.uint64]:
        """The distinct group keys of one source. Their cache file begins with a checksum of the keys."""
        path = self.cache / "groups" / digest_of([key, digest])
        with suppress(OSError):
            if (data := path.read_bytes())[:32].decode(errors="replace") == digest_of([data[32:]]):
                return np.frombuffer(data[32:], np.uint64)
        entries = self._entries(runner.dataset, runner.sources, [digest])
        keys = np.unique(np.fromiter((key_of(entry, runner.dataset, runner.row) for entry in entries), np.uint64))
        with replacing(path) as file:
            file.write(digest_of([keys.tobytes()]).encode() + keys.tobytes())
        return keys


def cache_folder(given: str | None) -> Path:
    """Makes the cache's folder. It holds copies of rows, so it is private unless the user has made it."""
    folder = Path(given or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlight").expanduser()
    with explained(folder):
        folder.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
    if not given:
        with suppress(OSError):  # A folder that is read-only or another user's can still be read from.
            folder.chmod(folder.stat().st_mode & _PRIVATE_MODE)
    return folder


@cache
def _shared_code_digest() -> str:
    package = Path(__file__).parents[1]
    files = [file for folder in _FOLDERS_IN_CODE_DIGEST for file in sorted(package.glob(f"{folder}/*.py"))]
    return digest_of(map(file_digest, [*files, Path(layouts.__file__), Path(errors.__file__)]))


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
    return _RANDOM_DIGESTS.setdefault(cls, uuid.uuid4().hex)
