"""Calibrators and the choice among them, against other libraries."""

import json

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from helpers import simulated
from sklearn.calibration import _sigmoid_calibration
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import roc_auc_score

import camix
from camix.metrics import Predictions
from camix.metrics.scores import auroc
from camix.posthoc import CALIBRATORS
from camix.posthoc.isotonic import Isotonic
from camix.posthoc.linear import Platt
from camix.tools.calibration import fitting
from camix.tools.calibration.fitting import candidates, folds
from camix.tools.files.prediction_files import read_predictions


def check_isotonic(seen, unseen):
    classes = len(seen.class_names)
    columns = [
        IsotonicRegression(out_of_bounds="clip")
        .fit(np.float64(seen.probs[:, k]), seen.labels == k)
        .predict(np.float64(unseen.probs[:, k]))
        for k in range(classes)
    ]
    wanted = np.stack([1 - columns[1], columns[1]] if classes == 2 else columns, 1)
    fitted = Isotonic().fit(seen)
    assert np.allclose(fitted.apply(unseen).probs, wanted / wanted.sum(1)[:, None], atol=1e-6)


def check_platt(seen):
    logs = np.log(np.where(seen.probs == 0, 1e-12, np.float64(seen.probs)))
    slope, offset = _sigmoid_calibration(logs[:, 1] - logs[:, 0], seen.labels)
    fitted = Platt().fit(seen)
    assert (fitted.slope, fitted.offset) == pytest.approx((-slope, -offset), abs=1e-3)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("digits", [2, 12])
def test_isotonic_and_platt_are_scikit_learns(classes, digits):
    logits, labels = simulated(900, classes)
    found = Predictions.from_probs(scipy.special.softmax(logits, 1).round(digits), labels)
    seen, unseen = fitting.halves(found)
    check_isotonic(seen, unseen)
    if classes == 2:
        check_platt(seen)


@pytest.mark.parametrize(
    "name",
    ["vgg16_cifar10.npz", "resnet50_birds.csv", "densenet40_cifar10.csv", "resnet110_cifar100.csv"],
)
def test_they_are_so_on_real_predictions(name, real_data):
    found = read_predictions(real_data / name)[0]
    if found.scores is not None:
        check_isotonic(*fitting.halves(found))
    seen, unseen = fitting.halves(fitting.right_or_wrong(found))
    check_isotonic(seen, unseen)
    check_platt(seen)
    ours = auroc(-found.confidence[found.right], -found.confidence[~found.right])
    assert ours == pytest.approx(roc_auc_score(found.right, found.confidence), abs=1e-12)


@pytest.mark.parametrize("method", ["vector", "matrix"])
def test_vector_and_matrix_minimise_their_stated_objective(method):
    logits, labels = simulated(300, classes=3, bias=2)
    fitted = CALIBRATORS[method]().fit(Predictions.from_logits(logits, labels))
    u = np.log(scipy.special.softmax(logits / fitted.temperature, 1) * 300 / 301 + 1 / 301 / 3)

    def scaled(values):
        delta = values[:9].reshape(3, 3) * (np.eye(3) if method == "vector" else 1)
        penalty = 3 * (values[9:] ** 2).sum() + (delta**2 * (6 - 3 * np.eye(3))).sum()
        return scipy.special.log_softmax(u + u @ delta + values[9:], 1), penalty / 300

    def objective(values):
        log_probs, penalty = scaled(values)
        return penalty - log_probs[range(300), labels].mean()

    best = scipy.optimize.minimize(objective, np.zeros(12)).x
    ours = fitted.apply(Predictions.from_logits(logits, labels)).probs
    assert np.abs(ours - np.exp(scaled(best)[0])).max() < 3e-3


@pytest.mark.parametrize(
    ("sharpness", "bias", "chosen"), [(1, 0, "none"), (3, 0, "temperature"), (3, 5, "vector")]
)
def test_auto_chooses_the_simplest_method_that_mends_the_fault(sharpness, bias, chosen):
    logits, labels = simulated(2000, sharpness=sharpness, bias=bias)
    assert camix.calibrate(logits, labels, logits=True).method == chosen


@pytest.mark.parametrize("mistakes", [0, 1, 3])
def test_auto_is_never_certain_from_a_lucky_sample(mistakes):
    logits = np.linspace(0.5, 9, 50)[:, None] * [1, 0]
    fitted = camix.calibrate(logits, np.int32(np.arange(50) < mistakes), logits=True)
    assert fitted.apply(logits, logits=True).probs.min() >= 1 / (1 + np.exp(9)) - 1e-9


def test_auto_leaves_out_the_matrix_of_many_classes_and_judges_only_enough_folds():
    offered = [candidates(Predictions.from_logits(*simulated(99, k)), False) for k in (100, 101)]
    assert ["matrix" in each for each in offered] == [True, False]
    with pytest.raises(camix.InputError, match="up to 100 classes"):
        camix.calibrate(*simulated(3000, 101), logits=True, method="matrix")
    counts = [len([*folds(Predictions.from_logits(*simulated(n)))]) for n in (99, 30_000)]
    assert counts == [5, 2]


@pytest.mark.parametrize("method", CALIBRATORS)
def test_every_method_survives_zeros_and_its_file(method, tmp_path):
    logits, labels = simulated(400, classes=2, sharpness=5)
    probs = scipy.special.softmax(logits, 1).round(2)
    fitted = camix.calibrate(probs, labels, method=method, coverage=0.8, risk=0.2, sets="raps")
    fitted.save(tmp_path / "cal.json")
    first, again = fitted.apply(probs), camix.Calibration.load(tmp_path / "cal.json").apply(probs)
    assert np.allclose(first.probs.sum(1), 1) and (probs == 0).any()
    assert all(map(np.array_equal, first, again))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"camix_calibration": 99}, "newer camix"),
        (lambda x: {"format": 1}, "lacks 'camix_calibration'"),
        (lambda x: x | {"calibrator": {"temperature": "warm"}}, "as a calibration"),
        (lambda x: x | {"calibrator": {"temperature": float("nan")}}, "calibrator.temperature"),
        (lambda x: x | {"method": "os:abort"}, "--trust-code"),
        (lambda x: [x], "as a calibration"),
    ],
)
def test_a_file_that_is_no_calibration_is_refused(change, message, tmp_path):
    fitted = camix.calibrate(*simulated(50), logits=True, method="temperature")
    (tmp_path / "cal.json").write_text(json.dumps(change(json.loads(fitted.to_json()))))
    with pytest.raises(camix.InputError, match=message):
        camix.Calibration.load(tmp_path / "cal.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass logits=True"),
        ({"logits": True, "coverage": 90}, "above 0 and below 1"),
        ({"logits": True, "method": "platt"}, "for two classes"),
        ({"logits": True, "method": "isotonik"}, "Did you mean 'isotonic'"),
        ({"logits": True, "by_class": True}, "need a coverage"),
        ({"logits": True, "coverage": 0.99}, "needs 99 examples, and there are 25.*twice as many"),
        ({"logits": True, "risk": 0.05}, "needs 45 examples even if all are right"),
        (
            {"logits": True, "coverage": 0.9, "by_class": True},
            "9 examples of each class, and . has",
        ),
    ],
)
def test_what_cannot_be_fitted_says_why(arguments, message):
    with pytest.raises(camix.InputError, match=message):
        camix.calibrate(*simulated(50), **{"method": "none"} | arguments)


def test_class_names_that_are_numbers_are_the_labels_values():
    assert camix.score(np.eye(3)[:2], [1, 2], class_names=np.array([1, 2, 3]))["accuracy"] == 1


def test_score_takes_names_members_and_a_calibration():
    logits, labels = simulated(600)
    names = np.array(["d", "c", "b", "a"])
    fitted = camix.calibrate(logits, names[labels], logits=True, class_names=names, coverage=0.9)
    card = camix.score([logits, logits], labels, logits=True, calibration=fitted, trust_labels=True)
    sets = fitted.apply(logits, logits=True).sets
    assert card["coverage"] == sets[range(600), labels].mean() and card["risk"] is None
    assert card["nll"] < card["before"]["nll"] == camix.score(logits, labels, logits=True)["nll"]
