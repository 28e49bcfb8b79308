"""TRL's own trainers with and without `share_prefixes`: whole runs on pairs, and GRPO's update on one group."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
import trl

from benchmarks import common
from benchmarks.runs import Run, measure
from packlight import share_prefixes

_GPU = torch.cuda.is_available()
_GROUPS = {"grpo": (8, 300, 25, True), "unshared": (4, 48, 16, False)}
"""The number of answers, the tokens of the prompt and of an answer, and whether the answers have the same prompt."""


def _whole_runs(task: str, model: str, options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    path = common.write_rows(scratch / "rows.jsonl", common.usable_rows(options.file, task, model, options.rows))
    runs = [Run(task, side, model, path, _GPU, shares=shares) for side in options.settings for shares in (False, True)]
    rounds = [[common.in_new_process(measure, run, scratch / "log") for run in runs] for _ in range(options.repeats)]
    for side, (stock, shared) in zip(options.settings, np.median(rounds, 0).reshape(-1, 2, 5), strict=True):
        yield _line(f"{task}, {side}", stock, shared)


def grpo_updates(case: str, model: str, sides: list[bool], repeats: int) -> tuple[list[float], int]:
    """The median seconds of the loss and its backward pass, for each value of `shares` by turns, and the peak bytes."""
    answers, prompt, answer, is_one_prompt = _GROUPS[case]
    loading = {"dtype": torch.float32, "use_kernels": False}
    settings = {"use_cpu": not _GPU, "bf16": _GPU, "gradient_checkpointing": False, "model_init_kwargs": loading}
    config = trl.GRPOConfig(tempfile.gettempdir(), report_to=[], **settings)
    rows = datasets.Dataset.from_list([{"prompt": "unused"}])
    trainer = share_prefixes(trl.GRPOTrainer(model, lambda completions, **_: [0.0], config, rows))
    trainer.current_gradient_accumulation_steps = 1
    body = trainer.model.base_model
    forwards = {True: body.forward, False: partial(type(body).forward, body)}  # Both sides use the same weights.

    torch.manual_seed(0)
    ids = torch.randint(10, 256, (answers, prompt + answer), device=config.device)
    ids[:, :prompt] = ids[0, :prompt].clone() if is_one_prompt else ids[:, :prompt]
    inputs = {"prompt_ids": ids[:, :prompt], "completion_ids": ids[:, prompt:]}
    inputs |= {name.replace("ids", "mask"): torch.ones_like(part) for name, part in inputs.items()}
    inputs |= {"advantages": ids[:, -1] / 128 - 1, "num_items_in_batch": inputs["completion_mask"].sum()}

    def update(shares: bool) -> float:
        body.forward, start = forwards[shares], time.perf_counter()
        with trainer.accelerator.autocast():
            loss = trainer.compute_loss(trainer.model.train(), inputs)
        loss.backward()
        trainer.model.zero_grad()
        if _GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds = np.median([list(map(update, sides)) for _ in range(repeats)], 0).tolist()
    return seconds, torch.cuda.max_memory_allocated() if _GPU else common.peak_memory()


def _updates(case: str, model: str, repeats: int) -> Iterator[list[str]]:
    seconds, _ = common.in_new_process(grpo_updates, case, model, [False, True], repeats * (1 if case == "grpo" else 3))
    peaks = [common.in_new_process(grpo_updates, case, model, [shares], 1)[1] for shares in (False, True)]
    yield _line(case, *map(np.array, zip(seconds, peaks, strict=True)))


def _line(case: str, stock: np.ndarray, shared: np.ndarray) -> list[str]:
    """Each side has its seconds first, and then its peak bytes."""
    times = f"{stock[0]:.2f}", f"{shared[0]:.2f}", f"{stock[0] / shared[0]:.2f}x"
    return [case, *times, f"{stock[1] / 1e9:.2f}", f"{shared[1] / 1e9:.2f}"]


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    model = common.model_folder(options.model, common.SMOL, [options.file], scratch)
    for case in options.cases:
        is_update = case in _GROUPS
        yield from _updates(case, model, options.repeats) if is_update else _whole_runs(case, model, options, scratch)


def main() -> None:
    parser, cases = argparse.ArgumentParser(description=__doc__), ["dpo", "reward", *_GROUPS]
    parser.add_argument("file", help="a file of pairs")
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases)
    parser.add_argument("--settings", nargs="+", default=["default", "1x8"], help="the settings of TRL to run")
    parser.add_argument("--model", default=common.SMOL, help=f"a hub id, a folder or one of {list(common.SHAPES)}")
    parser.add_argument("--rows", type=int, default=8, help="how many pairs to train on")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["case", "stock, s", "shared, s", "speed-up", "stock, GB", "shared, GB"]
        common.print_table(headings, _compare(options, Path(scratch)))


if __name__ == "__main__":
    from benchmarks import any_trainer  # A new process must be able to import its function by name.

    any_trainer.main()
