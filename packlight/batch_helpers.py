"""Helpers for a batch of any layout: sums over each sequence's targets, moves between devices, and padding."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from packlight.batches import Batch
from packlight.errors import PacklightError

_REQUIRED_KEYS = {"position_ids", "last_index", "target_index", "target_sequence"}
_ORIGINALS = WeakTensorKeyDictionary()
"""For a tensor on a device, the one on the host that it was copied from, and the copy's `_version` at that time."""


def sequence_sums(batch: Batch, values: Tensor) -> Tensor:
    """Adds up values at the targets, [targets, ...], to one for each sequence, [sequences, ...]."""
    # A GPU adds in an order that varies. In float64, the rounded sums are still the same each time.
    exact = values.double() if values.is_cuda and values.is_floating_point() else values
    sums = exact.new_zeros(len(batch["last_index"]), *values.shape[1:])
    return sums.index_add(0, batch["target_sequence"], exact).to(values.dtype)


def target_counts(batch: Batch) -> Tensor:
    """The number of targets in each sequence, [sequences], in float32."""
    return sequence_sums(batch, torch.ones_like(batch["target_sequence"], dtype=torch.float32))


def move_batch(batch: Batch, device: torch.device) -> None:
    """Moves a batch's tensors in place, so that the caller's own keys are on the same device as the results."""
    keys = batch.keys() if isinstance(batch, MutableMapping) else set()
    if not keys >= _REQUIRED_KEYS or not keys & {"paths", "attention_mask"}:
        raise PacklightError(
            "This is not a whole batch from a Packlight DataModule. Use one of its loaders, or data.collator(split) as "
            "the collate_fn of your own, and keep the keys that are not tensors."
        )
    batch.update(to_device(batch, device))


def to_device(value: Any, device: torch.device) -> Any:
    """Moves a tensor, or those of a dict, and remembers each original for `on_host`."""
    if isinstance(value, MutableMapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    # A copy to the host must finish before it is read, whereas a GPU waits for its own copies.
    moved = value.to(device, non_blocking=device.type == "cuda")
    if value.is_cpu and not moved.is_cpu and not moved.is_inference():
        _ORIGINALS[moved] = value, moved._version
    return moved


def on_host(value: Any) -> Any:
    """A tensor, or those of a dict, on the host. This waits for the device unless `to_device` has the original."""
    if isinstance(value, MutableMapping):
        return {key: on_host(item) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    original, version = _ORIGINALS.get(value, (None, None))
    return original if original is not None and version == value._version else value.cpu()


def token_ids(batch: Batch) -> Tensor:
    return batch["shared_ids"] if "shared_ids" in batch else batch["input_ids"]


def computed_slots(batch: Batch, repads: bool) -> int:
    """The token slots whose activations a pass over this batch makes. `repads` says if a flat batch is padded again."""
    if repads and "paths" in batch:
        return len(batch["last_index"]) * batch["paths"]["longest"]
    return token_ids(batch).numel()


def padded_slots(batch: Batch, left: bool = False) -> tuple[Tensor, Tensor]:
    """The slot of each token of each sequence, [sequences, longest], and a mask that is False on padding.

    Padding is given the slot of its sequence's first token.
    """
    last = batch["last_index"]
    if "paths" in batch:
        # A sequence ends in one run of new tokens, and that run's keys begin with all of the sequence's slots.
        paths, lengths = batch["paths"], batch["position_ids"].flatten()[last] + 1
        runs = torch.searchsorted(paths["query_offsets"].long(), last, right=True) - 1
        slots, starts, width = paths["keys"], paths["key_offsets"].long()[runs], paths["longest"]
    else:
        lengths = batch["attention_mask"].sum(1)
        slots, starts = batch["attention_mask"].flatten().nonzero()[:, 0], lengths.cumsum(0) - lengths
        width = int(lengths.max())
    positions = torch.arange(width, device=last.device) - (width - lengths[:, None]) * left
    mask = (positions >= 0) & (positions < lengths[:, None])
    return slots[starts[:, None] + positions * mask], mask


def before_padding_token(batch: Batch, pad_id: int | None) -> Batch:
    """The batch with each sequence ending at its last token that is not `pad_id`, where a stock classifier reads."""
    slots, mask = padded_slots(batch)
    is_token = mask & (token_ids(batch).flatten()[slots] != pad_id)
    last = (is_token * torch.arange(mask.shape[1], device=mask.device)).argmax(1, keepdim=True)
    return batch | {"last_index": slots.gather(1, last)[:, 0]}


def repadded(batch: Batch, pad_id: int, left: bool = False) -> Batch:
    """A model's inputs for the same sequences as a padded batch, [sequences, longest]."""
    slots, mask = padded_slots(batch, left)
    return {
        "input_ids": token_ids(batch).flatten()[slots].masked_fill(~mask, pad_id),
        "attention_mask": mask.long(),
        "position_ids": (mask.cumsum(1) - 1) * mask,
    }
