"""How much of an ECE is chance. NumPy, on the host, in float64.

An interval here covers the binned ECE that these fixed models would show on unlimited data from
the same source. It does not cover variation between training seeds. Near the noise floor no
bootstrap can cover a true ECE of 0: compare with `noise_floor` there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

DRAWS = 4000
LEVEL = 0.95


class Outcomes(NamedTuple):
    """Each example's confidence `[N]`, and whether its prediction was right `[N]`."""

    confidence: np.ndarray
    right: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        return self.confidence.astype(np.float64) - self.right


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def equal_width_bins(values: np.ndarray, num_bins: int) -> np.ndarray:
    """The index m of the bin (m / num_bins, (m + 1) / num_bins] that holds each value."""
    return np.searchsorted((np.arange(1, num_bins) / num_bins).astype(values.dtype), values)


def ece_interval(models: Sequence[Outcomes], num_bins: int = 15) -> Estimate:
    """The mean ECE of one or more models on the same examples, with a 95% interval."""
    value, low, high = _bootstrap(models, np.full(len(models), 1 / len(models)), num_bins)
    return Estimate(value, max(low, 0.0), min(high, 1.0))


def ece_difference(
    first: Sequence[Outcomes], second: Sequence[Outcomes], num_bins: int = 15
) -> Estimate:
    """The mean ECE of `first` minus that of `second`, with a paired 95% interval."""
    weights = [1 / len(first)] * len(first) + [-1 / len(second)] * len(second)
    return _bootstrap([*first, *second], np.array(weights), num_bins)


def _bootstrap(models: Sequence[Outcomes], weights: np.ndarray, num_bins: int) -> Estimate:
    """The Gaussian multiplier bootstrap of Σ weight · ECE.

    An ECE depends on the examples only through each bin's summed gap. Giving every example a
    random weight from Normal(1, 1) makes those sums jointly normal, with a covariance that takes
    one pass to compute, so a draw costs the same for a million examples as for a hundred.
    """
    count = len(models[0].right)
    shape, starts = (count, num_bins), np.arange(count + 1)
    columns = [(m.gaps, equal_width_bins(m.confidence, num_bins), starts) for m in models]
    gaps = scipy.sparse.hstack([scipy.sparse.csr_array(column, shape) for column in columns])
    mean = gaps.sum(0) / count
    covariance = ((gaps.T @ gaps).toarray() / count - np.outer(mean, mean)) / count
    generator = np.random.default_rng(0)
    draws = generator.multivariate_normal(mean, covariance, DRAWS, "ignore", method="eigh")

    per_bin = np.repeat(weights, num_bins)
    value, replicas = np.abs(mean) @ per_bin, np.abs(draws) @ per_bin
    low, high = np.quantile(replicas, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    # ECE is biased upward, and its replicas are biased again. Reflecting them about the estimate
    # (the basic interval) corrects that, but only in part, so both readings are kept.
    return Estimate(
        float(value), float(min(low, 2 * value - high)), float(max(high, 2 * value - low))
    )


def noise_floor(confidence: np.ndarray, num_bins: int = 15) -> Estimate:
    """The ECE of a perfectly calibrated model with these confidences: its mean and 95% range."""
    slices = 16  # Within a slice of a bin, the number right is binomial to a close approximation.
    bins = equal_width_bins(confidence, num_bins * slices)
    sizes = np.bincount(bins, minlength=num_bins * slices)
    expected = np.bincount(bins, confidence, num_bins * slices)
    chance = np.minimum(expected / np.maximum(sizes, 1), 1)
    right = np.random.default_rng(0).binomial(sizes, chance, (DRAWS // 4, len(sizes)))
    eces = np.abs((right - expected).reshape(-1, num_bins, slices).sum(-1)).sum(-1) / len(bins)
    return Estimate(
        float(eces.mean()), *np.quantile(eces, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    )


def mean_interval(values: np.ndarray) -> Estimate:
    """The mean of independent values, with Student's 95% interval."""
    freedom = max(len(values) - 1, 1)
    quantile = scipy.special.stdtrit(freedom, (1 + LEVEL) / 2)
    return _around(values.mean(), quantile * np.sqrt(values.var() / freedom))


def gap_interval(outcomes: Outcomes) -> Estimate:
    """Mean confidence minus accuracy, with a normal 95% interval."""
    gaps, confidence = outcomes.gaps, outcomes.confidence.astype(np.float64)
    # A few examples that are all right have little spread, yet prove little: the variance that a
    # calibrated model would have is a lower limit.
    variance = max(gaps.var(), np.mean(confidence * (1 - confidence)))
    return _around(gaps.mean(), 1.96 * np.sqrt(variance / len(gaps)))


def _around(mean: float, reach: float) -> Estimate:
    return Estimate(float(mean), float(mean - reach), float(mean + reach))
