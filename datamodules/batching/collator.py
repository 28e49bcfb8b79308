"""Collates examples into a batch that lists its targets and their positions, so no head has to know the layout."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch

from datamodules.batching.model_needs import Needs, loss_terms, selected
from datamodules.core.example import PLAIN_COLUMN, Example
from datamodules.core.image_files import keys_in_ids
from datamodules.store.task_dataset import TaskDataset, columns_of
from packlight.batches import Batch, Padding, lay_out


class Collator:
    """Lays out the first sequence of every example, then the second, and so on, and adds the examples' values."""

    predicts_tokens: ClassVar[bool] = False
    """Whether each target is predicted from the position before it. If not, a head reads at the target itself."""

    def __init__(self, dataset: TaskDataset, needs: Needs, layout: str, padding: Padding, is_prompts: bool) -> None:
        """`is_prompts` says that the split is for generation. One batch cannot tell, as it may just lack targets."""
        self.dataset = dataset
        """The dataset whose examples are batched, which has the `split`, the `options` and each `source_row`."""
        self._needs, self._is_prompts = needs, is_prompts
        self._layout, self._padding = layout, padding
        self.left_out: frozenset[int] = frozenset()
        """The indices of examples that no batch is to have."""
        self._is_weighted = hasattr(dataset, "prepared_split") and dataset.prepared_split.is_weighted
        self._has_images = hasattr(dataset, "prepared_split") and bool(dataset.prepared_split.images)

    def extend(self, batch: Batch, examples: list[Example]) -> None:
        """Adds or reshapes the task's own keys, in place."""

    def __call__(self, examples: list[Example], loss_scale: float | None = None) -> Batch:
        """Collates a batch. The default `loss_scale` gives the batch's mean loss. A scale of 0 makes it a filler."""
        if loss_scale is None:
            weights = [getattr(example, "weight", 1.0) if self._needs.weighted else 1 for example in examples]
            loss_scale = 1 / (sum(w * self.count_terms([e]) for w, e in zip(weights, examples, strict=True)) or 1)
        if used := self._selected(examples):
            examples = used
        else:  # A loader of the user's own can bring together examples of which the model uses none.
            examples, loss_scale = examples[:1], 0.0
        batch = self._laid_out(examples)
        self.extend(batch, examples)
        batch["index"] = torch.tensor([getattr(example, "index", -1) for example in examples])
        batch["loss_scale"] = torch.tensor(loss_scale, dtype=torch.float32)
        if self._is_weighted:
            batch["example_weights"] = torch.tensor([getattr(e, "weight", 1.0) for e in examples], dtype=torch.float32)
        batch["filler"] = not loss_scale
        if self._is_prompts:
            batch["prompts_only"] = True
        if batch["filler"]:
            batch["row"].fill_(-1)
        return batch

    def count_terms(self, examples: Iterable[Example]) -> int:
        """The number of loss terms that `loss_scale` expects of these examples."""
        return sum(loss_terms(example, self.dataset, self._needs) for example in self._selected(examples))

    def _selected(self, examples: Iterable[Example]) -> list[Example]:
        """The examples that the model uses, with only the sequences that it uses."""
        reduced = (
            selected(example, self.dataset, self._needs)
            for example in examples
            if getattr(example, "index", -1) not in self.left_out
        )
        return [example for example in reduced if example.sequences]

    def _images(self, sequences: list[Any]) -> list[dict[str, Any]]:
        """The pixels of each sequence. Sequences with the same images get the same tensors."""
        table, keys = self.dataset.prepared_split.images, [tuple(keys_in_ids(ids)) for ids in sequences]
        found = {
            image_keys: self.dataset.text.pixels({key: table.location(key) for key in image_keys}, image_keys)
            for image_keys in {*keys}
            if image_keys
        }
        return [found.get(image_keys, {}) for image_keys in keys] if found else []

    def _laid_out(self, examples: list[Example]) -> Batch:
        order = sorted((k, i) for i, example in enumerate(examples) for k in range(len(example.sequences)))
        sequences = [examples[i].sequences[k] for k, i in order]
        ids, supervised = [tokens.ids for tokens in sequences], [tokens.supervised for tokens in sequences]
        images = self._images(ids) if self._has_images else []
        ids = list(map(self.dataset.text.with_placeholders, ids)) if images else ids
        inputs, arrays = lay_out(ids, supervised, self._layout, self._padding, self.predicts_tokens)
        inputs |= {"images": images} if images else {}
        arrays["row"] = np.array([getattr(example, "row", -1) for example in examples])
        arrays["sequence_example"] = np.array([i for _, i in order])
        owners = {
            "sequence": arrays["sequence_example"],
            "target": arrays["sequence_example"][arrays["target_sequence"]],
        }

        columns = columns_of(self.dataset, examples[0])
        for name in examples[0].values:
            column = columns.get(name, PLAIN_COLUMN)
            arrays[name] = column.joined([example.values[name] for example in examples])
            if column.unit != "example":
                # The values are joined example by example, whereas sequences and targets follow the batch's order.
                arrays[name][np.argsort(owners[column.unit], kind="stable")] = arrays[name].copy()

        return inputs | {name: torch.from_numpy(array) for name, array in arrays.items()}


class TokenCollator(Collator):
    """The collator for tasks that train a language model to predict the targets."""

    predicts_tokens = True


def target_mask(batch: Batch) -> torch.Tensor:
    """A mask in the shape of the batch's tokens, which is True at each `target_index`."""
    mask = torch.zeros_like(batch["position_ids"], dtype=torch.bool)
    mask.view(-1)[batch["target_index"]] = True
    return mask
