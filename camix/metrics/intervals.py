"""How much of a figure is chance. NumPy, on the host, in float64.

An interval here covers the binned ECE that these fixed models would show on unlimited data from
the same source. It does not cover variation between training seeds. Near the noise floor no
bootstrap can cover a true ECE of 0: compare with `noise_floor` there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from camix.metrics.bins import equal_width_bins
from camix.metrics.predictions import Predictions

DRAWS = 4000
LEVEL = 0.95


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def ece_interval(models: Sequence[Predictions], num_bins: int = 15) -> Estimate:
    """The mean ECE of one or more models on the same examples, with a 95% interval."""
    value, low, high = ece_contrast(models, np.full(len(models), 1 / len(models)), num_bins)
    return Estimate(value, max(low, 0.0), min(high, 1.0))


def ece_difference(
    first: Sequence[Predictions], second: Sequence[Predictions], num_bins: int = 15
) -> Estimate:
    """The mean ECE of `first` minus that of `second`, with a paired 95% interval."""
    weights = [1 / len(first)] * len(first) + [-1 / len(second)] * len(second)
    return ece_contrast([*first, *second], np.array(weights), num_bins)


def ece_contrast(
    models: Sequence[Predictions], weights: np.ndarray, num_bins: int = 15
) -> Estimate:
    """Σ weight · ECE over models on the same examples, by the Gaussian multiplier bootstrap.

    An ECE depends on the examples only through each bin's summed gap. Giving every example a
    random weight from Normal(1, 1) makes those sums jointly normal, with a covariance that takes
    one pass to compute, so a draw costs the same for a million examples as for a hundred.
    """
    count = len(models[0])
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


def accuracy_interval(accuracy: float, count: int) -> Estimate:
    """An accuracy on `count` examples, as a fraction, with Wilson's (1927) 95% interval.

    >>> [f"{x:.3f}" for x in accuracy_interval(0.7, 80)]
    ['0.700', '0.592', '0.789']
    """
    pull = scipy.special.ndtri((1 + LEVEL) / 2) ** 2 / count
    reach = np.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4)
    _, low, high = _around((accuracy + pull / 2) / (1 + pull), reach / (1 + pull))
    return Estimate(accuracy, max(low, 0.0), min(high, 1.0))


def with_seeds(estimate: Estimate, of_seeds: np.ndarray) -> Estimate:
    """Widens an interval over examples by Student's over the figure's values `[seeds]`.

    The two half-widths add in quadrature. One seed adds nothing.
    """
    mean, _, high = mean_interval(of_seeds)
    value, below, above = estimate
    reach = np.hypot([value - below, above - value], high - mean)
    return Estimate(value, float(value - reach[0]), float(value + reach[1]))


def gap_interval(predictions: Predictions) -> Estimate:
    """Mean confidence minus accuracy, with a normal 95% interval."""
    gaps, confidence = predictions.gaps, predictions.confidence.astype(np.float64)
    # A few examples that are all right have little spread, yet prove little: the variance that a
    # calibrated model would have is a lower limit.
    variance = max(gaps.var(), np.mean(confidence * (1 - confidence)))
    return _around(gaps.mean(), 1.96 * np.sqrt(variance / len(gaps)))


def _around(mean: float, reach: float) -> Estimate:
    return Estimate(float(mean), float(mean - reach), float(mean + reach))
