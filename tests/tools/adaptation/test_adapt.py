"""Adapting a run: BatchNorm's new statistics, and every command that uses them."""

import io
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict
from helpers import interrupted, saved_logits, tiny_config
from PIL import Image

import camix
from camix.cli import main
from camix.metrics import Predictions
from camix.metrics.metric import measure
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.sweep.experiment import find_experiment
from camix.tools.adaptation import scenarios
from camix.tools.adaptation.adjustments import ESTIMATE, Adjustment, NewInputs
from camix.tools.adaptation.batch_norm import Norms, baseline_in
from camix.tools.calibration.shift_test import Reference, Shift

pytestmark = pytest.mark.usefixtures("optimized_convolutions")


def convnet(**overrides):
    own = {"model__name": "convnet", "model__width": 16, "model__depth": 2, "ensemble__size": 2}
    return tiny_config(**own | overrides)


def faded(images):
    return (images // 4 + 120).astype(np.uint8)


def accuracy(found, labels):
    return np.mean(found.probs.argmax(1) == labels)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapt") / "run"
    camix.train(convnet(train__epochs=12), folder)
    return folder


@pytest.fixture(scope="module")
def test(run):
    return dataset_of(RunFolder(run)).held_out["test"]


@pytest.mark.slow
def test_renewing_towards_the_stored_statistics_is_batchnorm_in_training(test, tmp_path):
    camix.train(convnet(ensemble__method="single"), tmp_path)
    trained = camix.load(tmp_path).trained
    stored, images = flatten_dict(trained.variables["batch_stats"]), faded(test.inputs[:64])
    mean, var = (
        np.concatenate([x for path, x in sorted(stored.items()) if path[-1] == name])
        for name in ("mean", "var")
    )
    norms = Norms(trained)
    target = norms.target(np.array([[mean, var + mean**2]]), np.ones(1))
    logits, renewal = norms.reestimate(images, trained.predictor.framing, target)
    x = trained.model.preprocess(images.astype(np.float32))[None]
    expected = trained.model.outputs(trained.variables, x, train=True).logits
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    np.testing.assert_allclose(norms.applied(renewal)(images), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"ensemble__method": x} for x in ("deep", "dropout", "mimo", "packed", "rank1", "sngp")),
        {"posterior__method": "snapshots", "posterior__options__cycles": 2, "train__epochs": 4},
        {"posterior__method": "laplace"},
        {"augment__test_time": "flip"},
    ],
    ids=lambda x: next(iter(x.values())),
)
def test_every_model_is_renewed_and_no_prediction_depends_on_its_batch(settings, test, tmp_path):
    camix.train(convnet(**settings), tmp_path)
    images, classifier = faded(test.inputs), camix.load(tmp_path)
    found = camix.adapt(tmp_path, images)
    assert found.in_inputs and found.calibration.renewal is not None
    whole = classifier.decide(images, found.calibration)
    assert accuracy(whole, test.labels) > accuracy(classifier.predict(images), test.labels) + 0.1
    alone = classifier.decide(images[77], found.calibration)
    np.testing.assert_allclose(alone.probs[0], whole.probs[77], atol=1e-5)


@pytest.mark.slow
def test_a_corruption_is_undone_in_at_most_three_further_passes(run, test, monkeypatch):
    classifier, images = camix.load(run), faded(test.inputs)
    camix.adapt(run, images)  # It measures validation, once for the run.
    passes, renewed = [], Norms.reestimate
    monkeypatch.setattr(Norms, "reestimate", lambda *x: passes.append(1) or renewed(*x))
    order = np.argsort(test.labels)  # As a folder of classes gives them.
    after = classifier.decide(images, camix.adapt(run, images[order]).calibration)
    clean = accuracy(classifier.predict(test.inputs), test.labels)
    assert accuracy(classifier.predict(images), test.labels) < clean - 0.3
    assert accuracy(after, test.labels) > clean - 0.05 and 0 < len(passes) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("corrupt", [np.asarray, faded, lambda x: x // 10 * 9])
def test_a_set_of_one_class_is_not_taken_for_a_corruption(run, test, corrupt):
    classifier, gains = camix.load(run), []
    for label in range(10):
        images = corrupt(test.inputs[test.labels == label])
        after = classifier.decide(images, camix.adapt(run, images).calibration)
        gains.append(accuracy(after, label) - accuracy(classifier.predict(images), label))
    assert np.mean(gains) >= 0


@pytest.mark.slow
def test_inputs_of_validations_kind_change_nothing(run, test):
    found, classifier = camix.adapt(run, test.inputs), camix.load(run)
    assert not found.shifted
    after = classifier.decide(test.inputs, found.calibration)
    np.testing.assert_allclose(after.probs, classifier.predict(test.inputs).probs, atol=1e-6)


@pytest.mark.slow
def test_predict_evaluate_and_export_use_it_alike(run, test, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = np.flatnonzero(test.labels < 4)
    images, labels = faded(test.inputs[rows]), test.labels[rows]
    np.savez(new := tmp_path / "new.npz", images=images, labels=labels)
    found = json.loads(cli("adapt", run, new, f"--out={tmp_path}/cal.json", "--json"))
    assert found["shifted"] and found["in_shares"] and found["renewed_statistics"]
    flag = f"--calibration={tmp_path}/cal.json"
    table = pd.read_csv(io.StringIO(cli("predict", run, new, flag, "--probs")))
    card = json.loads(cli("evaluate", run, f"--data={new}", flag, "--json"))
    assert card["accuracy"] == pytest.approx(np.mean(table["class"] == labels))
    assert card["accuracy"] > card["before"]["accuracy"] + 0.3
    assert "(calibrated)" in cli("evaluate", run, flag)
    cli("export", run, flag, f"--out={tmp_path}/model.onnx")
    (probs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": images})
    np.testing.assert_allclose(probs, table.filter(like="prob_"), atol=1e-4)
    assert "saved predictions" in cli("score", run, flag, status=2)


@pytest.mark.slow
def test_predict_says_when_the_guarantees_are_gone(run, test, cli, capsys, tmp_path):
    cli("calibrate", run, f"--out={tmp_path}/cal.json", "--coverage=0.9")

    def warnings(images, *flags):
        np.save(tmp_path / "x.npy", images)
        assert main(["predict", str(run), f"{tmp_path}/x.npy", *flags]) == 0
        return [line for line in capsys.readouterr().err.splitlines() if "differ" in line]

    flag = f"--calibration={tmp_path}/cal.json"
    assert not (warnings(test.inputs) or warnings(test.inputs, flag))
    assert not warnings(faded(test.inputs[:29]), flag)
    (line,) = warnings(faded(test.inputs), flag)
    assert "sets no longer carry their guarantee" in line
    assert "confidence may be wrong" in warnings(faded(test.inputs))[0]


@pytest.mark.slow
def test_some_labels_of_a_folder_renew_the_sets(run, test, cli, capsys, tmp_path):
    train = dataset_of(RunFolder(run)).train.take(np.arange(5))
    (new := tmp_path / "new").mkdir()
    for number, image in enumerate([*train.inputs, *faded(test.inputs)]):
        Image.fromarray(image[..., 0]).save(new / f"{number}.png")
    labels = np.append(train.labels, test.labels[:200])
    some = pd.DataFrame({"file": [f"{i}.png" for i in range(205)], "label": labels})
    some.to_csv(tmp_path / "some.csv", index=False)
    cli("calibrate", run, f"--out={tmp_path}/cal.json", "--coverage=0.9")
    flags = f"--calibration={tmp_path}/cal.json", f"--out={tmp_path}/new.json", "--json"
    assert json.loads(cli("adapt", run, new, *flags))["coverage"] is None
    found = json.loads(cli("adapt", run, new, *flags, f"--labels={tmp_path}/some.csv"))
    assert found["coverage"] == 0.9 and found["n_labelled"] == 200
    sets = camix.load(run).decide(faded(test.inputs[200:]), tmp_path / "new.json").sets
    assert sets[np.arange(len(sets)), test.labels[200:]].mean() > 0.82


@pytest.mark.slow
def test_copies_are_no_further_evidence(run, test, cli, capsys, tmp_path):
    rows = np.random.RandomState(0).permutation(len(test))[:60].repeat(10)
    assert not camix.adapt(run, test.inputs[rows]).shifted
    np.save(tmp_path / "copies.npy", test.inputs[rows])
    assert main(["predict", str(run), f"{tmp_path}/copies.npy", "--probs"]) == 0
    printed = capsys.readouterr()
    assert "differ" not in printed.err
    subjects = pd.read_csv(io.StringIO(printed.out))["subject_id"]
    assert (pd.factorize(subjects)[0] == np.arange(60).repeat(10)).all()
    assert camix.adapt(run, faded(test.inputs[rows]), test.labels[rows]).labelled == 60
    with pytest.raises(camix.InputError, match="30 different inputs"):
        camix.adapt(run, test.inputs[rows[:200]], test.labels[rows[:200]])


@pytest.mark.slow
def test_labels_and_shares_count_classes_as_the_run_does(run, test):
    names, probs = [*"9876543210"], camix.load(run).predict(test.inputs).probs[:, ::-1]
    backwards = camix.calibrate(np.array(probs), test.labels.astype(str), class_names=names)
    options = {"calibration": backwards, "scaled": camix.load(run).scales_by_default}
    found = camix.adapt(run, test.inputs, test.labels, **options)
    assert found.measures["accuracy"][1] > 0.9
    found = camix.adapt(run, test.inputs, shares=np.arange(10) / 45, **options)
    assert found.shares["9"] == pytest.approx(0.2)


def test_a_weak_model_is_not_made_confident_of_what_a_corruption_leaves():
    """Its inputs are of even classes, and the renewal removes only half of a bias."""
    generator, labels = np.random.default_rng(0), np.arange(2000) % 5
    old, new = generator.normal(size=(2, 2000, 5)) + np.eye(5)[labels]
    before, after = (Predictions.from_logits(new + x * np.eye(5)[0], labels) for x in (3, 1.5))
    reference = Reference.of(Predictions.from_logits(old, labels))
    inputs = NewInputs(
        before, reference, labels, None, lambda *_: Adjustment(after, np.zeros((2, 1)))
    )
    unasked, asked = (inputs.choose(Shift(True, True), x).corrected for x in (None, ESTIMATE))
    assert measure(unasked)["ece"] < measure(before)["ece"] < measure(asked)["ece"]


@pytest.mark.slow
def test_labels_that_the_temperature_was_fitted_to_are_left_out(run, test):
    old = dataset_of(RunFolder(run)).held_out["validation"]
    inputs, labels = np.concatenate([old.inputs, test.inputs]), np.append(old.labels, test.labels)
    assert camix.adapt(run, inputs, labels).labelled == len(test)


@pytest.mark.slow
def test_copies_count_towards_the_shares(run, test):
    images = np.concatenate([test.inputs[test.labels == 0]] * 9 + [test.inputs[test.labels == 1]])
    assert camix.adapt(run, images).shares["0"] == pytest.approx(0.9, abs=0.05)


@pytest.mark.slow
def test_evaluating_the_labels_that_adapted_it_is_refused(run, test, cli, tmp_path):
    for name, rows in {"new": slice(150), "other": slice(150, None)}.items():
        np.savez(
            tmp_path / f"{name}.npz", images=faded(test.inputs[rows]), labels=test.labels[rows]
        )
    new, cal = tmp_path / "new.npz", tmp_path / "cal.json"
    cli("adapt", run, new, f"--labels={new}", f"--out={cal}")
    words = "evaluate", run, f"--calibration={cal}"
    assert "would flatter" in cli(*words, f"--data={new}", status=2)
    cli(*words, f"--data={tmp_path}/other.npz")
    np.savez(new, images=test.inputs, sample_weight=test.labels + 1)
    assert "have weights" in cli("adapt", run, new, f"--out={cal}", status=2)


@pytest.mark.slow
def test_a_run_adapts_once_its_training_data_is_gone(test, run, tmp_path):
    train = dataset_of(RunFolder(run)).train
    np.savez(data := tmp_path / "data.npz", images=train.inputs, labels=train.labels)
    for seed in "01":
        camix.train(convnet(data__name=str(data), seed=int(seed)), tmp_path / seed)
    camix.combine([tmp_path / "0", tmp_path / "1"], tmp_path / "both")
    norms, dataset = camix.load(tmp_path / "both").norms, dataset_of(RunFolder(tmp_path / "both"))
    expected = norms.class_moments(dataset.held_out["validation"], dataset.framing)
    data.unlink()
    assert camix.adapt(tmp_path / "0", faded(test.inputs)).calibration.renewal is not None
    kept = baseline_in(RunFolder(tmp_path / "both"), norms).moments
    np.testing.assert_allclose(kept, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_table_beside_the_images_gives_groups_and_no_weights(run, test, cli, tmp_path):
    for number, image in enumerate(test.inputs[:80]):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{number}.png")
    table = pd.DataFrame({"file": [f"{i}.png" for i in range(80)], "age": np.arange(80) % 35})
    table.assign(lesion_id=np.arange(80) // 2).to_csv(tmp_path / "about.csv", index=False)
    words = "adapt", run, tmp_path, "--json"
    assert json.loads(cli(*words))["n"] == camix.adapt(run, tmp_path).examples == 40
    assert json.loads(cli(*words, "--group-column=age"))["n"] == 35
    assert "no 'ward'" in cli(*words, "--group-column=ward", status=2)
    assert "--weight-column=none" in cli(*words, "--weight-column=age", status=2)
    table.assign(sample_weight=table.age).to_csv(tmp_path / "about.csv", index=False)
    assert "--weight-column=none" in cli(*words, status=2)
    assert json.loads(cli(*words, "--weight-column=none"))["n"] == 80


@pytest.mark.slow
def test_a_model_without_batchnorm_gets_the_test_and_the_shares(test, tmp_path):
    camix.train(tiny_config(), tmp_path)
    found = camix.adapt(tmp_path, test.inputs[test.labels < 2])
    assert not found.in_inputs and found.shares["0"] + found.shares["1"] > 0.9
    found = camix.adapt(tmp_path, faded(test.inputs))
    assert found.in_inputs and found.shares is found.calibration.renewal is None


@pytest.mark.slow
def test_a_run_that_kept_no_looks_makes_them_again(run, test, tmp_path):
    old = shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("looks.*"))
    assert camix.adapt(old, faded(test.inputs)).in_inputs
    ours, theirs = (np.load(each / "predictions/looks.npz") for each in (run, old))
    np.testing.assert_array_equal(ours["covariance"], theirs["covariance"])


@pytest.mark.slow
def test_the_experiment_and_evaluate_give_the_table(run, test, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(scenarios, "SIZES", dict.fromkeys(scenarios.SIZES, 2))
    monkeypatch.setattr(scenarios, "TYPES", ("contrast", "brightness"))
    found = json.loads(cli("evaluate", run, "--shift", "--adapt", "--json"))
    even = found["trials"][0]
    assert even["sets"] == 10 and even["after"]["accuracy"] > even["before"]["accuracy"] + 0.1
    assert found == RunFolder(run).read("adaptation.json")
    few = json.loads(cli("evaluate", run, "--shift", "--adapt", "--json", "--limit=40"))["trials"]
    assert max(x["n"] for x in few) == 40 and len({x["inputs"] for x in few}) == len(few)
    np.savez(tmp_path / "new.npz", images=faded(test.inputs), labels=test.labels)
    assert "With 100 labels" in cli("evaluate", run, f"--data={tmp_path}/new.npz", "--adapt")
    flags = "--config=digits", "--config.train.epochs=1", "--seeds=1", f"--workdir={tmp_path}"
    assert "Deep Ensemble, Corrupted, one class" in cli("reproduce", "adaptation", *flags)
    assert "--shift or --data" in cli("evaluate", run, "--adapt", status=2)


@pytest.mark.slow
def test_refit_norm_takes_the_statistics_of_unmixed_images(tmp_path, monkeypatch, save_every_epoch):
    def config(refits):
        return convnet(ensemble__method="single", mixing__method="mixup", train__refit_norm=refits)

    camix.train(config(False), tmp_path / "kept")
    interrupted(config(True), tmp_path / "refitted", monkeypatch)
    camix.train(config(True), tmp_path / "refitted")
    kept, refitted = (camix.load(tmp_path / name).trained for name in ("kept", "refitted"))
    jax.tree.map(np.testing.assert_array_equal, *(x.variables["params"] for x in (kept, refitted)))
    dataset = dataset_of(RunFolder(tmp_path / "kept"))
    x = kept.model.preprocess(dataset.train.inputs.astype(np.float32))
    kernel = kept.variables["params"]["network_0"]["Linear_0"]["kernel"]
    expected = np.asarray(camix.models.ops.convolve(x, kernel, 2)).var((0, 1, 2))
    before, after = (
        each.variables["batch_stats"]["network_0"]["BatchNorm_0"]["var"] / expected
        for each in (kept, refitted)
    )
    assert before.mean() < 0.95
    np.testing.assert_allclose(after, 1, atol=0.02)
    test = dataset.held_out["test"].inputs
    np.testing.assert_allclose(refitted(test), saved_logits(tmp_path / "refitted"), atol=1e-5)


@pytest.mark.slow
def test_refit_norm_is_only_for_runs_that_mix_and_not_for_the_papers_tables():
    assert Config(convnet(train__refit_norm=True)).key == Config(convnet()).key
    assert camix.load_config("cifar10_6k").train.refit_norm
    for name in ("compounding", "main_table", "camixup", "shift", "leaderboard", "posteriors"):
        runs = find_experiment(name)[1].trials("cifar10_6k", {}, 1)
        assert not any(each.config.train.refit_norm for each in runs)
