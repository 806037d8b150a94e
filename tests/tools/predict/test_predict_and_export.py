"""A finished run put to use: calibrated, evaluated on new data, asked to decide, and exported."""

import base64
import io
import json
import re
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import COLOURS, tiny_config, write_model, write_photos
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

import camix
from camix.data import image_files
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


@pytest.mark.slow
def test_validation_serves_a_guarantee_only_if_no_policy_read_it(tmp_path, cli):
    words = "calibrate", f"--out={tmp_path}/cal.json", "--coverage=0.9"
    for policy in ("mixup", "camixup"):
        camix.train(tiny_config(mixing__method=policy), tmp_path / policy)
    assert "the other half of validation" in cli(*words, tmp_path / "mixup")
    assert "needs 230 examples" in cli(*words, tmp_path / "mixup", "--risk=0.01", status=2)
    assert "--config.data.holdout" in cli(*words, tmp_path / "camixup", status=2)
    assert "Method:" in cli(*words[:2], tmp_path / "camixup")


@pytest.mark.slow
def test_predict_decides_only_with_a_calibration(run, cli):
    np.save("new.npy", np.concatenate([DIGITS.inputs, NOISE]))
    plain = cli("predict", run, "new.npy")
    assert plain.splitlines()[0] == "input,class,confidence,disagreement,made_by"
    cli("calibrate", run, "--out=cal.json", "--coverage=0.9", "--risk=0.1", "--false-alarms=0.1")
    table = pd.read_csv(io.StringIO(cli("predict", run, "new.npy", "--calibration=cal.json")))
    logits = camix.load(run).logits("new.npy")
    wanted = camix.Calibration.load("cal.json").apply(logits, logits=True)
    assert np.allclose(table["confidence"], wanted.confidence, atol=1e-6)
    assert (table["abstain"] == wanted.abstain).all()
    assert (table["set_size"] == wanted.sets.sum(1)).all()
    assert 0.03 < table["unfamiliar"][:-50].mean() < 0.17 < 0.8 < table["unfamiliar"][-50:].mean()
    assert cli("predict", run, "new.npy") == plain


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_rerun_drops_the_old_features_and_refuses_the_old_calibration(run, cli):
    cli("calibrate", run, "--out=cal.json", "--method=none")
    config = RunFolder(run).config()
    camix.train(camix.load_config(config, {"seed": 1}), "other")
    with pytest.raises(camix.InputError, match="fitted for another model"):
        camix.load("other").decide(NOISE, "cal.json")
    assert (run / "predictions/familiar.npz").exists()
    camix.train(config, run, rerun=True)
    assert not (run / "predictions/familiar.npz").exists()


@pytest.mark.slow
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
    both = np.concatenate([DIGITS.inputs, NOISE])
    confidence = camix.load(run).predict(both, scaled=False).confidence
    wanted = roc_auc_score(np.arange(589) < 539, confidence)
    assert own["ood"]["max_probability"]["auroc"] == pytest.approx(wanted, abs=1e-3)
    assert "FPR95" in cli("evaluate", run, "--ood=noise.npy")


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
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
    page = (report / "report.html").read_text()
    assert "<b>" not in page
    assert base64.b64encode((report / "mistakes.png").read_bytes()).decode() not in page
    assert base64.b64encode((report / "confusion.png").read_bytes()).decode() in page
    text = re.sub(r"base64,[^\"]*", "", page)
    assert not re.search(rf"{tmp_path.name}|alike|\.png", text)


def run_exported(inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    return session.run(None, {session.get_inputs()[0].name: inputs})[0], metadata


CONVNET = {"model__name": "convnet", "model__width": 4, "model__depth": 1}
FAST = {"model__name": "airbench", "model__width": 4, "model__depth": 1, "model__whiten": True}


def narrow_digits(directory):
    whole = load_dataset("digits").train
    return camix.data.Source(
        camix.data.Split(whole.inputs[:, :, 1:6], whole.labels), [*"0123456789"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"ensemble__method": "single", "augment__test_time": "flip_and_shift", **FAST}, "matrix"),
        ({"ensemble__method": "batch", **CONVNET}, "temperature"),
        ({"ensemble__method": "deep"}, "isotonic"),
        ({"data__name": "five_clusters", "ensemble__method": "lora"}, None),
        *[({"ensemble__method": kind}, None) for kind in ("mimo", "packed", "sngp", "tabm")],
        ({"ensemble__method": "turned", "ensemble__size": 5, "data__name": narrow_digits}, None),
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


@pytest.mark.slow
def test_a_mistranslated_model_is_not_written(tmp_path, cli, monkeypatch):
    import jax2onnx

    camix.train(tiny_config(ensemble__method="single", train__epochs=1), tmp_path)
    convert = jax2onnx.to_onnx
    monkeypatch.setattr(
        jax2onnx, "to_onnx", lambda f, *rest, **more: convert(lambda x: 1 - f(x), *rest, **more)
    )
    assert "mistranslated" in cli("export", tmp_path, f"--out={tmp_path}/m.onnx", status=2)
    assert not (tmp_path / "m.onnx").exists()


def write_deep_colour(path, pixels):
    """A PNG of 16 bits a channel, which Pillow cannot write."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def check_the_manuals_program(files, request):
    example = request.config.rootpath / "examples/onnx_predict.py"
    program = (
        "import runpy, sys; sys.modules['jax'] = None; sys.argv.pop(0)\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    words = [sys.executable, "-c", program, example, "model.onnx"]
    printed = [subprocess.check_output([*words, file]) for file in files]
    found = np.array([list(json.loads(each).values()) for each in printed])
    assert np.abs(found - camix.load("run").predict(files).probs).max() < 1e-4


@pytest.mark.slow
def test_exported_photos_need_only_the_manuals_code(photos, cli, tmp_path, request):
    cli("export", "run", "--out=model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (24, 600, 4), np.uint8)
    Image.fromarray(pixels[:, :30]).save("clear.png")
    Image.fromarray(pixels[:, :30]).quantize(8).save("palette.png")
    Image.fromarray(pixels[..., :3]).save("strip.png")
    files = ["photos/red/0-0.png", "clear.png", "palette.png", "strip.png"]
    check_the_manuals_program(files, request)


@pytest.mark.slow
def test_exported_scans_of_16_bits_need_only_the_manuals_code(tmp_path, monkeypatch, cli, request):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for index in range(40):
        (folder := tmp_path / "scans" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(1000, 1300 + 200 * (index % 2), (8, 8), np.uint16)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    small = {"train__batch_size": 8, "train__epochs": 1, "train__learning_rate": 1e-4}
    camix.train(tiny_config(data__name="scans", **small), "run")
    cli("export", "run", "--out=model.onnx")
    write_deep_colour(tmp_path / "colour.png", generator.integers(900, 1500, (9, 11, 3)))
    check_the_manuals_program(["scans/a/0.png", "scans/b/1.png", "colour.png"], request)


@pytest.mark.slow
def test_predict_and_export_are_scaled_unless_told_otherwise(run, cli):
    classifier, inputs = camix.load(run), DIGITS.inputs[:50]
    raw = scipy.special.softmax(classifier.logits(inputs), -1).mean(0)
    scaled = scipy.special.softmax(np.log(raw) / classifier.temperature, -1)
    assert np.abs(scaled - raw).max() > 0.01
    np.save("new.npy", inputs)
    for flags, options, wanted in [([], {}, scaled), (["--no-scaled"], {"scaled": False}, raw)]:
        table = pd.read_csv(io.StringIO(cli("predict", run, "new.npy", "--probs", *flags)))
        cli("export", run, "--out=model.onnx", *flags)
        found = table.filter(like="prob_"), classifier.predict(inputs, **options).probs
        for probs in (*found, run_exported(inputs)[0]):
            np.testing.assert_allclose(probs, wanted, atol=1e-5)


@pytest.mark.slow
def test_an_export_with_spared_classes_after_the_temperature_is_predicts(run, cli):
    rows = np.flatnonzero(DIGITS.labels != 3)
    np.save("new.npy", DIGITS.inputs[rows])
    np.save("labels.npy", DIGITS.labels[rows])
    cli("predict", run, "new.npy", "--probs", "--out=fit.csv")
    cli("calibrate", "fit.csv", "--labels=labels.npy", "--method=vector", "--out=cal.json")
    cli("apply", "cal.json", "fit.csv", "--out=applied.csv")
    cli("export", run, "--out=model.onnx", "--calibration=cal.json")
    wanted = pd.read_csv("applied.csv").filter(like="prob_")
    np.testing.assert_allclose(
        camix.load(run).decide("new.npy", "cal.json").probs, wanted, atol=1e-4
    )
    np.testing.assert_allclose(run_exported(DIGITS.inputs[rows])[0], wanted, atol=1e-4)


@pytest.mark.slow
def test_a_calibration_fits_one_model_in_one_state(run, cli):
    np.save("new.npy", DIGITS.inputs)
    np.save("labels.npy", DIGITS.labels)
    camix.train(camix.load_config(RunFolder(run).config(), {"seed": 1}), "other")
    cli("calibrate", "other", "--out=other.json")
    cli("predict", run, "new.npy", "--probs", "--out=scaled.csv")
    cli("predict", run, "new.npy", "--probs", "--no-scaled", "--out=raw.csv")
    for words in [
        ("score", run),
        ("score", run / "predictions/test.npz"),
        ("score", "raw.csv", "--labels=labels.npy"),
        ("predict", run, "new.npy"),
        ("export", run, "--out=model.onnx"),
    ]:
        assert "another model" in cli(*words, "--calibration=other.json", status=2)
    assert "another model" in cli("apply", "other.json", "raw.csv", "--out=x.csv", status=2)

    cli("calibrate", "scaled.csv", "--labels=labels.npy", "--out=of_scaled.json")
    assert "with --scaled" in cli("apply", "of_scaled.json", "raw.csv", "--out=x.csv", status=2)
    flags = "--calibration=of_scaled.json", "--no-scaled"
    assert "raw probabilities" in cli("predict", run, "new.npy", *flags, status=2)
    cli("calibrate", run, "--out=of_raw.json")
    assert "--no-scaled" in cli("apply", "of_raw.json", "scaled.csv", "--out=x.csv", status=2)

    classifier = camix.load(run)
    probs = classifier.predict("new.npy").probs
    with pytest.raises(camix.InputError, match="scaled=False"):
        camix.Calibration.load("of_raw.json").apply(probs[:10])
    known = camix.calibrate(probs, DIGITS.labels, method="none")
    np.testing.assert_allclose(classifier.decide("new.npy", known).probs, probs, atol=1e-5)
    with pytest.raises(camix.InputError, match="already"):
        known.apply(known.apply(probs).probs)
    (unsure := camix.calibrate(probs.copy(), DIGITS.labels, method="none")).save("unsure.json")
    assert "made_by" in cli("score", run, "--calibration=unsure.json", status=2)
    with pytest.raises(camix.InputError, match="scaled=True or False"):
        classifier.decide(NOISE, unsure)
    found = classifier.decide(NOISE, unsure, scaled=True)
    np.testing.assert_allclose(found.probs, classifier.predict(NOISE).probs, atol=1e-5)


def test_evaluate_shows_each_class(run, cli):
    found = json.loads(cli("evaluate", run, "--json"))["test"]["classes"]
    guesses = camix.load(run).predict(DIGITS.inputs).probs.argmax(1)
    precision, recall, _, count = precision_recall_fscore_support(DIGITS.labels, guesses)
    for key, wanted in {"precision": precision, "recall": recall, "count": count}.items():
        np.testing.assert_allclose([each[key] for each in found], wanted)
    assert "Recall  Precision" in cli("evaluate", run)


@pytest.mark.slow
def test_heic_is_read_or_refused_and_a_damaged_photo_costs_only_its_row(
    photos, cli, tmp_path, monkeypatch
):
    (tmp_path / "new").mkdir()
    for index, suffix in enumerate(["HEIC"] * 4 + ["jpg"] * 2):
        Image.open(f"photos/red/0-{index}.png").save(f"new/{index}.{suffix}")
    assert len(cli("predict", "run", "new").splitlines()) == 7
    (cut := tmp_path / "new/5.jpg").write_bytes(cut.read_bytes()[:-150])
    assert "5.jpg" in cli("predict", "run", "new", "--out=some.csv", status=1)
    assert list(pd.read_csv("some.csv")["input"]) == [*(f"{i}.HEIC" for i in range(4)), "4.jpg"]

    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(image_files, "_suffixes", lambda: (".jpg", ".png"))
    assert "camix[heic]" in cli("predict", "run", "new", status=2)


@pytest.mark.slow
def test_a_table_of_features_is_told_how_to_become_arrays(run, cli):
    pd.DataFrame({"a": [1.0, 2.0], "label": [0, 1]}).to_csv("table.csv", index=False)
    assert "numpy.savez" in cli("predict", run, "table.csv", status=2)
    assert "numpy.savez" in cli("train", "--config.data.name=table.csv", "--workdir=x", status=2)


@pytest.mark.slow
def test_what_cannot_be_exported_says_why(tmp_path, cli):
    camix.train(tiny_config(ensemble__method="dropout"), tmp_path)
    assert "draws random numbers" in cli("export", tmp_path, f"--out={tmp_path}/m.onnx", status=2)
    assert "--force" in cli("export", tmp_path, f"--out={tmp_path}/run.json", status=2)
