"""Converts sources to a cached split by running the task on each row, and holds out rows for validation."""

import inspect
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.errors import BadRow, DropRow, PacklightError, TooLong
from datamodules.core.example import Example, count_targets
from datamodules.prepared.cache import SourceRecord, open_or_build
from datamodules.prepared.dataset import TaskDataset, token_value_names
from datamodules.prepared.split import BAD_ROW, Split
from datamodules.prepared.store import Chunk, Remark, Store
from datamodules.reading.files import Record
from datamodules.reading.row import Row
from datamodules.reading.sources import Source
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
        def records() -> Iterator[SourceRecord]:
            for number, source in enumerate(sources):
                yield from ((number, record) for record in source.records(dataset.fields))

        store = self._store(dataset, sources, records(), [source.digest() for source in sources])
        return Split(dataset.split, store, sources)

    def hold_out(self, train: Split, dataset: TaskDataset, fraction: float) -> list[Split]:
        """Moves whole prompts to a validation split. They are prepared again, as a task may evaluate differently."""
        store, sources = train.store, train.sources
        held = _held_out(store.rows["prompt"], fraction)
        numbers = np.flatnonzero(held)
        if not len(numbers):
            return [train]
        rows = store.rows[numbers]
        records = (
            (int(row["source"]), Record(int(row["line"]), store.text(number)))
            for number, row in zip(numbers.tolist(), rows, strict=True)
        )
        val_store = self._store(dataset, sources, records, [store.folder.name, fraction])
        return [
            Split(train.name, store, sources, kept=~held),
            Split(dataset.split, val_store, sources, numbers=numbers),
        ]

    def _store(self, dataset: TaskDataset, sources: list[Source], records: Iterable[SourceRecord], key: Any) -> Store:
        options = json.dumps(vars(dataset.options), sort_keys=True, default=repr)
        task = [_code_digest(type(dataset)), options, dataset.split]
        settings = [self.tokenization.digest, self.options.overlong, self.options.bad_rows]
        folder = self._cache_dir / digest_of([*settings, *task, *key])
        return open_or_build(folder, records, partial(self._convert, dataset, sources), f"Preparing {dataset.split}")

    def _convert(self, dataset: TaskDataset, sources: list[Source], records: list[SourceRecord]) -> Any:
        chunk = Chunk()
        for number, record in records:
            examples: list[Example] = []
            try:
                examples, notes = self._examples(dataset, sources[number], record, len(sources) == 1)
                remark = Remark(notes=notes)
            except DropRow as drop:
                if isinstance(drop, TooLong) and self.options.overlong == "error":
                    raise PacklightError(
                        f"{sources[number].locate(record.line)}: the row is longer than the limit allows. "
                        f"Raise max_length (now {dataset.text.max_length}), or set --data.overlong to truncate or drop."
                    ) from None
                remark = Remark(str(drop))
            except BadRow as error:
                if self.options.bad_rows == "error":
                    where = sources[number].locate(record.line)
                    raise PacklightError(f"{where}, {error} (--data.bad_rows skip leaves such rows out.)") from None
                remark = Remark(BAD_ROW, str(error))
            for example in examples:
                chunk.add_example(example, dataset.weight(example))
            chunk.add_row(number, record.line, record.text, examples[0].prompt if examples else None, remark)
        return chunk.sealed()

    def _examples(
        self, dataset: TaskDataset, source: Source, record: Record, is_only_source: bool
    ) -> tuple[list[Example], tuple[str, ...]]:
        if record.problem:
            raise BadRow("", record.problem)
        text, text_notes = self.tokenization.encoder, self.tokenization.template.notes
        text_notes.clear()
        self.tokenization.codec.trim_memo()
        row = Row(record.text, source.columns, source.is_table, source.locate(record.line))
        if is_only_source and dataset.split != "predict":  # Otherwise a column may be meant for another source.
            row._check_columns()
        examples = dataset.examples(row)
        if not examples:
            raise DropRow("nothing_to_train")
        for tokens in (tokens for example in examples for tokens in example.sequences):
            if not 0 < len(tokens) <= text.max_length:
                raise BadRow("", f"it gives a sequence of {len(tokens)} tokens, and max_length is {text.max_length}.")
            if tokens.cut and self.options.overlong != "truncate":
                raise TooLong("overlong")
        for name in token_value_names(dataset):
            for example in examples:
                if name in example.values and (size := np.size(example.values[name])) != count_targets(example):
                    raise BadRow(
                        "", f"the token value '{name}' has {size} numbers for {count_targets(example)} targets."
                    )
        return examples, tuple(sorted(row._notes | text_notes))


def _held_out(prompts: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Which rows to hold out. Prompts are taken in the order of their hashes, whatever the seed and the rows' order."""
    keys, counts = np.unique(prompts[prompts != 0], return_counts=True)
    wanted = round(fraction * counts.sum())
    eligible = counts <= max(2 * wanted, counts.min(initial=len(prompts)))
    taken = int(np.searchsorted(np.cumsum(counts[eligible]), wanted)) + 1 if wanted else 0
    return np.isin(prompts, keys[eligible][: max(0, min(taken, len(keys) - 1))])


@cache
def _shared_code_digest() -> str:
    package = Path(__file__).parents[1]
    return digest_of(
        file_digest(file) for folder in _SHAPING_FOLDERS for file in sorted(package.glob(f"{folder}/*.py"))
    )


def _code_digest(dataset_class: type) -> str:
    """A digest of the code that shapes examples: our readers and encoders, and the files of the dataset class."""
    parts = [_shared_code_digest()]
    for cls in dataset_class.__mro__[: dataset_class.__mro__.index(TaskDataset)]:
        try:
            parts += [cls.__qualname__, file_digest(Path(inspect.getfile(cls)))]
        except (TypeError, OSError, PacklightError):  # A class from a notebook has no file, only bytecode.
            codes = [method.__code__ for method in vars(cls).values() if inspect.isfunction(method)]
            parts += [str((code.co_code, code.co_consts, code.co_names)) for code in codes]
    return digest_of(parts)
