"""Prediction sets and abstention keep their promises, over 1,000 seeded splits."""

import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import simulated

from camix.metrics import Predictions
from camix.tools.calibration import fitting, guarantees
from camix.tools.calibration.guarantees import Sets
from camix.tools.files.prediction_files import read_predictions

SPLITS = 1000


def population(digits, count=3000):
    """With one digit, most probabilities are ties and many labels have exactly 0."""
    logits, labels = simulated(count, sharpness=3)
    probs = scipy.special.softmax(logits, 1).round(digits)
    return Predictions.from_probs(probs / probs.sum(1, keepdims=True), labels)


def fits(everyone, size, **request):
    generator = np.random.default_rng(0)
    for _ in range(SPLITS):
        sample = everyone.take(generator.integers(0, len(everyone), size))
        with warnings.catch_warnings(action="ignore"):
            yield fitting.fit(sample, fitting.Request(**{"method": "none"} | request))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "digits", "score", "method"),
    [
        (20, 9, "lac", "none"),
        (20, 1, "lac", "isotonic"),
        (20, 1, "aps", "none"),
        (21, 9, "raps", "none"),
        (200, 9, "aps", "none"),
    ],
)
def test_sets_cover(size, digits, score, method):
    everyone = population(digits, 1000)
    covered = [
        each.sets.apply(each.calibrated(everyone).probs)[range(1000), everyone.labels].mean()
        for each in fits(everyone, size, coverage=0.9, sets=score, method=method)
    ]
    noise = 3 * np.std(covered) / SPLITS**0.5
    assert np.mean(covered) >= 0.9 - noise
    if digits > 1:  # Without ties it also wastes no more than one rank.
        assert np.mean(covered) <= 0.9 + 1 / (size // 2 + 1) + noise


@pytest.mark.slow
def test_sets_by_class_cover_each_class():
    logits, labels = simulated(1000, bias=6)
    everyone = Predictions.from_logits(logits, labels)

    def worst(**request):
        fitted = fits(everyone, 400, coverage=0.8, **request)
        held = np.mean([x.sets.apply(everyone.probs)[range(1000), labels] for x in fitted], 0)
        return (np.bincount(labels, held) / np.bincount(labels)).min()

    assert worst() < 0.78 < 0.8 <= worst(by_class=True)


@pytest.mark.slow
@pytest.mark.parametrize(("digits", "risk"), [(9, 0.15), (1, 0.25), (9, 0.05)])
def test_risk_is_exceeded_at_most_one_time_in_ten(digits, risk):
    everyone = population(digits)
    accepted = [~x.abstention.apply(everyone.confidence) for x in fits(everyone, 500, risk=risk)]
    exceeded = sum(x.any() and 1 - everyone.right[x].mean() > risk for x in accepted)
    assert exceeded <= scipy.stats.binom.ppf(0.999, SPLITS, 0.1)
    assert risk < 0.1 or np.mean(accepted) > 0.2  # Accepting nothing would be a hollow success.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["none", "isotonic"])
@pytest.mark.parametrize("coverage", [0.8, 0.85, 0.9])
def test_ties_are_decided_alike_in_either_precision(method, coverage):
    everyone = population(digits=1)
    both = np.float32(everyone.probs), everyone.probs
    for probs in both:
        fitted = fitting.calibrate(
            probs, everyone.labels, method=method, coverage=coverage, risk=0.3
        )
        single, double = map(fitted.apply, both)
        assert (single.sets == double.sets).all() and (single.abstain == double.abstain).all()


def test_the_bound_and_the_fewest_examples_on_known_values():
    accepted, errors = np.array([45, 200, 3]), np.array([0, 7, 3])
    bound = guarantees.risk_bound(accepted, errors)
    assert np.allclose(scipy.stats.binom.cdf(errors, accepted, bound), [0.1, 0.1, 1])
    assert (guarantees.fewest_for_risk(0.05), guarantees.fewest_examples(0.9)) == (45, 9)
    quantiles = [guarantees.upper_quantile(np.arange(1.0, n + 1), 0.9) for n in (8, 9, 19, 20)]
    assert quantiles == [np.inf, 9, 18, 19]


def test_adaptive_scores_lie_between_the_likelier_mass_and_that_with_their_own():
    probs = np.random.default_rng(0).dirichlet(np.ones(5), 4000)
    likelier = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(-1)
    draws = guarantees._draws(probs, None)
    share = (Sets(0.9, "aps").scores(probs, draws) - likelier) / probs
    assert np.allclose(share, share[:, :1]) and scipy.stats.kstest(share[:, 0], "uniform")[1] > 0.01
    raps = Sets(0.9, "raps", penalty=0.1, free_ranks=2)
    extra = raps.scores(probs, draws) - likelier - share * probs
    assert np.allclose(extra, 0.1 * (scipy.stats.rankdata(-probs, axis=1) - 2).clip(0))


def check_against_mapie(found):
    classification = pytest.importorskip("mapie.classification")
    from sklearn.dummy import DummyClassifier

    class Given(DummyClassifier):
        def predict_proba(self, x):
            return x

    classes = np.arange(len(found.class_names))
    # (n + 1) · 0.9 is whole, where MAPIE's quantile is the textbook's rank or the next.
    seen, unseen = found.take(np.arange(999)), np.float64(found.probs[999:])
    model = Given().fit(np.eye(len(classes)), classes)
    theirs = classification.SplitConformalClassifier(model, 0.9, "lac", prefit=True)
    sets = theirs.conformalize(np.float64(seen.probs), seen.labels).predict_set(unseen)[1][..., 0]
    ours = Sets(0.9).fit(seen)
    scores = np.sort(1 - np.float64(seen.probs[range(999), seen.labels]))
    differs = ours.apply(unseen) != sets
    assert ours.thresholds == pytest.approx(scores[899], abs=1e-6) and differs.mean() < 0.005
    assert (np.abs(1 - unseen[differs] - scores[899]) <= scores[900] - scores[899] + 1e-6).all()


@pytest.mark.slow
def test_sets_are_mapies():
    check_against_mapie(population(digits=12))


@pytest.mark.slow
def test_sets_are_mapies_on_real_predictions(real_data):
    check_against_mapie(read_predictions(real_data / "vgg16_cifar10.npz")[0])
