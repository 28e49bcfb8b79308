"""Divides a split: into rows to train and to validate on, and into the subsets of `metrics_by`."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import PacklightError, printable
from datamodules.sources.cells import brief, comparable, is_blank
from datamodules.store.split import Split

MOST_SUBSETS = 100
_SOURCE, _BLANK = "source", "(none)"


@dataclass(frozen=True)
class Holdout:
    """Holds out whole prompts, by their hashes, whatever the seed and the order of the rows."""

    fraction: float
    folds: int | None
    fold: int

    def __bool__(self) -> bool:
        return bool(self.folds or self.fraction)

    def rows(self, prompts: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Takes each row's hash of its prompt, which is 0 if the row gave no example."""
        keys, counts = np.unique(prompts[prompts != 0], return_counts=True)
        if self.folds:
            if len(keys) < self.folds:
                raise PacklightError(f"folds is {self.folds}, and train_data has only {len(keys)} different prompts.")
            # Dealing the prompts in turn, those with the most rows first, gives folds of nearly equal size.
            return np.isin(prompts, keys[np.argsort(-counts, kind="stable")][self.fold :: self.folds])
        wanted = round(self.fraction * counts.sum())
        eligible = counts <= max(2 * wanted, counts.min(initial=len(prompts)))
        taken = int(np.searchsorted(np.cumsum(counts[eligible]), wanted)) + 1 if wanted else 0
        return np.isin(prompts, keys[eligible][: max(0, min(taken, len(keys) - 1))])


def subsets_of(split: Split, column: str) -> dict[str, NDArray[np.int64]]:
    """The indices of the examples with each value. Values are alike if `where` would take them for the same."""
    members: dict[Any, list[int]] = defaultdict(list)
    names: dict[Any, str] = {}
    has_column = any(split.source_row(number).has_column(column) for number in split.row_numbers)
    if not has_column and column != _SOURCE:
        raise PacklightError(
            f"metrics_by names the column {brief(column)}, which the {split.name} data does not have. Its columns are: "
            f"{split.source_row(split.row_numbers[0]).column_names()}. Name one of those, `source` or null."
        )
    sources = _source_names(split)
    for index, number in enumerate(split.row_numbers.tolist()):
        if has_column:
            row = split.source_row(number)
            name = _name(row.peek_cell(column, named=True))
        else:
            name = sources[split.row_sources[split.sizes["row"][index]]]
        key = comparable(name) if has_column else name
        members[key].append(index)
        names.setdefault(key, printable(name))
        if len(names) > MOST_SUBSETS:
            raise PacklightError(
                f"metrics_by takes at most {MOST_SUBSETS} different values, and {brief(column)} has more in the "
                f"{split.name} data. Choose a coarser column, or write each row's results with --output."
            )
    return {names[key]: np.array(members[key]) for key in sorted(names, key=lambda key: (isinstance(key, str), key))}


def _name(value: Any) -> str:
    if is_blank(value):
        return _BLANK
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _source_names(split: Split) -> list[str]:
    """The files' own names, or else their paths, or else those with their numbers: whichever tells them apart."""
    paths = [source.name for source in split.sources]
    numbered = [f"{path} {number}" for number, path in enumerate(paths, 1)]
    return next(names for names in ([Path(p).name for p in paths], paths, numbered) if len({*names}) == len(names))
