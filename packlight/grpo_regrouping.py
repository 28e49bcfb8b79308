"""Keeps the answers to one prompt in one micro-batch, in TRL's GRPO and RLOO trainers.

TRL shuffles the rows that it has sampled, and then cuts them into micro-batches. Between the two, the rows of each
optimizer step are sorted by their prompt. No row moves to another optimizer step.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from math import gcd
from typing import Any

from torch import Tensor

from packlight.attribute_patches import replaced
from packlight.rank_logging import Log
from packlight.trainer_loss_checks import loss_module, why_rows_must_stay


def keeping_groups(trainer: Any, log: Log) -> AbstractContextManager[None]:
    """Returns a context in which the trainer's `_prepare_inputs` sorts rows by prompt before it splits them."""
    # An optimizer step ends after so many micro-batches, or with the epoch, which ends with a round of sampling. So
    # no block of this many is ever divided between two steps.
    block = gcd(getattr(trainer.args, "steps_per_generation", 1) or 1, trainer.args.gradient_accumulation_steps)
    if block == 1:
        return nullcontext()
    module = sys.modules[loss_module(trainer)]
    split: Any = getattr(module, "split_tensor_dict", None)
    if reason := why_rows_must_stay(trainer) or ("" if split else "TRL makes its micro-batches in an unknown way"):
        log.once(f"A prompt's answers stay scattered over the micro-batches, and so share less, because {reason}.")
        return nullcontext()

    def sorted_and_split(rows: dict[str, Any], count: int) -> Any:
        return split(_sorted_by_prompt(rows, len(rows["prompt_ids"]) // count * block), count)

    return replaced(module, "split_tensor_dict", sorted_and_split)


def _sorted_by_prompt(rows: dict[str, Any], size: int) -> dict[str, Any]:
    """Sorts each run of `size` rows. A value that is not a list or a tensor of rows belongs to the whole batch."""
    ids, masks = rows["prompt_ids"].cpu(), rows["prompt_mask"].cpu().bool()
    order = sorted(range(len(ids)), key=lambda row: (row // size, ids[row][masks[row]].tolist()))

    def reordered(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim():
            return value[order]
        return [value[row] for row in order] if isinstance(value, list) else value

    return {name: reordered(value) for name, value in rows.items()}
