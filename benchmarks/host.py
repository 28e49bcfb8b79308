"""The time that Python needs for a warm call with and without `share_prefixes`, which a GPU cannot run ahead of.

The model has the depth of a real one and LoRA on every linear layer, but is so narrow that arithmetic takes no time.
On a CPU, attention makes a call for each node of the tree, which a GPU does not. So the code for a GPU is timed too,
with one call of stock attention standing in for its kernel.
"""

import argparse
import copy
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import common
from packlight import attention, share_prefixes
from packlight.attribute_patches import replaced
from packlight.exactness_proof import Verdict

_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}


def _milliseconds(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Of the forward pass, and of the forward and the backward pass together."""
    start = time.perf_counter()
    loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
    middle = time.perf_counter()
    loss.backward()
    return 1000 * (middle - start), 1000 * (time.perf_counter() - start)


def _stand_in(*arguments: Any, **_: Any) -> torch.Tensor:
    query, key, value = (heads.transpose(0, 1).unsqueeze(0) for heads in arguments[:3])
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


def _as_on_a_gpu(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    def fused(_: Verdict, batch: Any) -> attention.Paths:
        return attention.Paths(**batch["paths"], fused=True)

    with replaced(attention, "varlen_attn", _stand_in), replaced(Verdict, "paths", fused):
        return _milliseconds(model, ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = AutoConfig.for_model("qwen2", vocab_size=64, num_hidden_layers=options.layers, **_NARROW)
    stock = get_peft_model(AutoModelForCausalLM.from_config(config), LoraConfig(target_modules="all-linear")).train()
    shared = share_prefixes(copy.deepcopy(stock))
    pair = torch.tensor([[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 9, 10]])
    sides = {
        "stock": partial(_milliseconds, stock, pair),
        "shared, the code for a GPU": partial(_as_on_a_gpu, shared, pair),
        "shared, the code for a CPU": partial(_milliseconds, shared, pair),
        "nothing to share": partial(_milliseconds, shared, torch.arange(12).view_as(pair)),
    }
    _, *rounds = ([side() for side in sides.values()] for _ in range(options.repeats + 1))
    medians = np.median(rounds, 0)
    cells = (
        [f"{ms:.1f} ({ms / plain - 1:+.0%})" for ms, plain in zip(side, medians[0], strict=True)] for side in medians
    )
    rows = ([name, *side] for name, side in zip(sides, cells, strict=True))
    common.print_table(["call", "forward, ms", "forward and backward, ms"], rows)


if __name__ == "__main__":
    main()
