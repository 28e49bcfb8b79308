"""One prepared split: its examples, the way back to their rows, and an account of every row."""

from collections import defaultdict
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.dataset import TaskDataset
from datamodules.digests import digest_of
from datamodules.example import Example
from datamodules.reading.row import Row
from datamodules.reading.sources import Source
from datamodules.storage.store import Remark, Store

BAD_ROW = "bad_row"


class Split:
    """Some or all rows of a store. Examples are numbered from 0; rows keep their numbers in the input."""

    def __init__(
        self,
        dataset: TaskDataset,
        store: Store,
        sources: list[Source],
        kept: NDArray[np.bool_] | None = None,
        numbers: NDArray[np.int64] | None = None,
    ) -> None:
        """`kept` selects rows of the store. `numbers` are the store's rows in the input, if it holds only some."""
        self.name, self.dataset, self.store, self.sources = dataset.split, dataset, store, sources
        self._numbers = np.arange(len(store.rows)) if numbers is None else numbers
        self.rows = np.arange(len(store.rows)) if kept is None else np.flatnonzero(kept)
        """Positions in the store, as are the `row` of `sizes` and the arguments of `locate` and `remark`."""
        self._indices = np.arange(len(store.examples)) if kept is None else np.flatnonzero(kept[store.examples["row"]])
        self.sizes = store.examples[self._indices]
        self.row_numbers = self._numbers[self.sizes["row"]]
        """Each example's row in the input."""
        self.computed: dict[str, NDArray[np.float32]] = {}
        """One number for each example, laid over the cached value of that name."""
        dataset._prepared = self

    @cached_property
    def digest(self) -> str:
        return digest_of(
            [self.store.digest, np.packbits(np.isin(np.arange(len(self.store.rows)), self.rows)).tobytes()]
        )

    def example(self, index: int) -> Example:
        example = self.store.example(self._indices[index])
        if self.computed:
            example.values = {**example.values, **{k: v[index : index + 1] for k, v in self.computed.items()}}
        return example

    def values(self, name: str) -> NDArray[np.float32]:
        """A cached value of which each example has one."""
        return self.store.values(name)[self._indices]

    def source_row(self, number: int) -> Row:
        row = int(np.searchsorted(self._numbers, number))
        if number < 0 or row == len(self._numbers) or self._numbers[row] != number:
            raise IndexError(f"The {self.name} split has no row {number}.")
        source = self.sources[self.store.rows["source"][row]]
        return Row(self.store.text(row), source.columns, source.is_table)

    def locate(self, row: int) -> str:
        return self.sources[self.store.rows["source"][row]].locate(self.store.rows["line"][row])

    def remark(self, row: int) -> Remark:
        return self.store.remarks[self.store.rows["remark"][row]]

    @cached_property
    def truncated(self) -> NDArray[np.int64]:
        """The rows of which something was cut."""
        return np.unique(self.sizes["row"][self.sizes["cut"] > 0])

    def remarked(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The dropped rows by reason, and the used rows by what was noted about them."""
        dropped, noted = defaultdict(list), defaultdict(list)
        for row in self.rows[self.store.rows["remark"][self.rows] > 0].tolist():
            remark = self.remark(row)
            if remark.dropped:
                dropped[remark.dropped].append(row)
            for note in remark.notes:
                noted[note].append(row)
        return dict(dropped), dict(noted)

    def account(self) -> str:
        dropped, noted = self.remarked()
        counts = [f"{len(self.truncated)} truncated"] if len(self.truncated) else []
        counts += [f"{len(rows)} dropped ({reason})" for reason, rows in dropped.items()]
        counts += [f"{len(rows)} with {note}" for note, rows in noted.items()]
        text = f"{self.name}: {len(self.rows)} rows, {len(self.sizes)} examples" + "".join(f"; {c}" for c in counts)
        if BAD_ROW in dropped:
            first = dropped[BAD_ROW][0]
            text += f". First bad row: {self.locate(first)}, {self.remark(first).message}"
        return text
