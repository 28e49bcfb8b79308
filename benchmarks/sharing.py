"""How much of the slot ratio becomes time: training steps on the same groups, in `shared` and in `packed` by turns."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import common
from datamodules import Batch, Example, GroupDM, Needs, TaskDataset, TokenCollator, Tokens
from packlight import Backbone
from packlight.batches import Padding


def wide_groups(file: str, answers: int, count: int) -> list[dict[str, Any]]:
    """The file's first prompts. Each gets as many answers as are asked for, from its own row and the next ones."""
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    return [
        {
            "prompt": rows[at]["prompt"],
            "completions": [text for row in rows[at : at + answers] for text in row["completions"]][:answers],
            "scores": list(range(answers)),
        }
        for at in range(count)
    ]


def made_up_group(prompt: int, answers: int, answer: int, layout: str, at_a_time: int | None = None) -> list[Batch]:
    """Random ids for so many `answers` to one prompt, in batches of `at_a_time` answers. The other sizes are tokens."""
    rng = np.random.default_rng(0)
    opening, is_target = rng.integers(10, 256, prompt), np.arange(prompt + answer) >= prompt
    sequences = [Tokens(np.r_[opening, rng.integers(10, 256, answer)], is_target) for _ in range(answers)]
    nothing: Any = None
    collate = TokenCollator(TaskDataset(nothing, nothing, "train"), Needs(), layout, Padding(), is_prompts=False)
    size = at_a_time or answers
    return [collate([Example(sequences[first : first + size])]) for first in range(0, answers, size)]


def step_seconds(backbone: Backbone, batch: Batch) -> float:
    """A forward and a backward pass."""
    device = next(backbone.parameters()).device.type
    start = time.perf_counter()
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = backbone.logprobs(batch).sum()
    loss.backward()
    backbone.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def load_backbone(name: str) -> Backbone:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    return Backbone(model.to("cuda" if torch.cuda.is_available() else "cpu").train())


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    name = common.model_folder(options.model, common.SMOL, [options.file], scratch)
    cases: dict[str, dict[str, Any]] = {
        "agent runs": {"train_data": options.file, "columns": {"messages": "traj"}, "group_by": "task_id"}
    }
    if not options.agents:
        cases = {f"{n} answers": {"train_data": wide_groups(options.file, n, options.groups)} for n in options.answers}
    backbone = load_backbone(name)
    for case, source in cases.items():
        sides = []
        for packing in ("shared", "packed"):
            data = GroupDM(name, **source, packing=packing, val_fraction=0, max_length=32_768, cache_dir=str(scratch))
            dataset, collate = data.dataset("train"), data.collator("train")
            sides.append([collate([dataset[at]]) for at in range(min(options.groups, len(dataset)))])
        step_seconds(backbone, sides[0][0]), step_seconds(backbone, sides[1][0])  # These include the proof.
        rounds = [
            [[step_seconds(backbone, batch) for batch in both] for both in zip(*sides, strict=True)]
            for _ in range(options.repeats)
        ]
        shared, packed = np.median(rounds, 0).sum(0)
        fewer, more = (sum(batch["position_ids"].numel() for batch in side) for side in sides)
        gains = f"{packed / shared:.2f}", f"{more / fewer:.2f}", f"{packed / shared / (more / fewer):.0%}"
        yield [case, f"{shared:.2f}", f"{packed:.2f}", *gains]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="rows of `prompt` and `completions`")
    parser.add_argument("--agents", action="store_true", help="the file has tau-bench's runs, which are not cut")
    parser.add_argument("--answers", nargs="+", type=int, default=[8, 16], help="the sizes of group to try")
    parser.add_argument("--groups", type=int, default=4, help="how many groups to train on, one in each step")
    parser.add_argument("--model", default="small", help=f"a hub id, a folder or a random model: {list(common.SHAPES)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["case", "shared, s", "packed, s", "speed-up", "slot ratio", "share of the slot ratio"]
        common.print_table(headings, _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
