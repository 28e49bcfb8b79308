"""From a prepared split and the batching options to its plan."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from datamodules.batching.layouts import FLAT_LAYOUTS, round_up
from datamodules.batching.packs import Ints
from datamodules.batching.plan import Plan
from datamodules.example import common_prefix
from datamodules.split import Split

_SORT_WINDOW = 100_000


@dataclass(frozen=True)
class Batching:
    batch_size: int
    max_tokens: int | None
    multiple: int
    """Padded rows, or the one packed row, are padded to a multiple of this."""
    seed: int
    group_prompts: bool

    def plan(self, split: Split, layout: str, slots: int, training: bool) -> Plan:
        sizes, is_flat = split.sizes, layout in FLAT_LAYOUTS
        costs = (sizes[layout] if is_flat else round_up(sizes["longest"], self.multiple)).astype(np.int64)
        budget = self.max_tokens
        if budget and is_flat:
            budget = budget // self.multiple * self.multiple or budget

        fixed_order = overlaps = None
        if self.group_prompts if training else layout == "shared":
            fixed_order, overlaps = _prefix_order(split)
        elif not training:
            fixed_order = np.argsort(-costs, kind="stable") if layout == "bucketed" else np.arange(len(costs))
        return Plan(
            costs,
            slots,
            self.batch_size,
            budget,
            rows=None if is_flat else sizes["sequences"].astype(np.int64),
            bucketed=layout == "bucketed" and fixed_order is None,
            fixed_order=fixed_order,
            seed=self.seed if training else None,
            mix=_mix(split) if training else (),
            overlaps=overlaps,
        )


def _prefix_order(split: Split) -> tuple[Ints, Ints]:
    """An order in which examples that begin alike are neighbours, and what each shares with the one before it.

    Sorting by windows bounds the memory.
    """
    order: list[int] = []
    overlaps = np.zeros(len(split.sizes), np.int64)
    for start in range(0, len(overlaps), _SORT_WINDOW):
        ids = {i: split.example(i).sequences[0].ids for i in range(start, min(start + _SORT_WINDOW, len(overlaps)))}
        order += sorted(ids, key=lambda index: ids[index].tobytes())
        for before, index in pairwise(order[start:]):
            overlaps[index] = common_prefix(ids[before], ids[index])
    return np.array(order), overlaps


def _mix(split: Split) -> tuple[tuple[Ints, float], ...]:
    if all(source.weight == 1 for source in split.sources):
        return ()
    origins = split.store.rows["source"][split.sizes["row"]]
    return tuple((np.flatnonzero(origins == number), split.sources[number].weight) for number in np.unique(origins))
