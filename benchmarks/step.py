"""Where a DPO step's time goes, beside the stock model in a bare loop on as many tokens and targets."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from transformers import AutoModelForCausalLM

from benchmarks import common
from datamodules import GroupDM, PreferenceDM
from tasks import DPO

_WARM_UP_STEPS = 2


class _Clock(Callback):
    """Times each part of a step, then runs the bare step at once, so that both meet the same machine."""

    def __init__(self, model: str, device: str) -> None:
        self.seconds: Counter[tuple[str, str]] = Counter()
        self._bare = (
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False).to(device).train()
        )
        self._optimizer = torch.optim.AdamW(self._bare.parameters(), 1e-6, fused=True)
        self._device, self._last = device, 0.0

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._lap("packlight", "loading, logging and hooks")
        if batch_idx == _WARM_UP_STEPS:
            self.seconds.clear()

    def on_before_backward(self, *_: Any) -> None:
        self._lap("packlight", "forward")

    def on_after_backward(self, *_: Any) -> None:
        self._lap("packlight", "backward")

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._lap("packlight", "optimizer")
        ids, targets = batch["shared_ids"][0], batch["target_ids"]
        rows = ids[: len(ids) // common.PAIRS_PER_STEP * common.PAIRS_PER_STEP].view(common.PAIRS_PER_STEP, -1)
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            hidden = self._bare.base_model(rows, use_cache=False).last_hidden_state.flatten(0, 1)[: len(targets)]
            loss = F.cross_entropy(self._bare.get_output_embeddings()(hidden).float(), targets[: len(hidden)])
        self._optimizer.zero_grad()
        self._lap("bare", "forward")
        loss.backward()
        self._lap("bare", "backward")
        self._optimizer.step()
        self._lap("bare", "optimizer")

    def _lap(self, side: str, part: str) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[side, part] += now - self._last  # type: ignore[assignment]
        self._last = now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--groups", action="store_true", help="the file has groups, and not pairs")
    parser.add_argument("--model", default="small")
    parser.add_argument("--tokenizer", default=common.SMOL)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        model = common.model_folder(options.model, options.tokenizer, [options.file], Path(scratch))
        steps, clock = options.steps + _WARM_UP_STEPS, _Clock(model, device)
        rows = (
            options.file
            if options.groups
            else common.usable_rows(options.file, "dpo", model, steps * common.PAIRS_PER_STEP)
        )
        data = (GroupDM if options.groups else PreferenceDM)(
            model, rows, val_fraction=0, packing="shared", cache_dir=scratch
        )
        Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if device == "cuda" else "32-true",
            max_steps=steps,
            callbacks=[clock],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(DPO(forward_tokens=0), data)
    parts = [part for side, part in clock.seconds if side == "packlight"]
    table = {
        part: [1000 * clock.seconds[side, part] / options.steps for side in ("packlight", "bare")] for part in parts
    }
    table["whole step"] = [sum(column) for column in zip(*table.values(), strict=True)]
    common.print_table(["ms", "Packlight", "bare"], ([part, f"{a:.1f}", f"{b:.1f}"] for part, (a, b) in table.items()))


if __name__ == "__main__":
    main()
