"""The epoch plan: which examples make each optimizer step, and which micro-batch each of them goes to. NumPy only.

A plan is a pure function of the lengths, the seed, the epoch and the global batch, so every rank computes the same
one without talking to the others. A step's examples are chosen first, whatever the hardware. They are then dealt to
the step's micro-batches, of which there is one for each rank and accumulation step.

Checkpoints hold only a position in the plan, so a change to the order would break the resumption of stored runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.batching import bin_packing
from datamodules.batching.bin_packing import Ints, Packs

_BUCKET_STEPS = 50
"""Bucketing sorts this many steps' examples at a time. Sorting the whole epoch would give the same steps each time."""
_SHARE_ERROR, _MOST_DRAWS = 0.005, 30


@dataclass(frozen=True)
class Pool:
    """The examples that a plan draws from, and the rules for their order."""

    costs: Ints
    """Each example's token slots or, if batches are padded, the padded length of its longest sequence."""
    sequences: Ints | None = None
    """Each example's number of sequences if batches are padded, and otherwise None."""
    bucketed: bool = False
    """Whether examples of similar length are put in the same step."""
    fixed_order: Ints | None = None
    """If given, neighbours in this order stay together and only the steps are shuffled."""
    overlaps: Ints | None = None
    """How many tokens each example shares with the one before it in `fixed_order`."""
    seed: int | None = None
    """The seed for shuffling. It is None for evaluation, where nothing is shuffled."""
    mix: tuple[tuple[Ints, float], ...] = ()
    """If a source has a weight other than 1: each source's examples, and how often an epoch holds them."""
    targets: Ints | None = None
    """If the mix is by shares of the targets, each example's number of them."""
    on_common_prefix: Ints | None = None
    """How many of each example's tokens lie on the common prefix, which most examples share."""
    tree_bounds: Ints | None = None
    """If given, where to cut `fixed_order` into packs whose prefix trees fill the budget."""

    def __len__(self) -> int:
        """The number of examples in an epoch."""
        return sum(_quota(members, repeats) for members, repeats in self.mix) if self.mix else len(self.costs)

    def rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed or 0, stream])

    def draw(self, rng: np.random.Generator) -> Ints:
        """One epoch's examples in order: each one once, or as often as its source is repeated."""
        drawn = np.arange(len(self.costs))
        if self.mix:
            drawn = np.concatenate([self._drawn_from(members, times, rng) for members, times in self.mix])
        if self.fixed_order is not None:
            return drawn[np.argsort(np.argsort(self.fixed_order)[drawn])]
        return drawn if self.seed is None else rng.permutation(drawn)

    def _drawn_from(self, members: Ints, times: float, rng: np.random.Generator) -> Ints:
        """Whole repeats of a source, and a random part. For a share of the targets, the part has all lengths evenly."""
        count, targets = _quota(members, times), self.targets
        if targets is None:
            return np.resize(rng.permutation(members), count)
        shuffled, (repeats, rest) = rng.permutation(members), divmod(count, len(members))
        by_length = shuffled[np.argsort(targets[shuffled], kind="stable")]

        def draw() -> Ints:
            places = (np.arange(rest) + rng.random()) * len(members) / max(1, rest)
            return np.r_[np.tile(members, repeats), by_length[places.astype(np.int64)]]

        return _draw_close_to_shares(
            draw, lambda drawn: abs(targets[drawn].sum() / (times * targets[members].sum()) - 1)
        )

    def share_error(self, drawn: Ints) -> float:
        """The largest relative error of any source's number of targets among the `drawn` examples."""
        assert self.targets is not None
        got = np.bincount(drawn, minlength=len(self.targets)) * self.targets
        return max(abs(got[members].sum() / (times * self.targets[members].sum()) - 1) for members, times in self.mix)


@dataclass(frozen=True)
class Epoch:
    """The examples in `order`, cut at `bounds` into slices, called runs. `steps[i]` lists the runs of step `i`."""

    order: Ints
    bounds: Ints
    steps: list[Ints] | Ints

    def runs(self, step: int) -> list[Ints]:
        return [self.order[self.bounds[run] : self.bounds[run + 1]] for run in self.steps[step]]


@dataclass(frozen=True)
class Plan(ABC):
    """Assigns a pool's examples to the optimizer steps and micro-batches of each epoch."""

    pool: Pool
    micro_batches: int
    """The number of micro-batches in one optimizer step: ranks times gradient accumulation steps."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of optimizer steps, which is the same in every epoch."""

    @abstractmethod
    def epoch(self, number: int) -> Epoch:
        """The examples of every step in this epoch."""

    @abstractmethod
    def deal(self, epoch: Epoch, step: int) -> list[Ints]:
        """The examples of each of the step's micro-batches. One is empty only if there are too few to go round."""


@dataclass(frozen=True)
class CountPlan(Plan):
    """Gives each step a fixed number of examples, and spreads them evenly over its micro-batches."""

    batch_size: int

    @property
    def steps(self) -> int:
        return -(-len(self.pool) // (self.batch_size * self.micro_batches))

    def epoch(self, number: int) -> Epoch:
        pool, size = self.pool, self.batch_size * self.micro_batches
        rng = pool.rng(number + 1)
        order = pool.draw(rng)
        if pool.bucketed and pool.seed is not None:
            order = order[np.lexsort((pool.costs[order], np.arange(len(order)) // (size * _BUCKET_STEPS)))]
        steps = np.arange(self.steps)
        if pool.seed is not None and (pool.bucketed or pool.fixed_order is not None):
            rng.shuffle(steps)
        bounds = np.minimum(np.arange(self.steps + 1) * size, len(order))
        if pool.overlaps is not None:
            # Each boundary moves, by up to half a step, to where it divides the shortest common prefix.
            shifts = np.array(sorted(range(-(size // 2), size - size // 2), key=abs))
            places = np.minimum(bounds[1:-1, None] + shifts, len(order) - 1)
            bounds[1:-1] = places[np.arange(len(places)), pool.overlaps[order[places]].argmin(1)]
        return Epoch(order, bounds, steps[:, None])

    def deal(self, epoch: Epoch, step: int) -> list[Ints]:
        (examples,) = epoch.runs(step)
        if self.micro_batches == 1 or self.pool.fixed_order is not None:
            return np.array_split(examples, self.micro_batches)
        deal = bin_packing.by_total_cost if self.pool.sequences is None else bin_packing.by_length
        return deal(examples, self.pool.costs, self.micro_batches)


@dataclass(frozen=True)
class BudgetPlan(Plan):
    """Groups the examples into packs that fill a budget of token slots, and makes each pack one micro-batch."""

    max_tokens: int

    @property
    def steps(self) -> int:
        return -(-(len(self._packs.bounds) - 1) // self.micro_batches) if len(self.pool.costs) else 0

    @property
    def oversized(self) -> int:
        """The number of examples that are above the budget, and so make a pack by themselves."""
        sequences = 1 if self.pool.sequences is None else self.pool.sequences
        return int(np.sum(self.pool.costs * sequences > self.max_tokens))

    def epoch(self, number: int) -> Epoch:
        pool, (order, bounds) = self.pool, self._packs
        rng = pool.rng(number + 1)
        runs = np.arange(len(bounds) - 1) if pool.seed is None else rng.permutation(len(bounds) - 1)
        if pool.seed is not None and (pool.fixed_order is None or pool.mix):
            first = order
            order = _draw_close_to_shares(
                lambda: self._exchanged(rng)[first], lambda drawn: pool.targets is not None and pool.share_error(drawn)
            )
        return Epoch(order, bounds, np.split(runs, range(self.micro_batches, len(runs), self.micro_batches)))

    def deal(self, epoch: Epoch, step: int) -> list[Ints]:
        runs = epoch.runs(step)
        return runs + [epoch.order[:0]] * (self.micro_batches - len(runs))

    @cached_property
    def _packs(self) -> Packs:
        """Packs are formed once. Epochs differ by exchanging examples of equal cost, which keeps their number."""
        pool = self.pool
        drawn = pool.draw(pool.rng(0))
        if pool.sequences is not None:
            if pool.bucketed:
                drawn = drawn[np.argsort(pool.costs[drawn], kind="stable")]
            order, bounds = bin_packing.rectangles(pool.sequences[drawn], pool.costs[drawn], self.max_tokens)
        elif pool.tree_bounds is not None:
            return Packs(drawn, pool.tree_bounds)
        else:
            pack = bin_packing.best_fit if pool.fixed_order is None else bin_packing.in_order
            prefix_length = 0 if pool.on_common_prefix is None else int(pool.on_common_prefix.max())
            order, bounds = pack(self._costs[drawn], self.max_tokens - prefix_length)
        return Packs(drawn[order], bounds)

    @cached_property
    def _costs(self) -> Ints:
        """What each example adds to a pack. The common prefix is counted once for the whole pack."""
        pool = self.pool
        return pool.costs if pool.on_common_prefix is None else np.maximum(pool.costs - pool.on_common_prefix, 1)

    def _exchanged(self, rng: np.random.Generator) -> Ints:
        """A permutation that maps each example to one of the same size and source."""
        pool, costs = self.pool, self._costs
        kinds = costs if pool.sequences is None else costs * (int(pool.sequences.max()) + 1) + pool.sequences
        if pool.mix:
            kinds = kinds * len(pool.mix)
            for source, (members, _) in enumerate(pool.mix):
                kinds[members] += source
        kinds = kinds.astype(np.min_scalar_type(kinds.max()))  # NumPy sorts narrow integers much faster.
        shuffled = rng.permutation(len(kinds))
        exchanged = np.empty_like(shuffled)
        exchanged[np.argsort(kinds, kind="stable")] = shuffled[np.argsort(kinds[shuffled], kind="stable")]
        return exchanged


def _draw_close_to_shares(draw: Callable[[], Ints], error: Callable[[Ints], float]) -> Ints:
    """The first draw that keeps the sources' shares, or else the closest of several."""
    best = draw()
    for _ in range(_MOST_DRAWS):
        if error(best) <= _SHARE_ERROR:
            break
        best = min(best, draw(), key=error)
    return best


def _quota(members: Ints, repeats: float) -> int:
    return max(1, round(len(members) * repeats))
