"""Reduces the examples that a model uses to the arrays of costs and order from which a plan is made."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from datamodules.batching.layouts import FLAT_LAYOUTS, fitting_bounds, round_up
from datamodules.batching.needs import Selection
from datamodules.batching.packs import Ints
from datamodules.batching.plan import Pool
from datamodules.core.example import common_prefix

_SORT_WINDOW = {True: 100_000, False: 8192}
"""Examples are sorted by their tokens this many at a time, in training and in evaluation, which bounds the memory."""
_TRUNK_SAMPLE = 101


def pool_of(selection: Selection, layout: str, multiple: int, seed: int | None, group_prompts: bool) -> Pool:
    """A pool to train on or, without a `seed`, one to evaluate, whose order is whatever costs the least."""
    sizes, is_flat, is_training = selection.sizes, layout in FLAT_LAYOUTS, seed is not None
    costs = (sizes[layout] if is_flat else round_up(sizes["longest"], multiple)).astype(np.int64)
    fixed_order = overlaps = None
    if group_prompts if is_training else layout == "shared":
        fixed_order, overlaps = _prefix_order(selection, _SORT_WINDOW[is_training])
    elif not is_training:
        fixed_order = np.argsort(-costs, kind="stable") if layout == "bucketed" else np.arange(len(costs))
    return Pool(
        costs,
        sequences=None if is_flat else sizes["sequences"].astype(np.int64),
        bucketed=layout == "bucketed" and fixed_order is None,
        fixed_order=fixed_order,
        overlaps=overlaps,
        seed=seed,
    )


def with_shared_costs(pool: Pool, selection: Selection, budget: int) -> Pool:
    """The pool for packs in the `shared` layout, in which tokens that examples have in common are counted once.

    Packs of neighbours in a fixed order never change, so their trees are measured. Shuffled packs exchange their
    examples in each epoch, so only the trunk can be counted on.
    """
    if not len(pool.costs):
        return pool
    if pool.fixed_order is not None and not pool.mix:
        bounds = fitting_bounds(map(selection.ids, pool.fixed_order.tolist()), "shared", budget)
        return replace(pool, tree_bounds=np.array(bounds))
    on_trunk = selection.split.tokens_on(_trunk(selection)[: budget - 1])[selection.indices]
    # Every pack keeps room for the trunk, which does not pay if it is long and many examples lack it.
    packs_with = np.minimum((pool.costs - on_trunk) / (budget - on_trunk.max()), 1).sum()
    packs_without = np.minimum(pool.costs / budget, 1).sum()
    return replace(pool, on_trunk=on_trunk) if packs_with < packs_without else pool


def _trunk(selection: Selection) -> NDArray[np.int32]:
    """The longest prefix of more than half of a sample of the examples, such as a system prompt."""
    sample = np.unique(np.linspace(0, len(selection) - 1, _TRUNK_SAMPLE).astype(int)).tolist()
    firsts = sorted((selection.ids(number)[0] for number in sample), key=np.ndarray.tobytes)
    ends = zip(firsts, firsts[max(1, len(firsts) // 2) :], strict=False)
    return max((first[: common_prefix(first, last)] for first, last in ends), key=len, default=firsts[0][:0])


def _prefix_order(selection: Selection, window: int) -> tuple[Ints, Ints]:
    """An order in which examples that begin alike are neighbours, and what each shares with the one before it."""
    order: list[int] = []
    overlaps = np.zeros(len(selection), np.int64)
    for start in range(0, len(overlaps), window):
        ids = {i: selection.ids(i)[0].copy() for i in range(start, min(start + window, len(overlaps)))}
        order += sorted(ids, key=lambda index: ids[index].tobytes())
        for before, index in pairwise(order[start:]):
            overlaps[index] = common_prefix(ids[before], ids[index])
    return np.array(order), overlaps


def mix_of(selection: Selection, by_file: bool) -> tuple[tuple[Ints, float], ...]:
    """Each source's examples with its weight, if any source has one. A glob or a folder is one source."""
    sources = selection.split.sources
    if all(source.repeats == 1 for source in sources):
        return ()
    kinds = np.array([number if by_file else source.spec for number, source in enumerate(sources)])
    repeats = dict(zip(kinds.tolist(), (source.repeats for source in sources), strict=True))
    origins = kinds[selection.split.store.rows["source"][selection.sizes["row"]]]
    return tuple((np.flatnonzero(origins == kind), repeats[kind]) for kind in np.unique(origins).tolist())
