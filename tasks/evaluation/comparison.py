"""Pairs two models' per-example metrics, and says for each metric whether the second model is better."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules import PacklightError
from datamodules.splitting.metric_subsets import SEEN, UNSEEN
from datamodules.store.split import Split
from tasks.evaluation.confidence_intervals import RISK, Estimate, interval_of_difference
from tasks.evaluation.example_metrics import OVER_SUBSETS, Figures, Indices, Table, with_means_over_subsets
from tasks.evaluation.results import finite, print_grid

BETTER, WORSE, UNCLEAR, NO_VERDICT = "better", "worse", "no clear difference", "no verdict"
_ON_TRAINING_ROWS, _UNCHECKED = " on training rows", ", perhaps on training rows"
"""Suffixes of a clear verdict that rests, or may rest, on training rows, so that no one takes it for a real gain."""
_ROUNDING = 1e-6


@dataclass
class PairedExamples:
    """The examples that both models have scored, in the same order."""

    tables: tuple[Table, Table]
    seen: list[Indices]
    """For each model, the examples of its table that it was trained on."""
    counts_seen: bool = False
    """Whether the user wants examples that a model was trained on to count like any others."""

    def __post_init__(self) -> None:
        keys = [_pairing_keys(table.split)[table.is_scored] for table in self.tables]
        _, *places = np.intersect1d(keys[0], keys[1], return_indices=True)
        self.indices = [np.flatnonzero(table.is_scored)[at] for table, at in zip(self.tables, places, strict=True)]
        self.unpaired = sum(map(len, keys)) - 2 * len(places[0])
        if not len(places[0]):
            raise PacklightError(
                "The two models have scored no row in common, so they cannot be compared. Give --data.max_length."
            )
        split, second_indices = self.tables[1].split, self.indices[1]
        self.clusters = np.unique(self.tables[1].conversations[second_indices], return_inverse=True)[1]
        self.is_seen = np.zeros(len(second_indices), np.bool_)
        for indices, seen in zip(self.indices, self.seen, strict=True):
            self.is_seen |= np.isin(indices, seen)
        self.is_counted = ~self.is_seen | self.is_seen.all() | self.counts_seen
        parts = {name: np.isin(second_indices, at) & self.is_counted for name, at in split.named_subsets.items()}
        if self.is_seen.any():
            parts = (parts or {UNSEEN: ~self.is_seen}) | {SEEN: self.is_seen}
        self.parts = {"": np.flatnonzero(self.is_counted)} | {n: np.flatnonzero(p) for n, p in parts.items() if p.any()}
        """The positions of each subset's pairs, and under the key "" those of all pairs that count in the totals."""

    def figures(self, side: int) -> dict[str, Figures]:
        table, size = self.tables[side], int(self.clusters.max()) + 1
        return {name: table.figures(self.indices[side][at], self.clusters[at], size) for name, at in self.parts.items()}


def _pairing_keys(split: Split) -> Indices:
    """One key for each example, made of its row number and its position among the examples of that row."""
    rows = split.row_numbers.astype(np.int64)
    firsts = np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) != 0, np.arange(len(rows)), 0))
    return rows * (1 << 20) + np.arange(len(rows)) - firsts


@dataclass
class Comparison:
    """The result of `compare`: both models' metrics, their differences, the verdicts and the notes."""

    first: str
    second: str
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    """Whether higher is better, for the metrics that have a direction. Any other is only called higher or lower."""
    is_unchecked: bool = False
    """Whether a model may have been trained on rows that cannot be recognised."""
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    subsets: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    """The number of pairs in all, under "", and in each subset."""
    notes: list[str] = field(default_factory=list)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Under each heading, the rows on which the models differ most."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The names of the `rows` and of any `judge`."""
    answer_metric: str = "loss"
    why_no_answer: str = "it cannot be compared between these models"

    def add(self, pairing: PairedExamples, sides: list[dict[str, Figures]], is_kept: Callable[[str], bool]) -> None:
        names = dict.fromkeys(source.name for source in pairing.tables[1].split.sources)
        self.inputs["rows"] = ", ".join(list(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        firsts, seconds = map(with_means_over_subsets, sides)
        differences = [seconds[""][name] - firsts[""][name] for name in seconds[""] if name in firsts[""]]
        are_alike = all(np.allclose([gap.value, *gap.errors], 0, atol=_ROUNDING) for gap in differences)
        for name in filter(is_kept, dict.fromkeys(name for figures in seconds.values() for name in figures)):
            pairs = {
                p: (firsts[p][name], seconds[p][name]) for p in pairing.parts if name in firsts[p].keys() & seconds[p]
            }
            # Each subset is another chance of a false positive, so they share one significance level.
            named = {part: pair for part, pair in pairs.items() if part not in ("", SEEN, UNSEEN)}
            signs = {part: _sign(*pair, RISK) for part, pair in pairs.items()} | _signs_by_holm(named)
            for part, (first, second) in pairs.items():
                verdict = UNCLEAR if are_alike else self._verdict(name, signs[part])
                if verdict != UNCLEAR and not pairing.counts_seen:
                    is_seen = pairing.is_seen[pairing.parts[part]].all()
                    verdict += _ON_TRAINING_ROWS if is_seen else _UNCHECKED * self.is_unchecked
                found = self.subsets.setdefault(part, {}) if part else self.metrics
                found[name] = _difference_with_interval(first, second, are_alike) | {"verdict": verdict}
        self.examples = {part: len(at) for part, at in pairing.parts.items()} | self.examples
        if pairing.unpaired:
            self.note(f"{pairing.unpaired} examples are left out, because only one of the models could score them.")
        if pairing.is_seen.all():
            self.note("A model was trained on every one of these rows, so the figures flatter it. Use other rows.")
        elif count := int(pairing.is_seen.sum()):
            where = "count in the totals too" if pairing.counts_seen else f"count only in the subset {SEEN}"
            self.note(f"A model was trained on {count} of the examples. They {where}.")

    def _verdict(self, metric: str, sign: int) -> str:
        is_higher_better = self.higher_is_better.get(metric.removesuffix(OVER_SUBSETS))
        if not sign:
            return UNCLEAR
        if is_higher_better is None:
            return "higher" if sign > 0 else "lower"
        return BETTER if (sign > 0) == is_higher_better else WORSE

    def withhold(self, metrics: tuple[str, ...], reason: str) -> None:
        """Withdraws the verdicts on metrics whose values would mislead. `reason` is a clause that follows "because"."""
        for figures in (self.metrics, *self.subsets.values()):
            for name in figures:
                if name.removesuffix(OVER_SUBSETS) in metrics:
                    figures[name]["verdict"] = NO_VERDICT
        self.why_no_answer = reason
        self.note(f"There is no verdict on {' or '.join(metrics)}, because {reason}.")

    @property
    def answer(self) -> dict[str, str]:
        return {
            "metric": self.answer_metric,
            "verdict": self.metrics.get(self.answer_metric, {}).get("verdict", NO_VERDICT),
        }

    @property
    def sentence(self) -> str:
        """The verdict on the main metric, as one sentence."""
        metric, verdict = self.answer.values()
        if verdict == NO_VERDICT:
            return f"No verdict on {metric}, because {self.why_no_answer}."
        first, second, _, interval, _ = cells(self.metrics[metric])
        claim = "There is no clear difference" if verdict == UNCLEAR else f"The second model is {verdict}"
        spread = f" (95% interval of the difference: {interval})" if interval else ""
        return f"{claim}: {metric} is {first} for the first model and {second} for the second{spread}."

    def note(self, sentence: str) -> None:
        self.notes += [sentence] * (sentence not in self.notes)

    def as_data(self) -> dict[str, Any]:
        head = {"first": self.first, "second": self.second, "examples": self.examples.get("", 0)}
        return (
            head
            | self.inputs
            | {"answer": self.answer, "metrics": self.metrics, "subsets": self.subsets, "notes": self.notes}
        )

    def print(self) -> None:
        print(self.sentence, "", f"first:  {self.first}", f"second: {self.second}", *self.notes, sep="\n")
        for name, metrics in (("", self.metrics), *self.subsets.items()):
            headings = [
                f"{name or 'all'} ({self.examples[name]:,})",
                "first",
                "second",
                "difference",
                "95% interval",
                "the second is",
            ]
            print_grid(headings, [[metric, *cells(figure)] for metric, figure in metrics.items()])


def _difference_with_interval(first: Estimate, second: Estimate, are_alike: bool) -> dict[str, float | None]:
    """Both values, their difference and its interval.

    Models that `are_alike` on every row and metric are one model, so the interval has no width.
    """
    difference = second.value - first.value
    low, high = (difference, difference) if are_alike else interval_of_difference(first, second)
    numbers = {"first": first.value, "second": second.value, "difference": difference, "low": low, "high": high}
    return {key: finite(number) for key, number in numbers.items()}


def _sign(first: Estimate, second: Estimate, risk: float) -> int:
    """1 if the second is clearly higher, -1 if it is clearly lower, and otherwise 0."""
    (low, high), noise = interval_of_difference(first, second, risk), _ROUNDING * max(1, abs(first.value))
    return int(low > noise) - int(high < -noise)


def _signs_by_holm(pairs: Mapping[str, tuple[Estimate, Estimate]]) -> dict[str, int]:
    """The sign of each difference by Holm's method, which divides `RISK` among those not yet found significant."""
    signs = dict.fromkeys(pairs, 0)
    while left := [name for name, sign in signs.items() if not sign]:
        found = {name: _sign(*pairs[name], RISK / len(left)) for name in left}
        if not any(found.values()):
            break
        signs |= found
    return signs


def is_named(metric: str, endings: tuple[str, ...]) -> bool:
    """Whether the metric's name ends in one of the `endings`, as whole words."""
    return f"_{metric}".endswith(tuple(f"_{ending}" for ending in endings))


def cells(figure: dict[str, Any]) -> list[str]:
    first, second, difference, low, high = (
        "" if figure[key] is None else f"{figure[key]:{sign}.4f}"
        for key, sign in (("first", ""), ("second", ""), ("difference", "+"), ("low", "+"), ("high", "+"))
    )
    return [first, second, difference, low and f"{low} to {high}", figure["verdict"]]
