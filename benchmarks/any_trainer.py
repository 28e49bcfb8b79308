"""TRL's own trainers with and without `share_prefixes`: whole runs on pairs, and a step of GRPO."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import trl
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoTokenizer, PrinterCallback

from benchmarks import common
from benchmarks.runs import Run, measure
from packlight import share_prefixes

_GPU = torch.cuda.is_available()
_PROMPT, _ANSWERS, _ANSWER, _MICRO_BATCHES = 300, 8, 25, 2


def _whole_runs(task: str, model: str, options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    path = common.write_rows(scratch / "rows.jsonl", common.usable_rows(options.file, task, model, options.rows))
    runs = [Run(task, side, model, path, _GPU, shares=shares) for side in options.settings for shares in (False, True)]
    rounds = [[common.in_new_process(measure, run, scratch / "log") for run in runs] for _ in range(options.repeats)]
    for side, (stock, shared) in zip(options.settings, np.median(rounds, 0).reshape(-1, 2, 5), strict=True):
        yield _line(f"{task}, {side}", stock, shared)


def grpo_step(model: str, file: str, shares: bool) -> tuple[float, float, int]:
    """The seconds of one step's losses and backward passes, those of the whole step, and the peak bytes.

    The step has a micro-batch for each prompt. It is the run's first, so the shared side's times include the proof.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(Path(file).read_text()[: 20 * _PROMPT * _MICRO_BATCHES])["input_ids"]
    prompts = [tokenizer.decode(ids[number * _PROMPT :][:_PROMPT]) for number in range(_MICRO_BATCHES)]
    config = trl.GRPOConfig(
        tempfile.gettempdir(),
        num_generations=_ANSWERS,
        per_device_train_batch_size=_ANSWERS,
        gradient_accumulation_steps=_MICRO_BATCHES,
        max_completion_length=_ANSWER,
        generation_kwargs={"min_new_tokens": _ANSWER},
        model_init_kwargs={"dtype": torch.float32, "use_kernels": False},
        **{"max_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "log_level": "error"},
        **{"use_cpu": not _GPU, "bf16": _GPU, "gradient_checkpointing": False},
    )
    rows = datasets.Dataset.from_dict({"prompt": prompts})
    trainer = trl.GRPOTrainer(model, lambda completions, **_: list(map(len, completions)), config, rows)
    trainer.remove_callback(PrinterCallback)
    seconds = dict.fromkeys(("start", "sampling", "update"), 0.0)
    sample = trainer._generate_and_score_completions

    def now() -> float:
        if _GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    def sampled(*args: Any) -> Any:
        seconds["start"], batch = now(), sample(*args)
        seconds["sampling"] = now()
        return batch

    trainer._generate_and_score_completions = sampled
    register_optimizer_step_pre_hook(lambda *_: seconds.update(update=now()))
    (share_prefixes(trainer) if shares else trainer).train()
    peak = torch.cuda.max_memory_allocated() if _GPU else common.peak_memory()
    return seconds["update"] - seconds["sampling"], now() - seconds["start"], peak


def _grpo(model: str, options: argparse.Namespace) -> Iterator[list[str]]:
    step = partial(common.in_new_process, grpo_step, model, options.file)
    stock, shared = np.median([[step(shares) for shares in (False, True)] for _ in range(options.repeats)], 0)
    yield _line("grpo, the update", stock[::2], shared[::2])
    yield _line("grpo, the whole step", stock[1:], shared[1:])


def _line(case: str, stock: np.ndarray, shared: np.ndarray) -> list[str]:
    """Each side has its seconds first, and then its peak bytes."""
    times = f"{stock[0]:.2f}", f"{shared[0]:.2f}", f"{stock[0] / shared[0]:.2f}x"
    return [case, *times, f"{stock[1] / 1e9:.2f}", f"{shared[1] / 1e9:.2f}"]


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    model = common.model_folder(options.model, common.SMOL, [options.file], scratch)
    for case in options.cases:
        yield from _grpo(model, options) if case == "grpo" else _whole_runs(case, model, options, scratch)


def main() -> None:
    parser, cases = argparse.ArgumentParser(description=__doc__), ["dpo", "reward", "grpo"]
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
