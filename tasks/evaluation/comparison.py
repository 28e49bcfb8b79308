"""Sets two models' tables side by side, row by row, and says for each metric whether the second is better."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules import PacklightError
from datamodules.store.split import Split
from datamodules.store.subsets import SEEN, UNSEEN
from tasks.evaluation.intervals import Estimate, interval_of_difference
from tasks.evaluation.results import finite, print_grid
from tasks.evaluation.table import OVER_SUBSETS, Figures, Indices, Table, with_means_over_subsets

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
_ON_TRAINING_ROWS = " on training rows"
"""How a clear verdict ends if it rests on such rows alone, so that no reader and no script takes it for a gain."""
_HIGHER_IS_BETTER = (
    "accuracy",
    "top1",
    "exact_match",
    "auroc",
    "spearman",
    "margin",
    "win_rate",
    "stopped",
    "f1",
    "accuracy_longer_worse",
    "swap_agreement",
    "chosen_reward",
    "chosen_logprob",
    "desirable_reward",
)
_LOWER_IS_BETTER = ("loss", "perplexity", "nll", "mae", "error", "unfinished", "undesirable_reward")
_ROUNDING = 1e-6


@dataclass
class Pairing:
    """The examples that both models have scored, in the same order."""

    tables: tuple[Table, Table]
    seen: list[Indices]
    """For each model, the examples of its table that it was trained on."""

    def __post_init__(self) -> None:
        keys = [_keys(table.split)[table.is_scored] for table in self.tables]
        _, *places = np.intersect1d(keys[0], keys[1], return_indices=True)
        self.indices = [np.flatnonzero(table.is_scored)[at] for table, at in zip(self.tables, places, strict=True)]
        self.unpaired = sum(map(len, keys)) - 2 * len(places[0])
        if not len(places[0]):
            raise PacklightError(
                "The two models have scored no row in common, so they cannot be compared. Give --data.max_length."
            )
        split, own = self.tables[1].split, self.indices[1]
        self.clusters = np.unique(self.tables[1].conversations[own], return_inverse=True)[1]
        self.is_seen = np.zeros(len(own), np.bool_)
        for indices, seen in zip(self.indices, self.seen, strict=True):
            self.is_seen |= np.isin(indices, seen)
        self.is_counted = self.is_seen if self.is_seen.all() else ~self.is_seen
        parts = {name: np.isin(own, at) & self.is_counted for name, at in split.named_subsets.items()}
        if self.is_seen.any():
            parts = (parts or {UNSEEN: ~self.is_seen}) | {SEEN: self.is_seen}
        self.parts = {"": np.flatnonzero(self.is_counted)} | {n: np.flatnonzero(p) for n, p in parts.items() if p.any()}
        """The places among the pairs of everything that counts, under "", and of each subset."""

    def figures(self, side: int) -> dict[str, Figures]:
        table, size = self.tables[side], int(self.clusters.max()) + 1
        return {name: table.figures(self.indices[side][at], self.clusters[at], size) for name, at in self.parts.items()}


def _keys(split: Split) -> Indices:
    """Each example's row, and its place among the examples of that row."""
    rows = split.row_numbers.astype(np.int64)
    firsts = np.maximum.accumulate(np.where(np.diff(rows, prepend=-1) != 0, np.arange(len(rows)), 0))
    return rows * (1 << 20) + np.arange(len(rows)) - firsts


@dataclass
class Comparison:
    first: str
    second: str
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    subsets: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    examples: dict[str, int] = field(default_factory=dict)
    """The number of pairs in all, under "", and in each subset."""
    notes: list[str] = field(default_factory=list)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Under each heading, the rows on which the models differ most."""

    def add(self, pairing: Pairing, sides: list[dict[str, Figures]], is_kept: Callable[[str], bool]) -> None:
        firsts, seconds = map(with_means_over_subsets, sides)
        differences = [seconds[""][name] - firsts[""][name] for name in seconds[""] if name in firsts[""]]
        are_alike = all(np.allclose([own.value, *own.errors], 0, atol=_ROUNDING) for own in differences)
        for part, at in pairing.parts.items():
            names = [name for name in seconds[part] if name in firsts[part] and is_kept(name)]
            found = {name: _compared(name, firsts[part][name], seconds[part][name], are_alike) for name in names}
            for figure in found.values() if pairing.is_seen[at].all() else ():
                figure["verdict"] += _ON_TRAINING_ROWS * (figure["verdict"] != UNCLEAR)
            (self.subsets.setdefault(part, {}) if part else self.metrics).update(found)
            self.examples.setdefault(part, len(at))
        if pairing.unpaired:
            self.note(f"{pairing.unpaired} examples are left out, because only one of the models could score them.")
        if pairing.is_seen.all():
            self.note("A model was trained on every one of these rows, so the figures flatter it. Use other rows.")
        elif count := int(pairing.is_seen.sum()):
            self.note(f"A model was trained on {count} of the examples. They count only in the subset {SEEN}.")

    def note(self, sentence: str) -> None:
        self.notes += [sentence] * (sentence not in self.notes)

    def as_data(self) -> dict[str, Any]:
        head = {"first": self.first, "second": self.second, "examples": self.examples.get("", 0)}
        return head | {"metrics": self.metrics, "subsets": self.subsets, "notes": self.notes}

    def print(self) -> None:
        """The subsets come first, so that the verdicts on everything end the output."""
        print(f"first:  {self.first}\nsecond: {self.second}", *self.notes, sep="\n")
        for name, metrics in (*self.subsets.items(), ("", self.metrics)):
            headings = [
                f"{name or 'all'} ({self.examples[name]:,})",
                "first",
                "second",
                "difference",
                "95% interval",
                "the second is",
            ]
            print_grid(headings, [[metric, *cells(figure)] for metric, figure in metrics.items()])


def _compared(name: str, first: Estimate, second: Estimate, are_alike: bool) -> dict[str, Any]:
    """Models that `are_alike` in every metric on every row are one model, whose difference is known to be 0."""
    low, high = (second.value - first.value,) * 2 if are_alike else interval_of_difference(first, second)
    numbers = {
        "first": first.value,
        "second": second.value,
        "difference": second.value - first.value,
        "low": low,
        "high": high,
    }
    noise, plain = _ROUNDING * max(1, abs(first.value)), name.removesuffix(OVER_SUBSETS)
    words = ("higher", "lower")  # Of a length, say, neither more nor less is better.
    if is_named(plain, _HIGHER_IS_BETTER):
        words = (BETTER, WORSE)
    elif is_named(plain, _LOWER_IS_BETTER):
        words = (WORSE, BETTER)
    verdict = words[0] if low > noise else words[1] if high < -noise else UNCLEAR
    return {key: finite(number) for key, number in numbers.items()} | {"verdict": verdict}


def is_named(metric: str, endings: tuple[str, ...]) -> bool:
    """Whether its name ends in one of these, as whole words."""
    return f"_{metric}".endswith(tuple(f"_{ending}" for ending in endings))


def cells(figure: dict[str, Any]) -> list[str]:
    first, second, difference, low, high = (
        "" if figure[key] is None else f"{figure[key]:{sign}.4f}"
        for key, sign in (("first", ""), ("second", ""), ("difference", "+"), ("low", "+"), ("high", "+"))
    )
    return [first, second, difference, low and f"{low} to {high}", figure["verdict"]]
