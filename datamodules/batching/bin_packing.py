"""Divides examples among batches: into packs that fill a token budget, or evenly among one step's micro-batches."""

import heapq
from bisect import bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_RESERVE_PER_PACK = 2
_REBALANCING_ROUNDS = 2


class Packs(NamedTuple):
    """Examples in packs: pack `i` is `order[bounds[i]:bounds[i + 1]]`. An example above the budget is its own pack."""

    order: Ints
    bounds: Ints


def best_fit(costs: Ints, budget: int) -> Packs:
    """Fills each pack with examples as they come, then closes its gap with the best fits from a reserve.

    The examples come shuffled, so packs mix lengths as random batches do. Sorting them first would lose that.
    """
    reserved = min(len(costs), _RESERVE_PER_PACK * (int(costs.sum()) // budget + 1))
    gap = int(np.median(costs))
    ends = np.concatenate([[0], np.cumsum(costs[reserved:])])
    reserve: dict[int, list[int]] = {}
    for index, cost in enumerate(costs[:reserved].tolist()):
        reserve.setdefault(cost, []).append(index)
    sizes = sorted(reserve)

    pack_of = np.empty(len(costs), np.int64)
    pack = taken = 0
    while taken < len(ends) - 1 or sizes:
        room = budget
        if taken < len(ends) - 1:
            until = max(taken + 1, int(ends.searchsorted(ends[taken] + budget - gap * bool(sizes), "right")) - 1)
            pack_of[reserved + taken : reserved + until] = pack
            room, taken = room - int(ends[until] - ends[taken]), until
        else:
            room = max(room, sizes[-1])
        while (fit := bisect_right(sizes, room) - 1) >= 0:
            size = sizes[fit]
            pack_of[reserve[size].pop()] = pack
            room -= size
            if not reserve[size]:
                del sizes[fit]
        pack += 1
    return Packs(np.argsort(pack_of, kind="stable"), np.concatenate([[0], np.cumsum(np.bincount(pack_of))]))


def in_order(costs: Ints, budget: int) -> Packs:
    """Packs consecutive examples for as long as their costs add up to no more than the budget."""
    ends, bounds = np.concatenate([[0], np.cumsum(costs)]), [0]
    while bounds[-1] < len(costs):
        bounds.append(max(bounds[-1] + 1, int(ends.searchsorted(ends[bounds[-1]] + budget, "right")) - 1))
    return Packs(np.arange(len(costs)), np.array(bounds))


def rectangles(sequences: Ints, widths: Ints, budget: int) -> Packs:
    """Packs consecutive examples for as long as their sequences times their greatest width fit the budget."""
    bounds, height, width = [0], 0, 0
    for index, (example_height, example_width) in enumerate(zip(sequences.tolist(), widths.tolist(), strict=True)):
        height, width = height + example_height, max(width, example_width)
        if height * width > budget and index > bounds[-1]:
            bounds.append(index)
            height, width = example_height, example_width
    return Packs(np.arange(len(sequences)), np.array([*bounds, len(sequences)]))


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
    return _rebalanced(dealt, costs)


def _costliest_first(examples: Ints, costs: Ints) -> Ints:
    return examples[np.argsort(-costs[examples], kind="stable")]


def _rebalanced(dealt: list[list[int]], costs: Ints) -> list[Ints]:
    """Pairs heavy batches with light ones, and in each pair makes the exchange or move that best closes their gap."""
    width, pairs = max(map(len, dealt)) + 1, len(dealt) // 2
    table = np.array([members + [-1] * (width - len(members)) for members in dealt])
    for _ in range(_REBALANCING_ROUNDS):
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
    return [members[members >= 0] for members in table]
