"""Decides where each token of a batch goes. A token slot is one place in the batch's tensor of ids.

The padded layouts give each sequence a slice of a [sequences, width] tensor. The flat layouts put all sequences into
one [1, width] tensor. Either way, the result says which slot holds each token of each sequence.
"""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

LAYOUTS = ("padded", "bucketed", "packed", "shared")
FLAT_LAYOUTS = ("packed", "shared")
Sequences = list[NDArray[np.int32]]


@dataclass
class Arrangement:
    """Sequences in a layout: the model's inputs, and the slot of each token."""

    inputs: dict[str, Any]
    """What the model is called with."""
    slots: NDArray[np.int64]
    """For each token of each sequence, end to end, its slot in the flattened tensor of ids."""
    shape: tuple[int, int]


def common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The number of ids with which both sequences begin."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


def round_up(length: Any, multiple: int) -> Any:
    return -(-length // multiple) * multiple


def arrange(
    sequences: list[NDArray[np.int32]], layout: str, pad_id: int = 0, multiple: int = 1, left: bool = False
) -> Arrangement:
    """Lays the sequences out. The width is padded to a `multiple`, and padded layouts pad on the `left` if asked to."""
    if layout in FLAT_LAYOUTS:
        return _flat(sequences, pad_id, multiple, share=layout == "shared")
    return _padded(sequences, pad_id, multiple, left)


def _padded(sequences: list[NDArray[np.int32]], pad_id: int, multiple: int, left: bool) -> Arrangement:
    lengths = np.array([len(ids) for ids in sequences])[:, None]
    width = round_up(int(lengths.max()), multiple)
    positions = np.arange(width) - (width - lengths) * left
    mask = (positions >= 0) & (positions < lengths)
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.concatenate(sequences)
    arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "position_ids": positions * mask}
    return Arrangement({name: torch.from_numpy(a) for name, a in arrays.items()}, np.flatnonzero(mask), ids.shape)


def _flat(sequences: list[NDArray[np.int32]], pad_id: int, multiple: int, share: bool) -> Arrangement:
    """Puts the sequences end to end. With `share` they are sorted, and each adds only what the one before it lacks.

    `paths` tells attention what each run of new tokens may see: run `i` has the queries from `query_offsets[i]`,
    and the keys `keys[key_offsets[i]:key_offsets[i + 1]]`, of which the queries are the last.
    """
    indices = np.arange(round_up(sum(map(len, sequences)), multiple) + multiple)
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()) if share else range(len(sequences))
    paths = [indices[:0]] * len(sequences)
    ids, positions, keys = [], [], []
    size, previous = 0, None
    for index in order:
        sequence = sequences[index]
        known = common_prefix(sequence, sequences[previous]) if share and previous is not None else 0
        new = indices[size : size + len(sequence) - known]
        paths[index] = np.concatenate([paths[previous or 0][:known], new]) if known else new
        if len(new):
            ids.append(sequence[known:])
            positions.append(indices[known : len(sequence)])
            keys.append(paths[index])
        size, previous = size + len(new), index
    if padding := round_up(size, multiple) - size:
        ids.append(np.full(padding, pad_id, np.int32))
        positions.append(np.zeros(padding, np.int64))
        keys.append(indices[size : size + padding])

    lengths = np.array([[0, *map(len, ids)], [0, *map(len, keys)]])
    offsets = torch.from_numpy(lengths.cumsum(1, dtype=np.int32))
    inputs = {
        # Under another name, shared ids cannot reach a stock model, which would take them for one plain text.
        "shared_ids" if share else "input_ids": torch.from_numpy(np.concatenate(ids, dtype=np.int64)[None]),
        "position_ids": torch.from_numpy(np.concatenate(positions)[None]),
        "use_cache": False,  # With a cache, stock models let packed sequences see each other.
        "paths": {
            "keys": torch.from_numpy(np.concatenate(keys)),
            "query_offsets": offsets[0],
            "key_offsets": offsets[1],
            "lengths": lengths[:, 1:],  # This is a NumPy array so that it stays on the host.
            "longest": max(map(len, sequences)),
        },
    }
    return Arrangement(inputs, np.concatenate(paths), (1, size + padding))


class SlotCount:
    """Counts the token slots of a batch in one layout, as sequences are added to it."""

    def __init__(self, layout: str, multiple: int = 1) -> None:
        self._layout, self._multiple = layout, multiple
        self._tokens = self._longest = 0
        self._sorted: Sequences = []

    def add(self, sequences: Sequences) -> int:
        """Adds the sequences, and returns the slots of all that have been added."""
        for ids in sequences:
            place, known = len(self._sorted), 0
            if self._layout == "shared":  # In sorted order, a sequence's neighbours share the most with it.
                place = bisect(self._sorted, ids.tobytes(), key=np.ndarray.tobytes)
                known = max(
                    (common_prefix(ids, neighbour) for neighbour in self._sorted[max(0, place - 1) : place + 1]),
                    default=0,
                )
            self._sorted.insert(place, ids)
            self._tokens, self._longest = self._tokens + len(ids) - known, max(self._longest, len(ids))
        if self._layout in ("packed", "shared"):
            return round_up(self._tokens, self._multiple)
        return len(self._sorted) * round_up(self._longest, self._multiple)


def fitting_bounds(items: Iterable[Sequences], layout: str, limit: int, multiple: int = 1) -> list[int]:
    """Where to cut the items so that each run fits the limit. An item that is above it makes a run by itself."""
    bounds, count, number = [0], SlotCount(layout, multiple), -1
    for number, sequences in enumerate(items):
        if count.add(sequences) > limit and number > bounds[-1]:
            bounds.append(number)
            count = SlotCount(layout, multiple)
            count.add(sequences)
    return [*bounds, number + 1]


def fitting_parts(items: list[Sequences], layout: str, limit: int) -> list[list[int]]:
    """The numbers of the items in each part, for items that may be reordered.

    Items that begin alike stay together if the layout shares. Otherwise those of similar length do, which pads least.
    """
    if layout == "shared":
        order = sorted(range(len(items)), key=lambda number: items[number][0].tobytes())
    else:
        order = sorted(range(len(items)), key=lambda number: -max(map(len, items[number])))
    bounds = fitting_bounds((items[number] for number in order), layout, limit)
    return [part.tolist() for part in np.split(np.array(order), bounds[1:-1])]
