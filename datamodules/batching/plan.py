"""The epoch plan: which examples make each optimizer step, and which rank runs them. NumPy only.

A plan is a pure function of the lengths, the seed, the epoch and the global batch, so every rank computes the same
one without talking to the others. A step's examples are chosen first, whatever the hardware, and are then dealt to
its slots: one for each rank and micro-batch.
"""

import heapq
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.batching import packs
from datamodules.batching.packs import Ints, Packs

_BUCKET_STEPS = 50
_EVENING_ROUNDS = 2


@dataclass(frozen=True)
class Epoch:
    """Step `i` is made of the units `steps[i]`; a unit is a run of `order` between two `bounds`."""

    order: Ints
    bounds: Ints
    steps: list[Ints] | Ints


@dataclass(frozen=True)
class Plan:
    costs: Ints
    """Each example's tokens or, if `rows` is given, the width of its rows."""
    slots: int
    """Ranks times accumulation."""
    batch_size: int
    max_tokens: int | None = None
    rows: Ints | None = None
    """Each example's number of padded rows; None where batches have no padding."""
    bucketed: bool = False
    fixed_order: Ints | None = None
    """Neighbours in this order stay together; only the steps are shuffled."""
    seed: int | None = None
    """None, for evaluation, shuffles nothing."""
    mix: tuple[tuple[Ints, float], ...] = ()
    """The examples and sampling weight of each source, if any weight is not 1."""
    overlaps: Ints | None = None
    """The tokens that each example shares with the one before it in `fixed_order`."""

    @cached_property
    def steps(self) -> int:
        """The same in every epoch."""
        if self.max_tokens and len(self.costs):
            return -(-(len(self._packs.bounds) - 1) // self.slots)
        count = sum(_quota(members, weight) for members, weight in self.mix) if self.mix else len(self.costs)
        return -(-count // (self.batch_size * self.slots))

    def epoch(self, number: int) -> Epoch:
        rng = np.random.default_rng([self.seed or 0, number + 1])
        if self.max_tokens:
            order, bounds = self._packs
            units = np.arange(len(bounds) - 1) if self.seed is None else rng.permutation(len(bounds) - 1)
            if self.seed is not None and (self.fixed_order is None or self.mix):
                order = self._exchanged(rng)[order]
            return Epoch(order, bounds, np.split(units, range(self.slots, len(units), self.slots)))
        size = self.batch_size * self.slots
        order = self._drawn(rng)
        if self.bucketed and self.seed is not None:
            order = order[np.lexsort((self.costs[order], np.arange(len(order)) // (size * _BUCKET_STEPS)))]
        steps = np.arange(self.steps)
        if self.seed is not None and (self.bucketed or self.fixed_order is not None):
            rng.shuffle(steps)
        bounds = np.minimum(np.arange(self.steps + 1) * size, len(order))
        if self.overlaps is not None:
            # Each boundary moves, by up to half a step, to where it divides the shortest common prefix.
            shifts = np.array(sorted(range(-(size // 2), size - size // 2), key=abs))
            places = np.minimum(bounds[1:-1, None] + shifts, len(order) - 1)
            bounds[1:-1] = places[np.arange(len(places)), self.overlaps[order[places]].argmin(1)]
        return Epoch(order, bounds, steps[:, None])

    def deal(self, epoch: Epoch, step: int) -> list[Ints]:
        """The examples of each of the step's slots. A slot is empty only if there are too few to go round."""
        units = [epoch.order[epoch.bounds[unit] : epoch.bounds[unit + 1]] for unit in epoch.steps[step]]
        if self.max_tokens or self.slots == 1:
            return units + [epoch.order[:0]] * (self.slots - len(units))
        (examples,) = units
        if self.fixed_order is not None:
            return np.array_split(examples, self.slots)
        by_cost = examples[np.argsort(-self.costs[examples], kind="stable")]
        if self.rows is not None:
            # A padded batch costs its count times its longest row, so like lengths go together in equal counts.
            return np.array_split(by_cost, self.slots)
        loads = [(0, slot) for slot in range(self.slots)]
        dealt: list[list[int]] = [[] for _ in loads]
        for example, cost in zip(by_cost.tolist(), self.costs[by_cost].tolist(), strict=True):
            load, slot = loads[0]
            heapq.heapreplace(loads, (load + cost, slot))
            dealt[slot].append(example)
        return _evened(dealt, self.costs)

    def _drawn(self, rng: np.random.Generator) -> Ints:
        """The epoch's examples: each once, or as often as its source's weight says."""
        drawn = np.arange(len(self.costs))
        if self.mix:
            drawn = np.concatenate([np.resize(rng.permutation(own), _quota(own, weight)) for own, weight in self.mix])
        if self.fixed_order is not None:
            return drawn[np.argsort(np.argsort(self.fixed_order)[drawn])]
        return drawn if self.seed is None else rng.permutation(drawn)

    @cached_property
    def _packs(self) -> Packs:
        """Made once. Epochs differ by exchanging examples of equal cost, which keeps the number of packs."""
        assert self.max_tokens
        drawn = self._drawn(np.random.default_rng([self.seed or 0, 0]))
        if self.rows is not None:
            if self.bucketed:
                drawn = drawn[np.argsort(self.costs[drawn], kind="stable")]
            order, bounds = packs.rectangles(self.rows[drawn], self.costs[drawn], self.max_tokens)
        else:
            pack = packs.best_fit if self.fixed_order is None else packs.in_order
            order, bounds = pack(self.costs[drawn], self.max_tokens)
        return Packs(drawn[order], bounds)

    def _exchanged(self, rng: np.random.Generator) -> Ints:
        """A permutation that maps each example to one of the same size and source."""
        kinds = self.costs if self.rows is None else self.costs * (int(self.rows.max()) + 1) + self.rows
        if self.mix:
            kinds = kinds * len(self.mix)
            for source, (members, _) in enumerate(self.mix):
                kinds[members] += source
        kinds = kinds.astype(np.min_scalar_type(kinds.max()))  # Narrow integers sort by radix.
        shuffled = rng.permutation(len(kinds))
        exchanged = np.empty_like(shuffled)
        exchanged[np.argsort(kinds, kind="stable")] = shuffled[np.argsort(kinds[shuffled], kind="stable")]
        return exchanged


def _evened(dealt: list[list[int]], costs: Ints) -> list[Ints]:
    """Pairs heavy slots with light ones, and in each pair makes the exchange or move that best closes their gap."""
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


def _quota(members: Ints, weight: float) -> int:
    return max(1, round(len(members) * weight))
