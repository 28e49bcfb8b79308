"""The data path alone: preparation beside TRL's, warm starts, growth with size, and collation."""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import common
from benchmarks.runs import Run, trl_trainer
from datamodules import PreferenceDM


def numbered(rows: list[dict[str, Any]], count: int) -> Iterator[dict[str, Any]]:
    """Repeats the rows with a number in every turn, so that no text is seen twice."""
    for number, row in enumerate(islice(cycle(rows), count)):
        yield {k: [{**m, "content": f"{number} {m['content']}"} for m in v] for k, v in row.items() if k != "length"}


def watched(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that the work takes, and the peak memory of this process and its workers together."""
    me, peak, done = psutil.Process(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(1):
            peak.append(_memory(me))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    work()
    done.set()
    return time.perf_counter() - start, max(*peak, _memory(me))


def _start(file: str, cache: str) -> tuple[float, float]:
    """From nothing to the first batch."""
    data = PreferenceDM(train_data=file, packing="shared", cache_dir=cache)
    return watched(lambda: next(iter(data.train_dataloader())))


def _memory(process: psutil.Process) -> int:
    try:
        return sum(own.memory_full_info().pss for own in [process, *process.children()])
    except psutil.NoSuchProcess:  # A worker has just ended.
        return 0


def _trl_preparation(file: str, scratch: str, processes: int | None) -> float:
    """Only the time inside its `_prepare_dataset`."""
    from trl import DPOTrainer

    prepare, seconds = DPOTrainer._prepare_dataset, []

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        prepared = prepare(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return prepared

    DPOTrainer._prepare_dataset = timed
    trl_trainer(Run("dpo", "default", common.SMOL, file, gpu=False), scratch, dataset_num_proc=processes)
    return seconds[0]


def _collation(file: str, cache: str) -> float:
    loader = PreferenceDM(train_data=file, packing="shared", cache_dir=cache).train_dataloader()
    start = time.perf_counter()
    return sum(batch["shared_ids"].numel() for batch in loader) / (time.perf_counter() - start)


def _measure(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, str]]:
    rows = common.usable_rows(options.file, "dpo", common.SMOL, None)
    file = common.write_rows(scratch / "rows.jsonl", numbered(rows, options.compared))
    cores = len(os.sched_getaffinity(0))
    rounds = [
        [
            common.in_new_process(_start, file, str(scratch / f"cache{repeat}"))[0],
            *(common.in_new_process(_trl_preparation, file, str(scratch), processes) for processes in (None, cores)),
        ]
        for repeat in range(options.repeats)
    ]
    for name, seconds in zip(("Packlight", "TRL", f"TRL, {cores} processes"), np.median(rounds, 0), strict=True):
        yield f"cold preparation of {options.compared:,} pairs, {name}", f"{options.compared / seconds:,.0f} pairs/s"
    speed = np.median(
        [common.in_new_process(_collation, file, str(scratch / "cache0")) for _ in range(options.repeats)]
    )
    yield "one process collating shared batches of 8", f"{speed / 1e6:.1f} million slots/s"
    for size in options.sizes:
        file = common.write_rows(scratch / "rows.jsonl", numbered(rows, size))
        for kind in ("cold", "warm"):
            seconds, peak = common.in_new_process(_start, file, str(scratch / "large"))
            yield f"{kind} start on {size:,} pairs", f"{seconds:.1f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--compared", type=int, default=10_000, help="pairs in the comparison with TRL")
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.print_table(["what", "result"], _measure(options, Path(scratch)))


if __name__ == "__main__":
    main()
