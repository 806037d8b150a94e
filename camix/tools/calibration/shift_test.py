"""What a calibration's examples were like, and the test of whether new inputs are like them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from camix.data.image_statistics import FeatureSummary
from camix.data.splits import MOST_INPUTS, some_rows
from camix.metrics import intervals
from camix.metrics.predictions import Predictions
from camix.tools.calibration.label_shift import (
    SMALLEST_SHARE,
    Correction,
    estimate_shares,
    is_biased,
)

FEWEST_INPUTS = 30
LEVEL = 0.015  # Of all the tests of the inputs together.
_SHUFFLES = 1999
_MOST_VALUES = 2**21


class Shift(NamedTuple):
    """Whether new inputs differ; whether in more than their classes' shares; and the p-value."""

    shifted: bool
    in_inputs: bool
    p_value: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A summary of independent examples, as a calibration predicts them.

    The last four are None in a file of format 2.

    Attributes:
        shares: the class priors `[K]`, as the mean prediction after any `debias`.
        predicted: how often `[K]` each class was predicted.
        confidence: the signs of the predictions' confidence, if they can be compared.
        looks: for a run, the signs of the inputs themselves.
        moments: the mean and the mean square `[2, K]` of each class's probability.
        accuracy: the share of the examples that were predicted rightly, if they had labels.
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
        shares = np.maximum(probs.mean(0, dtype=float), SMALLEST_SHARE)
        signs = FeatureSummary.of(_doubts(examples), memberships)
        accuracy = float(examples.right.mean()) if has_labels else None
        return cls(shares / shares.sum(), predicted.sum(0), signs, None, moments, accuracy, debias)

    @classmethod
    def from_fields(cls, **fields: Any) -> "Reference":
        """From a calibration file's JSON."""

        def value_of(name: str, x: Any) -> Any:
            if not isinstance(x, dict):
                return np.array(x) if isinstance(x, list) else x
            if name in ("debias", "undo"):
                return Correction(**x)
            return FeatureSummary(**{key: np.array(part, float) for key, part in x.items()})

        return cls(**{name: value_of(name, x) for name, x in fields.items()})

    @property
    def size(self) -> int:
        """How many examples it is of."""
        return int(self.predicted.sum())

    def can_test(self, count: int) -> bool:
        """Whether it has examples enough to compare with, and `count` new inputs are enough."""
        return min(count, self.size) >= FEWEST_INPUTS

    def unbiased(self, new: Predictions) -> np.ndarray:
        """The probabilities `[N, K]` of calibrated predictions, for the priors `shares`."""
        return (self.debias.apply(new) if self.debias else new).probs

    def correction_to(self, shares: np.ndarray) -> Correction:
        """What takes calibrated predictions to other class priors `[K]`, by Bayes' rule."""
        correction = Correction.between(self.shares, shares)
        return self.debias.then(correction) if self.debias else correction

    def compare(
        self, new: Predictions, class_names: Sequence[str], looks: np.ndarray | None = None
    ) -> Shift:
        """Tests independent, calibrated predictions, and the `looks [n, D]` of some of the inputs.

        It compares the counts of the predicted classes, each class's mean probability, the
        confidence and the looks, with Bonferroni's correction. A shift is `in_inputs` if the last
        two are far from what the classes would give in the estimated shares. Fewer than
        `FEWEST_INPUTS` are never shifted, and no label is read.
        """
        if not self.can_test(len(new)):
            return Shift(False, False)
        if self.undo:  # Its priors are meant to differ.
            plain = dataclasses.replace(self, undo=None)
            found = plain.compare(self.undo.apply(new), class_names, looks)
            return found._replace(shifted=found.in_inputs)
        pairs = [(self.confidence, _doubts(new)), (self.looks, looks)]
        tests = [(old, signs) for old, signs in pairs if old and signs is not None]
        counts = np.bincount(new.predicted, minlength=len(new.class_names))
        by_name = dict(zip(new.class_names, counts, strict=True))  # Top labels may lack some.
        own = np.array([by_name.get(name, 0) for name in class_names])
        chances = [chance_of_counts(self.predicted, own), *(old.chance_of(x) for old, x in tests)]
        if self.moments is not None and self.confidence and new.scores is not None:
            chances.append(chance_of_means(self.moments, self.size, new.probs))
        if (p_value := combined(chances)) > LEVEL:
            return Shift(False, False, p_value)
        shares = own / own.sum()
        if new.scores is not None:
            shares = estimate_shares(self.unbiased(new), self.shares)
        unexplained = (old.chance_as_mixture(x, shares) for old, x in tests)
        return Shift(True, any(chance <= LEVEL / 3 for chance in unexplained), p_value)


def combined(chances: Any) -> float:
    """The p-value of several tests together, by Bonferroni's correction."""
    return min(len(chances) * float(np.min(chances)), 1.0)


def chance_of_means(old: np.ndarray, size: int, probs: np.ndarray) -> float:
    """The p-value that `probs [N, K]` have the means of `size` examples with moments `old [2, K]`.

    A rare class is seldom predicted, so only its probability shows a change in its share. A sum of
    probabilities is too skewed for a normal test. It is scaled to have a Poisson count's variance,
    and the two samples' counts get the exact binomial test.
    """
    new, share = _moments(probs), len(probs) / (len(probs) + size)
    mean, square = share * new + (1 - share) * old
    means = np.array([old[0], new[0], mean])
    of_old, of_new, of_both = np.where(mean > 0.5, 1 - means, means).clip(1e-12)  # The rarer side.
    dispersion = np.maximum(square - mean**2, 1e-6 * of_both) / of_both
    before, now = of_old * size / dispersion, of_new * len(probs) / dispersion
    rises, falls = chance_of_rise(before, now, share), chance_of_rise(now, before, 1 - share)
    return combined(np.append(rises, falls))


def chance_of_rise(before: Any, now: Any, share: float) -> Any:
    """The p-value of so many events `now`, if each was to fall now with the chance `share`."""
    return scipy.special.betainc(np.maximum(now, 1e-12), before + 1, share)


def chance_of_counts(old: np.ndarray, new: np.ndarray) -> float:
    """The p-value that two sets of counts `[K]` have one source: Pearson's χ², by shuffling."""
    both = old + new
    shuffled = np.random.default_rng(0).multivariate_hypergeometric(both, new.sum(), _SHUFFLES)
    excess = np.vstack([new, shuffled]) - both * new.sum() / both.sum()
    distances = np.square(excess) @ (1 / np.maximum(both, 1))
    return float(np.mean(distances >= distances[0] - 1e-9))


def sample_of(predictions: Predictions) -> Predictions:
    """Independent ones of the examples: all, unless that makes millions of probabilities."""
    independent = intervals.independent_sample(predictions)
    return independent.take(some_rows(len(independent), most_rows(predictions.class_names)))


def most_rows(class_names: Sequence[str]) -> int:
    """How many predictions are summarised where that is not the main work."""
    return max(MOST_INPUTS, _MOST_VALUES // len(class_names))


def _moments(probs: np.ndarray) -> np.ndarray:
    return np.array([probs.mean(0, dtype=float), np.square(probs).mean(0, dtype=float)])


def _doubts(predictions: Predictions) -> np.ndarray:
    """Two signs. The second spreads out the confidences near 1, where a good model has most."""
    doubt = (1 - predictions.confidence.astype(float)).clip(0)
    return np.column_stack([doubt, doubt**0.25])
