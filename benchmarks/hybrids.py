"""What hybrid models gain beside Llama: a step on eight answers to a long prompt, `shared` and `bucketed` by turns."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks import common
from benchmarks.families import shape_of
from benchmarks.sharing import load_backbone, made_up_group, step_seconds


def _compare(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    tokenizer, gains = AutoTokenizer.from_pretrained(common.SMOL), []
    batches = [made_up_group(options.prompt, 8, options.answer, layout)[0] for layout in ("shared", "bucketed")]
    for family in ("llama", "lfm2", "qwen3_5_text"):
        shape: dict[str, Any] = shape_of(family, options.hidden) | {"vocab_size": 4096}
        backbone = load_backbone(common.save_random(scratch / family, tokenizer, family, **shape))
        step_seconds(backbone, batches[0])  # This includes the proof.
        rounds = [[step_seconds(backbone, batch) for batch in batches] for _ in range(options.repeats)]
        shared, bucketed = np.median(rounds, 0)
        gains.append(bucketed / shared)
        yield [family, f"{shared:.2f}", f"{bucketed:.2f}", f"{gains[-1]:.2f}x", f"{gains[-1] / gains[0]:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=1000, help="the prompt's tokens")
    parser.add_argument("--answer", type=int, default=60, help="each answer's tokens")
    parser.add_argument("--hidden", type=int, default=512, help="the hidden size, a multiple of 256")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        headings = ["family", "shared, s", "bucketed, s", "speed-up", "share of Llama's"]
        common.print_table(headings, _compare(options, Path(scratch)))


if __name__ == "__main__":
    main()
