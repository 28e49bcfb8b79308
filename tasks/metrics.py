"""Metrics in which every example counts once, on any number of ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from datamodules import Batch, PacklightError
from datamodules.core.ranks import gathered


@dataclass
class Outcome:
    """A batch's losses and metrics, as a model's `outcome` returns them."""

    losses: Tensor | None
    """One for each term of the loss: an example, a step or a token. None if the batch cannot be trained on."""
    means: Mapping[str, Tensor] = field(default_factory=dict)
    """Values whose mean over the whole split is a metric."""
    ranked: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Metrics that need the whole split at once, as (function, predictions, targets). If those are not one for each
    example, sequence or target, a fourth item may give the example of each, so that the metric has an interval."""
    ratios: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Means over a part of the data, as each example's sum and count. One that counts nothing is not logged."""


class Tally(Metric):
    """Accumulates outcomes over an optimizer step or an evaluation. `compute` gives the metrics on the host.

    All means share one state, which crosses the ranks in one reduction. Only `ranked` metrics need more than that.
    """

    full_state_update = False
    totals: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__(dist_sync_fn=_summed_over_ranks)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.add_state("totals", torch.zeros(0, 2, dtype=dtype, device=device), dist_reduce_fx="sum")
        self._names: list[str] = []
        """In the order in which they came. `totals` has a sum and a count for each, in sorted order."""
        self._ratios: set[str] = set()
        self._ranked: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], list[Tensor]]] = {}

    def update(self, outcome: Outcome, examples: int, weights: Tensor | None = None) -> None:
        """Adds one batch. A filler has 0 `examples`, and adds only its metrics' names, which all ranks must share.

        With `weights`, which has one for each term, the loss is their weighted mean.
        """
        losses = outcome.losses if weights is None or outcome.losses is None else outcome.losses.flatten() * weights
        means = {**outcome.means, **({} if losses is None else {"loss": losses})}
        means |= {name: sums for name, (sums, _) in outcome.ratios.items()}
        self._ratios.update(outcome.ratios)
        values = {name: tensor.detach().flatten()[: None if examples else 0] for name, tensor in means.items()}
        for name in (name for name in (*values, "examples") if name not in self._names):
            self._names.append(name)
            at = sorted(self._names).index(name)
            self.totals = torch.cat([self.totals[:at], self.totals.new_zeros(1, 2), self.totals[at:]])
        names, nothing = sorted(self._names), self.totals.new_zeros(0)
        sums = torch.stack([values.get(name, nothing).to(nothing).sum() for name in names])
        counts = [examples if name == "examples" else len(values.get(name, ())) for name in names]
        on_host = torch.tensor(counts, dtype=sums.dtype, device="cpu")
        self.totals += torch.stack([sums, on_host.to(sums.device, non_blocking=sums.is_cuda)], 1)
        weighted = {name: own for name, (_, own) in outcome.ratios.items()} | (
            {} if weights is None else {"loss": weights}
        )
        for name, own in weighted.items() if examples else ():
            self.totals[names.index(name), 1] += own.detach().to(self.totals).sum() - len(own)
        for name, (function, *columns) in outcome.ranked.items():
            pairs = torch.stack([column.detach().float() for column in columns[:2]], 1)
            self._ranked.setdefault(name, (function, []))[1].append(pairs if examples else pairs[:0])

    def compute(self) -> dict[str, Tensor]:
        """The metrics over all ranks' batches. Every rank must call it."""
        totals = dict(zip(sorted(self._names), self.totals.cpu(), strict=True))
        names = [name for name in self._names if name not in self._ratios or totals[name][1]]
        results = {name: (totals[name][0] / totals[name][1]).float() for name in names}
        results["examples"] = totals["examples"][1].float()
        for name, (function, pairs) in self._ranked.items():
            results[name] = function(*torch.cat(gathered(torch.cat(pairs).cpu())).unbind(1))
        return results


def owners_of(batch: Batch, count: int) -> Tensor | None:
    """For so many values, which are of the batch's examples, targets or sequences, the example of each."""
    sequences = batch["sequence_example"]
    examples = torch.arange(len(batch["row"]), device=sequences.device)
    return next((own for own in (examples, sequences[batch["target_sequence"]], sequences) if len(own) == count), None)


def term_weights(batch: Batch, losses: Tensor | None) -> Tensor | None:
    """The weight of each loss term's row, or None if the rows have none."""
    if losses is None or "example_weights" not in batch:
        return None
    if (owners := owners_of(batch, losses.numel())) is None:
        raise PacklightError(
            "The rows have weights, which need one loss for each example, sequence or target, and `outcome` gives "
            "another number. To train without them, give --data.row_weights false."
        )
    return batch["example_weights"][owners]


def _summed_over_ranks(state: Tensor, group: Any = None) -> list[Tensor]:
    """One reduction, where torchmetrics would wait for the ranks, gather the shapes, and then gather the values."""
    total = state.clone()
    torch.distributed.all_reduce(total, group=group)
    return [total]


def log_options(trainer: Trainer, model: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """Gives the loggers both sets of options. Lightning's own way refuses a name that has two different values."""
    options = {**model, **{f"data.{k}" if model.get(k, v) != v else k: v for k, v in data.items()}}
    for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
        logger.log_hyperparams(options)
        logger.save()
