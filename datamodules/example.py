"""What every task reduces its rows to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(slots=True)
class Tokens:
    """One sequence. `supervised` is True on each token that is trained on, or at which a head reads."""

    ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    cut: int = 0
    """How many tokens truncation removed."""

    def __post_init__(self) -> None:
        self.ids = np.asarray(self.ids, np.int32)
        self.supervised = np.asarray(self.supervised, np.bool_)
        if self.ids.shape != self.supervised.shape:
            raise ValueError(f"{len(self.ids)} ids but {len(self.supervised)} supervised flags")

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(slots=True)
class Example:
    """Sequences that always share a batch, and the numbers that go with them."""

    sequences: list[Tokens]
    values: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Numbers or lists of numbers; each name becomes a float32 batch key. NaN stands for a missing one."""
    prompt: str = ""
    """Rows with the same prompt fall on the same side of the validation split."""


def common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The number of ids with which both begin."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length
