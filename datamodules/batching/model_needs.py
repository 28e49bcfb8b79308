"""What a model can ask of its batches, and the examples, sequences and loss terms that it then gets."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.example import Example, Unit, count_targets
from datamodules.store.memory_mapped import MEASURES, bounds_of, measure
from datamodules.store.split import Split
from datamodules.store.task_dataset import TaskDataset, columns_of
from packlight.errors import PacklightError, check_choice
from packlight.layouts import LAYOUTS, Sequences

Select = Callable[[Example], Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model needs of its batches, and the checks that tell a user early when the data cannot provide it."""

    layout: str = "bucketed"
    """The layout that `packing="auto"` gives."""
    repads: bool = False
    """Whether the model pads a flat batch again for some of its layers. Steps are then planned as `bucketed` ones
    under `packing="auto"`, and otherwise as `padded` ones."""
    loss_term: Literal["example", "target"] | None = None
    """What `loss_scale` averages over. By default the dataset's `weight` decides."""
    weighted: bool = False
    """Whether the loss multiplies each term by its example's entry in `example_weights`, which batches have if any row
    has a weight. `loss_scale` then gives the weighted mean."""
    scales_tokens: bool = False
    """Whether training batches get `token_scale`, which is to a sum over all tokens what `loss_scale` is to losses."""
    as_sampled: bool = False
    """Whether the loss works at each sequence's `temperature`. Each target's log-probs under the fixed models then do
    too, and `sampled_logprobs` that rows bring are those of the role `previous`."""
    select: Select | None = None
    """Gives the numbers of the sequences that the model uses in an example. The others are left out of batches, and so
    is an example of which it uses none."""
    sequences: int | None = None
    """A check: every example must have this many sequences, after `select`."""
    compares: bool = False
    """A check: examples must be pairs of two sequences, or else groups, whose batches list their `ordered_pairs`."""
    keys: tuple[str, ...] = ()
    """A check: batches must have these keys, except in the `predict` split."""
    predicts_tokens: bool = False
    """A check: the collator must be a `TokenCollator`."""

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        check_choice("loss_term", self.loss_term or "example", ("example", "target"))
        if isinstance(self.keys, str) or not (self.select is None or callable(self.select)):
            raise PacklightError("In Needs, `keys` is a tuple of names, and `select` is a function of an example.")


class Selection:
    """The examples of a split that a model uses. They are numbered from 0, and `indices` leads back to the split."""

    def __init__(self, split: Split, dataset: TaskDataset, needs: Needs) -> None:
        self.split, self.needs = split, needs
        self.indices = np.arange(len(split))
        self.sizes = split.sizes
        """The split's `sizes`, as this model's batches have them."""
        self.digest = ""
        """Identifies the chosen sequences. It is empty if the model does not choose."""
        if needs.select is not None:
            self._measure_selected(dataset)
        elif needs.loss_term is not None:
            self.sizes = split.sizes.copy()
            self.sizes["terms"] = self.sizes["targets"] if needs.loss_term == "target" else 1

    def __len__(self) -> int:
        return len(self.indices)

    def within(self, indices: NDArray[np.int64]) -> "Selection":
        """The selected examples that have one of these indices in the split."""
        part, is_kept = copy.copy(self), np.isin(self.indices, indices)
        part.indices, part.sizes = self.indices[is_kept], self.sizes[is_kept]
        return part

    def ids(self, number: int) -> Sequences:
        example = self.split.example(self.indices[number])
        return [example.sequences[kept].ids for kept in _kept(example, self.needs)]

    def places(self, index: int, unit: Unit) -> NDArray[np.int64]:
        """The positions in a column of the split that hold one example's selected sequences, or their targets."""
        example = self.split.example(index)
        return self.split.added.bounds(unit)[index] + _places(example, _kept(example, self.needs), unit)

    def _measure_selected(self, dataset: TaskDataset) -> None:
        sizes, digest = self.split.sizes.copy(), xxhash.xxh3_128()
        measured = sizes[list(MEASURES)]
        for index in range(len(sizes)):
            whole = self.split.example(index)
            kept = _kept(whole, self.needs)
            digest.update(str(kept).encode())
            if kept:
                example = _reduced(whole, dataset, kept)
                measured[index] = measure(example, loss_terms(example, dataset, self.needs))
            else:
                sizes["sequences"][index] = 0
        self.indices, self.digest = np.flatnonzero(sizes["sequences"]), digest.hexdigest()
        self.sizes = sizes[self.indices]


def selected(example: Example, dataset: TaskDataset, needs: Needs) -> Example:
    """The example with only the sequences that the model uses, and with only their share of its values."""
    return example if needs.select is None else _reduced(example, dataset, _kept(example, needs))


def loss_terms(example: Example, dataset: TaskDataset, needs: Needs) -> int:
    """How many terms a selected example adds to the loss."""
    if needs.loss_term is None:
        return dataset.weight(example)
    return count_targets(example) if needs.loss_term == "target" else 1


def _kept(example: Example, needs: Needs) -> list[int]:
    count = len(example.sequences)
    if needs.select is None:
        return list(range(count))
    kept = np.asarray(needs.select(example))
    if kept.ndim != 1 or (len(kept) and (kept.dtype.kind != "i" or kept.max() >= count or kept.min() < -count)):
        raise PacklightError(
            f"Needs.select gave {kept.tolist()} for an example with {count} sequences. It must list the numbers of "
            "sequences, such as [0]."
        )
    return [number % count for number in kept.tolist()]


def _reduced(example: Example, dataset: TaskDataset, kept: list[int]) -> Example:
    values = dict(example.values)
    for name, column in columns_of(dataset, example).items():
        if name in values and column.unit != "example":
            values[name] = column.entries(values[name])[_places(example, kept, column.unit)]
    return replace(example, sequences=[example.sequences[number] for number in kept], values=values)


def _places(example: Example, kept: list[int], unit: Unit) -> NDArray[np.int64]:
    """The positions of the kept sequences, or of their targets, among those of the whole example."""
    if unit == "sequence" or not kept:
        return np.array(kept, np.int64)
    bounds = bounds_of(np.array([np.count_nonzero(tokens.supervised) for tokens in example.sequences]))
    return np.concatenate([np.arange(bounds[number], bounds[number + 1]) for number in kept])
