"""Chooses the rows to validate on. Whole prompts are held out, by their hashes, whatever the seed and row order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import PacklightError


@dataclass(frozen=True)
class Holdout:
    fraction: float
    folds: int | None
    fold: int

    def __bool__(self) -> bool:
        return bool(self.folds or self.fraction)

    def rows(self, prompts: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Takes each row's hash of its prompt, which is 0 if the row gave no example."""
        keys, counts = np.unique(prompts[prompts != 0], return_counts=True)
        if self.folds:
            if len(keys) < self.folds:
                raise PacklightError(f"folds is {self.folds}, and train_data has only {len(keys)} different prompts.")
            # Dealing the prompts in turn, those with the most rows first, gives folds of nearly equal size.
            return np.isin(prompts, keys[np.argsort(-counts, kind="stable")][self.fold :: self.folds])
        wanted = round(self.fraction * counts.sum())
        eligible = counts <= max(2 * wanted, counts.min(initial=len(prompts)))
        taken = int(np.searchsorted(np.cumsum(counts[eligible]), wanted)) + 1 if wanted else 0
        return np.isin(prompts, keys[eligible][: max(0, min(taken, len(keys) - 1))])
