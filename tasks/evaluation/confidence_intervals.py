"""95% confidence intervals for metrics whose examples come in clusters, such as the rows of one conversation.

An estimate keeps each cluster's contribution to its error, and the squares of the contributions add up to its variance.
Subtracting two models' contributions, cluster by cluster, gives the error of their paired difference.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RISK, _Z = 0.05, 1.959964
_MAX_JACKKNIFE_BLOCKS = 100
"""The jackknife recomputes a metric for each cluster that it leaves out, so it merges them into this many blocks."""


@dataclass(frozen=True)
class Estimate:
    """A metric's value, with what is needed to compute its confidence interval."""

    value: float
    errors: Floats
    """Each cluster's contribution to the error, or each block's if the jackknife has merged the clusters."""
    clusters: float
    """The effective number of clusters: how many of equal size would be as informative as the real ones."""
    distinct: int = 0
    """The number of distinct examples if the metric is a proportion, and otherwise 0."""

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.errors - other.errors, min(self.clusters, other.clusters))

    @property
    def size(self) -> float:
        """The effective sample size of a proportion: that of an independent sample which would be as precise."""
        variance, spread = float(self.errors @ self.errors), self.value * (1 - self.value)
        if not (variance > 1e-18 and spread > 0 and self.clusters > 1 and self.distinct > 1):
            return self.clusters
        widening = (_student(self.clusters - 1) / _student(self.distinct - 1)) ** 2
        return spread / variance * self.distinct / (self.distinct - 1) / widening

    @property
    def is_share(self) -> bool:
        return bool(self.distinct) and 0 <= self.value <= 1

    def interval(self, added_variance: float = 0, risk: float = RISK) -> tuple[float, float]:
        """Student's t interval at the significance level `risk`. A proportion gets Wilson's, always at 95%."""
        if self.is_share:
            return wilson_interval(self.value, self.size)
        if not self.clusters > 1:
            return math.nan, math.nan
        spread = _student(self.clusters - 1, risk) * math.sqrt(self.errors @ self.errors + added_variance)
        return self.value - spread, self.value + spread


def interval_of_difference(first: Estimate, second: Estimate, risk: float = RISK) -> tuple[float, float]:
    """The confidence interval of the paired difference `second - first`.

    Two proportions may differ on too few rows to show their variance. So the variance is raised as if there were two
    more half rows, one that only the first model wins and one that only the second wins.
    """
    if not (first.is_share and second.is_share):
        return (second - first).interval(risk=risk)
    size = max(1, min(second.distinct, max(first.size, second.size)))
    low, high = (second - first).interval(1 / (size + 1) ** 2, risk)
    if math.isnan(low):
        return -1.0, 1.0
    # An event that no row shows may still have the probability `unseen`. At 95%, this is the rule of three.
    middle, unseen = second.value - first.value, -math.log(risk) / size
    return max(min(low, middle - unseen), -1.0), min(max(high, middle + unseen), 1.0)


def mean_of(sums: Floats, counts: Floats, clusters: NDArray[np.int64], size: int, distinct: int = 0) -> Estimate:
    """Estimates `sums.sum() / counts.sum()`. `clusters` has each example's cluster, numbered below `size`."""
    sums, counts = (np.bincount(clusters, values, size).astype(np.float64) for values in (sums, counts))
    if not (total := counts.sum()):
        return Estimate(math.nan, np.zeros(size), 0)
    value, shares = sums.sum() / total, counts / total
    # A large cluster pulls the mean toward itself, which would hide some of its own error.
    errors = (sums - value * counts) / total / np.sqrt(np.maximum(1 - shares, 1e-12))
    return Estimate(float(value), errors, float(1 / (shares @ shares)), distinct)


def jackknife(
    figures: Callable[[NDArray[np.bool_]], dict[str, float]], clusters: NDArray[np.int64], size: int
) -> dict[str, Estimate]:
    """Leave-one-cluster-out estimates of the metrics that `figures` computes from the examples that a mask keeps."""
    blocks, whole = clusters % _MAX_JACKKNIFE_BLOCKS, figures(np.ones(len(clusters), np.bool_))
    used, shares = np.unique(blocks), np.bincount(blocks) / len(blocks)
    without = [figures(blocks != block) for block in used] if whole and len(used) > 1 else []
    estimates = {}
    for name, value in whole.items():
        errors, values = (
            np.zeros(min(size, _MAX_JACKKNIFE_BLOCKS)),
            np.array([found.get(name, math.nan) for found in without]),
        )
        if without:
            errors[used] = (values.mean() - values) * math.sqrt(1 - 1 / len(used))
        estimates[name] = Estimate(value, errors, float(1 / (shares @ shares)))
    return estimates


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The unweighted mean of one metric over several subsets. The subsets may share clusters."""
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
    """The two-sided critical value of Student's t, at the significance level `risk`.

    With t = sqrt(freedom) * tan(angle), the density of the angle is proportional to cos(angle) ** (freedom - 1).
    """
    freedom = max(1.0, freedom)
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 2001)
    below = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return math.sqrt(freedom) * math.tan(np.interp(1 - risk, below / below[-1], angles))
