"""Divides an evaluation's examples into subsets: by `metrics_by`, and by whether the model was trained on them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.sources.cell_values import as_name, brief, is_blank, written
from datamodules.store.split import Split
from packlight.errors import PacklightError, printable

MOST_SUBSETS = 100
SEEN, UNSEEN = "seen_in_training", "not_seen_in_training"
_SOURCE, _BLANK = "source", "(none)"


def set_apart(split: Split, seen: NDArray[np.int64], left_out: NDArray[np.int64]) -> None:
    """Moves the `seen` examples to a separate subset, and removes the `left_out` examples from every subset."""
    split.subsets, split.is_left_out = split.named_subsets, len(left_out) == len(split)
    if len(seen) or len(left_out):
        subsets = split.named_subsets or {UNSEEN: np.arange(len(split))}
        rest = {name: np.setdiff1d(indices, np.r_[seen, left_out]) for name, indices in subsets.items()}
        split.subsets = {name: indices for name, indices in (rest | {SEEN: seen}).items() if len(indices)}


def subsets_of(split: Split, column: str) -> dict[str, NDArray[np.int64]]:
    """The indices of the examples with each value. Letter case does not count, and 1.0 is 1, but 3.10 is not 3.1."""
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
        key = as_name(name) if has_column else name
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
    return " ".join(written(value).split()) if isinstance(value, str | float) else json.dumps(value, ensure_ascii=False)


def _source_names(split: Split) -> list[str]:
    """A distinct name for each source: file names if those differ, or else paths, or else numbered paths."""
    paths = [source.name for source in split.sources]
    numbered = [f"{path} {number}" for number, path in enumerate(paths, 1)]
    return next(names for names in ([Path(p).name for p in paths], paths, numbered) if len({*names}) == len(names))
