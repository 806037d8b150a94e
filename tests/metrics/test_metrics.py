"""Metrics, against NumPy and on literal numbers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import sklearn.metrics
from helpers import numpy_ece, random_predictions
from sklearn.metrics import log_loss

import camix
from camix import metrics
from camix.metrics import Evaluator, Predictions
from camix.metrics.metric import measure


def two_classes(confidence, right):
    confidence = np.asarray(confidence, np.float32)
    return np.stack([confidence, 1 - confidence], -1), 1 - np.asarray(right, np.int32)


@pytest.mark.parametrize("wrap", [lambda f, **_: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("confidence", "right", "num_bins", "expected"),
    [
        ([0.95, 1.0], [1, 0], 15, 0.475),
        ([0.75, 0.875], [1, 0], 4, 0.5625),
        ([0.9, 0.9, 0.9, 0.6], [1, 1, 1, 0], 15, 0.225),
        ([1.0, 1.0], [1, 1], 15, 0.0),
        ([0.8, 0.2], [0, 0], 15, 0.3),
        ([0.6, 0.65], [1, 0], 15, 0.525),  # 0.6 is an edge, and float32 rounds it upward.
    ],
)
def test_ece_of_small_cases(wrap, confidence, right, num_bins, expected):
    ece = wrap(camix.ece, static_argnums=2)
    assert ece(*two_classes(confidence, right), num_bins) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_does_not_lose_counts(dtype):
    probs, labels = two_classes([0.75] * 10_000, [0, 1] * 5_000)
    result = Evaluator.empty(2).update(jnp.asarray(probs, dtype), labels).compute()
    assert result["n"] == 10_000
    assert result["ece"] == pytest.approx(0.25, abs=1e-7)
    assert camix.ece(jnp.asarray(probs, dtype), labels) == pytest.approx(0.25, abs=1e-7)


@pytest.mark.slow
def test_more_examples_than_float32_can_count():
    generator = np.random.default_rng(0)
    size, batches = 2**18 + 1, 65
    probs, labels = two_classes(
        generator.choice([0.91, 0.97, 0.7], size), generator.random(size) < 0.8
    )
    update, evaluator = jax.jit(Evaluator.update), Evaluator.empty(2)
    for _ in range(batches):
        evaluator = update(evaluator, probs, labels)
    assert int(evaluator.compute()["n"]) == size * batches > 2**24
    assert evaluator.compute()["ece"] == pytest.approx(numpy_ece(probs, labels), abs=1e-6)
    assert jax.tree.map(np.shape, evaluator) == jax.tree.map(np.shape, Evaluator.empty(2))
    assert camix.ece(probs, labels) == pytest.approx(numpy_ece(probs, labels), abs=1e-6)


def test_logits_are_never_guessed_from_their_range():
    result = Evaluator.empty(2).update_from_logits(np.array([[0.2, 0.8]]), np.array([1])).compute()
    assert result["bin_confidence"].max() == pytest.approx(0.6457, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_every_metric_matches_numpy(seed):
    probs, labels = random_predictions(seed)
    result = jax.jit(lambda p, y: Evaluator.empty(7).update(p, y).compute())(probs, labels)
    gaps = probs.max(-1) - (probs.argmax(-1) == labels)
    expected = {
        "accuracy": np.mean(probs.argmax(-1) == labels),
        "nll": -np.log(np.maximum(probs[np.arange(500), labels], 1e-12)).mean(),
        "brier": np.square(probs - np.eye(7)[labels]).sum(-1).mean(),
        "ece": numpy_ece(probs, labels),
        "confidence_gap": gaps.mean(),
        "class_gap": [gaps[labels == k].mean() for k in range(7)],
        "bin_count": np.histogram(probs.max(-1), 15, (0, 1))[0],
    }
    for name, value in expected.items():
        np.testing.assert_allclose(result[name], value, atol=2e-6, err_msg=name)


def test_members_under_vmap_and_examples_under_pmap():
    probs, labels = map(np.stack, zip(*map(random_predictions, range(4)), strict=True))
    each = jax.jit(jax.vmap(lambda p, y: Evaluator.empty(7).update(p, y).compute()["ece"]))
    np.testing.assert_allclose(each(probs, labels), list(map(numpy_ece, probs, labels)), atol=1e-6)

    mask = np.arange(2000).reshape(4, 500) < 1777
    probs[~mask] = np.nan
    whole = jax.pmap(
        lambda *batch: Evaluator.empty(7).update(*batch).all_reduce("d").compute(), "d"
    )
    result = jax.device_get(whole(probs, labels, mask))
    assert result["n"][0] == 1777
    assert result["ece"][0] == pytest.approx(numpy_ece(probs[mask], labels[mask]), abs=1e-6)
    assert np.isfinite(result["nll"][0])


@pytest.mark.parametrize(
    ("probs", "labels"),
    [
        ([[2.0, 0.5]], [0]),
        ([[np.nan, 1.0]], [0]),
        ([[0.5, 0.5]], [2]),
        ([[0.5, 0.5]], [0, 1]),
        ([0.5], [0]),
    ],
)
def test_ece_refuses_what_is_not_probabilities(probs, labels):
    with pytest.raises(camix.InputError):
        camix.ece(probs, labels)


def test_ece_of_logits_is_nan_under_jit():
    assert np.isnan(jax.jit(camix.ece)(np.array([[2.0, 0.5]]), np.array([0])))


def test_temperature_matches_scipy_and_stays_bounded():
    probs, labels = random_predictions(0)
    logits = np.log(probs + 1e-4)

    def nll(temperature):
        return log_loss(labels, scipy.special.softmax(logits.astype(float) / temperature, -1))

    best = scipy.optimize.minimize_scalar(nll, bounds=(0.5, 10)).x
    assert metrics.fit_temperature(logits, labels) == pytest.approx(best, rel=1e-4)
    with pytest.warns(UserWarning, match="ended on its bound"):
        assert 0.0499 < metrics.fit_temperature(logits, logits.argmax(-1)) < 0.1


def test_an_ensemble_averages_probabilities_and_measures_pairs():
    logits = np.random.default_rng(0).normal(size=(3, 20, 4)).astype(np.float32) * 2
    probs, pairs = (
        scipy.special.softmax(logits, -1),
        [(i, j) for i in range(3) for j in range(3) if i != j],
    )
    np.testing.assert_allclose(np.exp(metrics.ensemble_log_probs(logits)), probs.mean(0), atol=1e-6)
    kl = np.mean([scipy.stats.entropy(probs[i], probs[j], axis=-1) for i, j in pairs], 0)
    np.testing.assert_allclose(metrics.pairwise_kl(logits), kl, rtol=1e-4)
    differ = np.mean([probs[i].argmax(-1) != probs[j].argmax(-1) for i, j in pairs], 0)
    np.testing.assert_allclose(metrics.disagreement(logits), differ, atol=1e-6)
    assert not metrics.disagreement(logits[:1]).any()


@pytest.mark.slow
def test_ece_matches_torchmetrics():
    reference = pytest.importorskip("torchmetrics.functional.classification")
    torch = pytest.importorskip("torch")
    probs, labels = random_predictions(1)
    expected = reference.multiclass_calibration_error(torch.tensor(probs), torch.tensor(labels), 7)
    assert camix.ece(probs, labels) == pytest.approx(float(expected), abs=1e-6)


PUBLISHED = [
    ("resnet50_birds.csv", 15, 0.0235350, 1e-6),
    ("resnet50_birds.csv", 10, 0.0142, 5e-5),
    ("densenet40_cifar10.csv", 15, 0.0550027, 1e-6),
    ("resnet110_cifar100.csv", 15, 0.1848045, 1e-6),
    ("vgg16_cifar10.npz", 15, 0.039780, 1e-6),
]


@pytest.mark.parametrize(("name", "num_bins", "expected", "tolerance"), PUBLISHED)
def test_published_values(real_data, cli, name, num_bins, expected, tolerance):
    if name.endswith(".npz"):
        probs, labels = (np.load(real_data / name)[key] for key in ("probs", "labels"))
    else:
        labels, predicted, confidence = np.loadtxt(real_data / name, delimiter=",", skiprows=1).T
        probs = np.repeat((1 - confidence[:, None]) / 199, 200, axis=1)
        probs[np.arange(len(probs)), predicted.astype(int)] = confidence
    assert camix.ece(probs, labels, num_bins) == pytest.approx(expected, abs=tolerance)
    card = json.loads(cli("score", real_data / name, f"--bins={num_bins}", "--json"))
    assert card["ece"] == pytest.approx(expected, abs=tolerance)


def test_a_probability_of_0_is_ordinary_in_a_temperature():
    with np.errstate(divide="ignore"):
        logits = np.log([[0.9, 0.1, 0]] * 5)
    assert metrics.fit_temperature(logits[:4], [0, 0, 0, 1]) == pytest.approx(2, abs=1e-4)
    assert metrics.fit_temperature(logits, [0, 0, 0, 1, 2]) == pytest.approx(2, abs=1e-4)
    members = metrics.ensemble_log_probs(np.stack([logits[:4]] * 2))
    assert metrics.fit_temperature(members, [0, 0, 0, 1]) == pytest.approx(2, abs=1e-4)
    np.testing.assert_allclose(metrics.pairwise_kl(np.stack([logits] * 3)), 0, atol=1e-6)


@pytest.mark.parametrize("labels", [[0, -100], [1, 2], [0, 0.5]])
def test_a_temperature_refuses_the_labels_that_ece_does(labels):
    logits, labels = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array(labels)
    with pytest.raises(camix.InputError, match=r"Row 1 .* from 0 to 1"):
        metrics.fit_temperature(logits, labels)
    assert np.isnan(jax.jit(metrics.fit_temperature)(logits, labels))


@pytest.mark.parametrize("seed", range(3))
def test_saved_and_streamed_predictions_have_the_same_metrics(seed):
    generator = np.random.default_rng(seed)
    logits, labels = 3 * generator.normal(size=(3, 500, 6)), generator.integers(0, 6, 500)
    probs = scipy.special.softmax(logits, -1)
    streamed = Evaluator.empty(6).update(probs.mean(0), labels).compute()
    for make, scores in [(Predictions.from_logits, logits), (Predictions.from_probs, probs)]:
        found = measure(make(scores, labels))
        assert found == pytest.approx({name: float(streamed[name]) for name in found}, abs=1e-5)
        assert found["nll"] == pytest.approx(sklearn.metrics.log_loss(labels, probs.mean(0)))


def test_nll_is_exact_where_every_members_probability_underflows():
    logits = np.float32([[[0, -200]], [[0, -300]]])
    assert measure(Predictions.from_logits(logits, [1]))["nll"] == pytest.approx(200 + np.log(2))
