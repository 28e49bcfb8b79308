"""Makes a batch of token ids that the caller already holds."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.batching.collator import Batch, Padding, lay_out
from datamodules.batching.layouts import LAYOUTS
from datamodules.core.errors import PacklightError, check_choice
from datamodules.core.example import Tokens


def make_batch(ids: Iterable[Any], targets: Iterable[Any], packing: str = "shared") -> Batch:
    """A batch for a `Backbone`, whose sequences and targets keep the order in which they are given.

    Args:
        ids: The token ids of each sequence, without padding, as lists, arrays or tensors.
        targets: For each sequence, a boolean for each of its tokens, which is True where the token is predicted.
        packing: The layout: `shared`, `packed`, `bucketed` or `padded`.
    """
    check_choice("packing", packing, LAYOUTS)
    ids, targets = list(ids), list(targets)
    if len(ids) != len(targets) or not ids:
        raise PacklightError(
            f"make_batch needs at least one sequence, and a list of targets for each, but `ids` has {len(ids)} and "
            f"`targets` has {len(targets)}."
        )
    sequences = []
    for number, (tokens, marks) in enumerate(zip(map(_array, ids), map(_array, targets), strict=True)):
        if fault := _fault(tokens, marks):
            raise PacklightError(f"make_batch cannot use sequence {number} (counted from 0): {fault}.")
        sequences.append(Tokens(tokens, marks))
    inputs, arrays = lay_out(sequences, packing, Padding(), predicts_tokens=True)
    arrays["sequence_example"] = np.arange(len(sequences))
    return inputs | {name: torch.from_numpy(array) for name, array in arrays.items()}


def _array(values: Any) -> NDArray[Any]:
    return np.asarray(values.tolist() if isinstance(values, torch.Tensor) else values)


def _fault(ids: NDArray[Any], targets: NDArray[Any]) -> str:
    if ids.ndim != 1 or targets.ndim != 1:
        return "its ids and its targets must each be one flat list, so a single sequence is given as [ids], [targets]"
    if not len(ids):
        return "it is empty"
    if len(ids) != len(targets):
        return f"it has {len(ids)} ids, but its list of targets has {len(targets)} entries"
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() > np.iinfo(np.int32).max:
        return "its ids must be a tokenizer's, which are whole numbers from 0 up"
    if not np.isin(targets, (0, 1)).all():
        return "its targets must be True or False. If they are labels, give `labels != -100`"
    if targets[0]:
        return "its first token is a target, but no token comes before it to predict it from"
    return ""
