"""The test for a shift and the estimate of class priors, on predictions whose truth is known."""

import itertools
import json
import runpy

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats
from helpers import ROOT

import camix
from camix.data.image_statistics import FeatureSummary, statistics_of
from camix.data.images import Framing
from camix.metrics import Predictions
from camix.tools.adaptation.adapt import checked_priors, label_indices
from camix.tools.calibration.label_shift import estimate_priors, imbalance, standard_errors
from camix.tools.calibration.shift_test import (
    Reference,
    p_value_of_counts,
    p_value_of_features,
    p_value_of_means,
)
from camix.tools.files.label_files import read_some_labels

NAMES = ["cat", "dog", "owl"]
EVEN, SKEWED = np.full(3, 1 / 3), np.array([0.85, 0.1, 0.05])


def draw(seed, count, shares=EVEN, signal=1.5):
    """Gaussian classes. At a `signal` of 1.5 these are the true probabilities for even shares."""
    generator, classes = np.random.default_rng(seed), len(shares)
    labels = generator.choice(classes, count, p=shares)
    x = generator.normal(size=(count, classes)) + signal * np.eye(classes)[labels]
    return scipy.special.softmax(1.5 * x, axis=1), labels


def save(path, probs, **columns):
    pd.DataFrame(probs, columns=NAMES).add_prefix("prob_").assign(**columns).to_csv(
        path, index=False
    )
    return path


@pytest.fixture(scope="module")
def fitted():
    options = {"method": "temperature", "coverage": 0.9, "risk": 0.2}
    return camix.calibrate(*draw(0, 4000), class_names=NAMES, **options)


def test_em_finds_the_likeliest_shares():
    probs, _ = draw(1, 3000, SKEWED)

    def cost(logs):
        shares = scipy.special.softmax(logs)
        return -np.log(probs @ shares).sum() - 0.5 * np.log(shares).sum()

    best = scipy.special.softmax(scipy.optimize.minimize(cost, np.zeros(3)).x)
    np.testing.assert_allclose(estimate_priors(probs, EVEN), best, atol=2e-4)
    np.testing.assert_allclose(best, SKEWED, atol=0.03)


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
@pytest.mark.parametrize("count", [50, 1000])
def test_imbalance_tells_one_class_from_even_shares_at_any_size(classes, count):
    old = np.full(classes, 1 / classes)

    def of(shares):
        labels = (generator := np.random.default_rng(0)).choice(classes, count, p=shares)
        x = generator.normal(size=(count, classes)) + 4 * np.eye(classes)[labels]
        return imbalance(scipy.special.softmax(4 * x, axis=1), old, 5000)

    assert of(old) < 0.05 and of(np.eye(classes)[0]) > 0.25  # The two limits of `NewInputs`.


def test_the_test_of_signs_is_hotellings():
    generator = np.random.default_rng(0)
    old, new = generator.normal(size=(200, 4)), generator.normal(0.2, size=(40, 4))
    pooled = (199 * np.cov(old.T) + 39 * np.cov(new.T)) / 238
    gap = new.mean(0) - old.mean(0)
    square = 200 * 40 / 240 * gap @ np.linalg.solve(pooled, gap)
    expected = scipy.stats.f.sf(square * 235 / (4 * 238), 4, 235)
    summary = FeatureSummary.of(old, np.ones((200, 1)))
    assert p_value_of_features(summary, new) == pytest.approx(expected)


def test_the_test_of_counts_is_pearsons():
    old, new = np.array([300, 350, 350]), np.array([70, 60, 70])
    expected = scipy.stats.chi2_contingency([old, new]).pvalue
    assert p_value_of_counts(old, new) == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "count"), [(2, 30), (10, 50), (10, 1000), (100, 150)])
def test_inputs_of_the_same_kind_are_seldom_called_shifted(classes, count):
    """The looks have heavy tails, and each trial has a validation set of its own."""
    even, alarms = np.full(classes, 1 / classes), []
    for seed in range(150):
        old, new = (Predictions.from_probs(*draw([seed, n], n, even)) for n in (500, count))
        looks = np.random.default_rng(seed).standard_t(4, (500 + count, 20))
        signs = FeatureSummary.of(looks[:500], np.eye(classes)[old.labels])
        reference = Reference(**vars(Reference.of(old)) | {"looks": signs})
        alarms.append(reference.compare(new, new.class_names, looks[500:]).shifted)
    assert np.mean(alarms) <= 0.05


def test_looks_follow_noise_blur_and_colour():
    images = np.random.default_rng(0).integers(100, 140, (70, 16, 16, 3), np.uint8)
    looks = lambda x: statistics_of(x, Framing((16, 16, 3))).mean(0)  # noqa: E731
    plain = looks(images)
    np.testing.assert_allclose(plain[-3:], images.mean((0, 1, 2)), rtol=1e-5)
    energy = np.exp(statistics_of(images, Framing((16, 16, 3)))[:, :16]).sum(1)
    np.testing.assert_allclose(energy, images.mean(-1).var((1, 2)), rtol=0.01)  # Parseval.
    np.testing.assert_allclose(looks(2 * (images - 100))[1:16] - plain[1:16], np.log(4), atol=0.2)
    assert looks(images[:, ::2].repeat(2, 1))[15] < plain[15] - 0.3


def test_a_class_of_one_example_is_not_given_away():
    signs = np.random.default_rng(0).normal(size=(20, 3))
    summary = FeatureSummary.of(signs, np.eye(2)[[1] + [0] * 19])
    np.testing.assert_allclose(summary.class_means, [signs[1:].mean(0), signs.mean(0)])


@pytest.mark.filterwarnings("ignore:This calibration gives no")
def test_new_shares_are_corrected_as_well_as_known_ones(fitted):
    (new, _), (probs, labels) = draw(1, 1000, SKEWED), draw(2, 20_000, SKEWED)
    found, told = (camix.adapt(fitted, new, shares=x) for x in ("estimate", SKEWED))
    assert found.shifted and not found.in_inputs
    exact = probs * SKEWED / (probs @ SKEWED)[:, None]
    assert np.abs(told.calibration.apply(probs).probs - exact).mean() < 0.005
    accuracy = np.mean(found.calibration.apply(probs).label == labels)
    assert (
        accuracy > np.mean(exact.argmax(1) == labels) - 0.005 > np.mean(probs.argmax(1) == labels)
    )
    assert found.calibration.sets is found.calibration.abstention is None


def test_inputs_of_the_same_kind_keep_their_calibration(fitted):
    probs, labels = draw(3, 1000)
    for given in (None, dict(enumerate(labels[:100]))):
        found = camix.adapt(fitted, probs, given)
        assert not found.shifted and found.calibration is fitted


@pytest.mark.parametrize("bias", [1, 2.5])
@pytest.mark.parametrize("signal", [0.5, 1.5])
def test_a_corruptions_bias_is_not_taken_for_shares(fitted, bias, signal):
    logits = np.log(draw(4, 1000, signal=signal)[0]) + np.array([bias, 0, 0])
    found = camix.adapt(fitted, logits, logits=True)
    assert found.shifted and found.calibration is fitted and found.shares is None
    assert found.estimated_shares["cat"] > 0.4


def screened(seed, count, share, prior=0.02, signal=1.2):
    """x ~ N(`signal` · y, 1), and its exact posterior for a `prior`."""
    generator = np.random.default_rng(seed)
    labels = (generator.random(count) < share).astype(int)
    odds = signal * generator.normal(signal * labels) - signal**2 / 2 + scipy.special.logit(prior)
    return scipy.special.expit(odds), labels


@pytest.mark.parametrize("share", [0.06, 0.1])
def test_a_rare_class_that_becomes_less_rare_is_found(share):
    calibration = camix.calibrate(*screened(0, 30_000, 0.02), method="none")
    found = camix.adapt(calibration, screened(1, 100_000, share)[0])
    assert found.shifted and not found.in_inputs and found.examples == 100_000
    low, high = found.share_intervals["1"]
    assert low < share < high < low + 0.035
    assert found.estimated_shares["1"] == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(("size", "count"), [(2000, 30), (300, 3000)])
def test_a_rare_class_raises_few_false_alarms(size, count):
    chances = []
    for seed in range(400):
        old, new = (screened([seed, n], n, 0.02, signal=2)[0] for n in (size, count))
        old, new = (np.column_stack([1 - x, x]) for x in (old, new))
        chances.append(p_value_of_means(np.array([old.mean(0), (old**2).mean(0)]), size, new))
    assert np.mean(np.less(chances, 0.02)) <= 0.03


def test_the_shares_intervals_cover_and_are_not_much_too_wide():
    gaps = []
    for seed in range(150):
        old, new = draw([seed, 0], 500)[0].mean(0), draw([seed, 1], 1000, SKEWED)[0]
        shares = estimate_priors(new, old)
        gaps.append((shares - SKEWED) / standard_errors(new, old, shares, 1000, 500))
    assert np.mean(np.abs(gaps) < 1.96) >= 0.95 and np.std(gaps) > 0.6


def test_known_shares_hold_for_a_model_that_was_trained_on_others(tmp_path):
    old, new = (screened(seed, 5000, x, 0.5, 2) for seed, x in enumerate([0.05, 0.01]))
    camix.calibrate(*old, method="temperature").save(tmp_path / "cal.json")
    found = camix.adapt(tmp_path / "cal.json", new[0], shares={1: 0.01})
    probs, exact = found.calibration.apply(new[0]).probs[:, 1], screened(1, 5000, 0.01, 0.01, 2)[0]
    assert probs.mean() == pytest.approx(0.01, abs=0.0015) and np.abs(probs - exact).mean() < 0.002
    assert found.estimated_shares["1"] == pytest.approx(0.01, abs=0.008)


def test_near_copies_are_grouped_as_score_groups_them(fitted, cli, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    lesions = np.arange(60).repeat(10)
    probs, labels = (x[lesions] for x in draw(2, 60))

    def adapted(*flags, **columns):
        new = save(tmp_path / "new.csv", probs, **columns)
        return json.loads(cli("adapt", cal, new, "--json", *flags))

    for found in adapted(lesion_id=lesions), adapted("--group-column=spot", spot=lesions):
        assert found["n"] == 60 and not found["shifted"]
    assert adapted("--group-column=none", lesion_id=lesions)["n"] == 600
    pd.DataFrame({"label": labels, "lesion_id": lesions}).to_csv(tmp_path / "y.csv", index=False)
    assert adapted(f"--labels={tmp_path}/y.csv")["n_labelled"] == 60
    unclear = save(tmp_path / "new.csv", probs, site_id=lesions % 4)
    assert "--group-column=site_id" in cli("adapt", cal, unclear, status=2)
    cli("apply", cal, unclear, f"--out={tmp_path}/out.csv")


CHOICES = {
    "most confident": lambda probs, labels: np.argsort(-probs.max(1))[:200],
    "least confident": lambda probs, labels: np.argsort(probs.max(1))[:30],
    "known mistakes": lambda probs, labels: np.flatnonzero(probs.argmax(1) != labels)[:100],
    "one class": lambda probs, labels: np.flatnonzero(labels == 1)[:50],
}


@pytest.mark.slow
@pytest.mark.parametrize("groups", [None, np.arange(3000) % 40])
@pytest.mark.parametrize("choice", CHOICES)
def test_labels_that_are_no_random_sample_are_refused(fitted, choice, groups):
    probs, labels = draw(13, 3000)
    given = {row: labels[row] for row in CHOICES[choice](probs, labels)}
    with pytest.raises(camix.InputError, match=r"no random sample.*--trust-labels"):
        camix.adapt(fitted, probs, given, groups=groups)
    assert camix.adapt(fitted, probs, given, trust_labels=True).labelled == len(given)


@pytest.mark.slow
def test_random_samples_are_seldom_refused():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/random_sample.py"))
    generator = np.random.default_rng(0)
    designs = itertools.product([2, 100], [20, 60], benchmark["GROUPINGS"], range(10))
    refused = [benchmark["is_refused"](generator, k, 400, n, how) for k, n, how, _ in designs]
    assert np.mean(refused) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("count", [40, 300])
def test_rows_that_are_numbered_from_1_are_refused(fitted, cli, tmp_path, count):
    fitted.save(cal := tmp_path / "cal.json")
    probs, labels = draw(14, 2000)
    rows = np.random.default_rng(0).permutation(1999)[:count]
    words = "adapt", cal, save(tmp_path / "new.csv", probs), f"--labels={tmp_path}/y.csv"
    for first, status in [(0, 0), (1, 2)]:
        pd.DataFrame({"input": rows + first, "label": labels[rows]}).to_csv(tmp_path / "y.csv")
        assert ("Number the rows from 0" in cli(*words, status=status)) == bool(first)
    cli(*words, "--trust-labels")


def test_minus_one_cannot_be_both_a_class_and_no_label():
    (old, before), (new, labels) = (screened(seed, 2000, 0.5, 0.5, 2) for seed in (0, 1))
    calibration = camix.calibrate(old, np.take(["-1", "1"], before), class_names=["-1", "1"])
    with pytest.raises(camix.InputError, match="-1 is a class"):
        camix.adapt(calibration, new, np.where(np.arange(2000) < 400, 2 * labels - 1, -1))
    assert camix.adapt(calibration, new, 2 * labels - 1).labelled == 2000


def test_labels_raise_the_alarm_where_the_inputs_are_as_before(fitted, cli, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    probs, labels = draw(15, 3000)
    labels[(labels == 0) & (np.arange(3000) % 5 < 3)] = 1
    new = save(tmp_path / "new.csv", probs, label=np.take(NAMES, labels))
    assert not json.loads(cli("adapt", cal, new, "--json"))["shifted"]
    found = json.loads(cli("adapt", cal, new, f"--labels={new}", "--json"))
    assert found["shifted"] and found["p_value"] < 1e-6 and found["coverage"] == 0.9
    old, decided = draw(0, 4000), fitted.apply(probs)
    before = {"accuracy": np.mean(old[0].argmax(1) == old[1]), "coverage": 0.9, "risk": 0.2}
    now = {
        "accuracy": np.mean(decided.label == labels),
        "coverage": decided.sets[np.arange(3000), labels].mean(),
        "risk": np.mean((decided.label != labels)[~decided.abstain]),
    }
    assert found["before"] == pytest.approx(before) and found["now"] == pytest.approx(now)
    text = cli("adapt", cal, new, f"--labels={new}")
    assert f"The risk was promised at 20.0%, and is {now['risk']:.1%}" in text


def test_one_patients_many_rows_count_once(fitted):
    sets, groups = [draw(seed, 60)[0].repeat(40, 0) for seed in range(10)], np.arange(60).repeat(40)
    assert sum(camix.adapt(fitted, probs).shifted for probs in sets) >= 7
    assert sum(camix.adapt(fitted, probs, groups=groups).shifted for probs in sets) <= 1
    assert camix.adapt(fitted, draw(1, 300, SKEWED)[0], groups=["ann"] * 9 + [""] * 291).shifted


@pytest.mark.slow
def test_labels_renew_the_temperature_and_the_guarantees(fitted):
    probs, labels = draw(6, 20_000, signal=0.75)
    covered, temperatures = [], []
    for seed in range(30):
        new, known = draw([7, seed], 600, signal=0.75)
        calibration = camix.adapt(fitted, new, dict(enumerate(known[:400]))).calibration
        covered.append(calibration.apply(probs).sets[np.arange(len(labels)), labels].mean())
        temperatures.append(calibration.correction.temperature)
    assert fitted.apply(probs).sets[np.arange(len(labels)), labels].mean() < 0.8
    assert np.mean(covered) == pytest.approx(0.9, abs=0.012)
    assert np.median(temperatures) == pytest.approx(2, rel=0.15)


@pytest.mark.slow
def test_too_few_labels_renew_only_what_they_can(fitted):
    new, known = draw(8, 600, signal=0.5)
    calibration = camix.adapt(fitted, new, dict(enumerate(known[:30]))).calibration
    assert calibration.sets and calibration.abstention is None


@pytest.mark.slow
def test_the_command_on_any_frameworks_file(fitted, cli, capsys, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    same, new = save(tmp_path / "same.csv", draw(3, 500)[0]), tmp_path / "new.csv"
    probs, labels = draw(9, 500, SKEWED)
    save(new, probs, photo=[f"p{i}" for i in range(500)])

    def warns(calibration, file, words="differ"):
        assert camix.cli.main(["apply", *map(str, (calibration, file)), f"--out={out}.csv"]) == 0
        return [line for line in capsys.readouterr().err.splitlines() if words in line]

    out = tmp_path / "adapted.json"
    assert not warns(cal, same)
    (line,) = warns(cal, new)
    assert "sets and abstentions no longer carry their guarantee" in line
    assert "--shares=estimate" in cli("adapt", cal, new, f"--out={out}")
    assert out.read_text() == cal.read_text()
    found = json.loads(cli("adapt", cal, new, f"--out={out}", "--json", "--shares=estimate"))
    assert found["shifted"] and found["shares"]["cat"] == pytest.approx(0.85, abs=0.06)
    assert found["shares"] == pytest.approx(camix.adapt(fitted, probs).estimated_shares)
    assert not warns(out, new) and "prediction_set" not in pd.read_csv(f"{out}.csv")
    assert warns(out, new, "gives no sets or abstentions")
    assert warns(out, same)
    assert "adapted already" in cli("adapt", out, "absent.csv", status=2)
    some = pd.DataFrame({"photo": [f"p{i}" for i in range(500)], "label": np.take(NAMES, labels)})
    some.sample(200, random_state=0).to_csv(tmp_path / "some.csv", index=False)
    text = cli("adapt", cal, new, f"--out={out}", f"--labels={tmp_path / 'some.csv'}")
    assert "200 labels" in text and "Sets are renewed" in text
    assert "cat=0.70, " in cli("adapt", cal, new, f"--out={out}", "--shares=CAT=0.7")


def test_labels_of_training_examples_renew_nothing(fitted, cli, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    probs, labels = draw(10, 2000, signal=0.75)
    is_seen = np.arange(2000) < 1000
    labels[is_seen] = probs[is_seen].argmax(1)  # It has learnt them by heart.
    new = save(tmp_path / "new.csv", probs, label=np.take(NAMES, labels), seen_in_training=is_seen)
    found = json.loads(cli("adapt", cal, new, f"--labels={new}", f"--out={cal}.2", "--json"))
    probs, labels = draw(11, 20_000, signal=0.75)
    sets = camix.Calibration.load(f"{cal}.2").apply(probs).sets
    assert found["n_labelled"] == 1000 and sets[np.arange(len(sets)), labels].mean() > 0.87


def test_labels_that_the_calibration_was_fitted_to_are_left_out(fitted):
    both = zip(draw(0, 4000), draw(16, 300, signal=0.75), strict=True)
    found = camix.adapt(fitted, *(np.concatenate([old[:1000], new]) for old, new in both))
    assert found.labelled == found.examples == 300 and found.shifted


@pytest.mark.slow
def test_weights_say_which_population_the_inputs_stand_for(fitted, cli, capsys, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    (probs, labels), out = draw(12, 6000, SKEWED), f"--out={tmp_path}/new.json"
    weights = (EVEN / SKEWED)[labels]
    new = save(tmp_path / "new.csv", probs, sample_weight=weights)
    assert not camix.adapt(fitted, probs, weights=weights).shifted
    assert not json.loads(cli("adapt", cal, new, out, "--json"))["shifted"]
    assert json.loads(cli("adapt", cal, new, out, "--json", "--weight-column=none"))["shifted"]
    assert camix.cli.main(["apply", str(cal), str(new), f"--out={tmp_path}/out.csv"]) == 0
    assert "differ" not in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "out.csv")["sample_weight"].to_numpy() == pytest.approx(weights)

    unclear = save(tmp_path / "unclear.csv", probs, weight=weights)
    assert "--weight-column=weight" in cli("adapt", cal, unclear, out, status=2)
    assert "cannot be told" in cli("adapt", cal, unclear, out, "--weight-column=weight")
    cli("apply", cal, unclear, f"--out={tmp_path}/out.csv")
    pd.DataFrame({"label": labels, "sample_weight": weights}).to_csv(
        tmp_path / "y.csv", index=False
    )
    words = "adapt", cal, save(tmp_path / "plain.csv", probs), out, f"--labels={tmp_path}/y.csv"
    assert "have weights" in cli(*words, status=2)


def test_scoring_the_labels_that_adapted_it_is_refused(fitted, cli, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    for name in ("new", "other"):
        probs, labels = draw(len(name), 300, signal=0.5)
        save(tmp_path / f"{name}.csv", probs, label=np.take(NAMES, labels))
    cli("adapt", cal, tmp_path / "new.csv", f"--labels={tmp_path}/new.csv", f"--out={cal}.2")
    assert "would flatter" in cli("score", tmp_path / "new.csv", f"--calibration={cal}.2", status=2)
    cli("score", tmp_path / "other.csv", f"--calibration={cal}.2")


def test_known_shares_claim_no_test_of_a_few_inputs(fitted, cli, tmp_path):
    fitted.save(cal := tmp_path / "cal.json")
    words = "adapt", cal, save(tmp_path / "few.csv", draw(0, 29)[0]), f"--out={cal}.2"
    assert "too few inputs to test" in cli(*words, "--shares=cat=0.7")
    assert not json.loads(cli(*words, "--shares=cat=0.7", "--json"))["tested"]
    assert camix.adapt(fitted, draw(0, 30)[0], shares=SKEWED).tested
    later = camix.Calibration.load(f"{cal}.2")
    for signal in (1.5, 0.3):
        new = Predictions.from_probs(*draw(1, 1000, [0.7, 0.15, 0.15], signal), NAMES)
        assert later.reference.compare(later.calibrated(new), NAMES).shifted == (signal < 1)
    assert "twice" in cli(*words, "--shares=cat=0.7,cat=0.2", status=2)


def test_top_labels_are_tested_and_left_alone(cli, tmp_path):
    for name, (probs, labels) in {"old": draw(0, 1000), "new": draw(1, 400, signal=0)}.items():
        table = {"true_label": labels, "pred_label": probs.argmax(1), "confidence": probs.max(1)}
        pd.DataFrame(table).to_csv(tmp_path / f"{name}.csv", index=False)
    cli("calibrate", tmp_path / "old.csv", f"--out={tmp_path}/cal.json")
    words = "adapt", tmp_path / "cal.json", tmp_path / "new.csv", f"--out={tmp_path}/new.json"
    assert "shifted" in (text := cli(*words)) and "stay as they are" in text
    assert "top labels" in cli(*words, "--shares=0.5,0.25,0.25", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0] * 100}, "500 inputs, and labels shaped"),
        ({"labels": {0: "cat"}}, "Labels help from 20"),
        ({"labels": {500: "cat"}}, "row 500"),
        ({"labels": ["cow"] * 500}, "cow"),
        ({"labels": [None] * 500}, "None of the inputs"),
        ({"shares": [0.5, 0.5]}, "each of the 3"),
        ({"shares": {"cat": 85}}, "add up to 1"),
        ({"shares": {"cat": np.nan}}, "add up to 1"),
        ({"shares": {"cow": 0.5}}, "cow"),
        ({"groups": np.arange(500) % 9}, "30 groups"),
        ({"weights": [1, 2]}, "each of 500"),
        ({"weights": [1e6] + [1] * 499}, "drawn by their weights"),
    ],
)
def test_mistakes_are_named(fitted, options, message):
    with pytest.raises(camix.InputError, match=message):
        camix.adapt(fitted, draw(0, 500)[0], **options)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("correction.temperature", 0),
        ("correction.offsets", [0, 1]),
        ("reference.shares", [0, 0.5, 0.5]),
        ("reference.confidence.covariance", [[1]]),
        ("reference.moments", [1, 2]),
        ("lapsed", ["luck"]),
        ("renewal", [1, 2, 3]),
    ],
)
def test_an_edited_value_is_refused_by_name(fitted, tmp_path, path, value):
    adapted = camix.adapt(fitted, draw(1, 300, SKEWED)[0], shares="estimate").calibration
    part = fields = json.loads(adapted.to_json())
    *parents, name = path.split(".")
    for key in parents:
        part = part[key]
    part[name] = value
    (tmp_path / "cal.json").write_text(json.dumps(fields))
    with pytest.raises(camix.InputError, match=path):
        camix.Calibration.load(tmp_path / "cal.json")


def test_labels_and_shares_in_each_form():
    assert label_indices(["Owl", None, 0, np.nan, -1, 1.0], 6, NAMES).tolist() == [
        2,
        -1,
        0,
        -1,
        -1,
        1,
    ]
    assert label_indices([-1, 1, None], 3, ["-1", "1"]).tolist() == [0, 1, -1]
    np.testing.assert_allclose(
        checked_priors({"dog": 0.7}, NAMES, SKEWED * 0 + [2, 1, 1]), [0.2, 0.7, 0.1]
    )


FILES = ["a/x.png", "a/y.png", "b/z.png", "b/w.png"]


@pytest.mark.parametrize(
    "text",
    [
        "input,label\nb/z.png,owl\na/x.png,cat\n",
        "\ufeffFile Name;Label\r\nz.png;owl\r\nx.png;cat\r\n\r\n",
        "id\tclass\nx\tcat\ny\t\nz\towl\n",
        "row,true_label\n2,owl\n0,cat\n",
        ",image,label\n0,b\\z.png,owl\n1,a\\x.png,cat\n",
        "input,class,confidence,true_label\na/x.png,dog,.5,cat\na/y.png,dog,.5,\nb/z.png,dog,1,owl\n",
        "label\ncat\n-1\nowl\n-1\n",
        'label\ncat\n""\nowl\n""\n',
    ],
)
def test_some_labels_as_people_save_them(tmp_path, text):
    (tmp_path / "some.csv").write_bytes(text.encode())
    labels, *_ = read_some_labels(tmp_path / "some.csv", 4, {"": FILES})
    assert label_indices(labels, 4, NAMES).tolist() == [0, -1, 2, -1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label\ncat\nowl\n", "nothing says which"),
        ("input,label\nx.png,cat\nq.png,owl\n", "'q.png' is not among"),
        ("input,label\nx.png,cat\nx.png,owl\n", "has a label already"),
        ("input,label\np.png,cat\nq.png,cat\nr.png,cat\ns.png,cat\n", "'p.png' is not among"),
        ("sample,label\nd,cat\nb,cat\na,owl\nc,owl\n", "names none of them"),
        ("scan_id,label\n1,cat\n2,cat\n3,owl\n4,owl\n", "names none of them"),
        ("row,label\n4,cat\n", "'4' is not among"),
        ("input,label,target\nx.png,cat,owl\n", "could each be"),
        ("x.png,cat\nz.png,owl\n", "no header"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, text, message):
    (tmp_path / "some.csv").write_text(text)
    with pytest.raises(camix.InputError, match=message):
        read_some_labels(tmp_path / "some.csv", 4, {"": FILES})


def test_ids_that_only_count_the_rows_of_unnamed_inputs_leave_them_in_order(tmp_path):
    (path := tmp_path / "some.csv").write_text("id,label\n1,cat\n2,dog\n3,owl\n")
    assert read_some_labels(path, 3, {})[0].tolist() == NAMES
    path.write_text("id,label\n2,dog\n1,cat\n3,owl\n")
    with pytest.raises(camix.InputError, match="column input"):
        read_some_labels(path, 3, {})


def test_some_labels_in_arrays(tmp_path):
    np.save(tmp_path / "a.npy", [0, -1, 2, -1])
    np.savez(tmp_path / "b.npz", index=[2, 0], labels=[2, 0])
    np.savez(tmp_path / "c.npz", images=np.zeros((4, 8, 8)), labels=[0, np.nan, 2, np.nan])
    for file in tmp_path.iterdir():
        assert label_indices(read_some_labels(file, 4, {})[0], 4, NAMES).tolist() == [0, -1, 2, -1]


def test_an_archive_of_labels_gives_ids_and_groups_as_a_table_does(tmp_path):
    columns = {"image": ["z.png", "x.png", "w.png"], "label": [2, 0, 1], "patient_id": [7, 8, 7]}
    np.savez(tmp_path / "some.npz", **columns)
    pd.DataFrame(columns).to_csv(tmp_path / "some.csv")
    for file in tmp_path.iterdir():
        labels, groups, _ = read_some_labels(file, 4, {"": FILES})
        assert labels.tolist() == ["0", "", "2", "1"] and groups.tolist() == [1, "", 0, 0]
