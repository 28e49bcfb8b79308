"""Deals one step's examples to its micro-batches, so that no rank waits long for another. NumPy only."""

import heapq

import numpy as np

from datamodules.batching.packs import Ints

_EVENING_ROUNDS = 2


def by_length(examples: Ints, costs: Ints, count: int) -> list[Ints]:
    """Puts similar lengths together in equal numbers, because a padded batch costs its size times its longest one."""
    return np.array_split(_costliest_first(examples, costs), count)


def by_total_cost(examples: Ints, costs: Ints, count: int) -> list[Ints]:
    """Gives each example, the costliest first, to the micro-batch that has the least so far."""
    ordered = _costliest_first(examples, costs)
    loads = [(0, batch) for batch in range(count)]
    dealt: list[list[int]] = [[] for _ in loads]
    for example, cost in zip(ordered.tolist(), costs[ordered].tolist(), strict=True):
        load, batch = loads[0]
        heapq.heapreplace(loads, (load + cost, batch))
        dealt[batch].append(example)
    return _evened(dealt, costs)


def _costliest_first(examples: Ints, costs: Ints) -> Ints:
    return examples[np.argsort(-costs[examples], kind="stable")]


def _evened(dealt: list[list[int]], costs: Ints) -> list[Ints]:
    """Pairs heavy batches with light ones, and in each pair makes the exchange or move that best closes their gap."""
    width, pairs = max(map(len, dealt)) + 1, len(dealt) // 2
    table = np.array([own + [-1] * (width - len(own)) for own in dealt])
    for _ in range(_EVENING_ROUNDS):
        sizes = np.where(table < 0, 0, costs[table])
        loads = sizes.sum(1)
        order = np.argsort(loads, kind="stable")
        light, heavy = order[:pairs], order[::-1][:pairs]
        gaps = loads[heavy] - loads[light]
        after = np.abs(gaps[:, None, None] - 2 * (sizes[heavy, :, None] - sizes[light, None, :])).reshape(pairs, -1)
        helps = after.min(1) < gaps
        given, taken = np.divmod(after.argmin(1)[helps], width)
        ours, theirs = (heavy[helps], given), (light[helps], taken)
        table[ours], table[theirs] = table[theirs], table[ours]
    return [own[own >= 0] for own in table]
