import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.batching.plan import BudgetPlan, CountPlan, Pool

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
