"""An evaluation's values for each example, from which every figure and its interval can be worked out."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules import Batch
from datamodules.core.ranks import gathered
from datamodules.store.holdout import units_of_examples
from datamodules.store.split import Split
from datamodules.store.subsets import SEEN
from tasks.evaluation.intervals import Estimate, Floats, average, jackknife, mean_of
from tasks.metrics import Outcome, owners_of, term_weights

Indices = NDArray[np.int64]
Figures = dict[str, Estimate]
OVER_SUBSETS = "_over_subsets"
"""The ending of a figure that is the unweighted mean of the subsets' figures."""
_SHARES = ("accuracy", "top1", "exact_match", "unfinished", "stopped", "clipped", "swap_agreement", "win_rate")
_AVERAGED = ("accuracy", "top1", "exact_match", "win_rate")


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

    @cached_property
    def conversations(self) -> NDArray[np.uint64]:
        return units_of_examples(self.split)

    def summary(self) -> dict[str, tuple[int, Figures]]:
        """The number of examples and the figures of everything, under "", and of each subset."""
        parts = {"": np.arange(len(self.split)), **self.split.subsets}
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


class Collector:
    """Takes each batch's outcome on each rank, and makes one `Table` of them all."""

    def __init__(self) -> None:
        self._entries: dict[str, list[Floats]] = defaultdict(list)
        self._functions: dict[str, Any] = {}
        self._indices: list[Indices] = []
        self._unowned: set[str] = set()
        """The metrics whose values are not one for each example, sequence or target, so that they have no row."""

    def add(self, batch: Batch, outcome: Outcome) -> None:
        self._functions |= {name: function for name, (function, *_) in outcome.ranked.items()}
        if batch["filler"]:
            return
        self._indices.append(batch["index"].cpu().numpy())
        columns: dict[str, Any] = {name: (values, torch.ones_like(values)) for name, values in outcome.means.items()}
        if (losses := outcome.losses) is not None:
            weights = term_weights(batch, losses)
            columns["loss"] = (
                (losses, torch.ones_like(losses)) if weights is None else (losses.flatten() * weights, weights)
            )
        columns |= outcome.ratios
        for name, (first, second, *given) in (columns | {n: parts[1:] for n, parts in outcome.ranked.items()}).items():
            if (owners := given[0] if given else owners_of(batch, first.numel())) is None:
                self._unowned.add(name)
                continue
            at, numbers = (
                owners.cpu().numpy(),
                [part.detach().flatten().cpu().double().numpy() for part in (first, second)],
            )
            if name in outcome.ranked:
                self._entries[name].append(np.stack([self._indices[-1][at], *numbers], 1))
            else:
                totals = [np.bincount(at, part, len(self._indices[-1])) for part in numbers]
                self._entries[name].append(np.stack([self._indices[-1], *totals], 1))

    def table(self, split: Split, derive: Any) -> Table:
        """Every rank must call this, and each gets the whole table."""
        ranks = gathered((dict(self._entries), self._indices, self._unowned))
        table = Table(split, np.zeros(len(split), np.bool_), {})
        for indices in (indices for _, own, _ in ranks for indices in own):
            table.is_scored[indices] = True
        unowned = {name for *_, names in ranks for name in names}
        for name in dict.fromkeys(name for entries, *_ in ranks for name in entries if name not in unowned):
            joined = np.concatenate([part for entries, *_ in ranks for part in entries.get(name, ())])
            if name in self._functions:
                table.ranked[name] = self._functions[name], joined[joined[:, 0].argsort(kind="stable")]
            else:
                table.means[name] = np.zeros((len(split), 2))
                table.means[name][joined[:, 0].astype(int)] = joined[:, 1:]
        table.derive = dict if unowned else derive  # The model's method may need a metric that is missing here.
        return table
