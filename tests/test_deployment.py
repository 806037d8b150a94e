"""A finished run put to use: calibrated, evaluated on new data, asked to decide, and exported."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from conftest import tiny_config
from PIL import Image
from sklearn.metrics import roc_auc_score
from tiny_models import COLOURS, write_model, write_photos

import camix
from camix.data.dataset import load_dataset
from camix.runs.folder import RunFolder

DIGITS = load_dataset("digits").held_out["test"]
NOISE = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 1), np.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("deployed") / "run"
    camix.train(tiny_config(data__validation=0.2, data__holdout=0.2), workdir)
    return workdir


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def photos(tmp_path, monkeypatch, own_cache):
    """A run of the config `photos` in the folder `run`, on a tiny model."""
    monkeypatch.chdir(tmp_path)
    settings = {"model.pretrained": write_model(tmp_path / "tiny"), "train.epochs": 4}
    settings |= {"data.name": write_photos(tmp_path / "photos"), "data.folds": 3}
    settings |= {"train.learning_rate": 0.02, "train.batch_size": 8}
    camix.train(camix.load_config("photos", settings), "run")


def test_guarantees_come_from_the_holdout_and_nothing_from_test(run, cli):
    flags = "--coverage=0.9", "--risk=0.2", "--method=temperature"
    assert "fitted on the holdout" in cli("calibrate", run, "--out=cal.json", *flags)
    fitted, folder = camix.Calibration.load("cal.json"), RunFolder(run)
    assert fitted.calibrator.temperature == folder.read("result.json")["temperature"]
    held = folder.predictions("holdout")
    covered = fitted.apply(held["logits"], logits=True).sets[range(252), held["labels"]]
    assert covered.sum() == np.ceil(253 * 0.9)
    test = folder.predictions("test")
    folder.write_predictions("test", logits=-test["logits"], labels=test["labels"])
    cli("calibrate", run, "--out=again.json", *flags)
    assert camix.Calibration.load("again.json").to_json() == fitted.to_json()


def test_validation_serves_a_guarantee_only_if_no_policy_read_it(tmp_path, cli):
    words = "calibrate", f"--out={tmp_path}/cal.json", "--coverage=0.9"
    for policy in ("mixup", "camixup"):
        camix.train(tiny_config(mixing__method=policy), tmp_path / policy)
    assert "the other half of validation" in cli(*words, tmp_path / "mixup")
    assert "needs 230 examples" in cli(*words, tmp_path / "mixup", "--risk=0.01", status=2)
    assert "--config.data.holdout" in cli(*words, tmp_path / "camixup", status=2)
    assert "Method:" in cli(*words[:2], tmp_path / "camixup")


def test_predict_decides_only_with_a_calibration(run, cli):
    np.save("new.npy", np.concatenate([DIGITS.inputs, NOISE]))
    plain = cli("predict", run, "new.npy")
    assert plain.splitlines()[0] == "input,class,confidence,disagreement"
    cli("calibrate", run, "--out=cal.json", "--coverage=0.9", "--risk=0.1", "--false-alarms=0.1")
    table = pd.read_csv(io.StringIO(cli("predict", run, "new.npy", "--calibration=cal.json")))
    logits = camix.load(run).logits("new.npy")
    wanted = camix.Calibration.load("cal.json").apply(logits, logits=True)
    assert np.allclose(table["confidence"], wanted.confidence, atol=1e-6)
    assert (table["abstain"] == wanted.abstain).all()
    assert (table["set_size"] == wanted.sets.sum(1)).all()
    assert 0.03 < table["unfamiliar"][:-50].mean() < 0.17 < 0.8 < table["unfamiliar"][-50:].mean()
    assert cli("predict", run, "new.npy") == plain


def test_a_calibration_in_another_order_of_classes_gives_the_same(run):
    held, classifier = RunFolder(run).predictions("holdout"), camix.load(run)
    logits, names = held["logits"], np.array(classifier.class_names)
    options = {"logits": True, "method": "vector", "coverage": 0.8}
    first, second = (
        classifier.decide(
            DIGITS.inputs,
            camix.calibrate(logits[..., x], names[held["labels"]], class_names=names[x], **options),
        )
        for x in (np.arange(10), np.roll(np.arange(10), 3))
    )
    assert (
        np.allclose(first.probs, second.probs, atol=1e-4) and first.class_name == second.class_name
    )
    assert (first.sets != second.sets).mean() < 1e-3


def test_a_rerun_drops_the_old_features_and_warns_of_the_old_calibration(run, cli):
    cli("calibrate", run, "--out=cal.json", "--method=none")
    config = RunFolder(run).config()
    camix.train(camix.load_config(config, {"seed": 1}), "other")
    with pytest.warns(UserWarning, match="fitted for another model"):
        camix.load("other").decide(NOISE, "cal.json")
    assert (run / "predictions/familiar.npz").exists()
    camix.train(config, run, rerun=True)
    assert not (run / "predictions/familiar.npz").exists()


def test_evaluate_on_new_arrays_and_strangers(run, cli):
    names = np.array([*"9876543210"])
    np.savez("new.npz", x_test=DIGITS.inputs, y_test=9 - DIGITS.labels, class_names=names)
    np.save("noise.npy", NOISE)
    own, new = (
        json.loads(cli("evaluate", run, "--ood=noise.npy", "--json", *more))
        for more in ([], ["--data=new.npz"])
    )
    test = json.loads(cli("evaluate", run, "--json"))["test"]
    assert (new["n"], new["accuracy"], new["nll"]) == pytest.approx(
        (539, test["accuracy"], test["nll"])
    )
    assert [*own["ood"]] == [
        "max_probability",
        "entropy",
        "mutual_information",
        "energy",
        "distance",
    ]
    assert all(own["ood"][x] == pytest.approx(new["ood"][x], abs=1e-3) for x in own["ood"])
    confidence = camix.load(run).predict(np.concatenate([DIGITS.inputs, NOISE])).confidence
    wanted = roc_auc_score(np.arange(589) < 539, confidence)
    assert own["ood"]["max_probability"]["auroc"] == pytest.approx(wanted, abs=1e-3)
    assert "FPR95" in cli("evaluate", run, "--ood=noise.npy")


def test_folders_are_matched_by_name_and_the_training_data_may_go(photos, cli, tmp_path):
    write_photos(tmp_path / "next", 5, seed=1, colours={"red": COLOURS["red"]})
    found = json.loads(cli("evaluate", "run", "--data=next", "--json"))
    assert (found["n"], found["accuracy"]) == (5, 1)
    write_photos(tmp_path / "next", 5, colours={"pink": (255, 0, 255)})
    assert "has the class 'pink'" in cli("evaluate", "run", "--data=next", status=2)

    cli("calibrate", "run", "--out=cal.json", "--method=none")
    shutil.rmtree("photos")
    Image.new("RGB", (40, 40), "white").save("white.png")
    assert camix.load("run").decide("white.png", "cal.json").unfamiliar.tolist() == [True]
    (tmp_path / "run/predictions/familiar.npz").unlink()
    with pytest.warns(UserWarning, match="training data is needed once more"):
        assert camix.load("run").decide("white.png", "cal.json").unfamiliar is None


def test_a_report_shows_classes_and_the_most_confident_mistakes(tmp_path, cli):
    alike = write_photos(tmp_path / "alike", 30, colours=dict.fromkeys(["a", "<b>"], (99, 99, 99)))
    result = camix.train(tiny_config(data__name=alike, train__batch_size=8), tmp_path / "run")
    saved = RunFolder(tmp_path / "run").predictions("mistakes")
    files = [alike / name.decode() for name in saved["files"]]
    found = camix.load(tmp_path / "run").predict(files)
    assert len(files) == round(12 * (1 - result["test"]["accuracy"])) > 0
    assert all(file.parent.name != name for file, name in zip(files, found.class_name, strict=True))
    assert (np.diff(found.confidence) <= 1e-6).all()
    cli("report", tmp_path / "run")
    report = tmp_path / "run/report"
    assert {"mistakes.png", "confusion.pdf", "risk_coverage.png"} < {
        x.name for x in report.iterdir()
    }
    rows = [line.split(" | ") for line in (report / "classes.md").read_text().splitlines()[4:6]]
    accuracies = [float(row[2]) for row in rows]
    assert np.mean(accuracies) == pytest.approx(100 * result["test"]["accuracy"], abs=0.1)
    assert "<b>" not in (report / "report.html").read_text()


def run_exported(inputs):
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    return session.run(None, {session.get_inputs()[0].name: inputs})[0], metadata


CONVNET = {"model__name": "convnet", "model__width": 4, "model__depth": 1}
FAST = {"model__name": "airbench", "model__width": 4, "model__depth": 1, "model__whiten": True}


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"ensemble__method": "single", "augment__test_time": "flip_and_shift", **FAST}, "matrix"),
        ({"ensemble__method": "batch", **CONVNET}, "temperature"),
        ({"ensemble__method": "deep"}, "isotonic"),
        ({"data__name": "five_clusters", "ensemble__method": "lora"}, None),
        *[({"ensemble__method": kind}, None) for kind in ("mimo", "packed", "sngp", "tabm")],
    ],
)
def test_onnx_runtime_gives_what_predict_does(settings, method, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    config = tiny_config(**settings, train__epochs=1)
    camix.train(config, "run")
    inputs, classifier = load_dataset(**config.data).held_out["test"].inputs[:33], camix.load("run")
    if method:
        cli("calibrate", "run", "--out=cal.json", f"--method={method}")
    cli("export", "run", "--out=model.onnx", *["--calibration=cal.json"] * bool(method))
    wanted = classifier.decide(inputs, "cal.json") if method else classifier.predict(inputs)
    for count in (1, 33):
        probs, metadata = run_exported(inputs[:count])
        assert np.abs(probs - wanted.probs[:count]).max() < 1e-4
    assert json.loads(metadata["class_names"]) == list(classifier.class_names)


def test_a_mistranslated_model_is_not_written(tmp_path, cli, monkeypatch):
    import jax2onnx

    camix.train(tiny_config(ensemble__method="single", train__epochs=1), tmp_path)
    convert = jax2onnx.to_onnx
    monkeypatch.setattr(
        jax2onnx, "to_onnx", lambda f, *rest, **more: convert(lambda x: 1 - f(x), *rest, **more)
    )
    assert "mistranslated" in cli("export", tmp_path, f"--out={tmp_path}/m.onnx", status=2)
    assert not (tmp_path / "m.onnx").exists()


def test_exported_photos_need_only_the_manuals_code(photos, cli, tmp_path, request):
    cli("export", "run", "--out=model.onnx")
    shutil.copy("photos/red/0-0.png", "photo.jpg")
    manual = (request.config.rootpath / "docs/decisions.md").read_text()
    program = manual.partition("## Export")[2].partition("```python\n")[2].partition("```")[0]
    program = f"import sys; sys.modules['jax'] = None\n{program}\nnp.save('probs.npy', probs)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert np.abs(np.load("probs.npy") - camix.load("run").predict("photo.jpg").probs).max() < 1e-4


def test_what_cannot_be_exported_says_why(tmp_path, cli):
    camix.train(tiny_config(ensemble__method="dropout"), tmp_path)
    assert "draws random numbers" in cli("export", tmp_path, f"--out={tmp_path}/m.onnx", status=2)
    assert "overwrite a run's" in cli("export", tmp_path, f"--out={tmp_path}/run.json", status=2)
