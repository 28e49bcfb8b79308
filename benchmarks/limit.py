"""What `forward_tokens` costs and saves on a group whose prompt alone fills it, and what its default comes to."""

import argparse
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import common
from benchmarks.sharing import load_backbone, made_up_group, step_seconds
from packlight.model_view import ModelView
from tasks.training.activation_limit import slots_that_fit
from tasks.weights.dtypes import cast_weights, dtypes_for
from tasks.weights.lora import add_lora

_PROMPT, _ANSWERS, _ANSWER = 2000, 16, 250
_LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
_MODELS = {"1.5B": common.SHAPES["1.5b"], "8B": {**_LLAMA_8B, "num_key_value_heads": 8, "vocab_size": 128_256}}


def _step(name: str, limit: int) -> tuple[float, int, int]:
    """A step's seconds, the operations in its products of matrices, and the memory that it adds at its peak."""
    backbone, (batch,) = load_backbone(name), made_up_group(_PROMPT, _ANSWERS, _ANSWER, "shared")
    backbone.forward_tokens = limit
    step_seconds(backbone, made_up_group(8, 2, 8, "shared")[0])  # This includes the proof.
    peak = torch.cuda.max_memory_allocated if torch.cuda.is_available() else common.peak_memory
    before, seconds, after = peak(), step_seconds(backbone, batch), peak()
    with FlopCounterMode(display=False) as counter:
        step_seconds(backbone, batch)
    return seconds, counter.get_total_flops(), after - before


def _costs(name: str, repeats: int) -> Iterator[list[object]]:
    limits = (0, _PROMPT, 1)
    medians = np.median([[common.in_new_process(_step, name, limit) for limit in limits] for _ in range(repeats)], 0)
    for limit, (seconds, products, peak) in zip(limits, medians, strict=True):
        yield [limit, f"{seconds / medians[0, 0]:.2f}", f"{products / medians[0, 1]:.2f}", f"{peak / 2**20:.0f}"]


def _default(shape: dict[str, Any], lora: bool, checkpointing: bool) -> list[str]:
    """On one GPU of 24 GiB and on one of 80, under bf16-mixed. The model's weights take no memory here."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
        if lora:
            add_lora(model, 16, 32, None, ())
    cast_weights(model, dtypes_for("bf16-mixed", has_lora=lora), {})
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    slots = (slots_that_fit(ModelView(model), "bf16-mixed", torch.device("cuda"), size << 30) for size in (24, 80))
    return [f"{count:,}" if count > 0 else "no room" for count in slots]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="small", choices=list(common.SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = [(name, lora, again) for name in _MODELS for lora in (False, True) for again in (False, True)]
    rows = ([name, lora, again, *_default(_MODELS[name], lora, again)] for name, lora, again in settings)
    common.print_table(["model", "LoRA", "checkpointing", "24 GiB", "80 GiB"], rows)
    with tempfile.TemporaryDirectory() as scratch:
        shape = {"vocab_size": 4096, "max_position_embeddings": 8192, **common.SHAPES[options.model]}
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": "llama", **shape})).save_pretrained(
            scratch
        )
        common.print_table(["forward_tokens", "time", "products", "MiB"], _costs(scratch, options.repeats))


if __name__ == "__main__":
    main()
