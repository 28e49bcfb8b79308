"""What a model can ask of its batches. The model states this, and the data never has to call the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from datamodules.batching.layouts import LAYOUTS
from datamodules.core.errors import PacklightError, check_choice
from datamodules.core.example import Example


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
