"""Coverage by simulation, where the true ECE is known."""

import numpy as np
import pytest
import scipy.stats

from camix.metrics import Predictions, intervals


def outcomes_of(confidence, right):
    return Predictions.from_top_labels(np.int32(right), confidence, np.ones(len(right), int))


def simulate(generator, count, excess):
    """Models on shared examples, each over-confident by its `excess` everywhere: its true ECE."""
    chance = 0.3 + 0.55 * generator.beta(4, 1.5, count)
    right = generator.random(count) < chance
    flips = [
        np.where(generator.random(count) < 0.2, generator.random(count) < chance, right)
        for _ in excess
    ]
    return [outcomes_of(chance + each, own) for each, own in zip(excess, flips, strict=True)]


@pytest.mark.slow
def test_intervals_cover_the_true_values_well_above_the_noise_floor():
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        first, second = simulate(generator, 3000, [0.14, 0.09])
        estimates = (
            intervals.ece_interval([first]),
            intervals.ece_difference([first], [second]),
            intervals.gap_interval(first),
        )
        covered.append(
            [
                e.low <= truth <= e.high
                for e, truth in zip(estimates, [0.14, 0.05, 0.14], strict=True)
            ]
        )
    # Three standard errors around 95%.
    assert np.all((np.mean(covered, 0) > 0.912) & (np.mean(covered, 0) < 0.988)), np.mean(
        covered, 0
    )


def test_the_width_is_that_of_a_resampling_bootstrap():
    generator = np.random.default_rng(1)
    (model,) = simulate(generator, 3000, [0.12])
    bins, gaps = intervals.confidence_bin(model.confidence, 15), model.gaps
    resamples = generator.integers(0, 3000, (2000, 3000))
    low, high = np.quantile(
        [np.abs(np.bincount(bins[i], gaps[i])).sum() / 3000 for i in resamples], [0.025, 0.975]
    )
    estimate = intervals.ece_interval([model])
    assert estimate.high - estimate.low == pytest.approx(high - low, rel=0.08)


def test_pairing_removes_the_noise_that_models_share():
    first, second = simulate(np.random.default_rng(2), 3000, [0.14, 0.09])
    paired, alone = intervals.ece_difference([first], [second]), intervals.ece_interval([first])
    assert paired.high - paired.low < alone.high - alone.low
    assert intervals.ece_difference([first], [first]) == pytest.approx((0, 0, 0), abs=1e-7)


def test_the_noise_floor_is_the_ece_of_calibrated_labels():
    generator = np.random.default_rng(3)
    confidence = generator.beta(5, 1, 800)
    bins = intervals.confidence_bin(confidence, 15)
    eces = [
        np.abs(np.bincount(bins, confidence - (generator.random(800) < confidence))).sum() / 800
        for _ in range(2000)
    ]
    expected = np.mean(eces), *np.quantile(eces, [0.025, 0.975])
    assert intervals.noise_floor(outcomes_of(confidence, confidence > 0)) == pytest.approx(
        expected, rel=0.06
    )


def test_a_means_interval_is_scipys():
    values = np.random.default_rng(0).exponential(size=12)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(intervals.mean_interval(values)[1:], expected, rtol=1e-4)


@pytest.mark.parametrize(("right", "count"), [(56, 80), (0, 5), (10, 10), (6200, 10000)])
def test_accuracys_interval_is_wilsons(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert intervals.accuracy_interval(right / count, count)[1:] == pytest.approx(tuple(expected))


def test_variation_between_seeds_widens_an_interval_by_students():
    seeds = np.array([1.0, 2.0, 4.0])
    expected = scipy.stats.ttest_1samp(seeds, 0).confidence_interval()
    certain = intervals.Estimate(*[seeds.mean()] * 3)
    assert intervals.with_seeds(certain, seeds)[1:] == pytest.approx(tuple(expected))
    assert intervals.with_seeds(intervals.Estimate(2, 1, 4), seeds[:1]) == (2, 1, 4)
