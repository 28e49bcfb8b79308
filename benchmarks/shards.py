"""`prepare` on many shards: how its time and memory grow, and what adding one shard costs."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.data import numbered, watched
from tasks.cli import main as packlight


def _prepare(folder: str, cache: str) -> tuple[float, float]:
    flags = [f"--data.train_data={folder}", f"--data.cache_dir={cache}", f"--output={cache}/out"]
    return watched(partial(packlight, ["prepare", "--data=PreferenceDM", *flags]))


def _measure(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    rows = common.usable_rows(options.file, "dpo", common.SMOL, None)
    for count in options.shards:
        found, folder = [], scratch / f"shards{count}"
        folder.mkdir()
        endless = numbered(rows, (count + 1) * options.rows)
        *_, last = [
            Path(common.write_rows(folder / f"{at:05}.jsonl", islice(endless, options.rows))) for at in range(count + 1)
        ]
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                aside = last.rename(scratch / "aside")
                first = common.in_new_process(_prepare, str(folder), cache)
                aside.rename(last)
                found.append([*first, common.in_new_process(_prepare, str(folder), cache)[0]])
        seconds, peak, again = np.median(found, 0)
        yield [
            f"{count:,}",
            f"{count * options.rows:,}",
            f"{seconds:.1f}",
            f"{peak / 1e9:.2f}",
            f"{again:.1f}",
            f"{again / seconds:.1%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a file of pairs")
    parser.add_argument("--shards", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rows", type=int, default=1000, help="in each shard")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["shards", "rows", "first time, s", "peak GB", "with one more shard, s", "share of the first time"]
        common.print_table(headings, _measure(options, Path(scratch)))


if __name__ == "__main__":
    from benchmarks import shards  # A new process must be able to import its function by name.

    shards.main()
