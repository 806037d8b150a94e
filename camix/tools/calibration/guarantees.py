"""Split conformal prediction: sets of classes that hold the label with a chosen probability.

A confidence below which to abstain, by Learn-then-Test (Angelopoulos et al., 2021).
"""

import dataclasses
import fractions
import math
from typing import Any, Self

import numpy as np
import scipy.special

from camix.errors import InputError
from camix.metrics import intervals
from camix.metrics.predictions import Predictions
from camix.posthoc.calibrator import right_or_wrong
from camix.posthoc.linear import Platt

SCORES = ("lac", "aps", "raps")
ROUNDING = 1e-6  # A threshold leaves this share of room, so a tie holds in float32 and float64.
_PENALTIES = (0.001, 0.01, 0.1, 0.2, 0.5)
_VALUES_PER_CHUNK = 2**20
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Sets:
    """The classes whose score is at most a threshold.

    The threshold is the ⌈(n + 1) · `coverage`⌉-th smallest score of the n labels given to `fit`. On
    new examples from the same source, a set holds the label with probability `coverage` or more;
    with `by_class`, it does so within each class. A set can be empty.

    Attributes:
        score: "lac" is 1 − p (Sadinle et al., 2019, https://arxiv.org/abs/1609.00451). "aps" is
            the probability of the likelier classes and a random share of the class's own (Romano et
            al., 2020, https://arxiv.org/abs/2006.02544). "raps" adds `penalty` for each rank
            beyond `free_ranks` (Angelopoulos et al., 2021, https://arxiv.org/abs/2009.14193).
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
            scores = sets.scores(predictions.probs, _fresh_draws(predictions))
            of_labels = np.take_along_axis(scores, predictions.labels[:, None], 1)
            return int((scores <= np.quantile(of_labels, self.coverage)).sum())

        tried = (dataclasses.replace(self, penalty=x, free_ranks=free) for x in _PENALTIES)
        return min(tried, key=size)

    def fit(self, predictions: Predictions) -> Self:
        """The thresholds from `predictions`, which nothing else may have been fitted to."""
        names, parts = predictions.class_names, [predictions]
        if self.by_class:
            places = (np.flatnonzero(predictions.labels == k) for k in range(len(names)))
            parts = [*map(predictions.take, places)]
        groups = [self._of_labels(intervals.independent_sample(each)) for each in parts]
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

    def apply(self, probs: np.ndarray, marks: np.ndarray | None = None) -> np.ndarray:
        """Whether each class is in each example's set, `[N, K]`.

        `marks [N]` are digests of the inputs, which tell apart those with equal probabilities.
        """
        draws = np.zeros(len(probs)) if self.score == "lac" else _draws(probs, marks)
        chunks = zip(_chunks(probs, probs.size), _chunks(draws, probs.size), strict=True)
        return np.concatenate([self.scores(*chunk) <= self.thresholds for chunk in chunks])

    def scores(self, probs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """How unlike the label each class looks, `[N, K]`, from `probs` and uniform `draws [N]`."""
        if self.score == "lac":
            return 1 - probs.astype(np.float64)
        chunks = zip(_chunks(probs, probs.size), _chunks(draws, probs.size), strict=True)
        return np.concatenate([self._adaptive(x.astype(np.float64), u) for x, u in chunks])

    def _of_labels(self, predictions: Predictions) -> np.ndarray:
        if not len(predictions):
            return np.empty(0)
        scores = self.scores(predictions.probs, _fresh_draws(predictions))
        return np.take_along_axis(scores, predictions.labels[:, None], 1)[:, 0]

    def _adaptive(self, probs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        order = np.argsort(-probs, kind="stable")
        falling, ranks = np.take_along_axis(probs, order, 1), np.arange(probs.shape[1]) + 1
        ranked = falling.cumsum(1) - (1 - draws[:, None]) * falling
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


def _fresh_draws(predictions: Predictions) -> np.ndarray:
    return intervals.generator_of(predictions).uniform(size=len(predictions))


def _draws(probs: np.ndarray, marks: np.ndarray | None) -> np.ndarray:
    """From 0 to 1, `[N]`, by a hash, so that an input gets the same set in any file.

    Equal rows must not share a draw, or a class would always be left out of its set, or never. So
    the hash is of the input, where its mark is known. Otherwise it is of the row, and each repeat
    moves on by the golden ratio. Round probabilities such as 1 or 0.8 recur from file to file too,
    so the first such row, which may be all there is, gets the largest set.
    """
    if marks is not None:
        return marks / 2.0**64
    weights = np.random.RandomState(0).randint(1, 2**20, probs.shape[1])
    rounded = (
        np.round(np.float64(10_000) * x).astype(np.int64) for x in _chunks(probs, probs.size)
    )
    parts = [(x @ weights, (x % 100 == 0).all(1) | (x.max(1) >= 9_990)) for x in rounded]
    hashes, is_round = map(np.concatenate, zip(*parts, strict=True))
    draws = (hashes % 1009 + 0.5) / 1009
    order, repeats = hashes.argsort(kind="stable"), np.empty(len(hashes))
    repeats[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return np.where(is_round & (repeats == 0), 0, (draws + repeats * _GOLDEN_RATIO) % 1)


def _chunks(rows: np.ndarray, values: int) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(values / _VALUES_PER_CHUNK))


CERTAINTY = 0.9
_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Abstention:
    """Accepts a prediction whose confidence is at least `threshold`; with None, accepts none.

    With probability 0.9 over the examples of `fit`, the error rate among accepted predictions from
    the same source is at most `risk`. A threshold that accepts n examples with e errors passes if
    P(Binomial(n, `risk`) ≤ e) ≤ 0.1 (Learn-then-Test; Angelopoulos et al., 2021,
    https://arxiv.org/abs/2110.01052).
    """

    risk: float
    threshold: float | None = None

    def fit(self, guide: Predictions, fresh: Predictions) -> Self:
        """Tests thresholds on `fresh` from strict to loose, and keeps the last before a failure.

        The thresholds must not depend on `fresh`, so they come from `guide`. They begin at the one
        that is likeliest to pass: a stricter one accepts too few examples to prove anything.
        """
        guide, fresh = map(intervals.independent_sample, (guide, fresh))
        if len(fresh) < (needed := fewest_for_risk(self.risk)):
            raise TooFewExamples(
                f"A risk of {self.risk:g} needs {needed:,} examples even if all are right, and "
                f"there are {len(fresh):,}."
            )
        levels = np.quantile(guide.confidence, np.linspace(1, 0, _STEPS + 1), method="lower")
        thresholds = np.append(np.unique(levels)[::-1].astype(np.float64) * (1 - ROUNDING), 0)
        outcomes = right_or_wrong(guide)  # Smoothed, or the start would follow its lucky streaks.
        likely = Platt().fit(outcomes).apply(outcomes).probs[:, 0].astype(np.float64)
        expected = np.multiply(_tally(guide, likely, thresholds), len(fresh) / len(guide))
        spare = self.risk * expected[0] - expected[1]
        margins = spare / np.sqrt(np.maximum(expected[0], 1))
        thresholds = thresholds[np.where(expected[0] >= needed, margins, -np.inf).argmax() :]
        if expected[0].max() < needed:
            thresholds = thresholds[-1:]
        holds = risk_bound(*_tally(fresh, ~fresh.right, thresholds)) <= self.risk
        passed = thresholds[np.logical_and.accumulate(holds)]
        return dataclasses.replace(self, threshold=float(passed[-1]) if len(passed) else None)

    def apply(self, confidence: np.ndarray) -> np.ndarray:
        """Whether to abstain `[N]`, for each `confidence [N]`."""
        return confidence.astype(np.float64) < (
            math.inf if self.threshold is None else self.threshold
        )


def risk_bound(accepted: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The error rate at which so few `errors` among `accepted` have a chance of 1 − `CERTAINTY`."""
    right = np.maximum(accepted - errors, 1)
    return np.where(accepted > errors, scipy.special.betaincinv(errors + 1, right, CERTAINTY), 1)


def fewest_for_risk(risk: float) -> int:
    """How many accepted examples, all of them right, prove a `risk`."""
    return math.ceil(math.log(1 - CERTAINTY) / math.log1p(-risk))


def _tally(
    predictions: Predictions, errors: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, how many predictions reach it, and the sum of their `errors [N]`."""
    falling = -predictions.confidence.astype(np.float64)
    order = falling.argsort()
    accepted = np.searchsorted(falling[order], -thresholds, "right")
    return accepted, np.append(0, errors[order].cumsum())[accepted]


def ood_threshold(distances: np.ndarray, false_alarms: float) -> float:
    """What a familiar input exceeds with at most this probability, by validation's `distances`."""
    if len(distances) < (needed := fewest_examples(1 - false_alarms)):
        raise InputError(
            f"False alarms of {false_alarms:g} need {needed:,} validation examples, and the "
            f"run has {len(distances):,}. Allow more, or raise data.validation."
        )
    return upper_quantile(distances, 1 - false_alarms)
