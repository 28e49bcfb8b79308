"""Checks the log-probs that are stored in the rows against those of the run's frozen model."""

import numpy as np
import torch

from datamodules import PacklightError
from datamodules.store.split import Split
from tasks.reference.logprob_cache import Floats

SIDES = ("chosen", "rejected")
_OUTLIER_FACTOR = 30
"""Rounding does not make one error this many times the median."""


def excess_errors(found: Floats, actual: Floats, targets: Floats, step: float) -> Floats:
    """How far each `found` log-prob differs from the `actual` one beyond what rounding explains, or 0.

    `step` is the rounding step of the `actual` log-probs. The `found` ones may have been computed in bf16, but if most
    agree far more closely than bf16 allows, all must.
    """
    errors = np.abs(found - actual)
    tight, loose = (rounding_error(s, actual, targets) for s in (step, max(step, torch.finfo(torch.bfloat16).eps)))
    usual = np.nanmedian(errors / tight)
    return np.nan_to_num(errors - np.clip(_OUTLIER_FACTOR * usual * tight, tight, loose)).clip(0)


def refuse_mismatches(split: Split, stored: Floats, actual: Floats, excess: Floats, role: str, model: str) -> None:
    """Raises an error for the worst stored log-prob that has any `excess`. All arrays are [examples, 2]."""
    if excess.any():
        example, side = divmod(int(excess.argmax()), 2)
        cause = "another model, template or max_length"
        cause = "the whole text, which this run's max_length cuts" if split.sizes["cut"][example] else cause
        raise PacklightError(
            f"The stored {role} log-probs of {excess.any(1).sum()} of the {len(split)} {split.name} pairs are not "
            f"those of {model}: {split.locate(split.sizes['row'][example])} has {stored[example, side]:.3f} for its "
            f"{SIDES[side]} reply, where the model gives {actual[example, side]:.3f}. They may come from {cause}. "
            "Give --data.stored_logprobs ignore to compute them, or --data.stored_logprobs use to train against them."
        )


def rounding_error(step: float, logprobs: Floats, targets: Floats) -> Floats:
    """How far rounding can move a summed log-prob. Errors at single tokens mostly cancel, hence the square root."""
    return (max(16 * step, 1e-3) * np.sqrt(targets) + max(step / 4, 2e-6) * np.abs(logprobs)).astype(np.float32)
