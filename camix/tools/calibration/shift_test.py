"""The two-sample test for distribution shift, against a summary of a calibration's examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from camix.data.image_statistics import FeatureSummary
from camix.data.splits import MOST_INPUTS, some_rows
from camix.metrics.predictions import Predictions
from camix.tools.calibration.guarantees import independent_sample
from camix.tools.calibration.label_shift import (
    SMALLEST_PRIOR,
    Correction,
    estimate_priors,
    is_biased,
)

FEWEST_INPUTS = 30
MOST_IMAGES = 500  # Image statistics are computed for so many of the new inputs.
LEVEL = 0.015  # Of all the tests together.
_SHUFFLES = 1999
_MOST_VALUES = 2**21


class Shift(NamedTuple):
    """Whether new inputs differ; whether by more than label shift explains; and the p-value."""

    shifted: bool
    in_inputs: bool
    p_value: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A summary of independent examples, as a calibration predicts them.

    Attributes:
        shares: the class priors `[K]`, as the mean prediction after any `debias`.
        predicted: how often `[K]` each class was predicted.
        confidence: a summary of the predictions' confidence, if it can be compared.
        looks: for a run, a summary of the image statistics.
        moments: the mean and the mean square `[2, K]` of each class's probability, if known.
        accuracy: on these examples, if they had labels.
        debias: what makes the predictions agree with the labels' priors, if they did not. Bayes'
            rule and EM hold only for predictions that do.
        undo: for a calibration that was adapted to known priors, with too few inputs to summarise:
            what takes its predictions back to those that this describes.
    """

    shares: Any
    predicted: Any
    confidence: FeatureSummary | None
    looks: FeatureSummary | None = None
    moments: Any = None
    accuracy: float | None = None
    debias: Correction | None = None
    undo: Correction | None = None

    @classmethod
    def of(cls, examples: Predictions, has_labels: bool = True) -> "Reference":
        """Of calibrated `examples`. Without labels, each counts for a class by its probability."""
        classes, has_scores = np.arange(len(examples.class_names)), examples.scores is not None
        predicted = examples.predicted[:, None] == classes
        probs = examples.probs if has_scores else predicted
        memberships = examples.labels[:, None] == classes if has_labels else probs
        moments, debias = _moments(probs) if has_scores else None, None
        if has_labels and has_scores and is_biased(examples):
            debias = Correction(0).fit(examples)
            probs = debias.apply(examples).probs
        priors = np.maximum(probs.mean(0, dtype=float), SMALLEST_PRIOR)
        priors /= priors.sum()
        confidence = FeatureSummary.of(_confidence_features(examples), memberships)
        accuracy = float(examples.right.mean()) if has_labels else None
        return cls(priors, predicted.sum(0), confidence, None, moments, accuracy, debias)

    @property
    def size(self) -> int:
        """How many examples it summarises."""
        return int(self.predicted.sum())

    def can_test(self, count: int) -> bool:
        """Whether it has examples enough to compare with, and `count` new inputs are enough."""
        return min(count, self.size) >= FEWEST_INPUTS

    def unbiased(self, new: Predictions) -> np.ndarray:
        """The probabilities `[N, K]` of calibrated predictions, made to agree with its priors."""
        return (self.debias.apply(new) if self.debias else new).probs

    def priors_of(self, new: Predictions) -> np.ndarray:
        """EM's estimate of the class priors `[K]` behind calibrated predictions."""
        return estimate_priors(self.unbiased(new), self.shares)

    def correction_to(self, priors: np.ndarray) -> Correction:
        """What takes calibrated predictions to other class `priors [K]`, by Bayes' rule."""
        offsets = np.log(np.maximum(priors, SMALLEST_PRIOR) / self.shares)
        return Correction(offsets).after(self.debias)

    def compare(
        self, new: Predictions, class_names: Sequence[str], statistics: np.ndarray | None = None
    ) -> Shift:
        """Tests independent, calibrated predictions, and the image `statistics [n, D]` of some.

        It compares the counts of the predicted classes, each class's mean probability, the
        confidence and the image statistics, with Bonferroni's correction. A shift is `in_inputs` if
        the last two are far from those of a mixture of the classes with the estimated priors. Fewer
        than `FEWEST_INPUTS` are never shifted, and no label is read.
        """
        if not self.can_test(len(new)):
            return Shift(False, False)
        if self.undo:  # Its priors are meant to differ.
            plain = dataclasses.replace(self, undo=None)
            found = plain.compare(self.undo.apply(new), class_names, statistics)
            return found._replace(shifted=found.in_inputs)
        pairs = [(self.confidence, _confidence_features(new)), (self.looks, statistics)]
        tests = [(old, features) for old, features in pairs if old and features is not None]
        counts = np.bincount(new.predicted, minlength=len(new.class_names))
        by_name = dict(zip(new.class_names, counts, strict=True))  # Top labels may lack some.
        counts = np.array([by_name.get(name, 0) for name in class_names])
        p_values = [p_value_of_counts(self.predicted, counts)]
        p_values += [p_value_of_features(old, features) for old, features in tests]
        if self.moments is not None and self.confidence and new.scores is not None:
            p_values.append(p_value_of_means(self.moments, self.size, new.probs))
        if (p_value := bonferroni(p_values)) > LEVEL:
            return Shift(False, False, p_value)
        priors = counts / counts.sum() if new.scores is None else self.priors_of(new)
        in_inputs = any(_p_value_of_mixture(old, x, priors) <= LEVEL / 3 for old, x in tests)
        return Shift(True, in_inputs, p_value)


def bonferroni(p_values: Any) -> float:
    """The p-value of several tests together."""
    return min(len(p_values) * float(np.min(p_values)), 1.0)


def p_value_of_means(old: np.ndarray, size: int, probs: np.ndarray) -> float:
    """The p-value that `probs [N, K]` have the means of `size` examples with moments `old [2, K]`.

    A rare class is seldom predicted, so only its probability shows a change in its prior. A sum of
    probabilities is too skewed for a normal test. It is scaled to have a Poisson count's variance,
    and the two samples' counts get the exact binomial test.
    """
    new, fraction = _moments(probs), len(probs) / (len(probs) + size)
    mean, square = fraction * new + (1 - fraction) * old
    means = np.array([old[0], new[0], mean])
    of_old, of_new, of_both = np.where(mean > 0.5, 1 - means, means).clip(1e-12)  # The rarer side.
    dispersion = np.maximum(square - mean**2, 1e-6 * of_both) / of_both
    before, now = of_old * size / dispersion, of_new * len(probs) / dispersion
    rises = p_value_of_rise(before, now, fraction)
    return bonferroni(np.append(rises, p_value_of_rise(now, before, 1 - fraction)))


def p_value_of_rise(before: Any, now: Any, fraction: float) -> Any:
    """The binomial p-value of so many events `now`, in a sample that is this `fraction` of both."""
    return scipy.special.betainc(np.maximum(now, 1e-12), before + 1, fraction)


def p_value_of_counts(old: np.ndarray, new: np.ndarray) -> float:
    """The p-value that two sets of counts `[K]` have one source: Pearson's χ², by permutation."""
    both = old + new
    shuffled = np.random.default_rng(0).multivariate_hypergeometric(both, new.sum(), _SHUFFLES)
    excess = np.vstack([new, shuffled]) - both * new.sum() / both.sum()
    distances = np.square(excess) @ (1 / np.maximum(both, 1))
    return float(np.mean(distances >= distances[0] - 1e-9))


def p_value_of_features(old: FeatureSummary, features: np.ndarray) -> float:
    """The p-value that `features [N, D]` have the `old` mean: Hotelling's two-sample test.

    It whitens by both samples together, so that a few outliers cannot sway it.
    """
    size, count, gap = old.sizes.sum(), len(features), features.mean(0, dtype=float) - old.mean
    between = size * count / (size + count) * np.outer(gap, gap)
    axes = _whitening(size * old.covariance + count * np.cov(features.T, bias=True) + between)
    explained, rank = np.trace(axes.T @ between @ axes), axes.shape[1]
    if not 0 < rank < size + count - 1:
        return 1.0
    shape = rank / 2, (size + count - rank - 1) / 2
    return float(scipy.special.betaincc(*shape, np.clip(explained, 0, 1)))


def _p_value_of_mixture(old: FeatureSummary, features: np.ndarray, priors: np.ndarray) -> float:
    """A rough p-value that `features [N, D]` come from the `old` classes with new `priors [K]`."""
    noise = np.square(priors) @ (1 / np.maximum(old.sizes, 1)) + 1 / len(features)
    axes = _whitening(noise * (old.covariance + np.cov(features.T)) / 2)
    distance = np.square((features.mean(0) - priors @ old.class_means) @ axes).sum()
    return float(scipy.special.chdtrc(max(axes.shape[1], 1), distance))


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Axes `[D, rank]` along which the variance is 1. Directions that never vary are left out."""
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 1e-12))
    values, axes = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    return axes[:, values > 1e-6] / np.sqrt(values[values > 1e-6]) / deviations[:, None]


def sample_of(predictions: Predictions) -> Predictions:
    """An independent sample of the examples, to summarise or to test."""
    independent = independent_sample(predictions)
    return independent.take(sample_rows(independent))


def sample_rows(predictions: Predictions) -> np.ndarray:
    """One row of each group, in random order: all, unless that makes millions of probabilities."""
    most = max(MOST_INPUTS, _MOST_VALUES // len(predictions.class_names))
    return some_rows(len(predictions), most, predictions.groups)


def _moments(probs: np.ndarray) -> np.ndarray:
    return np.array([probs.mean(0, dtype=float), np.square(probs).mean(0, dtype=float)])


def _confidence_features(predictions: Predictions) -> np.ndarray:
    """`[N, 2]`. The second spreads out the confidences near 1, where a good model has most."""
    doubt = (1 - predictions.confidence.astype(float)).clip(0)
    return np.column_stack([doubt, doubt**0.25])
