"""The time that Python needs for a warm call with and without `share_prefixes`, which a GPU cannot run ahead of.

The model has the depth of a real one and LoRA on every linear layer, but is so narrow that arithmetic takes no time.
"""

import argparse
import copy
import time
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import common
from packlight import share_prefixes

_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}


def _milliseconds(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Of the forward pass, and of the forward and the backward pass together."""
    start = time.perf_counter()
    loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
    middle = time.perf_counter()
    loss.backward()
    return 1000 * (middle - start), 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = AutoConfig.for_model("qwen2", vocab_size=64, num_hidden_layers=options.layers, **_NARROW)
    stock = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(target_modules="all-linear")).train()
    models = stock, share_prefixes(copy.deepcopy(stock))
    pair = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 9, 10]])
    _, *rounds = ([_milliseconds(model, pair) for model in models] for _ in range(options.repeats + 1))
    passes = zip(("forward", "forward and backward"), np.median(rounds, 0).T, strict=True)
    rows = ([name, f"{plain:.1f}", f"{shared:.1f}", f"{shared / plain - 1:+.0%}"] for name, (plain, shared) in passes)
    common.print_table(["pass", "stock, ms", "shared, ms", "difference"], rows)


if __name__ == "__main__":
    main()
