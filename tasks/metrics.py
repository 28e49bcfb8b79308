"""`Outcome`, and the accumulation of metrics so that every example counts once, on any number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from datamodules import Batch, PacklightError, check_choice
from datamodules.core.ranks import gathered
from packlight.batch_helpers import on_host

Unit = Literal["example", "sequence", "target", "answer", "pair"]
_DECLARE_UNIT = "Say what the losses are for, as in Outcome(losses, unit='pair')"


@dataclass
class Outcome:
    """A batch's losses and metrics, as a model's `outcome` returns them."""

    losses: Tensor | None
    """One value for each loss term: an example, a step or a token. None if the batch cannot be trained on."""
    means: Mapping[str, Tensor] = field(default_factory=dict)
    """Values whose mean over the whole split is a metric."""
    ranked: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Metrics that need the whole split at once, as (function, predictions, targets). If those are not one for each
    example, sequence or target, a fourth item may give the example of each, for a confidence interval."""
    ratios: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Means over a part of the data, as each example's sum and count. A ratio whose count is 0 is not logged."""
    unit: Unit | None = None
    """What each loss is for: an `example`, a `sequence`, a `target`, or a group's `answer` or ordered `pair`. Metrics
    of the same length have it too. Without it, the length decides, as long as only one unit fits."""
    terms: Tensor | None = None
    """If each loss is a sum of several terms, such as an example's ratings, how many terms each has."""

    @property
    def term_count(self) -> Tensor | int:
        """The number of terms in all the losses."""
        return self.terms.sum() if self.terms is not None else 0 if self.losses is None else self.losses.numel()


class LossUnits:
    """Finds the example to which each value of an outcome belongs. Row weights and confidence intervals need it."""

    def __init__(self) -> None:
        self._possible_units: dict[str, set[str]] = {}
        """For each metric that declares no unit, the units that have matched its length in every batch so far."""

    def owners(self, batch: Batch, outcome: Outcome, name: str, count: int) -> Tensor | None:
        """The example of each of a metric's `count` values, or None if their unit is unknown or ambiguous."""
        batch = {**batch}  # A copy, so that keys read here do not count as read by the loss.
        fitting = [unit for unit, length in _unit_counts(batch).items() if length == count]
        check_choice("An Outcome's unit", outcome.unit or "example", get_args(Unit))
        if outcome.unit in fitting:  # A subclass that replaces its parent's losses may keep a unit that does not fit.
            return _example_indices(batch, outcome.unit)
        fitting = [unit for unit in fitting if unit in self._possible_units.get(name, fitting)] or fitting
        self._possible_units[name] = set(fitting)
        if len(fitting) > 1:
            host = {key: on_host(batch[key]) for key in _UNIT_KEYS if key in batch}
            if not all(_example_indices(host, unit).equal(_example_indices(host, fitting[0])) for unit in fitting[1:]):
                return None
        return _example_indices(batch, fitting[0]) if fitting else None

    def owners_for(self, purpose: str, batch: Batch, outcome: Outcome, name: str, count: int) -> Tensor:
        """Returns the example of each value, as `owners` does, but raises an error if the examples are unknown."""
        if (owners := self.owners(batch, outcome, name, count)) is not None:
            return owners
        units = " or ".join(sorted(self._possible_units[name]))
        problem = f"could be one for each {units}. {_DECLARE_UNIT}" if units else f"fit none of these: {get_args(Unit)}"
        raise PacklightError(f"{purpose} the example of each loss, and the {count} that `outcome` gave {problem}.")

    def weights(self, batch: Batch, outcome: Outcome) -> Tensor | None:
        """The weight of each loss term's row, or None if the rows have none."""
        if outcome.losses is None or "example_weights" not in batch:
            return None
        purpose = "The rows have weights, which --data.row_weights false would ignore. They need"
        return batch["example_weights"][self.owners_for(purpose, batch, outcome, "loss", outcome.losses.numel())]


_UNIT_KEYS = ("row", "sequence_example", "target_sequence", "answer_example", "ordered_pairs")


def _unit_counts(batch: Any) -> dict[str, int]:
    """Counts each unit in a batch. In a batch of pairs, an example is an ordered pair and a sequence is an answer."""
    examples, sequences = batch["row"], batch["sequence_example"]
    lists = examples, sequences, batch["target_sequence"], batch.get("answer_example", sequences)
    return dict(zip(get_args(Unit), map(len, (*lists, batch.get("ordered_pairs", examples))), strict=True))


def _example_indices(batch: Any, unit: str | None) -> Tensor:
    sequences = batch["sequence_example"]
    if unit == "pair" and "ordered_pairs" in batch:
        return batch["answer_example"][batch["ordered_pairs"][:, 0]]
    if unit in ("example", "pair"):
        return torch.arange(len(batch["row"]), device=sequences.device)
    if unit == "target":
        return sequences[batch["target_sequence"]]
    return batch.get("answer_example", sequences) if unit == "answer" else sequences


class Entries(NamedTuple):
    """An evaluation's values from all ranks. An index is an example's in its split, or -1 if that is unknown."""

    means: dict[str, Tensor]
    """For each mean, rows of (index, sum, count)."""
    ranked: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Tensor]]
    """For each other metric, its function, and rows of (index, prediction, target)."""


class MetricAccumulator(Metric):
    """Adds up the outcomes of an optimizer step or an evaluation. Logs and confidence intervals both use it.

    All means share one state, which crosses the ranks in one reduction. Only `ranked` metrics need more than that.
    """

    full_state_update = False
    totals: Tensor

    def __init__(self, device: torch.device, units: LossUnits, by_example: bool, apart: tuple[str, ...] = ()) -> None:
        """
        Args:
            by_example: Whether each example's values are kept, for `entries`.
            apart: The subsets that are left out of the overall metrics.
        """
        super().__init__(dist_sync_fn=_summed_over_ranks)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.add_state("totals", torch.zeros(0, 2, dtype=dtype, device=device), dist_reduce_fx="sum")
        self._units, self._by_example, self.apart = units, by_example, apart
        self._keys: list[tuple[str, str]] = []
        """Each subset's metrics, in the order in which they came. `totals` has their sums and counts, sorted."""
        self._ratios: set[str] = set()
        self._functions: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}
        self._entries: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def update(self, batch: Batch, outcome: Outcome) -> None:
        """Adds one batch. A filler batch adds only its metrics' names, which all ranks must share."""
        subset = batch["subset"] if isinstance(batch.get("subset"), str) else ""
        columns: dict[str, tuple[Tensor, Tensor | None]] = {name: (v, None) for name, v in outcome.means.items()}
        if (losses := outcome.losses) is not None:
            weights = self._units.weights(batch, outcome)
            terms = torch.ones_like(losses) if outcome.terms is None else outcome.terms
            scale = 1 if weights is None else weights
            columns["loss"] = losses.flatten() * scale, terms.flatten() * scale
        columns |= {**outcome.ratios, "examples": (batch["row"], None)}
        self._ratios.update(outcome.ratios)
        end = 0 if batch["filler"] else None
        for name, (sums, counts) in columns.items():
            values = self._stack_columns(sums, torch.ones_like(sums) if counts is None else counts)[:end]
            self.add(subset, name, values.sum(0))
            if self._by_example and not batch["filler"]:
                self._entries[subset, name].append(self._summed_by_example(batch, outcome, name, values))
        for name, (function, predictions, targets, *given) in outcome.ranked.items():
            values, owners = self._stack_columns(predictions, targets), None
            if self._by_example:
                owners = given[0] if given else self._units.owners(batch, outcome, name, len(values))
            indices = values.new_full((len(values),), -1) if owners is None else batch["index"][owners]
            self._functions[name] = function
            self._entries[subset, name].append(torch.cat([indices[:, None].to(values), values], 1)[:end])

    def add(self, subset: str, name: str, total: Tensor) -> None:
        """Adds a (sum, count) to a subset's metric, and to the overall metric, which is the subset ""."""
        for key in {(subset, name), (subset if subset in self.apart else "", name)}:
            if key not in self._keys:
                self._keys.append(key)
                at = sorted(self._keys).index(key)
                self.totals = torch.cat([self.totals[:at], self.totals.new_zeros(1, 2), self.totals[at:]])
            self.totals[sorted(self._keys).index(key)] += total

    def compute(self) -> dict[str, dict[str, Tensor]]:
        """The metrics of each subset, and the overall ones under "", on the host. Every rank must call this."""
        totals, results = dict(zip(sorted(self._keys), self.totals.cpu(), strict=True)), defaultdict[str, Any](dict)
        for subset, name in sorted(self._keys, key=lambda key: key[0]):
            total, count = totals[subset, name]
            if count or name not in self._ratios:
                results[subset][name] = (count if name == "examples" else total / count).float()
        entries = self._gathered(self._functions) if self._functions else {}
        for subset, metrics in results.items():
            parts = [subset] if subset else {part for part, _ in entries if part not in self.apart}
            for name, function in self._functions.items():
                found = [entries[part, name] for part in sorted(parts) if (part, name) in entries]
                if sum(map(len, found)):
                    metrics[name] = function(*torch.cat(found)[:, 1:].float().unbind(1))
        return dict(results)

    def entries(self) -> Entries:
        """Each example's values. Every rank must call this, and each gets those of all ranks."""
        by_name = defaultdict(list)
        for (_, name), rows in self._gathered({name for _, name in self._entries}).items():
            by_name[name].append(rows)
        joined = {name: torch.cat(parts).double() for name, parts in by_name.items()}
        ranked = {name: (function, joined.pop(name)) for name, function in self._functions.items()}
        return Entries(joined, {name: (function, rows) for name, (function, rows) in ranked.items() if len(rows)})

    def _stack_columns(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([part.detach().flatten().to(self.totals) for part in (first, second)], 1)

    def _summed_by_example(self, batch: Batch, outcome: Outcome, name: str, values: Tensor) -> Tensor:
        indices = batch["index"][:, None].to(values)
        if name == "examples":
            return torch.cat([indices, values], 1)
        if (owners := self._units.owners(batch, outcome, name, len(values))) is None:
            return values.new_full((1, 3), -1)
        return torch.cat([indices, values.new_zeros(len(indices), 2).index_add(0, owners, values)], 1)

    def _gathered(self, names: Collection[str]) -> dict[tuple[str, str], Tensor]:
        ranks = gathered({key: torch.cat(parts).cpu() for key, parts in self._entries.items() if key[1] in names})
        keys = dict.fromkeys(key for found in ranks for key in found)
        return {key: torch.cat([found[key] for found in ranks if key in found]) for key in keys}


def _summed_over_ranks(state: Tensor, group: Any = None) -> list[Tensor]:
    """Sums a state in one all-reduce. torchmetrics would wait for the ranks, gather shapes, then gather values."""
    total = state.clone()
    torch.distributed.all_reduce(total, group=group)
    return [total]


def log_options(trainer: Trainer, model: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """Gives the loggers both sets of options. Lightning itself refuses a name that has two different values."""
    options = {**model, **{f"data.{k}" if model.get(k, v) != v else k: v for k, v in data.items()}}
    for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
        logger.log_hyperparams(options)
        logger.save()
