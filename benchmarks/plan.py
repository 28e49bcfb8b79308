"""The epoch plan alone, on the lengths of real pairs: balance between ranks, fill of packs, and time at scale."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch.utils.data import DistributedSampler

from benchmarks import common
from datamodules import PreferenceDM
from datamodules.batching.bin_packing import Ints
from datamodules.batching.epoch_plan import BudgetPlan, CountPlan, Pool

_BUDGET = 8192
_STEPS = 50


def _excess(steps: list[list[Ints]], costs: Ints) -> str:
    """How far the slowest rank is above the mean, or above the largest example where that is the bound."""
    ratios = []
    for batches in steps:
        loads = [costs[batch].sum() for batch in batches]
        ratios.append(max(loads) / max(np.mean(loads), max(costs[batch].max() for batch in batches)))
    return f"{np.mean(ratios) - 1:.1%}"


def _balance(name: str, lengths: Ints) -> list[str]:
    rng, cells = np.random.default_rng(0), [name]
    for ranks in (8, 64, 512):
        costs = rng.choice(lengths, ranks * common.PAIRS_PER_STEP * _STEPS)
        plan = CountPlan(Pool(costs, seed=0), ranks, common.PAIRS_PER_STEP)
        epoch = plan.epoch(0)
        stock = np.array([list(DistributedSampler(range(len(costs)), ranks, rank)) for rank in range(ranks)])  # type: ignore[arg-type]
        ours = _excess([plan.deal(epoch, step) for step in range(_STEPS)], costs)
        cells.append(f"{ours} / {_excess([list(step) for step in np.split(stock, _STEPS, 1)], costs)}")
    costs = rng.choice(lengths, 100_000)
    return [*cells, f"{costs.sum() / (BudgetPlan(Pool(costs, seed=0), 1, _BUDGET).steps * _BUDGET):.2%}"]


def _plan_all(lengths: Ints, count: int, max_tokens: int | None) -> list[str]:
    """Seconds, and the peak memory of the whole process, imports included."""
    costs = np.random.default_rng(0).choice(lengths, count)
    start = time.perf_counter()
    pool = Pool(costs, seed=0)
    plan = BudgetPlan(pool, 512, max_tokens) if max_tokens else CountPlan(pool, 512, common.PAIRS_PER_STEP)
    epoch = plan.epoch(0)
    for step in range(plan.steps):
        plan.deal(epoch, step)
    return [f"{time.perf_counter() - start:.1f}", f"{common.peak_memory() / 1e9:.2f}"]


def _scale(lengths: Ints, count: int) -> Iterator[list[str]]:
    for name, max_tokens in (("batch_size 8", None), (f"max_tokens {_BUDGET}", _BUDGET)):
        yield [name, *common.in_new_process(_plan_all, lengths, count, max_tokens)]


def _shared_lengths(file: str) -> Ints:
    split = PreferenceDM(train_data=file, val_fraction=0).prepared_splits["train"]
    return split.sizes["shared"].astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--examples", type=int, default=10_000_000)
    options = parser.parse_args()
    lengths = {Path(file).stem: _shared_lengths(file) for file in options.files}
    headings = ["slowest rank, plan / DistributedSampler", "8 ranks", "64 ranks", "512 ranks", "fill of packs"]
    common.print_table(headings, (_balance(name, own) for name, own in lengths.items()))
    headings = [f"{options.examples:,} examples, 512 ranks", "seconds", "peak GB"]
    common.print_table(headings, _scale(np.concatenate(list(lengths.values())), options.examples))


if __name__ == "__main__":
    main()
