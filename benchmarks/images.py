"""DPO on images beside TRL: pairs, and groups that TRL gets as pairs. The vision tower is frozen on both sides."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import common
from benchmarks.runs import Run, measure

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _model_folder(longest_edge: int, folder: Path) -> str:
    """A copy of the model whose processor scales images to this size, so that both sides get the same pixels."""
    AutoModelForImageTextToText.from_pretrained(SMOL_VLM).save_pretrained(folder)
    AutoProcessor.from_pretrained(SMOL_VLM, size={"longest_edge": longest_edge}).save_pretrained(folder)
    return str(folder)


def _rows(file: str, count: int) -> list[dict[str, Any]]:
    """The file's first rows, with absolute paths under `images`."""
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()[:count]]
    for row in rows:
        row["images"] = [str((Path(file).parent / path).resolve()) for path in row.get("images") or [row.pop("image")]]
    return rows


def _pair(row: dict[str, Any], chosen: str, rejected: str) -> dict[str, Any]:
    replies = {"chosen": common.as_messages(chosen, "assistant"), "rejected": common.as_messages(rejected, "assistant")}
    return {"images": row["images"], "prompt": common.as_messages(row["prompt"], "user"), **replies}


def _cases(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, dict[str, Run]]]:
    model = _model_folder(options.longest_edge, scratch / "model")
    pairs = [_pair(row, row["chosen"], row["rejected"]) for row in _rows(options.pairs, options.rows)]
    ours = Run("dpo", "packlight", model, common.write_rows(scratch / "pairs.jsonl", pairs), torch.cuda.is_available())
    runs = {"Packlight": ours}
    for side in options.settings:
        runs[f"TRL {side}"] = replace(ours, side=side)
        runs[f"TRL {side}, share_prefixes"] = replace(ours, side=side, shares=True)
    yield f"{len(pairs)} pairs", runs

    groups = _rows(options.groups, options.group_rows)
    pairs = [
        _pair(row, better, worse)
        for row in groups
        for (better, high), (worse, low) in permutations(zip(row["completions"], row["scores"], strict=True), 2)
        if high > low
    ]
    theirs = replace(ours, file=common.write_rows(scratch / "group_pairs.jsonl", pairs))
    ours = replace(ours, file=common.write_rows(scratch / "groups.jsonl", groups), options={"data": "GroupDM"})
    runs = {"Packlight": ours} | {f"TRL {side}": replace(theirs, side=side) for side in options.settings}
    yield f"{len(groups)} groups, or {len(pairs)} pairs", runs


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    for case, runs in _cases(options, scratch):
        rounds = [
            [common.in_new_process(measure, run, scratch / "log") for run in runs.values()]
            for _ in range(options.repeats)
        ]
        medians = np.median(rounds, 0)
        for name, (seconds, peak, *_) in zip(runs, medians, strict=True):
            yield [case, name, f"{seconds:.1f}", f"{seconds / medians[0, 0]:.2f}x", f"{peak / 1e9:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="rows of `images`, `prompt`, `chosen` and `rejected`")
    parser.add_argument("groups", help="rows of `images`, `prompt`, `completions` and `scores`")
    parser.add_argument("--rows", type=int, default=8, help="how many pairs to train on")
    parser.add_argument("--group_rows", type=int, default=3, help="how many groups to train on")
    parser.add_argument("--settings", nargs="+", default=["default", "1x8"], help="the settings of TRL to run")
    parser.add_argument("--longest_edge", type=int, default=512, help="512 is one tile; the model's own is 2048")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.print_table(["rows", "side", "seconds", "time", "peak GB"], _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
