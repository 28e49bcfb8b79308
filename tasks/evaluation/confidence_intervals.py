"""95% intervals for figures whose examples come in clusters, as the rows of one conversation do.

An estimate keeps each cluster's part in its error. The squares of those parts add up to its variance. So the parts of
a difference between two models on the same clusters are the differences of their parts, which pairs the rows.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RISK, _Z = 0.05, 1.959964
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

    @property
    def size(self) -> float:
        """For a share, the size of an independent sample that would be as precise."""
        variance, spread = float(self.errors @ self.errors), self.value * (1 - self.value)
        if not (variance > 1e-18 and spread > 0 and self.clusters > 1 and self.distinct > 1):
            return self.clusters
        widening = (_student(self.clusters - 1) / _student(self.distinct - 1)) ** 2
        return spread / variance * self.distinct / (self.distinct - 1) / widening

    @property
    def is_share(self) -> bool:
        return bool(self.distinct) and 0 <= self.value <= 1

    def interval(self, added_variance: float = 0, risk: float = RISK) -> tuple[float, float]:
        """Student's, which misses the truth with this `risk`. A share gets Wilson's, always at 95%."""
        if self.is_share:
            return wilson_interval(self.value, self.size)
        if not self.clusters > 1:
            return math.nan, math.nan
        spread = _student(self.clusters - 1, risk) * math.sqrt(self.errors @ self.errors + added_variance)
        return self.value - spread, self.value + spread


def interval_of_difference(first: Estimate, second: Estimate, risk: float = RISK) -> tuple[float, float]:
    """That of the second less the first.

    Two shares may differ on too few rows to show their spread. So half a row is added that each has won alone.
    """
    if not (first.is_share and second.is_share):
        return (second - first).interval(risk=risk)
    size = max(1, min(second.distinct, max(first.size, second.size)))
    low, high = (second - first).interval(1 / (size + 1) ** 2, risk)
    if math.isnan(low):
        return -1.0, 1.0
    # What happens in no row may still have a chance this high. At 95%, this is the rule of three.
    middle, unseen = second.value - first.value, -math.log(risk) / size
    return max(min(low, middle - unseen), -1.0), min(max(high, middle + unseen), 1.0)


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


@lru_cache(4096)
def _student(freedom: float, risk: float = RISK) -> float:
    """The point that Student's t exceeds in size with this probability.

    With t = sqrt(freedom) * tan(angle), the density of the angle is proportional to cos(angle) ** (freedom - 1).
    """
    freedom = max(1.0, freedom)
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 2001)
    below = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return math.sqrt(freedom) * math.tan(np.interp(1 - risk, below / below[-1], angles))
