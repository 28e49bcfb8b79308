"""Brings together the rows that belong to one group, wherever they stand in the sources.

The rows' text waits in a temporary file, so memory holds only a few numbers for each row.
"""

import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.errors import BadRow, DropRow
from datamodules.sources.row import Row
from datamodules.store.memory_mapped import Bundle, Entry
from datamodules.store.task_dataset import MultiRowDataset

_NO_GROUP = 0
"""The key of a row that has no group."""


def grouped(
    entries: Iterable[Entry], dataset: MultiRowDataset, row_of: Callable[[Entry], Row], folder: Path | None
) -> Iterator[Bundle]:
    """The groups in the order of their first rows, each with its rows in input order.

    With no `folder`, the rows wait in memory.
    """
    keys, offsets = array("Q"), array("Q")
    with tempfile.TemporaryFile(dir=folder) if folder else BytesIO() as file:

        def load(place: int) -> Entry:
            file.seek(offsets[place])
            return pickle.load(file)

        for entry in entries:
            keys.append(key_of(entry, dataset, row_of))
            offsets.append(file.tell())
            pickle.dump(entry, file)

        order, bounds = _groups(np.array(keys, np.uint64))
        if len(sizes := np.diff(bounds)) and sizes.max() > 1:
            dataset.check_group_size(row_of(load(order[bounds[sizes.argmax()]])), int(sizes.max()))
        for start, end in pairwise(bounds):
            yield [load(place) for place in order[start:end]]


def key_of(entry: Entry, dataset: Any, row_of: Callable[[Entry], Row]) -> int:
    key = None
    with suppress(BadRow, DropRow):  # Such a row stands alone, and is rejected when it is read again.
        key = dataset.group_key(row_of(entry))
    return _NO_GROUP if key is None else xxhash.xxh3_64_intdigest(key.encode(errors="replace"))


def spans_of(keys: list[NDArray[np.uint64]]) -> list[int]:
    """The bounds between sources that no group spans, from the group keys of each source."""
    every, sources = np.concatenate(keys), np.repeat(np.arange(len(keys)), list(map(len, keys)))
    _, firsts, kinds = np.unique(every, return_index=True, return_inverse=True)
    reach = np.arange(len(keys))
    np.maximum.at(reach, sources[firsts[kinds]][every != _NO_GROUP], sources[every != _NO_GROUP])
    return [0, *(np.flatnonzero(np.maximum.accumulate(reach) == np.arange(len(keys))) + 1).tolist()]


def _groups(keys: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """An order in which rows with the same key are neighbours, and the bounds of the groups in it."""
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    leaders = np.where(keys == _NO_GROUP, np.arange(len(keys)), firsts[kinds])
    order = np.argsort(leaders, kind="stable")
    return order, np.append(np.flatnonzero(leaders[order] == order), len(keys))
