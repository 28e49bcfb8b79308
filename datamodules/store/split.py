"""Defines a prepared split: its examples, the rows that they came from, and the values that models have added."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.digests import digest_of, file_digest
from datamodules.core.example import Column, PreparedExample, Unit
from datamodules.sources.row import Row
from datamodules.sources.source import Source
from datamodules.store.memory_mapped import CHECKSUMS, Entry, Store, bounds_of
from datamodules.store.row_report import LATER_REASONS, RowReport

RowKeys = tuple[NDArray[np.uint64], NDArray[np.int32]]
"""The keys of all rows of a store, end to end, and each row's count of them."""


class AddedColumn(NamedTuple):
    """A value that was added to a split after preparation, such as a reference model's log-probs."""

    column: Column
    entries: NDArray[Any]
    """The entries of all the split's examples, concatenated."""


class AddedColumns:
    """The columns that were added to a split after preparation. Each overrides a cached value of the same name."""

    def __init__(self, sizes: NDArray[Any]) -> None:
        self.by_program: dict[str, AddedColumn] = {}
        """The columns that the user's program has added. They stay for as long as the examples are the same."""
        self.by_run: dict[str, AddedColumn] = {}
        """The columns that belong to one model's run, and that the next run must not inherit."""
        self._sizes = sizes
        self._bounds: dict[Unit, NDArray[np.int64]] = {}

    def bounds(self, unit: Unit) -> NDArray[np.int64]:
        """The offsets into a column with one entry per `unit`: example `i` runs from offset `i` to offset `i + 1`."""
        if unit not in self._bounds:
            sizes = self._sizes
            self._bounds[unit] = np.arange(len(sizes) + 1) if unit == "example" else bounds_of(sizes[f"{unit}s"])
        return self._bounds[unit]

    def take_over(self, earlier: list["AddedColumns"]) -> bool:
        """Copies the `by_program` columns from earlier splits. Returns False if they lack an example of this split."""
        places = {identity: (split, at) for split in earlier for at, identity in enumerate(split.identities())}
        found = [places.get(identity) for identity in self.identities()]
        if not all(found):
            return False
        for name, (column, _) in earlier[0].by_program.items():
            parts = [
                s.by_program[name].entries[slice(*s.bounds(column.unit)[at : at + 2])] for s, at in filter(None, found)
            ]
            self.by_program[name] = AddedColumn(column, np.concatenate(parts))
        return True

    def identities(self) -> list[tuple[int, ...]]:
        return self._sizes[["digest", "sequences", "targets"]].tolist()

    def of_example(self, index: int) -> tuple[dict[str, NDArray[Any]], dict[str, Column]]:
        """One example's values and their columns."""
        values, columns = {}, {}
        for name, (column, entries) in (self.by_program | self.by_run).items():
            values[name], columns[name] = entries[slice(*self.bounds(column.unit)[index : index + 2])], column
        return values, columns


@dataclass(frozen=True)
class HeldOut:
    """The rows that a run has held out, as its checkpoints record them."""

    key: str
    """A digest of the sources, and of the options that divided them."""
    rows: bytes
    """A bit for each row, in input order."""

    @classmethod
    def of(cls, key: str, train: "Split") -> "HeldOut":
        return cls(key, np.packbits(train.row_status[np.argsort(train.numbers)] < 0).tobytes())

    def mask(self, train: "Split") -> NDArray[np.bool_]:
        """For each row of the store, whether it is held out."""
        return np.unpackbits(np.frombuffer(self.rows, np.uint8), count=len(train.numbers))[train.numbers] > 0


class StoredRow(NamedTuple):
    """A row's link to the example that it gave."""

    number: int
    """The row's number in the input."""
    example: int
    """The index of its first example, or -1 if it has none."""
    sequences: range
    """Which of that example's sequences came from this row."""
    is_cut: bool


class Split:
    """Some or all of the rows in a store. Examples are numbered from 0, and rows keep their numbers in the input.

    A held-out split stores only its own rows, and a group's rows are stored together. So a row's position in the store
    can differ from its number. `rows`, the `row` of `sizes`, and every argument that is named `position` are positions.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        sources: list[Source],
        cache: Path,
        row_status: NDArray[np.int8] | None = None,
        keys: RowKeys | None = None,
    ) -> None:
        self.row_status = row_status = np.zeros(len(store.rows), np.int8) if row_status is None else row_status
        """For each row of the store: 0, or -1 if another split has it, or the number of one of the `LATER_REASONS`."""
        kept, self._trained = row_status >= 0, row_status == 0
        self.name, self.sources, self._store = name, sources, store
        self.folder, self.cache = store.folder, cache
        """The store's folder, which is in the cache or in a prepared folder, and the cache."""
        self.images = store.images
        self.row_sources, self.row_prompts = store.rows["source"], store.rows["prompt"]
        """At each position, the number of the row's source, and a hash of its prompt that is 0 if that is unknown."""
        self.row_names, self.row_examples = store.rows["named"], store.rows["example"]
        """At each position, a hash of the row's `holdout_by` value, and its example's number in the store, or -1."""
        self._keys = keys or (None if store.keys is None else (store.keys, store.rows["keys"]))
        self.used_rows = np.flatnonzero(self._trained & (self.row_examples >= 0))
        """The positions of the rows that have an example here."""
        self.numbers = store.rows["number"]
        """At each position, the row's number in the input."""
        self._input_order = np.argsort(self.numbers, kind="stable")
        self.rows = self._input_order[kept[self._input_order]]
        """The positions of the split's rows, in input order."""
        self._indices = np.flatnonzero(self._trained[store.examples["row"]])
        self.sizes = store.examples[self._indices]
        """Each example's counts of sequences, tokens and loss terms, from which batches are planned."""
        self.row_numbers = self.numbers[self.sizes["row"]]
        """Each example's row in the input, or the first of its rows."""
        self.row_report = RowReport(name, store, self.rows, row_status, self.locate)
        self.added = AddedColumns(self.sizes)
        self.named_subsets: dict[str, NDArray[np.int64]] = {}
        """The indices of the examples with each value of `metrics_by`."""
        self.subsets: dict[str, NDArray[np.int64]] = {}
        """The subsets that are evaluated, if any: `named_subsets`, with any examples that the model was trained on
        moved to a separate subset."""
        self.uncounted = np.zeros(0, np.int64)
        """The indices of the examples that the whole split's metrics exclude, because the model has seen them."""
        self.is_left_out = False
        """Whether the model was trained on all examples before this run, which therefore evaluates none of them."""
        self.is_weighted = bool((self.sizes["weight"] != 1).any())

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def digest(self) -> str:
        """Identifies what a model would be fed. Checkpoints hold it, so the way that it is computed must not change."""
        return digest_of([self._store.digest, np.packbits(self._trained).tobytes()])

    @property
    def store_digest(self) -> str:
        """Identifies the examples of the whole store, whichever of them this split has."""
        return self._store.digest

    @cached_property
    def key(self) -> str:
        """Identifies all that the store holds, its rows' text too."""
        return file_digest(self.folder / CHECKSUMS)

    @property
    def has_targets(self) -> bool:
        return self._store.has_targets

    @property
    def keys(self) -> RowKeys:
        assert self._keys is not None
        return self._keys

    def with_keys(self, make: Callable[["Split"], RowKeys]) -> "Split":
        """This split if it has row hashes, or else a copy with the hashes that `make` computes."""
        return (
            self if self._keys else Split(self.name, self._store, self.sources, self.cache, self.row_status, make(self))
        )

    def has_text(self, pattern: re.Pattern[bytes]) -> bool:
        return self._store.has_text(pattern)

    def keeping(self, kept: NDArray[np.bool_]) -> "Split":
        """A split of only the rows that the mask `kept` selects."""
        return self._with_row_status(np.where(kept, self.row_status, -1))

    def without(self, marked: NDArray[np.bool_], reason: str) -> "Split":
        """The split without the examples of the `marked` rows, which its `RowReport` then lists as dropped."""
        return self._with_row_status(
            np.where(self.with_partners(marked) & self._trained, LATER_REASONS.index(reason) + 1, self.row_status)
        )

    def _with_row_status(self, row_status: NDArray[Any]) -> "Split":
        split = Split(self.name, self._store, self.sources, self.cache, row_status.astype(np.int8), self._keys)
        split.images = self.images
        return split

    def with_partners(self, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The marked rows that have an example, and all other rows that contribute to the same examples."""
        return np.isin(self.row_examples, self.row_examples[marked]) & (self.row_examples >= 0)

    def examples_of(self, marked: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The indices of the examples to which any of the marked rows has contributed."""
        return np.flatnonzero(self.with_partners(marked)[self.sizes["row"]])

    def example(self, index: int) -> PreparedExample:
        index = range(len(self))[index]
        sequences, values, prompt = self._store.example(self._indices[index])
        added, columns = self.added.of_example(index)
        return PreparedExample(
            sequences,
            values | added,
            prompt,
            int(self.row_numbers[index]),
            index,
            columns,
            float(self.sizes["weight"][index]),
        )

    def values(self, name: str) -> NDArray[np.float32]:
        """A cached value that has one number for each example. It is NaN if the task does not give that value."""
        return self._store.values(name)[self._indices]

    def tokens_on(self, prefix: NDArray[np.int32]) -> NDArray[np.int64]:
        """For each example, how many tokens of `prefix` all its sequences begin with."""
        return self._store.tokens_on(prefix)[self._indices]

    def position(self, number: int) -> int:
        """Where the store has the input row with this number."""
        at = bisect_left(self._input_order, number, key=self.numbers.__getitem__)
        if at == len(self.numbers) or self.numbers[self._input_order[at]] != number:
            raise IndexError(f"The {self.name} split has no row {number}.")
        return int(self._input_order[at])

    def stored_row(self, position: int) -> StoredRow:
        row = self._store.rows[position]
        example = (
            int(self._indices.searchsorted(row["example"])) if row["example"] >= 0 and self._trained[position] else -1
        )
        sequences = range(row["first_sequence"], row["first_sequence"] + row["sequences"])
        return StoredRow(int(row["number"]), example, sequences, bool(row["is_cut"]))

    def entry(self, position: int) -> Entry:
        """The row as it was read."""
        return self._store.entry(position)

    def source_row(self, number: int) -> Row:
        _, source, record = self.entry(self.position(number))
        return self.sources[source].row(record.text, record.line)

    def locate(self, position: int) -> str:
        """The file and line of a row, for a message."""
        return self.sources[self.row_sources[position]].locate(self._store.rows["line"][position])
