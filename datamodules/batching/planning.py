"""From a prepared split and the batching options to its plan."""

from dataclasses import dataclass

import numpy as np

from datamodules.batching.layouts import FLAT_LAYOUTS, round_up
from datamodules.batching.packs import Ints
from datamodules.batching.plan import Plan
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

        fixed_order = None
        if self.group_prompts if training else layout == "shared":
            fixed_order = _prefix_order(split)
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
        )


def _prefix_order(split: Split) -> Ints:
    """Puts examples that begin alike side by side. Sorting by windows bounds the memory."""
    order: list[int] = []
    for start in range(0, len(split.sizes), _SORT_WINDOW):
        window = range(start, min(start + _SORT_WINDOW, len(split.sizes)))
        order += sorted(window, key=lambda index: split.example(index).sequences[0].ids.tobytes())
    return np.array(order)


def _mix(split: Split) -> tuple[tuple[Ints, float], ...]:
    if all(source.weight == 1 for source in split.sources):
        return ()
    origins = split.store.rows["source"][split.sizes["row"]]
    return tuple((np.flatnonzero(origins == number), split.sources[number].weight) for number in np.unique(origins))
