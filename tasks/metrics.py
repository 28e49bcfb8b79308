"""Metrics in which every example counts once, on any number of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from datamodules.distributed import gathered


@dataclass
class Outcome:
    """What a model makes of a batch."""

    losses: Tensor | None
    """One for each term of the loss: an example, a step or a token. None if the batch cannot be trained on."""
    means: Mapping[str, Tensor] = field(default_factory=dict)
    """Values whose mean over the whole split is a metric."""
    ranked: Mapping[str, tuple[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor]] = field(default_factory=dict)
    """Metrics that need the whole split at once, as (function, predictions, targets)."""


class Tally:
    """Accumulates outcomes over an optimizer step or an evaluation."""

    def __init__(self) -> None:
        self._means: dict[str, Metric] = {}
        self._examples = SumMetric(nan_strategy="disable")
        self._ranked: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], list[Tensor]]] = {}

    def add(self, outcome: Outcome, examples: int) -> None:
        """A filler has 0 `examples`. It is added too, emptied, so that all ranks know the same metrics."""
        means = {**outcome.means, **({} if outcome.losses is None else {"loss": outcome.losses})}
        for name, values in means.items():
            if name not in self._means:
                self._means[name] = MeanMetric(nan_strategy="disable").set_dtype(torch.float32).to(values.device)
                self._examples.set_dtype(torch.float32).to(values.device)
            self._means[name].update(values.detach().float()[: None if examples else 0])
        self._examples.update(torch.full((), examples, dtype=torch.float32, device=self._examples.device))
        for name, (function, *columns) in outcome.ranked.items():
            rows = torch.stack([column.detach().float() for column in columns], 1).cpu()
            self._ranked.setdefault(name, (function, []))[1].append(rows if examples else rows[:0])

    def compute(self) -> dict[str, Tensor]:
        """Over all ranks, so all must call it."""
        results = {name: metric.compute() for name, metric in self._means.items()}
        for name, (function, rows) in self._ranked.items():
            results[name] = function(*torch.cat(gathered(torch.cat(rows))).unbind(1))
        return {**results, "examples": self._examples.compute()}
