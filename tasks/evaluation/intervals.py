"""95% intervals for figures whose examples come in clusters, as the rows of one conversation do.

An estimate keeps each cluster's part in its error. The squares of those parts add up to its variance. So the parts of
a difference between two models on the same clusters are the differences of their parts, which pairs the rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_Z = 1.959964
_MOST_BLOCKS = 100
"""A figure that must be computed anew for each cluster that is left out takes the clusters in so many blocks."""


@dataclass(frozen=True)
class Estimate:
    value: float
    errors: Floats
    """Each cluster's part in the error, or each block's."""
    clusters: float
    """How many clusters of equal size would say as much as the real ones."""
    distinct: int = 0
    """For a share, the number of different examples. It is 0 for any other figure."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.errors - other.errors, min(self.clusters, other.clusters))

    def interval(self) -> tuple[float, float]:
        """Student's or, for a share, Wilson's, at the size of an independent sample that would be as precise."""
        variance, t = float(self.errors @ self.errors), _student(self.clusters - 1)
        if self.distinct and 0 <= self.value <= 1:
            size, spread = self.clusters, self.value * (1 - self.value)
            if variance > 1e-18 and spread > 0 and self.clusters > 1 and self.distinct > 1:
                size = spread / variance * self.distinct / (self.distinct - 1) * (_student(self.distinct - 1) / t) ** 2
            return wilson_interval(self.value, size)
        if not self.clusters > 1:
            return math.nan, math.nan
        return self.value - t * math.sqrt(variance), self.value + t * math.sqrt(variance)


def interval_of_difference(first: Estimate, second: Estimate) -> tuple[float, float]:
    """That of the second less the first. If two shares' few rows show no spread, their own intervals serve."""
    difference = second - first
    low, high = difference.interval()
    if not (first.distinct and second.distinct and 0 <= first.value <= 1 and 0 <= second.value <= 1):
        return low, high
    if math.isnan(low) or (high - low < 1e-9 and abs(difference.value) > 1e-9):
        (first_low, first_high), (second_low, second_high) = first.interval(), second.interval()
        return second_low - first_high, second_high - first_low
    return max(low, -1.0), min(high, 1.0)


def mean_of(sums: Floats, counts: Floats, clusters: NDArray[np.int64], size: int, distinct: int = 0) -> Estimate:
    """The total of the examples' `sums` over that of their `counts`. Their `clusters` are numbered below `size`."""
    sums, counts = (np.bincount(clusters, own, size).astype(np.float64) for own in (sums, counts))
    if not (total := counts.sum()):
        return Estimate(math.nan, np.zeros(size), 0)
    value, shares = sums.sum() / total, counts / total
    # A large cluster pulls the mean toward itself, which would hide some of its own error.
    errors = (sums - value * counts) / total / np.sqrt(np.maximum(1 - shares, 1e-12))
    return Estimate(float(value), errors, float(1 / (shares @ shares)), distinct)


def jackknife(
    figures: Callable[[NDArray[np.bool_]], dict[str, float]], clusters: NDArray[np.int64], size: int
) -> dict[str, Estimate]:
    """Estimates of any `figures`, which are computed from the examples that a mask keeps, less each cluster in turn."""
    blocks, whole = clusters % _MOST_BLOCKS, figures(np.ones(len(clusters), np.bool_))
    used, shares = np.unique(blocks), np.bincount(blocks) / len(blocks)
    without = [figures(blocks != block) for block in used] if whole and len(used) > 1 else []
    estimates = {}
    for name, value in whole.items():
        errors, values = np.zeros(min(size, _MOST_BLOCKS)), np.array([found.get(name, math.nan) for found in without])
        if without:
            errors[used] = (values.mean() - values) * math.sqrt(1 - 1 / len(used))
        estimates[name] = Estimate(value, errors, float(1 / (shares @ shares)))
    return estimates


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The unweighted mean of several subsets' figures. The subsets may share clusters."""
    errors = np.mean([estimate.errors for estimate in estimates], 0)
    variances = np.array([estimate.errors @ estimate.errors for estimate in estimates]) + 1e-18
    freedom = np.array([max(1, estimate.clusters - 1) for estimate in estimates])
    clusters = 1 + variances.sum() ** 2 / (variances**2 / freedom).sum()  # This is Satterthwaite's rule.
    value = float(np.mean([estimate.value for estimate in estimates]))
    return Estimate(value, errors, float(clusters), sum(estimate.distinct for estimate in estimates))


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds for few examples and for shares near 0 or 1."""
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _student(freedom: float) -> float:
    """The 97.5% point of Student's t, from its series in 1 / freedom, which is right to 1% from 2 degrees on."""
    terms = (_Z, 2.372271, 2.822499, 2.555850, 1.589534)
    return 12.706 if freedom < 1.001 else sum(term / freedom**power for power, term in enumerate(terms))
