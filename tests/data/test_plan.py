from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import PreferenceDM
from datamodules.batching.epoch_plan import BudgetPlan, CountPlan, Pool
from packlight import layouts
from packlight.layouts import fitting_bounds
from tests.helpers import pairs

COSTS = st.lists(st.integers(1, 40), min_size=1, max_size=90).map(np.array)
KINDS = st.sampled_from(["flat", "padded", "bucketed", "grouped"])


def make(costs, kind, batches, batch_size, max_tokens=None, seed=0):
    sequences = np.full(len(costs), 2) if kind in ("padded", "bucketed") else None
    fixed_order = np.arange(len(costs))[::-1] if kind == "grouped" else None
    overlaps = costs // 2 if kind == "grouped" else None
    pool = Pool(costs, sequences, kind == "bucketed", fixed_order, overlaps, seed)
    return BudgetPlan(pool, batches, max_tokens) if max_tokens else CountPlan(pool, batches, batch_size)


def steps(plan, number):
    epoch = plan.epoch(number)
    return [[batch.tolist() for batch in plan.deal(epoch, step)] for step in range(plan.steps)]


def examples_in(batches):
    return sorted(example for batch in batches for example in batch)


@given(COSTS, KINDS, st.integers(1, 6), st.integers(1, 5), st.none() | st.integers(30, 120), st.integers(0, 3))
def test_an_epoch_holds_each_example_once_within_the_budget(costs, kind, batches, batch_size, max_tokens, number):
    plan = make(costs, kind, batches, batch_size, max_tokens)
    epoch = steps(plan, number)
    assert examples_in(batch for step in epoch for batch in step) == list(range(len(costs)))
    assert epoch == steps(make(costs, kind, batches, batch_size, max_tokens), number)
    assert all(len(step) == batches and any(step) for step in epoch)
    assert kind == "grouped" or sum(not all(step) for step in epoch) <= 1
    for batch in (batch for step in epoch for batch in step if max_tokens and len(batch) > 1):
        assert (
            costs[batch].sum() if plan.pool.sequences is None else 2 * len(batch) * costs[batch].max()
        ) <= max_tokens


@given(COSTS, KINDS, st.sampled_from([2, 3, 4, 6, 12]))
def test_a_steps_examples_do_not_depend_on_the_hardware(costs, kind, batches):
    alone, split = steps(make(costs, kind, 1, 12), 1), steps(make(costs, kind, batches, 12 // batches), 1)
    assert list(map(examples_in, alone)) == list(map(examples_in, split))


@pytest.mark.parametrize("kind", ["flat", "padded", "bucketed", "grouped"])
@pytest.mark.parametrize("max_tokens", [None, 60])
def test_the_order_changes_with_the_epoch_and_the_seed(kind, max_tokens):
    costs = np.arange(40) % 9 + 5
    first = steps(make(costs, kind, 1, 4, max_tokens), 0)
    assert first != steps(make(costs, kind, 1, 4, max_tokens), 1)
    assert first != steps(make(costs, kind, 1, 4, max_tokens, seed=1), 0)


def test_uneven_packs_give_ranks_equal_counts():
    first, second = steps(make(np.array([8, 2, 8, 2]), "flat", 2, 1, max_tokens=8), 0)
    assert sorted(map(sorted, first + second)) == [[], [0], [1, 3], [2]]


def test_ranks_are_balanced_and_packs_are_full():
    costs = np.random.default_rng(0).lognormal(5.3, 0.7, 20_000).astype(np.int64).clip(30, 1500)
    loads = np.array([[costs[batch].sum() for batch in step] for step in steps(make(costs, "flat", 64, 8), 0)[:-1]])
    assert (loads.max(1) / loads.mean(1)).mean() < 1.05
    assert costs.sum() / (make(costs, "flat", 1, 8, max_tokens=8192).steps * 8192) > 0.99


def test_bucketed_steps_have_less_padding():
    costs = np.random.default_rng(0).integers(10, 500, 2000)
    padded, bucketed = (sum(costs[s[0]].max() for s in steps(make(costs, k, 1, 8), 0)) for k in ("padded", "bucketed"))
    assert bucketed < 0.65 * padded


@given(
    st.lists(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=3), max_size=9),
    st.sampled_from(layouts.LAYOUTS),
    st.integers(1, 40),
    st.sampled_from([1, 4]),
)
def test_runs_fit_the_limit_and_could_not_take_the_next_item(items, layout, limit, multiple):
    items = [[np.array(ids, np.int32) for ids in own] for own in items] or [[np.zeros(1, np.int32)]]

    def slots(first, end):
        return np.prod(layouts.arrange([ids for own in items[first:end] for ids in own], layout, 0, multiple).shape)

    bounds = fitting_bounds(items, layout, limit, multiple)
    assert (bounds[0], bounds[-1]) == (0, len(items))
    for first, end in pairwise(bounds):
        assert end - first == 1 or 0 < slots(first, end) <= limit
        assert end == len(items) or slots(first, end + 1) > limit


@pytest.mark.parametrize("kind", ["grouped", "evaluation", "system prompt", "mixed"])
def test_packs_are_full_where_rows_share(tiny, kind):
    """Either four rows at a time have one prompt, or all but one row have one long system prompt."""
    rows = [{**row, "prompt": f"{i // 4} " + "river " * 30} for i, row in enumerate(pairs(240))]
    if kind in ("system prompt", "mixed"):
        rows = [{**row, "system": "stone " * 60 if i else "no"} for i, row in enumerate(pairs(240))]
    source = [{"path": rows[:100], "weight": 2}, {"path": rows[100:]}] if kind == "mixed" else rows
    data = PreferenceDM(
        tiny, source, rows, overlap="allow", packing="shared", max_tokens=700, group_prompts=kind == "grouped"
    )
    for _ in range(2):
        batches = list(data.val_dataloader() if kind == "evaluation" else data.train_dataloader())
        slots = [batch["shared_ids"].numel() for batch in batches]
        assert max(slots) <= 700 and np.mean(slots) > 0.8 * 700
        assert {row for batch in batches for row in batch["row"].tolist()} == set(range(240))


def test_a_long_prefix_that_many_rows_lack_never_makes_more_packs(tiny):
    rows = [{**row, "system": "stone " * 150 if i % 5 < 3 else "no"} for i, row in enumerate(pairs(100))]
    split = PreferenceDM(tiny, rows, val_fraction=0).prepared_splits["train"]
    longest = int(split.sizes["longest"].max())
    for budget in (longest + 20, longest + 300):
        packs = len(PreferenceDM(tiny, rows, packing="shared", val_fraction=0, max_tokens=budget).train_dataloader())
        counted_in_full = BudgetPlan(Pool(split.sizes["shared"].astype(np.int64), seed=0), 1, budget).steps
        assert packs <= counted_in_full and (packs < counted_in_full / 2 or budget < longest + 300)
