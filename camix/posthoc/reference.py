"""What a calibration's examples were like, and the test of whether new inputs are like them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.metrics import sampling
from camix.metrics.predictions import Predictions
from camix.posthoc.shares import SMALLEST_SHARE, estimate_shares
from camix.posthoc.signs import Signs

FEWEST_INPUTS, MOST_INPUTS = 30, 5_000
LEVEL = 0.005  # Of each of the three tests.
_SHUFFLES = 1999


class Shift(NamedTuple):
    """Whether new inputs differ, and whether in more than their classes' shares."""

    shifted: bool
    in_inputs: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Reference:
    """A summary of independent examples, as a calibration predicts them.

    Attributes:
        shares: the mean prediction `[K]`.
        predicted: how often `[K]` each class was predicted.
        confidence: the signs of the predictions' confidence, if they can be compared.
        looks: for a run, the signs of the inputs themselves.
    """

    shares: Any
    predicted: Any
    confidence: Signs | None
    looks: Signs | None = None

    @classmethod
    def of(cls, examples: Predictions, has_labels: bool = True) -> "Reference":
        """Of calibrated `examples`. Without labels, each counts for a class by its probability."""
        classes = np.arange(len(examples.class_names))
        predicted = examples.predicted[:, None] == classes
        probs = predicted if examples.scores is None else examples.probs
        memberships = examples.labels[:, None] == classes if has_labels else probs
        shares = np.maximum(probs.mean(0, dtype=float), SMALLEST_SHARE)
        signs = Signs.of(_doubts(examples), memberships)
        return cls(shares / shares.sum(), predicted.sum(0), signs)

    @classmethod
    def from_fields(cls, shares: list, predicted: list, **parts: Any) -> "Reference":
        """From a calibration file's JSON."""
        signs: Any = {
            name: part and Signs(**{key: np.array(x, float) for key, x in part.items()})
            for name, part in parts.items()
        }
        return cls(np.array(shares), np.array(predicted), **signs)

    def can_test(self, count: int) -> bool:
        """Whether it has examples enough to compare with, and `count` new inputs are enough."""
        return bool(min(count, self.predicted.sum()) >= FEWEST_INPUTS)

    def compare(
        self, new: Predictions, class_names: Sequence[str], looks: np.ndarray | None = None
    ) -> Shift:
        """Tests independent, calibrated predictions, and the `looks [n, D]` of some of the inputs.

        They are shifted if the counts of the predicted classes, the confidence or the looks differ
        from the reference's. Fewer than `FEWEST_INPUTS` never are. No label is read.
        """
        if not self.can_test(len(new)):
            return Shift(False, False)
        pairs = [(self.confidence, _doubts(new)), (self.looks, looks)]
        tests = [(old, signs) for old, signs in pairs if old and signs is not None]
        counts = np.bincount(new.predicted, minlength=len(new.class_names))
        by_name = dict(zip(new.class_names, counts, strict=True))  # Top labels may lack some.
        own = np.array([by_name.get(name, 0) for name in class_names])
        if chance_of_counts(self.predicted, own) > LEVEL:
            differs = any(old.chance_of(signs) <= LEVEL for old, signs in tests)
            return Shift(differs, differs)
        shares = own / own.sum() if new.scores is None else estimate_shares(new.probs, self.shares)
        return Shift(True, any(old.chance_as_mixture(x, shares) <= LEVEL for old, x in tests))


def chance_of_counts(old: np.ndarray, new: np.ndarray) -> float:
    """The p-value that two sets of counts `[K]` have one source: Pearson's χ², by shuffling."""
    both = old + new
    shuffled = np.random.default_rng(0).multivariate_hypergeometric(both, new.sum(), _SHUFFLES)
    excess = np.vstack([new, shuffled]) - both * new.sum() / both.sum()
    distances = np.square(excess) @ (1 / np.maximum(both, 1))
    return float(np.mean(distances >= distances[0] - 1e-9))


def some_rows(count: int, most: int = MOST_INPUTS, groups: np.ndarray | None = None) -> np.ndarray:
    """Up to `most` of so many rows, in a fixed random order, with one of any of the `groups`."""
    return one_of_each(np.random.RandomState(0).permutation(count), groups)[:most]


def one_of_each(rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Of `rows [n]`, the first of each of the `groups [N]`. A group without a name is none."""
    if groups is None:
        return rows
    is_kept = groups[rows].astype(str) == ""
    is_kept[np.unique(groups[rows], return_index=True)[1]] = True
    return rows[is_kept]


def sample_of(predictions: Predictions) -> Predictions:
    """Up to `MOST_INPUTS` independent ones of the examples."""
    independent = sampling.independent_sample(predictions)
    return independent.take(some_rows(len(independent)))


def _doubts(predictions: Predictions) -> np.ndarray:
    """Two signs. The second spreads out the confidences near 1, where a good model has most."""
    doubt = (1 - predictions.confidence.astype(float)).clip(0)
    return np.column_stack([doubt, doubt**0.25])
