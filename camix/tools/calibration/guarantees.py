"""The two finite-sample guarantees: conformal prediction sets, and abstention at a bounded risk.

Each is fitted to a `holdout`, which nothing else may have been fitted to. Any choice that it makes
beforehand comes from other examples, `tuning`, such as the calibrator's.
"""

import dataclasses
import fractions
import math
import zlib
from typing import Any, Self

import numpy as np
import scipy.special

from camix.errors import InputError
from camix.metrics import intervals
from camix.metrics.predictions import Predictions
from camix.posthoc.linear import Platt

SCORES = ("lac", "aps", "raps")
CERTAINTY = 0.9  # The probability with which a risk is bounded: Learn-then-Test's 1 − δ.
ROUNDING = 1e-6  # A threshold's relative slack, so that a tie holds in float32 and in float64.
_PENALTIES = (0.001, 0.01, 0.1, 0.2, 0.5)
_THRESHOLDS_TRIED = 101
_VALUES_PER_CHUNK = 2**20
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class TooFewExamples(InputError):
    """A guarantee that these examples cannot give. The caller adds how to get more."""


@dataclasses.dataclass(frozen=True, eq=False)
class Sets:
    """Split conformal prediction: the classes whose nonconformity score is at most a threshold.

    The threshold is the ⌈(n + 1) · `coverage`⌉-th smallest score of the holdout's n labels. On new
    examples from the same distribution, a set holds the label with probability `coverage` or more;
    with `by_class`, it does so within each class. A set can be empty.

    Attributes:
        score: "lac" is 1 − p (Sadinle et al., 2019, https://arxiv.org/abs/1609.00451). "aps" is
            the probability of the likelier classes and a random part of the class's own (Romano et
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

    def fit(self, holdout: Predictions, tuning: Predictions | None = None) -> Self:
        """Sets the thresholds on `holdout`; and before that, RAPS's penalty on `tuning`."""
        if self.score == "raps" and tuning:
            return self._tuned(tuning).fit(holdout)
        names, parts = holdout.class_names, [holdout]
        if self.by_class:
            parts = [holdout.take(np.flatnonzero(holdout.labels == k)) for k in range(len(names))]
        parts = [*map(independent_sample, parts)]
        needed, sizes = fewest_examples(self.coverage), np.array([*map(len, parts)])
        if (is_short := sizes < needed).any():
            k = is_short.argmax()
            whose = f" of each class, and {names[k]} has" if self.by_class else ", and there are"
            raise TooFewExamples(
                f"A coverage of {self.coverage:g} needs {needed:,} examples{whose} {sizes[k]:,}."
            )
        thresholds = np.array([upper_quantile(self._scored(x)[1], self.coverage) for x in parts])
        slack = ROUNDING * (1 - thresholds if self.score == "lac" else 1)
        return dataclasses.replace(self, thresholds=thresholds + slack)

    def apply(self, probs: np.ndarray, input_hashes: np.ndarray | None = None) -> np.ndarray:
        """Whether each class is in each example's set, `[N, K]`.

        `input_hashes [N]` tell apart the inputs that have equal probabilities.
        """
        draws = np.zeros(len(probs)) if self.score == "lac" else _draws(probs, input_hashes)
        parts = zip(chunks(probs, probs.size), chunks(draws, probs.size), strict=True)
        return np.concatenate([self.scores(*part) <= self.thresholds for part in parts])

    def scores(self, probs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Each class's nonconformity `[N, K]`, from `probs [N, K]` and uniform `draws [N]`."""
        probs = probs.astype(np.float64)
        if self.score == "lac":
            return 1 - probs
        order = np.argsort(-probs, kind="stable")
        falling, ranks = np.take_along_axis(probs, order, 1), np.arange(probs.shape[1]) + 1
        ranked = falling.cumsum(1) - (1 - draws[:, None]) * falling
        ranked += self.penalty * (ranks - self.free_ranks).clip(0)
        scores = np.empty_like(probs)
        np.put_along_axis(scores, order, ranked, 1)
        return scores

    def _scored(self, examples: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """The scores of every class `[N, K]` and of the labels `[N]`, with independent draws."""
        probs, draws = examples.probs, _generator(examples).uniform(size=len(examples))
        parts = map(self.scores, chunks(probs, probs.size), chunks(draws, probs.size))
        scores = np.concatenate([*parts])
        return scores, scores[np.arange(len(examples)), examples.labels]

    def _tuned(self, tuning: Predictions) -> Self:
        """With the penalty that gives the smallest sets."""
        of_labels = np.take_along_axis(tuning.probs, tuning.labels[:, None], 1)
        free = int(np.quantile((tuning.probs >= of_labels).sum(1), self.coverage, method="higher"))

        def size(sets: Sets) -> int:
            scores, of_labels = sets._scored(tuning)
            return int((scores <= np.quantile(of_labels, self.coverage)).sum())

        tried = (dataclasses.replace(self, penalty=x, free_ranks=free) for x in _PENALTIES)
        return min(tried, key=size)


@dataclasses.dataclass(frozen=True)
class Abstention:
    """Accepts a prediction whose confidence is at least `threshold`; with None, accepts none.

    With probability 0.9 over the holdout, the error rate among accepted predictions from the same
    distribution is at most `risk`. A threshold that accepts n examples with e errors passes if
    P(Binomial(n, `risk`) ≤ e) ≤ 0.1 (Learn-then-Test; Angelopoulos et al., 2021,
    https://arxiv.org/abs/2110.01052).
    """

    risk: float
    threshold: float | None = None

    def fit(self, holdout: Predictions, tuning: Predictions) -> Self:
        """Fixed-sequence testing: from strict to loose, keeps the last threshold before a failure.

        The thresholds must not depend on `holdout`, so they come from `tuning`. They begin at the
        one that is likeliest to pass: a stricter one accepts too few examples to prove anything.
        """
        holdout, tuning = map(independent_sample, (holdout, tuning))
        if len(holdout) < (needed := fewest_for_risk(self.risk)):
            raise TooFewExamples(
                f"A risk of {self.risk:g} needs {needed:,} examples even if all are right, and "
                f"there are {len(holdout):,}."
            )
        quantiles = np.linspace(1, 0, _THRESHOLDS_TRIED)
        levels = np.unique(np.quantile(tuning.confidence, quantiles, method="lower"))
        thresholds = np.append(levels[::-1].astype(np.float64) * (1 - ROUNDING), 0)
        outcomes = right_or_wrong(tuning)  # Smoothed, or the start would follow its lucky streaks.
        chance_of_error = Platt().fit(outcomes).apply(outcomes).probs[:, 0].astype(np.float64)
        tally = _tally(tuning, chance_of_error, thresholds)
        accepted, errors = np.multiply(tally, len(holdout) / len(tuning))  # As expected on holdout.
        margins = (self.risk * accepted - errors) / np.sqrt(np.maximum(accepted, 1))
        start = np.where(accepted >= needed, margins, -np.inf).argmax()
        thresholds = thresholds[start if accepted.max() >= needed else -1 :]
        holds = risk_bound(*_tally(holdout, ~holdout.right, thresholds)) <= self.risk
        passed = thresholds[np.logical_and.accumulate(holds)]
        return dataclasses.replace(self, threshold=float(passed[-1]) if len(passed) else None)

    def apply(self, confidence: np.ndarray) -> np.ndarray:
        """Whether to abstain `[N]`, for each `confidence [N]`."""
        threshold = math.inf if self.threshold is None else self.threshold
        return confidence.astype(np.float64) < threshold


def upper_quantile(scores: np.ndarray, level: float) -> float:
    """The ⌈(n + 1) · level⌉-th smallest of `scores [n]`, or ∞ if there are not so many.

    A new score from the same distribution is at most this with probability `level` or more.
    """
    rank = math.ceil((len(scores) + 1) * _exact(level))
    return float(np.partition(scores, rank - 1)[rank - 1]) if rank <= len(scores) else math.inf


def fewest_examples(level: float) -> int:
    """How many scores a finite `upper_quantile` needs."""
    return math.ceil(_exact(level) / (1 - _exact(level)))


def risk_bound(accepted: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The upper Clopper-Pearson bound, at `CERTAINTY`, on the rate of `errors` in `accepted`."""
    right = np.maximum(accepted - errors, 1)
    return np.where(accepted > errors, scipy.special.betaincinv(errors + 1, right, CERTAINTY), 1)


def fewest_for_risk(risk: float) -> int:
    """How many accepted examples, all of them right, prove a `risk`."""
    return math.ceil(math.log(1 - CERTAINTY) / math.log1p(-risk))


def independent_sample(predictions: Predictions) -> Predictions:
    """Some of the examples, as independent draws from the population that the weights describe.

    A unit is kept with a chance in proportion to its weight, which is rejection sampling (Zadrozny
    et al., 2003), and gives one of its rows, drawn by weight. A guarantee that is exact for
    independent examples is then exact for these.
    """
    if intervals.is_plain(predictions) or not len(predictions):
        return predictions
    unit, generator = intervals.units(predictions), _generator(predictions)
    mass, weights = predictions.totals(unit), predictions.totals(np.arange(len(unit)))
    race = np.argsort(generator.exponential(size=len(unit)) / weights)
    winners = race[np.unique(unit[race], return_index=True)[1]]
    kept = predictions.take(np.sort(winners[generator.uniform(size=len(mass)) < mass / mass.max()]))
    return Predictions(kept.labels, kept.class_names, kept.scores, kept.are_logits, kept.top)


def _generator(predictions: Predictions) -> np.random.RandomState:
    """Seeded by the examples. One fixed seed would give every user the same luck, good or bad."""
    contents = np.append(predictions.labels, np.round(100 * predictions.confidence))
    return np.random.RandomState(zlib.crc32(contents.astype(np.int64).tobytes()))


def right_or_wrong(predictions: Predictions) -> Predictions:
    """Top labels as two classes, of which the second is that the prediction is right."""
    probs = np.stack([1 - predictions.confidence, predictions.confidence], -1)
    outcomes = Predictions.from_probs(probs, predictions.right.astype(np.int32), ("wrong", "right"))
    return outcomes.sampled_as(predictions)


def chunks(rows: np.ndarray, values: int) -> list[np.ndarray]:
    """`rows` in parts that bound the memory, if all of them together stand for so many `values`."""
    return np.array_split(rows, math.ceil(values / _VALUES_PER_CHUNK))


def _exact(level: float) -> fractions.Fraction:
    """In floats, 0.9 / (1 − 0.9) is above 9."""
    return fractions.Fraction(level).limit_denominator(10**9)


def _draws(probs: np.ndarray, input_hashes: np.ndarray | None) -> np.ndarray:
    """Uniform numbers `[N]` that come from a hash, so that an input gets the same set in any file.

    Equal rows must not share a draw, or a class would always be left out of their sets, or never.
    So the hash is of the input, where that is known. Otherwise it is of the row, and each repeat
    moves on by the golden ratio. Round probabilities such as 1 or 0.8 recur from file to file too,
    so the first such row, which may be all there is, gets the largest set.
    """
    if input_hashes is not None:
        return input_hashes / 2.0**64
    weights = np.random.RandomState(0).randint(1, 2**20, probs.shape[1])
    rounded = (np.round(np.float64(10_000) * x).astype(np.int64) for x in chunks(probs, probs.size))
    parts = [(x @ weights, (x % 100 == 0).all(1) | (x.max(1) >= 9_990)) for x in rounded]
    hashes, is_round = map(np.concatenate, zip(*parts, strict=True))
    draws = (hashes % 1009 + 0.5) / 1009
    order, repeats = hashes.argsort(kind="stable"), np.empty(len(hashes))
    repeats[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return np.where(is_round & (repeats == 0), 0, (draws + repeats * _GOLDEN_RATIO) % 1)


def _tally(
    predictions: Predictions, errors: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, how many predictions reach it, and the sum of their `errors [N]`."""
    falling = -predictions.confidence.astype(np.float64)
    order = falling.argsort()
    accepted = np.searchsorted(falling[order], -thresholds, "right")
    return accepted, np.append(0, errors[order].cumsum())[accepted]
