"""Gives the cached split that a task makes of some sources, and holds out rows for validation."""

import inspect
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import PacklightError
from datamodules.sources.source import Source
from datamodules.store.cache import open_or_build
from datamodules.store.dataset import MultiRowDataset, TaskDataset
from datamodules.store.grouping import grouped
from datamodules.store.holdout import Holdout
from datamodules.store.runner import TaskRunner, next_with_other_prompt, revised_chunk
from datamodules.store.split import Split
from datamodules.store.storage import Entry, Store
from datamodules.text.tokenization import Tokenization

_SHAPING_FOLDERS = ("core", "reading", "text", "prepared")


@dataclass
class Converter:
    """Gives the split that a task makes of some sources, from the cache if it has been made before."""

    tokenization: Tokenization
    options: Any

    @property
    def _cache_dir(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlight"
        return Path(self.options.cache_dir or default).expanduser()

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
        """Moves whole prompts to a validation split. They are prepared again, as a task may evaluate differently."""
        store, sources = train.store, train.sources
        held = holdout.rows(store.rows["prompt"])
        if not held.any():
            return [train]
        entries = map(store.entry, train.rows[held[train.rows]].tolist())
        val_store = self._store(dataset, sources, entries, [store.folder.name, holdout])
        return [Split(train.name, store, sources, kept=~held), Split(dataset.split, val_store, sources)]

    def with_other_examples(self, train: Split, dataset: TaskDataset) -> Split:
        """The split after the task's `with_other_example`, if it has one and there is more than one prompt."""
        if dataset.with_other_example is None or (others := next_with_other_prompt(train)) is None:
            return train
        folder = self._cache_dir / digest_of([train.store.folder.name, train.digest])
        bundles = ([train.store.entry(row)] for row in np.sort(train.rows))
        store = open_or_build(folder, bundles, partial(revised_chunk, train, dataset, others), "Completing train")
        return Split(train.name, store, train.sources)

    def _store(self, dataset: TaskDataset, sources: list[Source], entries: Iterable[Entry], key: Any) -> Store:
        options = json.dumps(vars(dataset.options), sort_keys=True, default=repr)
        task = [code_digest(type(dataset)), options, dataset.split]
        settings = [self.tokenization.digest, self.options.overlong, self.options.bad_rows]
        folder = self._cache_dir / digest_of([*settings, *task, *key])
        runner = TaskRunner(dataset, sources, self.tokenization, self.options.overlong, self.options.bad_rows)
        if isinstance(dataset, MultiRowDataset):
            bundles = grouped(entries, dataset, runner.row, self._cache_dir)
        else:
            bundles = ([entry] for entry in entries)
        return open_or_build(folder, bundles, runner.chunk, f"Preparing {dataset.split}")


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
        try:
            parts += [cls.__qualname__, file_digest(Path(inspect.getfile(cls)))]
        except (TypeError, OSError, PacklightError):  # A class from a notebook has no file, only bytecode.
            codes = [method.__code__ for method in vars(cls).values() if inspect.isfunction(method)]
            parts += [str((code.co_code, code.co_consts, code.co_names)) for code in codes]
    return digest_of(parts)
