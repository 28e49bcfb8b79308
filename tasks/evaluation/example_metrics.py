"""An evaluation's per-example values, from which every metric and its confidence interval can be computed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.splitting.holdout import units_of_examples
from datamodules.splitting.metric_subsets import SEEN
from datamodules.store.split import Split
from tasks.evaluation.confidence_intervals import Estimate, Floats, average, jackknife, mean_of
from tasks.metrics import Entries

Indices = NDArray[np.int64]
Figures = dict[str, Estimate]
OVER_SUBSETS = "_over_subsets"
"""The suffix of a metric that is the unweighted mean of the subsets' values (a macro average)."""
_PROPORTIONS = ("accuracy", "top1", "exact_match", "unfinished", "stopped", "clipped", "swap_agreement", "win_rate")
_AVERAGED = ("accuracy", "top1", "exact_match", "win_rate")
_ZERO_REWARD_TOLERANCE = 1e-4


@dataclass
class Table:
    """The per-example values of one evaluation's metrics. Examples are numbered as in their split."""

    split: Split
    is_scored: NDArray[np.bool_]
    """Which examples were evaluated. A model may leave some out, and so may a limit on the batches."""
    means: dict[str, Floats]
    """For each metric that is a mean, each example's sum and count, [examples, 2]."""
    ranked: dict[str, tuple[Callable[[Tensor, Tensor], Any], Floats]] = field(default_factory=dict)
    """For each metric that is not a mean, its function and its entries as (example, prediction, target)."""
    derive: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] = dict
    """The model's `with_derived_metrics`."""
    apart: tuple[str, ...] = ()
    """The subsets that do not count in the overall metrics."""

    @classmethod
    def of(cls, split: Split, entries: Entries, derive: Any, apart: tuple[str, ...]) -> "Table":
        """Builds the table from an accumulator's `entries`, without any metric whose values belong to no example."""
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
        """The number of examples and the metrics of each subset, with the overall ones under the key ""."""
        is_counted = np.ones(len(self.split), np.bool_)
        for name in self.split.subsets.keys() & self.apart:
            is_counted[self.split.subsets[name]] = False
        parts = {"": np.flatnonzero(is_counted), **self.split.subsets}
        parts = {name: indices[self.is_scored[indices]] for name, indices in parts.items()}
        _, clusters = np.unique(self.conversations, return_inverse=True)
        found = {name: self.figures(at, clusters[at], clusters.max() + 1) for name, at in parts.items() if len(at)}
        return {name: (len(parts[name]), figures) for name, figures in with_means_over_subsets(found).items()}

    def figures(self, indices: Indices, clusters: Indices, size: int) -> Figures:
        """Estimates every metric on the examples at `indices`, whose `clusters` are numbered below `size`."""
        distinct = len(np.unique(self.split.sizes["digest"][indices]))
        means = {name: values[indices] for name, values in self.means.items()}
        direct = {
            name: mean_of(values[:, 0], values[:, 1], clusters, size, distinct * name.startswith(_PROPORTIONS))
            for name, values in means.items()
        }
        place = np.full(len(self.split), -1)
        place[indices] = np.arange(len(indices))
        ranked = {
            name: (function, entries[place[entries[:, 0].astype(int)] >= 0])
            for name, (function, entries) in self.ranked.items()
        }
        shown: list[str] = []

        def non_mean_metrics(is_kept: NDArray[np.bool_]) -> dict[str, float]:
            """Computes the ranked and the derived metrics on the examples that `is_kept` selects."""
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

        estimates = direct | jackknife(non_mean_metrics, clusters, size)
        return {name: estimates[name] for name in shown if not np.isnan(estimates[name].value)}

    def count_ties_as_chance(self, is_reference: bool) -> bool:
        """Sets the accuracy to chance and returns True if the policy is its own reference, so that every reward is 0.

        `is_reference` says that the caller knows this already. In half precision, the rewards would not show it.
        """
        means = self.means
        if not {"margin", "accuracy", "chosen_reward"} <= means.keys():
            return False
        if (
            not is_reference
            and np.abs([means[name][:, 0] for name in ("margin", "chosen_reward")]).max() > _ZERO_REWARD_TOLERANCE
        ):
            return False
        means["accuracy"][:, 0] = means["accuracy"][:, 1] / 2
        means.pop("top1", None)
        return True

    def of_examples(self, name: str) -> Floats:
        """Each example's value of the mean metric `name`, or NaN for an example that has none."""
        sums, counts = self.means[name].T
        return np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)


def with_means_over_subsets(found: dict[str, Figures]) -> dict[str, Figures]:
    """Adds macro averages to the overall metrics: each subset counts the same, as in RewardBench."""
    subsets = [figures for name, figures in found.items() if name not in ("", SEEN)]
    names = [name for name in _AVERAGED if len(subsets) > 1 and all(name in figures for figures in subsets)]
    means = {name + OVER_SUBSETS: average([figures[name] for figures in subsets]) for name in names}
    return found | {"": found[""] | means} if means else found
