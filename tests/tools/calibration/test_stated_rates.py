"""Intervals and guarantees hold their rates on small, imbalanced, weighted and grouped data."""

import dataclasses
import functools
import warnings

import numpy as np
import pytest
import scipy.special

from camix.metrics import Predictions, intervals
from camix.metrics.metric import binned_error
from camix.tools.calibration import fitting

pytestmark = pytest.mark.slow

TRIALS = 600


@functools.cache
def population(separation, sharpness, rate=0.5):
    """40,000 groups of five, whose examples are nearly alike. `sharpness` 1 is calibrated."""
    generator = np.random.default_rng(0)
    labels = np.int32(generator.random(40_000) < rate).repeat(5)
    noise = 0.95 * generator.normal(size=40_000).repeat(5) + 0.312 * generator.normal(size=200_000)
    odds = separation * (noise + separation * (labels - 0.5)) + scipy.special.logit(rate)
    return Predictions.from_logits(np.stack([0 * odds, sharpness * odds], 1), labels)


def plain(everyone, generator, count):
    return everyone.take(generator.integers(0, len(everyone), count))


def weighted(everyone, generator, count):
    """Negatives are kept one in ten, and weigh 10."""
    drawn = plain(everyone, generator, round(count / (0.1 + 0.9 * everyone.labels.mean())))
    kept = drawn.take(np.flatnonzero((drawn.labels == 1) | (generator.random(len(drawn)) < 0.1)))
    return dataclasses.replace(kept, weights=np.where(kept.labels, 1.0, 10.0))


def grouped(everyone, generator, count):
    """Groups of one to five."""
    sizes = generator.integers(1, 6, count // 3)
    groups = np.arange(len(sizes)).repeat(sizes)
    within = np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]
    rows = 5 * generator.integers(0, len(everyone) // 5, len(sizes))[groups] + within
    return dataclasses.replace(everyone.take(rows), groups=groups)


def rates_of_cover(sample, count, separation, sharpness, rate, trials=TRIALS):
    everyone, generator = population(separation, sharpness, rate), np.random.default_rng(1)
    truths = everyone.right.mean(), everyone.gaps.mean(), binned_error(everyone)

    def covers(drawn):
        accuracy = intervals.share_interval(drawn, drawn.right)
        found = accuracy, intervals.gap_interval(drawn), intervals.ece_interval([drawn])
        return [low <= truth <= high for (_, low, high), truth in zip(found, truths, strict=True)]

    return np.mean([covers(sample(everyone, generator, count)) for _ in range(trials)], axis=0)


INTERVALS = [
    (plain, 40, 3.5, 4, 0.5),  # 96% accurate, and over-confident.
    (plain, 30, 3.5, 1, 0.5),
    (plain, 30, 1.0, 3, 0.5),
    (plain, 30, 2.0, 0.4, 0.5),
    (plain, 200, 2.0, 3, 0.03),
    (weighted, 300, 2.0, 3, 0.06),
    (grouped, 90, 3.5, 4, 0.5),
    (grouped, 900, 1.5, 2, 0.5),
]


@pytest.mark.parametrize("case", INTERVALS)
def test_accuracy_gap_and_ece_are_covered(case):
    assert rates_of_cover(*case).min() >= 0.93


def guarantees(sample, count, rate, trials=TRIALS):
    """For each fit, the coverage of its sets and whether its risk is exceeded."""
    everyone, generator = population(2.5, 2, rate), np.random.default_rng(2)
    judged = everyone.take(np.arange(0, len(everyone), 10))
    for _ in range(trials):
        with warnings.catch_warnings(action="ignore"):
            request = fitting.Request("none", coverage=0.9, risk=0.08 if rate == 0.5 else 0.04)
            fitted = fitting.fit(sample(everyone, generator, count), request)
        accepted = ~fitted.abstention.apply(judged.confidence)
        risk = (accepted & ~judged.right).sum() / max(accepted.sum(), 1)
        covered = fitted.sets.apply(judged.probs)[np.arange(len(judged)), judged.labels]
        yield covered.mean(), risk > request.risk, accepted.mean()


GUARANTEES = [(plain, 120, 0.5), (plain, 600, 0.1), (weighted, 1000, 0.1), (grouped, 1200, 0.5)]


@pytest.mark.parametrize("case", GUARANTEES)
def test_sets_cover_and_the_risk_holds(case):
    coverage, exceeded, accepted = np.transpose([*guarantees(*case, trials=300)])
    assert 0.9 - 3 * coverage.std() / 300**0.5 <= coverage.mean() < 0.925
    assert exceeded.mean() <= 0.1 and accepted.mean() > 0.1
