"""Confidence intervals, which say how much of a result is chance. NumPy, in float64.

An interval here covers the value that these fixed models would show on unlimited data from the
same source. It heeds the examples' weights and groups. It does not cover variation between
training seeds, which `with_seeds` adds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from camix.metrics.evaluator import confidence_bin
from camix.metrics.predictions import Predictions

DRAWS = 4000
LEVEL = 0.95
_TAILS = (1 - LEVEL) / 2, (1 + LEVEL) / 2
_Z = scipy.special.ndtri(_TAILS[1])
_WITHIN_NOISE = 1.5  # In standard errors.
_FEW = 3  # With at most so many of the rarer outcome, a normal approximation fails.


def units(predictions: Predictions) -> np.ndarray:
    """The independent unit `[N]` of each example, counting from 0: its group, or else itself."""
    if predictions.groups is None:
        return np.arange(len(predictions))
    return np.unique(predictions.groups, return_inverse=True)[1]


def is_plain(predictions: Predictions) -> bool:
    """Whether the examples are independent and count alike."""
    return predictions.weights is None and predictions.groups is None


def equal_units(predictions: Predictions) -> float:
    """How many units of equal weight would be as good as these (Kish, 1965)."""
    mass = predictions.totals(units(predictions))
    return float(mass.sum() ** 2 / np.square(mass).sum())


def influences(predictions: Predictions, values: np.ndarray) -> np.ndarray:
    """How far each unit pulls the mean of `values [N]`. Their squares add up to its variance."""
    centred = np.asarray(values, np.float64) - predictions.mean(values)
    return predictions.totals(units(predictions), centred) / len(predictions)


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def ece_interval(models: Sequence[Predictions], num_bins: int = 15) -> Estimate:
    """The mean ECE of one or more models on the same examples, with a 95% interval."""
    mean, covariance = _bin_gaps(models, num_bins)
    weights, noise = np.full(len(mean), 1 / len(models)), _draws(covariance)
    value, low, high = _bootstrap(mean, noise, weights)
    # Noise adds most in a bin whose true gap is 0, as one that is within the noise may be.
    is_noise = np.abs(mean) < _WITHIN_NOISE * np.sqrt(covariance.diagonal().clip(0))
    low = min(low, value - _errors(np.where(is_noise, 0, mean), noise, weights)[1])
    # ECE is at least the size of the gap, whose interval allows for mistakes that were not drawn.
    high = max(high, float(np.mean([np.abs(gap_interval(model)).max() for model in models])))
    return Estimate(value, max(float(low), 0.0), min(high, 1.0))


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
    mean, covariance = _bin_gaps(models, num_bins)
    return _bootstrap(mean, _draws(covariance), np.repeat(weights, num_bins))


def _bootstrap(mean: np.ndarray, noise: np.ndarray, weights: np.ndarray) -> Estimate:
    """ECE is biased upward, and its replicas are biased again.

    Reflecting them about the estimate (the basic interval) corrects that, but only in part, so both
    readings are kept.
    """
    return _around(np.abs(mean) @ weights, np.abs(_errors(mean, noise, weights)).max())


def _errors(truth: np.ndarray, noise: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The 95% range of the estimate's error, if the bins' gaps were `truth`."""
    return np.quantile((np.abs(truth + noise) - np.abs(truth)) @ weights, _TAILS)


def _draws(covariance: np.ndarray) -> np.ndarray:
    generator, zeros = np.random.default_rng(0), np.zeros(len(covariance))
    return generator.multivariate_normal(zeros, covariance, DRAWS, "ignore", method="eigh")


def _bin_gaps(models: Sequence[Predictions], num_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each model's bins' contributions to its mean gap, side by side, and their covariance."""
    first, count = models[0], len(models[0])
    shape, starts = (count, num_bins), np.arange(count + 1)
    columns = [(m.gaps, confidence_bin(m.confidence, num_bins), starts) for m in models]
    gaps = scipy.sparse.hstack([scipy.sparse.csr_array(column, shape) for column in columns])
    masses = first.totals(starts[:-1]) / count
    to_units = scipy.sparse.csr_array((masses, (units(first), starts[:-1])))
    sums, mass = to_units @ gaps, to_units.sum(1)
    mean = sums.sum(0)
    cross = np.outer(mass @ sums, mean)
    covariance = (sums.T @ sums).toarray() - cross - cross.T + np.outer(mean, mean) * (mass @ mass)
    return mean, covariance * (_reach(first) / _Z) ** 2


def noise_floor(predictions: Predictions, num_bins: int = 15) -> Estimate:
    """The ECE of a perfectly calibrated model with these confidences: its mean and 95% range."""
    confidence, generator = predictions.confidence.astype(np.float64), np.random.default_rng(0)
    if is_plain(predictions):
        slices = 16  # Within a slice of a bin, the number right is all but binomial.
        bins = confidence_bin(predictions.confidence, num_bins * slices)
        sizes = np.bincount(bins, minlength=num_bins * slices)
        expected = np.bincount(bins, confidence, num_bins * slices)
        chance = np.minimum(expected / np.maximum(sizes, 1), 1)
        right = generator.binomial(sizes, chance, (DRAWS // 4, len(sizes)))
        gaps = (right - expected).reshape(-1, num_bins, slices).sum(-1)
    else:  # A group's examples within a bin are taken to be right or wrong together.
        cells = units(predictions) * num_bins + confidence_bin(confidence, num_bins)
        present, cells = np.unique(cells, return_inverse=True)
        spreads = predictions.totals(cells, np.sqrt(confidence * (1 - confidence)))
        variances = np.bincount(present % num_bins, spreads**2, num_bins)
        gaps = generator.normal(0, np.sqrt(variances), (DRAWS // 4, num_bins))
    eces = np.abs(gaps).sum(-1) / len(predictions)
    return Estimate(float(eces.mean()), *np.quantile(eces, _TAILS).tolist())


def mean_interval(values: np.ndarray, examples: Predictions | None = None) -> Estimate:
    """The mean of `values`, with Student's 95% interval. They are independent, or of `examples`."""
    if examples is not None:
        error = np.linalg.norm(influences(examples, values))
        return _around(examples.mean(values), float(_reach(examples) * error))
    freedom = max(len(values) - 1, 1)
    quantile = scipy.special.stdtrit(freedom, _TAILS[1])
    return _around(values.mean(), quantile * np.sqrt(values.var() / freedom))


def accuracy_interval(accuracy: float, count: float) -> Estimate:
    """An accuracy on `count` examples, as a fraction, with Wilson's (1927) 95% interval.

    With up to three mistakes, or right answers, that end is the exact one (Brown et al., 2001).

    >>> [f"{x:.3f}" for x in accuracy_interval(0.7, 80)]
    ['0.700', '0.592', '0.789']
    """
    pull = _Z**2 / count
    reach = np.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4)
    _, low, high = _around((accuracy + pull / 2) / (1 + pull), reach / (1 + pull))
    exact = _exact_interval(accuracy, count)
    if min(accuracy, 1 - accuracy) * count < _FEW + 0.5:
        low, high = (exact.low, high) if accuracy < 0.5 else (low, exact.high)
    return Estimate(accuracy, max(low, 0.0), min(high, 1.0))


def share_interval(predictions: Predictions, holds: np.ndarray) -> Estimate:
    """The fraction of the examples for which `holds [N]` is true, with its 95% interval."""
    return accuracy_interval(predictions.mean(holds), effective_count(predictions, holds))


def effective_count(predictions: Predictions, holds: np.ndarray) -> float:
    """How many independent examples would tell the fraction that `holds [N]` as well as these do.

    That follows Korn and Graubard (1998). Where few units show the rarer outcome, its spread is
    not known, and each group counts as one example.
    """
    if is_plain(predictions):
        return len(predictions)
    rate, fewest = predictions.mean(holds), equal_units(predictions)
    rarer = holds if rate < 0.5 else ~holds
    variance = np.square(influences(predictions, holds)).sum()
    if not variance:
        return fewest
    count = min(rate * (1 - rate) / variance * (_Z / _reach(predictions)) ** 2, len(predictions))
    return count if len(np.unique(units(predictions)[rarer])) >= 30 else min(count, fewest)


def gap_interval(predictions: Predictions) -> Estimate:
    """Mean confidence minus accuracy, with a 95% interval.

    It joins Student's interval of the confidence and the exact one of the accuracy, which is far
    from symmetric where mistakes are few (the MOVER of Zou and Donner, 2008).
    """
    right, confidence = predictions.right, mean_interval(predictions.confidence, predictions)
    accuracy = _exact_interval(predictions.mean(right), effective_count(predictions, right))
    first, second = (influences(predictions, x) for x in (predictions.confidence, right))
    correlation = first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30)

    def reach(of_accuracy: float) -> float:
        own = confidence.high - confidence.value
        return max(own**2 + of_accuracy**2 - 2 * correlation * own * of_accuracy, 0) ** 0.5

    gap = confidence.value - accuracy.value
    below, above = reach(accuracy.high - accuracy.value), reach(accuracy.value - accuracy.low)
    return Estimate(gap, float(gap - below), float(gap + above))


def with_seeds(estimate: Estimate, of_seeds: np.ndarray) -> Estimate:
    """Widens an interval over examples by Student's over the metric's values `[seeds]`.

    The two half-widths add in quadrature. One seed adds nothing.
    """
    mean, _, high = mean_interval(of_seeds)
    value, below, above = estimate
    reach = np.hypot([value - below, above - value], high - mean)
    return Estimate(value, float(value - reach[0]), float(value + reach[1]))


def _exact_interval(rate: float, count: float) -> Estimate:
    """Clopper and Pearson's (1934)."""
    hits, misses = rate * count, (1 - rate) * count
    low = scipy.special.betaincinv(hits, misses + 1, _TAILS[0]) if hits > 1e-9 else 0
    high = scipy.special.betaincinv(hits + 1, misses, _TAILS[1]) if misses > 1e-9 else 1
    return Estimate(rate, float(low), float(high))


def _reach(predictions: Predictions) -> float:
    """Student's half-width, in units of the standard error that `influences` give."""
    freedom = max(equal_units(predictions) - 1, 1)
    return float(scipy.special.stdtrit(freedom, _TAILS[1]) * np.sqrt(1 + 1 / freedom))


def _around(mean: float, reach: float) -> Estimate:
    return Estimate(float(mean), float(mean - reach), float(mean + reach))
