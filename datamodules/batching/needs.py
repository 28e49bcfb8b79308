"""What a model can ask of its batches. The model states this, and the data never has to call the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from datamodules.batching.layouts import LAYOUTS
from datamodules.core.errors import PacklightError, check_choice
from datamodules.core.example import Example, PreparedExample, count_targets
from datamodules.prepared.dataset import TaskDataset, token_value_names
from datamodules.prepared.split import Split
from datamodules.prepared.store import MEASURES, measure


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A model's wishes for its batches, and the checks that tell a user early when the data cannot meet them."""

    layout: str = "bucketed"
    """The layout that `packing="auto"` gives."""
    repads: bool = False
    """Whether the model pads a flat batch again for some of its layers. Steps are then planned as padded ones are."""
    loss_term: Literal["example", "target"] | None = None
    """What `loss_scale` averages over. By default the dataset's `weight` decides."""
    select: Callable[[Example], Sequence[int]] | None = None
    """Gives the numbers of the sequences that the model uses in an example. The others are left out of batches."""
    sequences: int | None = None
    """A check: every example must have this many sequences, after `select`."""
    keys: tuple[str, ...] = ()
    """A check: batches must have these keys, except in the `predict` split."""
    predicts_tokens: bool = False
    """A check: the collator must be a `TokenCollator`."""

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        check_choice("loss_term", self.loss_term or "example", ("example", "target"))
        if isinstance(self.keys, str) or not (self.select is None or callable(self.select)):
            raise PacklightError("In Needs, `keys` is a tuple of names, and `select` is a function of an example.")


def selected(example: Any, dataset: TaskDataset, needs: Needs) -> Example:
    """The example with only the sequences that the model uses, and with only their share of its values."""
    if needs.select is None:
        return example
    kept, count = np.asarray(needs.select(example)), len(example.sequences)
    if kept.ndim != 1 or kept.dtype.kind != "i" or not len(kept) or kept.max() >= count or kept.min() < -count:
        raise PacklightError(
            f"Needs.select gave {kept.tolist()} for an example with {count} sequences. It must list the numbers of at "
            "least one sequence, such as [0]."
        )
    values = dict(example.values)
    ends = np.cumsum([np.count_nonzero(tokens.supervised) for tokens in example.sequences])
    for name in values.keys() & token_value_names(dataset):
        by_sequence = np.split(np.ravel(values[name]), ends[:-1])
        values[name] = np.concatenate([by_sequence[number] for number in kept])
    example = replace(example, sequences=[example.sequences[number] for number in kept], values=values)
    if isinstance(example, PreparedExample):
        example.sequence_values = {name: numbers[kept] for name, numbers in example.sequence_values.items()}
    return example


def loss_terms(example: Example, dataset: TaskDataset, needs: Needs) -> int:
    """How many terms a selected example adds to the loss."""
    if needs.loss_term is None:
        return dataset.weight(example)
    return count_targets(example) if needs.loss_term == "target" else 1


def sizes_for(split: Split, dataset: TaskDataset, needs: Needs) -> NDArray[Any]:
    """The split's `sizes` as this model's batches have them. They are measured again only if the needs change them."""
    if needs.select is None and needs.loss_term is None:
        return split.sizes
    sizes = split.sizes.copy()
    measured = sizes[list(MEASURES)]
    for index in range(len(split)):
        example = selected(split.example(index), dataset, needs)
        measured[index] = measure(example, loss_terms(example, dataset, needs))
    return sizes
