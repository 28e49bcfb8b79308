"""Counts the token slots that sequences take together, and cuts a list of them into runs that fit a limit."""

from bisect import bisect
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from datamodules.batching.layouts import round_up
from datamodules.core.example import common_prefix

Sequences = list[NDArray[np.int32]]


class SlotCount:
    """The token slots of a batch in one layout, as sequences are added to it."""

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
                known = max((common_prefix(ids, own) for own in self._sorted[max(0, place - 1) : place + 1]), default=0)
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

    Items that begin alike stay together if the layout shares. Otherwise those of like length do, which pads least.
    """
    if layout == "shared":
        order = sorted(range(len(items)), key=lambda number: items[number][0].tobytes())
    else:
        order = sorted(range(len(items)), key=lambda number: -max(map(len, items[number])))
    bounds = fitting_bounds((items[number] for number in order), layout, limit)
    return [part.tolist() for part in np.split(np.array(order), bounds[1:-1])]
