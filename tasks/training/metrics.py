"""Metrics in which every example counts once, on any number of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from datamodules.core.ranks import gathered


@dataclass
class Outcome:
    """A batch's losses and metrics, as a model's `outcome` returns them."""

    losses: Tensor | None
    """One for each term of the loss: an example, a step or a token. None if the batch cannot be trained on."""
    means: Mapping[str, Tensor] = field(default_factory=dict)
    """Values whose mean over the whole split is a metric."""
    ranked: Mapping[str, tuple[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor]] = field(default_factory=dict)
    """Metrics that need the whole split at once, as (function, predictions, targets)."""


class Tally:
    """Accumulates outcomes over an optimizer step or an evaluation."""

    def __init__(self) -> None:
        self._totals: dict[str, Metric] = {}
        self._ranked: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], list[Tensor]]] = {}

    def add(self, outcome: Outcome, examples: int, device: torch.device) -> None:
        """Adds one batch. A filler has 0 `examples`, and adds only its metrics' names, which all ranks must share."""
        means = {**outcome.means, **({} if outcome.losses is None else {"loss": outcome.losses})}
        for name, values in means.items():
            self._update(name, MeanMetric, values.detach().float()[: None if examples else 0])
        self._update("examples", SumMetric, torch.full((), examples, dtype=torch.float32, device=device))
        for name, (function, *columns) in outcome.ranked.items():
            rows = torch.stack([column.detach().float() for column in columns], 1).cpu()
            self._ranked.setdefault(name, (function, []))[1].append(rows if examples else rows[:0])

    def compute(self) -> dict[str, Tensor]:
        """The metrics over all ranks' batches. Every rank must call it."""
        results = {name: metric.compute() for name, metric in self._totals.items()}
        for name, (function, rows) in self._ranked.items():
            results[name] = function(*torch.cat(gathered(torch.cat(rows))).unbind(1))
        return results

    def _update(self, name: str, kind: type[MeanMetric | SumMetric], values: Tensor) -> None:
        """Makes each metric at its first use, because one made in inference mode could not be updated in training."""
        if name not in self._totals:
            self._totals[name] = kind(nan_strategy="disable").set_dtype(torch.float32).to(values.device)
        self._totals[name].update(values)
