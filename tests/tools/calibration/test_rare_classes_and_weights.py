"""Calibration of data that is not plain: rare classes, weights, groups, ties and two classes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import simulated
from sklearn import metrics

import camix
from camix.posthoc.calibrator import is_supported


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrated(count, shares, seed=0):
    """True probabilities `[N, K]` and labels, of classes with these `shares`."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(len(shares), count, p=shares)
    evidence = 2 * (2 * np.eye(len(shares))[labels] + generator.normal(size=(count, len(shares))))
    return scipy.special.softmax(evidence + np.log(shares), 1), labels


def save(name, probs, labels, **more):
    pd.DataFrame(probs).add_prefix("prob_").assign(label=labels, **more).to_csv(name, index=False)
    return name


def thinned(count, seed=0):
    """A calibrated model's positives, and one in ten of its negatives with a weight of 10."""
    probs, labels = calibrated(count, [0.94, 0.06], seed)
    kept = (labels == 1) | (np.random.default_rng(seed + 1).random(count) < 0.1)
    return probs[kept], labels[kept], np.where(labels[kept], 1.0, 10.0)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_a_calibration_is_not_applied_twice(suffix, cli):
    logits, labels = simulated(500)
    save("fit.csv", scipy.special.softmax(logits, 1), labels)
    cli("calibrate", "fit.csv", "--out=cal.json")
    cli("apply", "cal.json", "fit.csv", f"--out=once.{suffix}")
    assert "already" in cli("apply", "cal.json", f"once.{suffix}", "--out=twice.csv", status=2)
    assert "already" in cli("score", f"once.{suffix}", "--calibration=cal.json", status=2)
    cli("calibrate", f"once.{suffix}", "--out=on_top.json")
    cli("apply", "on_top.json", f"once.{suffix}", "--out=twice.csv")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "temperature", "vector", "matrix", "isotonic"])
@pytest.mark.parametrize("rows", [0, 3])
def test_a_class_with_few_rows_keeps_its_probabilities(method, rows, cli):
    probs, labels = calibrated(3000, [0.25] * 4)
    kept = (labels != 2) | (np.cumsum(labels == 2) <= rows)
    file = save("fit.csv", probs[kept], labels[kept])
    printed = cli("calibrate", file, "--out=cal.json", f"--method={method}")
    assert "keep their probabilities: 2." in printed
    new, truth = calibrated(3000, [0.25] * 4, seed=1)
    found = camix.Calibration.load("cal.json").apply(new)
    np.testing.assert_allclose(found.probs[:, 2], new[:, 2], atol=1e-6)
    assert np.mean(found.label[truth == 2] == 2) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "temperature", "vector", "platt", "isotonic"])
def test_weights_restore_the_populations_rate(method, cli):
    probs, labels, weights = thinned(40_000)
    save("fit.csv", probs, labels, sample_weight=weights)
    cli("calibrate", "fit.csv", "--out=cal.json", f"--method={method}")
    new, truth = calibrated(40_000, [0.94, 0.06], seed=5)
    found = camix.Calibration.load("cal.json").apply(new).probs[:, 1]
    assert found.mean() == pytest.approx(truth.mean(), abs=0.006)


def test_whole_weights_measure_as_repeated_rows_do():
    probs, labels = calibrated(400, [0.7, 0.3])
    probs, weights = probs**2 / (probs**2).sum(1, keepdims=True), np.arange(400) % 4
    found = camix.score(probs, labels, weights=weights)
    wanted = camix.score(probs.repeat(weights, 0), labels.repeat(weights))
    same = "accuracy nll brier ece ece_equal_mass ece_classwise mce aurc augrc bin_accuracy".split()  # noqa: SIM905
    for key in same:
        assert found[key] == pytest.approx(wanted[key]), key
    auroc = metrics.roc_auc_score(labels, probs[:, 1], sample_weight=weights)
    assert found["positive"]["auroc"] == pytest.approx(auroc)


@pytest.mark.slow
def test_a_column_that_may_be_weights_or_groups_is_for_the_user_to_settle(cli):
    probs, labels, weights = thinned(3000)
    save("a.csv", probs, labels, weight=weights)
    assert "--weight-column=weight" in cli("score", "a.csv", status=2)
    for flag, used in [("weight", weights), ("none", None)]:
        card = json.loads(cli("score", "a.csv", f"--weight-column={flag}", "--json"))
        assert card["nll"] == pytest.approx(metrics.log_loss(labels, probs, sample_weight=used))
    assert "has no 'w'" in cli("score", "a.csv", "--weight-column=w", status=2)
    save("b.csv", probs, labels, site=np.arange(len(labels)) % 3)
    assert "--group-column=site" in cli("calibrate", "b.csv", "--out=cal.json", status=2)
    save("c.csv", probs, labels, sample_weight=-weights)
    assert "Line 2" in cli("score", "c.csv", status=2)


@pytest.mark.slow
def test_weights_and_groups_are_read_from_arrays_and_from_a_file_of_labels(cli):
    probs, labels, weights = thinned(3000)
    groups = np.arange(len(labels)) // 4
    wanted = camix.score(probs, labels, weights=weights, groups=groups)["accuracy_interval"]
    np.savez("all.npz", probs=probs, labels=labels, sample_weight=weights, patient_id=groups)
    np.save("probs.npy", probs)
    pd.DataFrame({"y": labels, "sample_weight": weights, "patient": groups}).to_csv("y.csv")
    for words in (["all.npz"], ["probs.npy", "--labels=y.csv"]):
        assert json.loads(cli("score", *words, "--json"))["accuracy_interval"] == list(wanted)


@pytest.mark.slow
def test_a_users_calibrator_or_metric_that_ignores_weights_is_refused():
    class Mine(camix.posthoc.Calibrator):
        fit = apply = None

    probs, labels, weights = thinned(3000)
    with pytest.raises(camix.InputError, match="does not use the examples' weights"):
        camix.calibrate(probs, labels, weights=weights, method=Mine)
    predictions = camix.metrics.Predictions(labels, ("0", "1"), probs[None], weights=weights)
    with pytest.raises(camix.InputError, match="does not use the examples' weights"):
        camix.metrics.Metric("mine", lambda p: p.right.mean(), True)(predictions)


def mostly_certain(count, seed):
    probs, labels = calibrated(count, [0.05] * 20, seed)
    is_certain = np.random.default_rng(seed + 100).random(count) < 0.9
    return np.where(is_certain[:, None], np.eye(20)[labels], probs), labels


@pytest.mark.slow
def test_equal_rows_do_not_share_a_draw():
    fitted = camix.calibrate(*mostly_certain(10_000, 0), method="none", coverage=0.9, sets="aps")
    probs, labels = mostly_certain(20_000, 1)
    card = camix.score(probs, labels, calibration=fitted)
    assert [each["coverage"] for each in card["classes"]] == pytest.approx([0.9] * 20, abs=0.03)
    assert all(fitted.apply(row[None]).sets[0] @ row for row in np.eye(20))  # One at a time.


@pytest.mark.slow
def test_equal_rows_of_different_inputs_do_not_share_a_draw():
    labels = np.arange(20_000) % 20
    probs = 0.001 + 0.98 * np.eye(20)[labels]
    fitted = camix.calibrate(probs, labels, method="none", coverage=0.9, sets="aps")
    marks = np.random.default_rng(0).integers(0, 2**64, 20_000, np.uint64)
    covered = fitted.sets.apply(probs, marks)[range(20_000), labels].reshape(-1, 20)
    assert covered.mean(0) == pytest.approx([0.9] * 20, abs=0.035)


@pytest.mark.slow
def test_an_edited_calibrator_of_ones_own_is_refused():
    source = (
        "import camix\nclass Mine(camix.posthoc.Temperature):\n    scale = lambda s, x: x / 2\n"
    )
    Path("mine.py").write_text(source)
    camix.calibrate(*calibrated(100, [0.5, 0.5]), method="mine.py:Mine").save("cal.json")
    camix.Calibration.load("cal.json")
    Path("mine.py").write_text(source.replace("/ 2", "/ 3"))
    with pytest.raises(camix.InputError, match="other answers"):
        camix.Calibration.load("cal.json")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["prob{}", "p{}", "y_prob_{}", "P({})", "class_{}", "{}"])
def test_numbered_columns_are_matched_by_their_numbers(form):
    probs, labels = calibrated(100, [0.5, 0.5])
    fitted = camix.calibrate(probs, labels, method="none")
    turned = pd.DataFrame(probs[:, ::-1], columns=[form.format(1), form.format(0)])
    for frame in (turned, turned.iloc[:, :1], turned.iloc[:, 1:]):
        np.testing.assert_allclose(fitted.apply(frame).probs, probs, atol=1e-9)


@pytest.mark.slow
def test_a_rare_class_that_sets_miss_is_shown(cli):
    probs, labels = calibrated(20_000, [0.5, 0.49, 0.01])
    save("fit.csv", probs[:10_000], labels[:10_000])
    save("new.csv", probs[10_000:], truth := labels[10_000:])
    assert "Coverage" in cli("calibrate", "fit.csv", "--out=cal.json", "--coverage=0.9")
    found = camix.Calibration.load("cal.json").apply(probs[10_000:])
    shares = found.sets[truth == 2, 2].mean(), np.mean(found.label[truth == 2] == 2)
    precision = metrics.precision_score(truth, found.label, average=None)[2]
    wanted = f"2 {np.sum(truth == 2)} {shares[1]:.1%} {precision:.1%} {shares[0]:.1%}".split()
    lines = cli("score", "new.csv", "--calibration=cal.json").splitlines()
    assert shares[0] < 0.5 and wanted in map(str.split, lines)


@pytest.mark.slow
def test_of_many_classes_the_worst_are_listed(cli):
    probs, labels = calibrated(3000, [0.02] * 50)
    probs[labels == 37] = np.roll(probs[labels == 37], 1, axis=1)
    lines = cli("score", save("a.csv", probs, labels)).splitlines()
    title = lines.index("The 20 of 50 classes with the lowest recall")
    assert lines[title + 2].split()[0] == "37"


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_a_binary_task_gets_its_positive_classs_curve(cli):
    generator = np.random.default_rng(0)
    said = generator.exponential(0.008, 50_000)
    labels = np.int32(generator.random(50_000) < 3 * said)
    pd.DataFrame({"y_true": labels, "y_prob": said}).to_csv("a.csv", index=False)
    card = json.loads(cli("score", "a.csv", "--json", "--bins=10", "--plot=a.png"))
    own, tenths = card["positive"], labels[said.argsort()].reshape(10, -1)
    assert own["observed_over_expected"] == pytest.approx(labels.mean() / said.mean())
    assert own["observed_over_expected"] == pytest.approx(3, abs=0.15)
    assert own["auroc"] == pytest.approx(metrics.roc_auc_score(labels, said))
    assert own["bin_observed"] == pytest.approx(tenths.mean(1))
    assert "underestimates the class 1" in card["verdict"]
    assert "Observed over expected: " in cli("score", "a.csv")


def test_a_frames_columns_are_matched_by_name():
    probs, labels = calibrated(600, [0.5, 0.3, 0.2])
    names = np.array(["cat", "dog", "eel"])
    frame = pd.DataFrame(probs, columns=names)
    for fitted in (
        camix.calibrate(probs, names[labels], class_names=names),
        camix.calibrate(frame, names[labels]),
    ):
        wanted = fitted.apply(probs)
        for turned in (frame.iloc[:, ::-1], frame.iloc[:, ::-1].add_prefix("prob_")):
            assert fitted.apply(turned).class_name == wanted.class_name
            card = camix.score(turned, names[labels], calibration=fitted, trust_labels=True)
            assert card["accuracy"] == np.mean(wanted.label == names[labels])
        with pytest.raises(camix.InputError, match="are not the classes"):
            fitted.apply(frame.rename(columns={"eel": "fox"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "class_names"),
    [
        ([0, 1], ()),
        ([0.0, 1.0], ()),
        ([False, True], ()),
        ([0, 1], ["cat", "dog"]),
        ([3, 7], [3, 7]),
        (["no", "yes"], ["no", "yes"]),
    ],
)
def test_the_label_compares_equal_to_the_labels_as_given(values, class_names):
    probs, places = calibrated(200, [0.5, 0.5])
    values = np.array(values)
    camix.calibrate(probs, values[places], class_names=class_names, method="none").save("cal.json")
    found = camix.Calibration.load("cal.json").apply(probs).label
    assert found.dtype == values.dtype and (found == values[probs.argmax(1)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("values", [[0, 1], [False, True], [-1, 1], ["No", "Yes"]])
def test_one_score_a_row_is_a_binary_task(values):
    probs, places = calibrated(300, [0.6, 0.4])
    labels = np.array(values)[places]
    fitted, wanted = (
        camix.calibrate(*x, method="platt") for x in [(probs[:, 1], labels), (probs, places)]
    )
    found = fitted.apply(probs[:, 1])
    np.testing.assert_allclose(found.probs, wanted.apply(probs).probs, atol=1e-6)
    accuracy = camix.score(probs[:, 1], labels, calibration=fitted, trust_labels=True)["accuracy"]
    assert accuracy == np.mean(found.label == labels) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("calibrator.temperature", -3),
        ("calibrator.weights", [1.0]),
        ("calibrator", {}),
        ("sets.thresholds", [float("nan")]),
        ("sets.score", "LAC"),
        ("sets.coverage", 90),
        ("abstention.threshold", float("nan")),
        ("class_names", []),
        ("class_names", ["a", "a", "b"]),
        ("false_alarms", "0.05"),
    ],
)
def test_an_edited_calibration_is_refused_by_its_field(field, value, cli):
    probs, labels = calibrated(600, [0.5, 0.3, 0.2])
    document = json.loads(
        camix.calibrate(probs, labels, method="vector", coverage=0.9, risk=0.3).to_json()
    )
    group, _, name = field.rpartition(".")
    document.get(group, document)[name] = value
    Path("cal.json").write_text(json.dumps(document))
    assert field in cli("apply", "cal.json", save("a.csv", probs, labels), "--out=b.csv", status=2)


@pytest.mark.parametrize(
    ("temperature", "count", "accuracy", "gain", "expected"),
    [
        (1.1, 200, 0.9, 0.0, True),
        (2.5, 40, 0.7, 0.3, True),
        (1.2, 40, 0.7, 0.01, False),
        (0.3, 40, 0.975, 0.1, False),
        (0.5, 100, 0.9, 0.1, True),
        (0.05, 1000, 1.0, 0.1, False),
    ],
)
def test_when_validation_supports_a_temperature(temperature, count, accuracy, gain, expected):
    validation = {"n": count, "accuracy": accuracy, "nll": 1 + gain, "scaled": {"nll": 1}}
    assert is_supported(temperature, validation) == expected


@pytest.mark.slow
def test_isotonic_beside_an_absent_class_gives_probabilities():
    """Float32 ramps can sum to just above 1, which would leave the other class less than 0."""
    for seed in range(20):
        generator = np.random.default_rng(seed)
        labels = generator.integers(2, size=600)
        logits = generator.normal(size=(600, 3)) + 1.5 * np.eye(3)[labels]
        calibration = camix.calibrate(logits, labels, logits=True, method="isotonic")
        probs = np.asarray(calibration.apply(3 * logits, logits=True).probs)
        np.testing.assert_allclose(probs.sum(1), 1, atol=1e-5)
