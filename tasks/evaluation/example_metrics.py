"""An evaluation's values for each example, from which every figure and its interval can be worked out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.splitting.holdout import units_of_examples
from datamodules.splitting.subsets import SEEN
from datamodules.store.split import Split
from tasks.evaluation.confidence_intervals import Estimate, Floats, average, jackknife, mean_of
from tasks.metrics import Entries

Indices = NDArray[np.int64]
Figures = dict[str, Estimate]
OVER_SUBSETS = "_over_subsets"
"""The ending of a figure that is the unweighted mean of the subsets' figures."""
_SHARES = ("accuracy", "top1", "exact_match", "unfinished", "stopped", "clipped", "swap_agreement", "win_rate")
_AVERAGED = ("accuracy", "top1", "exact_match", "win_rate")
_NO_REWARD = 1e-4


@dataclass
class Table:
    """Examples are numbered as in their split."""

    split: Split
    is_scored: NDArray[np.bool_]
    """A model may leave examples out, and so may a limit on the batches."""
    means: dict[str, Floats]
    """For each metric that is a mean, each example's sum and count, [examples, 2]."""
    ranked: dict[str, tuple[Callable[[Tensor, Tensor], Any], Floats]] = field(default_factory=dict)
    """For each other metric, its function, and its entries as (example, prediction, target)."""
    derive: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] = dict
    """The model's `with_derived_metrics`."""
    apart: tuple[str, ...] = ()
    """The subsets that do not count in the figures of the whole."""

    @classmethod
    def of(cls, split: Split, entries: Entries, derive: Any, apart: tuple[str, ...]) -> "Table":
        """It lacks any metric whose values belong to no example."""
        table = cls(split, np.zeros(len(split), np.bool_), {}, apart=apart)
        means = {name: rows.numpy() for name, rows in entries.means.items() if (rows[:, 0] >= 0).all()}
        for name, rows in means.items():
            table.means[name] = np.zeros((len(split), 2))
            table.means[name][rows[:, 0].astype(int)] = rows[:, 1:]
        if "examples" in means:
            table.is_scored = table.means.pop("examples")[:, 1] > 0
        for name, (function, found) in entries.ranked.items():
            if (found[:, 0] >= 0).all():
                table.ranked[name] = function, found[found[:, 0].argsort(stable=True)].numpy()
        if len(means) + len(table.ranked) == len(entries.means) + len(entries.ranked):
            table.derive = derive  # Otherwise the model's method may need a metric that is missing here.
        return table

    @cached_property
    def conversations(self) -> NDArray[np.uint64]:
        return units_of_examples(self.split)

    def summary(self) -> dict[str, tuple[int, Figures]]:
        """The number of examples and the figures of everything, under "", and of each subset."""
        is_counted = np.ones(len(self.split), np.bool_)
        for name in self.split.subsets.keys() & self.apart:
            is_counted[self.split.subsets[name]] = False
        parts = {"": np.flatnonzero(is_counted), **self.split.subsets}
        parts = {name: indices[self.is_scored[indices]] for name, indices in parts.items()}
        _, clusters = np.unique(self.conversations, return_inverse=True)
        found = {name: self.figures(at, clusters[at], clusters.max() + 1) for name, at in parts.items() if len(at)}
        return {name: (len(parts[name]), figures) for name, figures in with_means_over_subsets(found).items()}

    def figures(self, indices: Indices, clusters: Indices, size: int) -> Figures:
        """Those of some examples, whose `clusters` are numbered below `size`."""
        distinct = len(np.unique(self.split.sizes["digest"][indices]))
        means = {name: values[indices] for name, values in self.means.items()}
        direct = {
            name: mean_of(values[:, 0], values[:, 1], clusters, size, distinct * name.startswith(_SHARES))
            for name, values in means.items()
        }
        place = np.full(len(self.split), -1)
        place[indices] = np.arange(len(indices))
        ranked = {
            name: (function, own[place[own[:, 0].astype(int)] >= 0]) for name, (function, own) in self.ranked.items()
        }
        shown: list[str] = []

        def others(is_kept: NDArray[np.bool_]) -> dict[str, float]:
            """The figures that are no plain mean."""
            given = {name: torch.tensor(values[is_kept].sum(0)) for name, values in means.items()}
            given = {name: total / count for name, (total, count) in given.items()}
            for name, (function, entries) in ranked.items():
                kept = torch.tensor(entries[is_kept[place[entries[:, 0].astype(int)]], 1:]).float()
                given[name] = function(*kept.unbind(1))
            found = self.derive(
                {name: value.clone() for name, value in given.items()}
                | {"examples": torch.tensor(is_kept.sum()).float()}
            )
            shown[:] = shown or [name for name in found if name != "examples"]
            same = [
                name
                for name in means
                if name in found and torch.allclose(found[name].double(), given[name], 0, 0, True)
            ]
            return {name: float(found[name]) for name in shown if name in found and name not in same}

        estimates = direct | jackknife(others, clusters, size)
        return {name: estimates[name] for name in shown if not np.isnan(estimates[name].value)}

    def count_ties_as_chance(self, is_reference: bool) -> bool:
        """A policy that is its own reference gives every answer a reward of 0. This says whether this one is.

        `is_reference` says that this is known already. In half precision, the rewards would not show it.
        """
        means = self.means
        if not {"margin", "accuracy", "chosen_reward"} <= means.keys():
            return False
        if not is_reference and np.abs([means[name][:, 0] for name in ("margin", "chosen_reward")]).max() > _NO_REWARD:
            return False
        means["accuracy"][:, 0] = means["accuracy"][:, 1] / 2
        means.pop("top1", None)
        return True

    def of_examples(self, name: str) -> Floats:
        """Each example's own value of a mean. It is NaN if it has none."""
        sums, counts = self.means[name].T
        return np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)


def with_means_over_subsets(found: dict[str, Figures]) -> dict[str, Figures]:
    """Adds to the figures of everything the mean in which each subset counts the same, as RewardBench takes it."""
    subsets = [figures for name, figures in found.items() if name not in ("", SEEN)]
    names = [name for name in _AVERAGED if len(subsets) > 1 and all(name in figures for figures in subsets)]
    means = {name + OVER_SUBSETS: average([figures[name] for figures in subsets]) for name in names}
    return found | {"": found[""] | means} if means else found
