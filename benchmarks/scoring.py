"""`Scorer` beside a stock classifier on padded batches. Both sides begin with text, so both include tokenizing."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import common
from tasks import Scorer

_CASES = {"16 answers of 25 tokens to a prompt of 300": (16, 25, 300, 1), "one short row": (1, 10, 10, 10)}
"""The number of answers, the tokens of an answer and of the prompt, and how many times `repeats` it is run."""


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _compare(options: argparse.Namespace, folder: str) -> Iterator[list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stock = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype=torch.float32)
    stock.save_pretrained(folder), tokenizer.save_pretrained(folder)
    scorer, ids = Scorer(folder, dtype="float32"), tokenizer(Path(options.file).read_text()[:20_000])["input_ids"]
    stock.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def by_stock(prompts: list[str], answers: list[str]) -> list[float]:
        chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(stock.device)
        with torch.inference_mode():
            return stock(**inputs, use_cache=False).logits[:, 0].tolist()

    for case, (count, answer, prompt, factor) in _CASES.items():
        texts = (
            [tokenizer.decode(ids[:prompt])] * count,
            [tokenizer.decode(ids[1000 + 50 * n :][:answer]) for n in range(count)],
        )
        sides = [partial(side, *texts) for side in (by_stock, scorer)]
        error = np.ptp(np.array([side() for side in sides]), axis=0).max()  # This is also the warm-up.
        theirs, ours = np.median([list(map(_seconds, sides)) for _ in range(options.repeats * factor)], 0)
        yield [case, f"{1000 * theirs:.0f}", f"{1000 * ours:.0f}", f"{theirs / ours:.2f}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="any text, from which the prompts and answers are cut")
    parser.add_argument("--model", default=common.SMOL)
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        headings = ["case", "stock, ms", "Scorer, ms", "speed-up", "largest difference of a score"]
        common.print_table(headings, _compare(parser.parse_args(), folder))


if __name__ == "__main__":
    main()
