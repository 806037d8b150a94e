"""Split conformal prediction: sets of classes that hold the label with a chosen probability."""

import dataclasses
import fractions
import math
from typing import Any, Self

import numpy as np

from camix.errors import InputError
from camix.metrics.predictions import Predictions

SCORES = ("lac", "aps", "raps")
ROUNDING = 1e-6  # A threshold leaves this share of room, so a tie holds in float32 and float64.
_PENALTIES = (0.001, 0.01, 0.1, 0.2, 0.5)
_VALUES_PER_CHUNK = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Sets:
    """The classes whose score is at most a threshold.

    On new examples from the same source as those of `fit`, a set holds the label with probability
    `coverage` or more; with `by_class`, it does so within each class. A set can be empty.

    Attributes:
        score: "lac" is 1 − p (Sadinle et al., 2019). "aps" is the probability of the likelier
            classes and a random share of the class's own (Romano et al., 2020). "raps" adds
            `penalty` for each rank beyond `free_ranks` (Angelopoulos et al., 2021).
        thresholds: one, or one for each class.
    """

    coverage: float
    score: str = "lac"
    by_class: bool = False
    penalty: float = 0.0
    free_ranks: int = 0
    thresholds: Any = ()

    def tune(self, predictions: Predictions) -> Self:
        """For RAPS, the penalty with the smallest sets. Use other examples than those of `fit`."""
        if self.score != "raps":
            return self
        own = np.take_along_axis(predictions.probs, predictions.labels[:, None], 1)
        ranks = (predictions.probs >= own).sum(1)
        free = int(np.quantile(ranks, self.coverage, method="higher"))

        def size(sets: Sets) -> int:
            scores = sets.scores(predictions.probs)
            of_labels = np.take_along_axis(scores, predictions.labels[:, None], 1)
            return int((scores <= np.quantile(of_labels, self.coverage)).sum())

        tried = (dataclasses.replace(self, penalty=x, free_ranks=free) for x in _PENALTIES)
        return min(tried, key=size)

    def fit(self, predictions: Predictions) -> Self:
        """The thresholds from `predictions`, which nothing else may have been fitted to."""
        labels, names = predictions.labels, predictions.class_names
        scores = np.take_along_axis(self.scores(predictions.probs), labels[:, None], 1)[:, 0]
        groups = [scores[labels == k] for k in range(len(names))] if self.by_class else [scores]
        thresholds = np.array([upper_quantile(each, self.coverage) for each in groups])
        if np.isinf(thresholds).any():
            index, needed = int(thresholds.argmax()), fewest_examples(self.coverage)
            whose = (
                f" of each class, and {names[index]} has" if self.by_class else ", and there are"
            )
            raise TooFewExamples(
                f"A coverage of {self.coverage:g} needs {needed:,} examples{whose} "
                f"{len(groups[index]):,}."
            )
        slack = ROUNDING * (1 - thresholds if self.score == "lac" else 1)
        return dataclasses.replace(self, thresholds=thresholds + slack)

    def apply(self, probs: np.ndarray) -> np.ndarray:
        """Whether each class is in each example's set, `[N, K]`."""
        return np.concatenate([self.scores(x) <= self.thresholds for x in _chunks(probs)])

    def scores(self, probs: np.ndarray) -> np.ndarray:
        """How unlike the label each class looks, `[N, K]`, from `probs [N, K]`."""
        if self.score == "lac":
            return 1 - probs.astype(np.float64)
        return np.concatenate([self._adaptive(x.astype(np.float64)) for x in _chunks(probs)])

    def _adaptive(self, probs: np.ndarray) -> np.ndarray:
        order = np.argsort(-probs, kind="stable")
        falling, ranks = np.take_along_axis(probs, order, 1), np.arange(probs.shape[1]) + 1
        ranked = falling.cumsum(1) - (1 - _random_share(probs)) * falling
        scores = np.empty_like(probs)
        np.put_along_axis(
            scores, order, ranked + self.penalty * (ranks - self.free_ranks).clip(0), 1
        )
        return scores


class TooFewExamples(InputError):
    """A guarantee that these examples cannot give. Whoever chose them adds how to get more."""


def upper_quantile(scores: np.ndarray, level: float) -> float:
    """The ⌈(n + 1) · level⌉-th smallest of `scores [n]`, or ∞ if there are not so many.

    A new score from the same source is at most this with probability `level` or more.
    """
    rank = math.ceil((len(scores) + 1) * _exact(level))
    return float(np.partition(scores, rank - 1)[rank - 1]) if rank <= len(scores) else math.inf


def fewest_examples(level: float) -> int:
    """How many scores a finite `upper_quantile` needs."""
    return math.ceil(_exact(level) / (1 - _exact(level)))


def _exact(level: float) -> fractions.Fraction:
    """In floats, 0.9 / (1 − 0.9) is above 9."""
    return fractions.Fraction(level).limit_denominator(10**9)


def _random_share(probs: np.ndarray) -> np.ndarray:
    """From 0 to 1, `[N, 1]`. It is a hash of the row, so an input gets the same set in any file."""
    weights = np.random.RandomState(0).randint(1, 2**20, probs.shape[1])
    return (np.round(probs * 10_000).astype(np.int64) @ weights % 1009 + 0.5)[:, None] / 1009


def _chunks(probs: np.ndarray) -> list[np.ndarray]:
    return np.array_split(probs, math.ceil(probs.size / _VALUES_PER_CHUNK))
