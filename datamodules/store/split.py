"""One prepared split: its examples, the way back to their rows, and an account of every row."""

from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.digests import digest_of
from datamodules.core.example import PreparedExample, Unit
from datamodules.sources.row import CORRECTED, Row
from datamodules.sources.source import Source
from datamodules.store.storage import Remark, Store, bounds_of
from datamodules.text.fitting import LOST_REPLIES

BAD_ROW, FILTERED = "bad_row", "filtered"


class Column(NamedTuple):
    """Numbers that a model has computed for a split: one for each example, sequence or target."""

    numbers: NDArray[np.float32]
    unit: Unit = "example"


class Split:
    """Some or all of the rows in a store. Examples are numbered from 0, and rows keep their numbers in the input.

    A held-out split stores only its own rows, and a group's rows are stored together. So a row's position in the store
    can differ from its number. `rows`, the `row` of `sizes`, and the arguments of `locate` and `remark` are positions.
    """

    def __init__(self, name: str, store: Store, sources: list[Source], kept: NDArray[np.bool_] | None = None) -> None:
        """`kept` selects rows of the store."""
        self.name, self.store, self.sources = name, store, sources
        self._numbers = store.rows["number"]
        self._input_order = np.argsort(self._numbers, kind="stable")
        self.rows = self._input_order if kept is None else self._input_order[kept[self._input_order]]
        """The positions of the split's rows, in input order."""
        self._indices = np.arange(len(store.examples)) if kept is None else np.flatnonzero(kept[store.examples["row"]])
        self.sizes = store.examples[self._indices]
        """Each example's counts of sequences, tokens and loss terms, from which batches are planned."""
        self.row_numbers = self._numbers[self.sizes["row"]]
        """Each example's row in the input, or the first of its rows."""
        self.added: dict[str, Column] = {}
        """Columns that the user's program has added. Each takes the place of a cached value of the same name."""
        self.added_for_run: dict[str, Column] = {}
        """The same for columns that belong to one model's run, and that the next run must not inherit."""
        self.subsets: dict[str, NDArray[np.int64]] = {}
        """Under `metrics_by`, the indices of the examples that have each value."""
        self._bounds: dict[Unit, NDArray[np.int64]] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def digest(self) -> str:
        """Identifies what a model would be fed. Checkpoints hold it, so the way that it is computed must not change."""
        return digest_of(
            [self.store.digest, np.packbits(np.isin(np.arange(len(self.store.rows)), self.rows)).tobytes()]
        )

    def bounds(self, unit: Unit) -> NDArray[np.int64]:
        """In a column with a number for each `unit`, those of example `i` run from entry `i` to entry `i + 1`."""
        if unit not in self._bounds:
            self._bounds[unit] = np.arange(len(self) + 1) if unit == "example" else bounds_of(self.sizes[f"{unit}s"])
        return self._bounds[unit]

    def example(self, index: int) -> PreparedExample:
        index = range(len(self))[index]
        sequences, values, prompt = self.store.example(self._indices[index])
        units = {}
        for name, (numbers, unit) in (self.added | self.added_for_run).items():
            values[name], units[name] = numbers[slice(*self.bounds(unit)[index : index + 2])], unit
        return PreparedExample(sequences, values, prompt, int(self.row_numbers[index]), index, units)

    def values(self, name: str) -> NDArray[np.float32]:
        """A cached value that has one number for each example. It is NaN if the task does not give that value."""
        return self.store.values(name)[self._indices]

    def tokens_on(self, prefix: NDArray[np.int32]) -> NDArray[np.int64]:
        """For each example, how many of these ids all its sequences begin with."""
        return self.store.tokens_on(prefix)[self._indices]

    def position(self, number: int) -> int:
        """Where the store has the input row with this number."""
        at = bisect_left(self._input_order, number, key=self._numbers.__getitem__)
        if at == len(self._numbers) or self._numbers[self._input_order[at]] != number:
            raise IndexError(f"The {self.name} split has no row {number}.")
        return int(self._input_order[at])

    def source_row(self, number: int) -> Row:
        row = self.position(number)
        return self.sources[self.store.rows["source"][row]].row(self.store.text(row), self.store.rows["line"][row])

    def locate(self, row: int) -> str:
        """The file and line of a row, for a message."""
        return self.sources[self.store.rows["source"][row]].locate(self.store.rows["line"][row])

    def remark(self, row: int) -> Remark:
        return self.store.remarks[self.store.rows["remark"][row]]

    @cached_property
    def truncated(self) -> NDArray[np.int64]:
        """The rows from which something was cut."""
        return self.rows[self.store.rows["is_cut"][self.rows]]

    def remarked(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The dropped rows by their reason, and the used rows by what was noted about them."""
        dropped, noted = defaultdict(list), defaultdict(list)
        is_shown = np.array([bool(remark.dropped or set(remark.notes) - {CORRECTED}) for remark in self.store.remarks])
        for row in self.rows[is_shown[self.store.rows["remark"][self.rows]]].tolist():
            remark = self.remark(row)
            if remark.dropped:
                dropped[remark.dropped].append(row)
            for note in set(remark.notes) - {CORRECTED}:
                noted[LOST_REPLIES if note.startswith(LOST_REPLIES) else note].append(row)
        return dict(dropped), dict(sorted(noted.items()))

    def account(self) -> str:
        """One line for the log, which counts the rows and what happened to them."""
        dropped, noted = self.remarked()
        counts = [f"{len(self.truncated)} truncated"] if len(self.truncated) else []
        counts += [f"{len(rows)} dropped ({reason})" for reason, rows in dropped.items()]
        counts += [f"{len(rows)} with {note}" for note, rows in noted.items()]
        used = len(self.rows) - sum(map(len, dropped.values()))
        examples = f"{len(self)} examples" + (f" from {used} of them" if used > len(self) else "")
        text = f"{self.name}: {len(self.rows)} rows, {examples}" + "".join(f"; {count}" for count in counts)
        if BAD_ROW in dropped:
            first = dropped[BAD_ROW][0]
            text += f". First bad row: {self.locate(first)}, {self.remark(first).message}"
        return text

    def advice(self) -> list[str]:
        """What the user could do about rows that were dropped, or that lost replies to truncation."""
        counts = self._remark_counts()
        lines = list(dict.fromkeys(remark.advice for remark in counts if remark.advice))
        notes = [(note, rows) for remark, rows in counts.items() for note in remark.notes]
        if lost := sum(int(note.split()[1]) * rows for note, rows in notes if note.startswith(f"{LOST_REPLIES} ")):
            lines.append(
                f"{self.name}: truncation leaves {lost} replies untrained. Raise max_length or, to train every "
                "reply of a conversation, give --data.overlong split (overlong: split)."
            )
        return lines

    def unread_columns(self) -> list[str]:
        """The columns, and keys inside them, that hold a value in some used row and were not read there."""
        return sorted({name for remark in self._remark_counts() for name in remark.unread})

    def _remark_counts(self) -> dict[Remark, int]:
        numbers, counts = np.unique(self.store.rows["remark"][self.rows], return_counts=True)
        return {self.store.remarks[number]: count for number, count in zip(numbers, counts.tolist(), strict=True)}
