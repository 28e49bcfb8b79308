"""Splits a batch that is above `forward_tokens` into parts, each a smaller batch. Splitting runs on the host.

In a shared batch, cuts fall between examples, so a group keeps its prompt. Examples can share tokens too, such as a
system prompt, and each part computes those again. Where that would cost more than a second forward pass, the parts are
made larger. The other layouts share nothing, so they can be cut between any two sequences.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from packlight.batch_helpers import on_host, repadded, to_device
from packlight.batches import Batch
from packlight.head_outputs import Read
from packlight.layouts import Sequences, SlotCount, arrange, fitting_parts

_SECOND_PASS = 1 / 3
"""What a second forward pass adds to the work of a forward and a backward pass."""
_MOST_WORK = 1.38
"""The most work of a split batch, relative to the whole batch: a second forward pass and a few repeated tokens."""
_MOST_WORK_UNFORCED = 1.1
"""The most work, relative to the whole batch, when the parts are smaller than `forward_tokens` requires."""


@dataclass(frozen=True)
class Part:
    """One piece of a split batch, with the outputs to read from it."""

    batch: Batch
    read: Read
    places: Tensor
    """Where this part's results go among those of the whole batch."""
    slots: int
    """The token slots that the model computes for this part."""


class BatchSplitter:
    """Splits one batch's sequences, and the outputs to read from them, into `Part`s."""

    def __init__(self, batch: Batch, read: Read, pads: bool, pad_id: int) -> None:
        """`pads` says whether the route pads a flat batch again, so that its padding takes memory too."""
        self._read, self._pad_id = read, pad_id
        self._layout = "shared" if "shared_ids" in batch else "packed" if "paths" in batch else "padded"
        self._memory_layout = "padded" if pads else self._layout
        keys = ("shared_ids", "input_ids", "attention_mask", "position_ids", "last_index", "sequence_example", "paths")
        batch = {key: on_host(batch[key]) for key in keys if key in batch}
        padded = repadded(batch, pad_id)
        lengths = padded["attention_mask"].sum(1).tolist()
        self._sequences = [ids[:n] for ids, n in zip(padded["input_ids"].int().numpy(), lengths, strict=True)]
        example_of = np.asarray(batch.get("sequence_example", range(len(lengths))))
        self._examples = [np.flatnonzero(example_of == example) for example in np.unique(example_of)]
        self._positions = batch["position_ids"].flatten()[on_host(read.index)].numpy()

    def needs_cuts_in_examples(self, limit: int) -> bool:
        """Whether an example is above the limit, and could be cut between its sequences with nothing repeated."""
        return self._layout != "shared" and any(
            len(numbers) > 1 and self._slots_in_memory(numbers) > limit for numbers in self._examples
        )

    def parts(self, limit: int, size: int, is_partwise: bool) -> list[Part]:
        """Parts of `size` slots if that wastes little, and otherwise of `limit` slots or more. The largest is last.

        With `is_partwise`, each part holds whole examples. Without it, all parts but the last are computed twice.
        """
        is_by_example = is_partwise or self._layout == "shared"
        units = self._examples if is_by_example else list(np.arange(len(self._sequences))[:, None])
        whole = SlotCount(self._layout).add(self._sequences)
        while True:
            cut = fitting_parts(list(map(self._ids, units)), self._memory_layout, size)
            parts = sorted((np.concatenate([units[at] for at in part]) for part in cut), key=self._slots_in_memory)
            work = sum(self._work(part, limit if is_partwise or part is parts[-1] else 0) for part in parts)
            if len(parts) == 1 or work <= whole * (_MOST_WORK if size >= limit else _MOST_WORK_UNFORCED):
                return [self._part(part, self._ids(part)) for part in parts]
            size = min(2 * size, limit) if size < limit else 2 * size

    def filler(self) -> Part:
        """Returns a dummy part of two tokens, from which nothing is read, to keep sharded ranks in step."""
        return self._part(np.arange(0), [self._sequences[0][:2]])

    def _ids(self, numbers: np.ndarray) -> Sequences:
        return [self._sequences[number] for number in numbers]

    def _slots_in_memory(self, numbers: np.ndarray) -> int:
        return SlotCount(self._memory_layout).add(self._ids(numbers))

    def _work(self, numbers: np.ndarray, kept: int) -> float:
        """The slots of these sequences, and a second pass over the share of them whose activations are not `kept`."""
        recomputed = max(0, 1 - kept / self._slots_in_memory(numbers)) if torch.is_grad_enabled() else 0
        return SlotCount(self._layout).add(self._ids(numbers)) * (1 + _SECOND_PASS * recomputed)

    def _part(self, numbers: np.ndarray, sequences: Sequences) -> Part:
        """The part that holds these `sequences`, and reads for those with these `numbers` in the whole batch."""
        read, arranged = self._read, arrange(sequences, self._layout, self._pad_id)
        bounds, renumbered = np.cumsum([0, *map(len, sequences)]), np.full(len(self._sequences), -1)
        renumbered[numbers] = np.arange(len(numbers))
        sequence = renumbered[on_host(read.sequence).numpy()]
        chosen = np.flatnonzero(sequence >= 0)
        slots = arranged.slots[bounds[sequence[chosen]] + self._positions[chosen]]

        device, arrays = read.index.device, (slots, sequence[chosen], chosen, arranged.slots[bounds[1:] - 1])
        index, sequence, places, last = (to_device(torch.from_numpy(array), device) for array in arrays)
        batch = {**to_device(arranged.inputs, device), "last_index": last}
        read = replace(read.at(places), index=index, sequence=sequence)
        return Part(batch, read, places, SlotCount(self._memory_layout).add(sequences))
