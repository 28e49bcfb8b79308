"""The families that take the token-wise route: a DPO step under `auto` beside one under `bucketed`."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import common
from benchmarks.sharing import load_backbone
from datamodules import Batch, Needs, PreferenceDM
from packlight import Backbone

FAMILIES = ("gemma2", "falcon", "bloom")


def shape_of(family: str, hidden: int) -> dict[str, Any]:
    """Four layers with heads of 128, in about the proportions of the family's released models."""
    heads = hidden // 128
    grouped = {"num_key_value_heads": 2, "intermediate_size": hidden * 7 // 2}
    own: dict[str, dict[str, Any]] = {
        "qwen3_5_text": {**grouped, "head_dim": 128, "linear_num_key_heads": heads, "linear_num_value_heads": heads},
        "lfm2": {**grouped, "layer_types": ["conv"] * 3 + ["full_attention"], "block_auto_adjust_ff_dim": False},
        "llama": grouped,
        "gemma2": {**grouped, "head_dim": 128},
    }
    return {"hidden_size": hidden, "num_hidden_layers": 4, "num_attention_heads": heads, **own.get(family, {})}


def _step(backbone: Backbone, batch: Batch) -> tuple[float, torch.Tensor]:
    """The seconds of a forward and a backward pass, and the gradient."""
    backbone.zero_grad()
    start = time.perf_counter()
    chosen, rejected = backbone.logprobs(batch).chunk(2)
    (-F.logsigmoid(0.001 * (chosen - rejected))).mean().backward()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, torch.cat([weight.grad.flatten() for weight in backbone.parameters() if weight.grad is not None])


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    tokenizer = common.fitted_tokenizer(common.SMOL, [options.file])
    for family in options.families:
        name = common.save_random(scratch / family, tokenizer, family, **shape_of(family, options.hidden))
        backbone, loaders = load_backbone(name), []
        for needs in (Needs(layout="shared", repads=True), Needs(layout="bucketed")):  # The first is what `auto` gives.
            data = PreferenceDM(name, options.file, max_length=common.MAX_LENGTH, cache_dir=str(scratch))
            data.declare_needs(needs)
            loaders.append(data.train_dataloader())
        seconds, errors, optimizer = [], [], torch.optim.AdamW(backbone.parameters(), 0.0, fused=True)
        for _, *batches in zip(range(options.steps + 1), *loaders, strict=False):
            (ours, got), (theirs, expected) = (_step(backbone, batch) for batch in batches)
            start = time.perf_counter()
            optimizer.step()
            seconds.append(np.array([ours, theirs]) + time.perf_counter() - start)
            errors.append(float((got - expected).norm() / expected.norm()))
        ours, theirs = np.mean(seconds[1:], 0)  # The first step includes the proof.
        yield [family, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x", f"{max(errors):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a file of pairs")
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--hidden", type=int, default=768, help="the hidden size, a multiple of 256")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["family", "auto, s", "bucketed, s", "speed-up", "gradient error"]
        common.print_table(headings, _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
