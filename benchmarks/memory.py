"""Peak memory in the cases that strain it: LoRA on a wide model, large batches, long replies and many turns."""

import argparse
import random
import tempfile
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks import common
from benchmarks.runs import Run, measure

Cases = Iterator[tuple[str, Run]]
_GPU = torch.cuda.is_available()
_WORDS = ("the", "and", "you", "that", "for", "with", "have", "can", "some", "this")


def lora(file: str, scratch: Path) -> Cases:
    """Two steps of 4 pairs with gradient checkpointing, on a model that is stored in bf16."""
    model = common.model_folder("570m", common.SMOL, [file], scratch)
    rows = common.write_rows(scratch / "rows.jsonl", common.usable_rows(file, "dpo", model, 8))
    ours = {"data.batch_size": 4, "model.gradient_checkpointing": "true", "trainer.precision": "bf16-mixed"}
    yield "Packlight", Run("dpo", "packlight", model, rows, _GPU, ours, lora_rank=16)
    yield "Packlight, nf4", Run("dpo", "packlight", model, rows, _GPU, ours | {"model.quantize": "nf4"}, lora_rank=16)
    theirs = {"gradient_accumulation_steps": 4, "gradient_checkpointing": True, "bf16": True}
    theirs_in_bf16 = {**theirs, "model_init_kwargs": {"dtype": torch.bfloat16}}
    yield "TRL, batch size 1", Run("dpo", "1x8", model, rows, _GPU, theirs_in_bf16, lora_rank=16)


def batch_size(file: str, scratch: Path) -> Cases:
    """An epoch of 128 pairs."""
    model = common.model_folder("small", common.SMOL, [file], scratch)
    rows = common.write_rows(scratch / "rows.jsonl", common.usable_rows(file, "dpo", model, 128))
    for limit, size in ((1024, 8), (1024, 64), (0, 64)):
        options = {"data.batch_size": size, "model.forward_tokens": limit}
        yield f"batch size {size}, forward_tokens {limit}", Run("dpo", "packlight", model, rows, _GPU, options)


def long_replies(file: str, scratch: Path) -> Cases:
    """One pair with replies of 16,000 tokens, in one piece."""
    shape: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 20_000}
    tokenizer = common.fitted_tokenizer(common.SMOL, [file])
    model = common.save_random(scratch / "narrow", tokenizer, **shape)
    row = {"prompt": _text(200, 0), "chosen": _text(16_000, 1), "rejected": _text(16_000, 2)}
    rows = common.write_rows(scratch / "rows.jsonl", [row])
    for packing in ("shared", "packed"):
        options = {"data.packing": packing, "data.max_length": 20_000, "model.forward_tokens": 0}
        yield packing, Run("dpo", "packlight", model, rows, _GPU, options)


def turns(file: str, scratch: Path) -> Cases:
    """One conversation of 40 exchanges. Qwen3's template rewrites history, so each reply is a sequence of its own."""
    model = common.model_folder("small", common.SMOL, [file], scratch)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = common.save_random(scratch / "thinking", tokenizer, **common.SHAPES["small"], max_position_embeddings=8192)
    messages = [{"role": ("user", "assistant")[turn % 2], "content": _text(55, turn)} for turn in range(80)]
    rows = common.write_rows(scratch / "rows.jsonl", [{"messages": messages}])
    options: dict[str, Any] = {"data.max_length": 5120, "data.max_tokens": 5120, "model.forward_tokens": 0}
    yield "ChatML", Run("sft", "packlight", model, rows, _GPU, options)
    qwen3 = files("trl") / "chat_templates" / "qwen3.jinja"
    yield "Qwen3", Run("sft", "packlight", model, rows, _GPU, options | {"data.chat_template": qwen3})


def _text(words: int, seed: int) -> str:
    """Each of these words is one token."""
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def _rows(file: str, kinds: list[Callable[[str, Path], Cases]]) -> Iterator[list[object]]:
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            for name, run in kind(file, Path(scratch)):
                found = common.in_new_process(measure, run, Path(scratch, "log"))
                yield [kind.__name__, name, found.peak >> 20, found.growth >> 20, found.slots, round(found.seconds)]


def main() -> None:
    kinds = {kind.__name__: kind for kind in (lora, batch_size, long_replies, turns)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a file of pairs")
    parser.add_argument("--cases", nargs="+", default=list(kinds), choices=list(kinds))
    options = parser.parse_args()
    headings = ["case", "setting", "peak MiB", "above the imports", "slots", "seconds"]
    common.print_table(headings, _rows(options.file, [kinds[name] for name in options.cases]))


if __name__ == "__main__":
    main()
