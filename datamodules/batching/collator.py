"""Examples to a batch that says where to read and what the target is, so that no head needs to know the layout."""

from typing import Any, ClassVar

import numpy as np
import torch

from datamodules.batching import layouts
from datamodules.dataset import TaskDataset
from datamodules.example import Example

Batch = dict[str, Any]
IGNORE = -100


class Collator:
    """Lays out the first sequence of every example, then the second, and so on, and adds the examples' values."""

    predicts_tokens: ClassVar[bool] = False
    """Whether supervised tokens are to be predicted, from the position before, or read where they stand."""

    def __init__(self, dataset: TaskDataset, layout: str, pad_id: int, multiple: int = 1, left: bool = False) -> None:
        self.dataset = dataset
        self._layout, self._pad_id, self._multiple, self._left = layout, pad_id, multiple, left

    def extend(self, batch: Batch, examples: list[Example]) -> None:
        """Adds or reshapes the task's own keys, in place."""

    def __call__(self, examples: list[Example], rows: list[int]) -> Batch:
        order = sorted((k, i) for i, example in enumerate(examples) for k in range(len(example.sequences)))
        sequences = [examples[i].sequences[k] for k, i in order]
        ids = [tokens.ids for tokens in sequences]
        if self._layout in layouts.FLAT_LAYOUTS:
            arranged = layouts.flat(ids, self._pad_id, self._multiple, share=self._layout == "shared")
        else:
            arranged = layouts.padded(ids, self._pad_id, self._multiple, self._left)

        ends = np.cumsum([len(tokens) for tokens in sequences])
        targets = np.flatnonzero(np.concatenate([tokens.supervised for tokens in sequences]))
        arrays = {
            "row": np.array(rows),
            "sequence_example": np.array([i for _, i in order]),
            "last_index": arranged.slots[ends - 1],
            # The one place where labels are shifted.
            "target_index": arranged.slots[targets - self.predicts_tokens],
            "target_sequence": ends.searchsorted(targets, "right"),
        }
        if self.predicts_tokens:
            arrays["target_ids"] = np.concatenate(ids, dtype=np.int64)[targets]
            if self._layout != "shared":
                arrays["labels"] = np.full(arranged.shape, IGNORE)
                arrays["labels"].flat[arranged.slots[targets]] = arrays["target_ids"]
        for name in examples[0].values:
            arrays[name] = np.concatenate([np.asarray(e.values[name], np.float32).ravel() for e in examples])

        batch = arranged.inputs | {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.extend(batch, examples)
        return batch


class TokenCollator(Collator):
    """For tasks that train the language model on the supervised tokens."""

    predicts_tokens = True


def target_mask(batch: Batch) -> torch.Tensor:
    """True at each `target_index`, in the shape of the batch's tokens."""
    mask = torch.zeros_like(batch["position_ids"], dtype=torch.bool)
    mask.view(-1)[batch["target_index"]] = True
    return mask
