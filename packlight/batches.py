"""Makes a batch: token ids in a layout, and the arrays that say where the outputs are read."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlight.errors import PacklightError, check_choice
from packlight.layouts import LAYOUTS, Sequences, arrange

Batch = dict[str, Any]
IGNORED_LABEL = -100
"""The label that transformers uses for a token that is not trained."""
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
"""The outputs of a processor that follow from a sequence's ids."""


class Padding(NamedTuple):
    """How a batch is padded: with which id, to a multiple of which width, and on which side."""

    pad_id: int = 0
    multiple: int = 1
    left: bool = False


def lay_out(
    ids: Sequences, supervised: list[NDArray[np.bool_]], layout: str, padding: Padding, predicts_tokens: bool
) -> tuple[Batch, dict[str, NDArray[Any]]]:
    """Returns the model's inputs, and the arrays that say where its outputs are read."""
    arranged = arrange(ids, layout, *padding)
    ends = np.cumsum(list(map(len, ids)))
    targets = np.flatnonzero(np.concatenate(supervised))
    arrays = {
        "last_index": arranged.slots[ends - 1],
        # This is the only place where labels are shifted.
        "target_index": arranged.slots[targets - predicts_tokens],
        "target_sequence": ends.searchsorted(targets, "right"),
    }
    if predicts_tokens:
        arrays["target_ids"] = np.concatenate(ids, dtype=np.int64)[targets]
        if layout != "shared":
            arrays["labels"] = np.full(arranged.shape, IGNORED_LABEL)
            arrays["labels"].flat[arranged.slots[targets]] = arrays["target_ids"]
    return arranged.inputs, arrays


def make_batch(
    ids: Iterable[Any], targets: Iterable[Any], packing: str = "shared", images: Iterable[Any] | None = None
) -> Batch:
    """Makes a batch for a `Backbone`. Its sequences and targets keep the order in which they are given.

    Args:
        ids: The token ids of each sequence, without padding, as lists, arrays or tensors.
        targets: For each sequence, a boolean for each of its tokens, which is True where the token is predicted.
        packing: The layout: `shared`, `packed`, `bucketed` or `padded`.
        images: For each sequence, what the model's processor gave for that sequence alone, or None if it has no image.
    """
    check_choice("packing", packing, LAYOUTS)
    ids, targets = list(ids), list(targets)
    if len(ids) != len(targets) or not ids:
        raise PacklightError(
            f"make_batch needs at least one sequence, and a list of targets for each, but `ids` has {len(ids)} and "
            f"`targets` has {len(targets)}."
        )
    sequences, supervised = [], []
    for number, (tokens, marks) in enumerate(zip(map(_array, ids), map(_array, targets), strict=True)):
        if fault := _fault(tokens, marks):
            raise PacklightError(f"make_batch cannot use sequence {number} (counted from 0): {fault}.")
        sequences.append(tokens.astype(np.int32))
        supervised.append(marks.astype(np.bool_))
    inputs, arrays = lay_out(sequences, supervised, packing, Padding(), predicts_tokens=True)
    arrays["sequence_example"] = np.arange(len(sequences))
    if images is not None:
        inputs["images"] = [pixel_inputs(processed or {}) for processed in images]
        if len(inputs["images"]) != len(sequences):
            raise PacklightError(
                "make_batch needs an entry of `images` for each sequence. Give None where it has none."
            )
    return inputs | {name: torch.from_numpy(array) for name, array in arrays.items()}


def pixel_inputs(processed: Mapping[str, Any]) -> dict[str, Any]:
    """A sequence's entry in a batch's `images`, from what the processor gave for that sequence."""
    return {name: value for name, value in processed.items() if name not in _TOKEN_INPUTS}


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
