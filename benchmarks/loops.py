"""The time of a DPO step in the three loops of docs/own-loop.md, beside that of `tasks.DPO` on the same batches."""

import argparse
import contextlib
import io
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import RandomSampler

from benchmarks import common
from datamodules import PreferenceDM

_OURS = """
from lightning.pytorch import Trainer
from datamodules import PreferenceDM
from tasks import DPO

Trainer(max_epochs=1, limit_val_batches=0).fit(DPO(), PreferenceDM(model_name=NAME, train_data="pairs.jsonl"))
"""


def _step_seconds(code: str, model: str, scratch: str) -> list[float]:
    """The time from the end of each optimizer step to the end of the next, which includes loading and logging."""
    os.chdir(scratch)
    os.environ["XDG_CACHE_HOME"] = scratch
    loader = PreferenceDM(model, "pairs.jsonl", packing="shared").train_dataloader()
    order = [index for batch in loader for index in batch["index"].tolist()]
    _shuffle_as(order)
    ends: list[float] = []

    def note_end(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_end)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        exec(code.replace(common.SMOL, model), {"NAME": model, "__name__": __name__})
    return np.diff(ends).tolist()


def _shuffle_as(order: list[int]) -> None:
    """Makes torch's and accelerate's shuffling give the DataModule's order, so that all loops run the same batches."""
    RandomSampler.__iter__ = lambda self: iter(order)  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="small")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    page = (Path(__file__).parents[1] / "docs" / "own-loop.md").read_text()
    shown = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    loops = {"DPO": _OURS, **dict(zip(("plain loop", "LightningModule", "transformers.Trainer"), shown, strict=False))}
    with tempfile.TemporaryDirectory() as scratch:
        model = common.model_folder(options.model, common.SMOL, [options.file], Path(scratch))
        common.write_rows(Path(scratch, "pairs.jsonl"), common.usable_rows(options.file, "dpo", model, options.rows))
        rounds = [
            [common.in_new_process(_step_seconds, code, model, scratch) for code in loops.values()]
            for _ in range(options.repeats)
        ]
    # Each step counts with its median over the rounds, which removes most of the machine's noise.
    means = 1000 * np.median(rounds, 0).mean(1)
    rows = ([name, f"{ms:.0f}", f"{ms / means[0] - 1:+.1%}"] for name, ms in zip(loops, means, strict=True))
    common.print_table(["loop", "ms for each step", "against DPO"], rows)


if __name__ == "__main__":
    main()
