"""Defines examples and their token sequences, which every task turns its rows into."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from datamodules.core.errors import TooLong
from datamodules.core.image_files import FIRST_IMAGE_ID

Unit = Literal["example", "sequence", "target"]

IMAGES_ARE_NOT_CUT = "Rows with images are not cut. Raise max_length, or lower max_pixels."


@dataclass(frozen=True)
class Column:
    """Describes one of the `values` of examples, whether a task or a model gives it, so that batches can align it."""

    unit: Unit = "example"
    """Whether there is one entry per example, sequence or target. Entries follow the batch's order."""
    dtype: str = "float32"
    shape: tuple[int, ...] = ()
    """The shape of one entry, such as `(k,)` for the k likeliest tokens at each target. With `(-1,)`, each example
    gives an array of [entries, k] with a k of its own, and a batch pads them with `fill`."""
    fill: float | None = None
    """The number used for examples that lack the value. If all examples lack it, so do batches."""

    def count(self, example: "Example") -> int:
        """How many entries the example has."""
        return {"example": 1, "sequence": len(example.sequences), "target": count_targets(example)}[self.unit]

    def entries(self, value: ArrayLike) -> NDArray[Any]:
        """The value as an array of [entries, *shape]."""
        array = np.asarray(value, self.dtype)
        return array if self.shape == (-1,) else array.reshape(-1, *self.shape)

    def joined(self, values: list[ArrayLike]) -> NDArray[Any]:
        """The entries of several examples, end to end."""
        parts = list(map(self.entries, values))
        if self.shape == (-1,):
            width = max(part.shape[1] for part in parts)
            parts = [np.pad(p, [(0, 0), (0, width - p.shape[1])], constant_values=self.fill or 0) for p in parts]
        return np.concatenate(parts)


PLAIN_COLUMN = Column()
"""The column of an undeclared value: any number of floats, which batches concatenate."""


@dataclass(slots=True)
class Tokens:
    """One sequence. `supervised` is True on each target: a token that is trained on, or at which a head reads."""

    ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    cut: int = 0
    """How many tokens truncation removed."""

    def __post_init__(self) -> None:
        self.ids = np.asarray(self.ids, np.int32)
        self.supervised = np.asarray(self.supervised, np.bool_)
        if self.ids.shape != self.supervised.shape:
            raise ValueError(f"{len(self.ids)} ids but {len(self.supervised)} supervised flags. Give one flag per id.")

    def __len__(self) -> int:
        return len(self.ids)

    def without(self, positions: ArrayLike) -> "Tokens":
        """A copy that lacks the tokens at these positions, and counts them in `cut`.

        A sequence with an image raises `TooLong` instead, as cutting would leave little of its prompt but the image.
        """
        where = np.asarray(positions, np.int64)
        if len(where) and self.ids.max() >= FIRST_IMAGE_ID:
            raise TooLong("overlong", advice=IMAGES_ARE_NOT_CUT)
        return Tokens(np.delete(self.ids, where), np.delete(self.supervised, where), self.cut + len(where))

    def clipped(self, limit: int, closing: int = 0) -> "Tokens":
        """The sequence cut to `limit` tokens at its end. Its last `closing` tokens, such as an encoder's SEP, stay."""
        return self.without(np.arange(limit - closing, len(self) - closing)) if len(self) > limit else self


@dataclass(slots=True)
class Example:
    """Sequences that are always in the same batch, such as the two sides of a pair, and their numbers."""

    sequences: list[Tokens]
    values: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Numbers or lists of numbers; each name becomes a batch key. NaN stands for a missing number."""
    prompt: str = ""
    """What the row asks. It decides which rows are held out together, and which overlap with an evaluated row."""
    _: KW_ONLY
    context: str = ""
    """Text that the task has put before a plain-string prompt. Holdout and overlap treat it as a system turn."""
    reply: str = ""
    """The text that follows a plain-string prompt. A training row that begins with both overlaps with this row."""


@dataclass(slots=True)
class PreparedExample(Example):
    """An example as a dataset serves it. It knows where it came from, so that any DataLoader can batch it."""

    row: int = -1
    """The number of the input row that gave this example."""
    index: int = -1
    """The example's number in its split."""
    added: Mapping[str, Column] = field(default_factory=dict)
    """The columns of the values that a model has added, such as a reference's log-probs."""
    weight: float = 1.0
    """How much its row counts in the loss."""


def count_targets(example: Example) -> int:
    return sum(int(np.count_nonzero(tokens.supervised)) for tokens in example.sequences)
