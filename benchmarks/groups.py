"""An epoch on groups of scored answers, beside TRL and our own PreferenceDM on the same ordered pairs."""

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

from benchmarks import common
from benchmarks.runs import TRL_SETTINGS, Run, measure
from datamodules import GroupDM

_GPU = torch.cuda.is_available()
_MAX_LENGTH = 2048


def _groups_and_pairs(file: str, model: str, count: int | None) -> tuple[list[Any], list[Any]]:
    """The file's first groups that neither side would cut or drop, and their ordered pairs as TRL takes them."""
    dataset = GroupDM(model, file, val_fraction=0, max_length=_MAX_LENGTH - 8, overlong="drop").dataset("train")
    groups, pairs = [], []
    for example in map(dataset.__getitem__, range(len(dataset))[:count]):
        row = dataset.source_row(example.row)
        prompt, answers, scores = row.text("prompt"), row.items("completions"), row.items("scores")
        groups.append({"prompt": prompt, "completions": answers, "scores": scores})
        for a, b in permutations(range(len(answers)), 2):
            if scores[a] > scores[b] and answers[a] != answers[b]:
                sides = {
                    "chosen": common.as_messages(answers[a], "assistant"),
                    "rejected": common.as_messages(answers[b], "assistant"),
                }
                length = max(len(example.sequences[a]), len(example.sequences[b]))
                pairs.append({"prompt": common.as_messages(prompt, "user"), **sides, "length": length})
    return groups, pairs


def _ranking_runs(options: argparse.Namespace, task: str, model: str, scratch: Path) -> dict[str, Run]:
    groups, pairs = _groups_and_pairs(options.file, model, options.groups)
    print(f"{len(groups)} groups make {len(pairs)} ordered pairs.")
    files = [
        common.write_rows(scratch / name, rows) for name, rows in (("groups.jsonl", groups), ("pairs.jsonl", pairs))
    ]
    on_pairs = Run(task, "packlight", model, files[1], _GPU, {"data.max_length": _MAX_LENGTH})
    runs = {
        "GroupDM": replace(on_pairs, file=files[0], options=on_pairs.options | {"data": "GroupDM"}),
        "group_prompts": replace(on_pairs, options=on_pairs.options | {"data.group_prompts": "true"}),
        "PreferenceDM": on_pairs,
    }
    theirs = [side for side in TRL_SETTINGS if side != "packing" and (task == "dpo" or "precomputed" not in side)]
    runs |= {side: replace(on_pairs, side=side, options={"max_length": _MAX_LENGTH}) for side in theirs}
    return {name: run for name, run in runs.items() if name == "GroupDM" or name in (options.sides or runs)}


def _agent_runs(options: argparse.Namespace, task: str, model: str, scratch: Path) -> dict[str, Run]:
    """Two groups in each step, with no trajectory cut and no batch split."""
    flags = {"data": "GroupDM", "data.columns": json.dumps({"messages": "traj"}), "data.group_by": "task_id"}
    sizes = {"data.max_length": 32_768, "data.batch_size": 2, "model.forward_tokens": 0}
    return {
        packing: Run(task, "packlight", model, options.file, _GPU, {**flags, **sizes, "data.packing": packing})
        for packing in ("shared", "packed")
    }


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    model = common.model_folder(options.model, common.SMOL, [options.file], scratch)
    for task in options.tasks:
        runs = (_agent_runs if options.agents else _ranking_runs)(options, task, model, scratch)
        rounds = [
            [common.in_new_process(measure, run, scratch / "log") for run in runs.values()]
            for _ in range(options.repeats)
        ]
        medians = np.median(rounds, 0)
        for (name, run), (seconds, peak, _, slots, _) in zip(runs.items(), medians, strict=True):
            figures = f"{seconds:.1f}", f"{seconds / medians[0, 0]:.2f}x", f"{peak / 1e9:.2f}", f"{slots:,.0f}"
            yield [task, name if run.side == "packlight" else f"TRL {name}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="rows of `prompt`, `completions` and `scores`")
    parser.add_argument("--agents", action="store_true", help="the file has tau-bench's runs; compare two layouts")
    parser.add_argument("--tasks", nargs="+", default=["reward", "dpo"], choices=["reward", "dpo"])
    parser.add_argument("--sides", nargs="+", help="group_prompts, PreferenceDM and settings of TRL; by default all")
    parser.add_argument("--model", default="small", help=f"a hub id, a folder or a random model: {list(common.SHAPES)}")
    parser.add_argument("--groups", type=int, help="how many groups to train on; by default all")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.print_table(["task", "side", "seconds", "time", "peak GB", "slots"], _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
