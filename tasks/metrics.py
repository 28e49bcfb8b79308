"""Metrics in which every example counts once, on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from datamodules.core.ranks import gathered, rank_and_count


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
    """Accumulates outcomes over an optimizer step or an evaluation.

    It keeps plain sums, so that all means cross the ranks in one operation. A torchmetrics `Metric` would take three
    for each of its states, at every step.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._examples = 0
        self._ranked: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], list[Tensor]]] = {}

    def add(self, outcome: Outcome, examples: int) -> None:
        """Adds one batch. A filler has 0 `examples`, and adds only its metrics' names, which all ranks must share."""
        self._examples += examples
        means = {**outcome.means, **({} if outcome.losses is None else {"loss": outcome.losses})}
        for name, values in means.items():
            values = values.detach().float().flatten()[: None if examples else 0]
            self._sums[name] = self._sums.get(name, 0) + values.sum()
            self._counts[name] += len(values)
        for name, (function, *columns) in outcome.ranked.items():
            pairs = torch.stack([column.detach().float() for column in columns], 1)
            self._ranked.setdefault(name, (function, []))[1].append(pairs if examples else pairs[:0])

    def compute(self, device: torch.device) -> dict[str, Tensor]:
        """The metrics over all ranks' batches, on the host. Every rank must call it."""
        names = sorted(self._sums)
        counts = torch.tensor(
            [self._examples, *(self._counts[name] for name in names)], dtype=torch.float32, device="cpu"
        )
        totals = torch.cat(
            [
                counts.to(device, non_blocking=device.type == "cuda"),
                *(self._sums[name].to(device)[None] for name in names),
            ]
        )
        if rank_and_count()[1] > 1:
            torch.distributed.all_reduce(totals)
        examples, counts, sums = totals.cpu().split([1, len(names), len(names)])
        means = dict(zip(names, sums / counts, strict=True))
        results = {**{name: means[name] for name in self._sums}, "examples": examples[0]}
        for name, (function, pairs) in self._ranked.items():
            results[name] = function(*torch.cat(gathered(torch.cat(pairs).cpu())).unbind(1))
        return results


def log_options(trainer: Trainer, model: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """Gives the loggers both sets of options. Lightning's own way refuses a name that has two different values."""
    options = {**model, **{f"data.{k}" if model.get(k, v) != v else k: v for k, v in data.items()}}
    for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
        logger.log_hyperparams(options)
        logger.save()
