"""Packlight and TRL side by side: the same model, rows, precision and optimizer, and 8 examples in each step."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks import common
from benchmarks.runs import TRL_SETTINGS, Run, measure

_SETTINGS: dict[str, tuple[str, ...]] = {"reward": ("default", "group_by_length", "1x8"), "sft": ("packing",)}
_SETTINGS["dpo"] = (*_SETTINGS["reward"], "1x8_precomputed")


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    model = common.model_folder(options.model, options.tokenizer, options.files, scratch)
    for file in options.files:
        for task in options.tasks:
            rows = common.usable_rows(file, task, model, options.rows)
            path = common.write_rows(scratch / "rows.jsonl", rows)
            sides = [side for side in _SETTINGS[task] if side in options.settings]
            runs = [Run(task, side, model, path, torch.cuda.is_available()) for side in ("packlight", *sides)]
            rounds = [
                [common.in_new_process(measure, run, scratch / "log") for run in runs] for _ in range(options.repeats)
            ]
            medians = np.median(rounds, 0)
            for run, (seconds, peak, _, slots, _) in zip(runs, medians, strict=True):
                name = "Packlight" if run.side == "packlight" else f"TRL {run.side}"
                figures = f"{len(rows) / seconds:.2f}", f"{seconds / medians[0, 0]:.2f}x", f"{peak / 1e9:.2f}"
                yield [Path(file).stem, task, name, *figures, f"{slots / len(rows):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="preference files or, for sft, files of questions and answers")
    parser.add_argument("--tasks", nargs="+", default=["dpo", "reward"], choices=list(_SETTINGS))
    parser.add_argument("--settings", nargs="*", default=list(TRL_SETTINGS), help="the settings of TRL to run")
    parser.add_argument("--model", default="small", help=f"a hub id, a folder or a random model: {list(common.SHAPES)}")
    parser.add_argument("--tokenizer", default=common.SMOL, help="for a random model")
    parser.add_argument("--rows", type=int, default=128, help="how many rows of each file to train on")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["file", "task", "side", "rows/s", "time", "peak GB", "slots/row"]
        common.print_table(headings, _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
