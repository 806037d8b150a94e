"""What earlier releases wrote still opens, and their seeds still give their logits.

`format-2.tar.gz` was written by d27564e, `format-1-24ad13c.tar.gz` by that commit, and the other
two archives by 4067d36. Never regenerate them.
"""

import json
import os
import runpy
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import STORED, saved_logits, slow, tiny_config

import camix
from camix.data.dataset import load_dataset
from camix.runs.exposure import dataset_of, uses_of
from camix.runs.folder import RunFolder
from camix.runs.identity import Config


def unpack(name, directory):
    with tarfile.open(STORED / name) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def experiment(tmp_path):
    """`kinds.py`, and in `results/` its runs: one of each kind, and a forest."""
    return unpack("format-1-experiment.tar.gz", tmp_path)


@pytest.mark.parametrize("kind", ["batch", *slow("single", "dropout", "deep")])
def test_each_kind_loads_resumes_and_trains_to_the_same_logits(kind, experiment):
    (workdir,) = experiment.glob(f"results/runs/*-{kind}-*")
    config, expected = RunFolder(workdir).config(), saved_logits(workdir)
    assert Config(config).name == workdir.name
    test = load_dataset(**config.data).held_out["test"]
    np.testing.assert_allclose(camix.load(workdir).logits(test.inputs), expected, atol=1e-4)

    (workdir / "result.json").unlink()
    shutil.rmtree(workdir / "checkpoints/3")
    before = RunFolder(workdir).history()[:2]
    with pytest.raises(camix.InputError, match="code has changed"):
        camix.train(workdir / "config.json", workdir)
    camix.train(workdir / "config.json", workdir, reuse=True)
    assert RunFolder(workdir).history()[:2] == before  # Times and all, so it did resume.
    np.testing.assert_allclose(saved_logits(workdir), expected, atol=1e-3)

    camix.train(config, experiment / "anew")
    np.testing.assert_allclose(saved_logits(experiment / "anew"), expected, atol=1e-3)


@pytest.mark.slow
def test_its_runs_are_reported_and_reused_on_request(experiment, cli):
    results = experiment / "results"
    before = {path: path.read_bytes() for path in results.glob("runs/*/*.json")}
    assert "Deep Ensemble, forgetting CAMixup, blend cutmix" in cli("report", results)
    with pytest.raises(camix.InputError, match=r"code has changed since .* more.*--reuse"):
        camix.Experiment("Kinds", **rows_of(experiment / "kinds.py")).run(results)
    assert "1 (1 on older code)" in cli(
        "reproduce", experiment / "kinds.py", f"--workdir={results}", "--reuse"
    )
    assert {path: path.read_bytes() for path in before} == before
    assert "code has changed" in (results / "kinds/report.html").read_text()


def rows_of(file):
    experiment = runpy.run_path(str(file))["EXPERIMENT"]
    return {"rows": experiment.rows, "settings": experiment.settings, "seeds": 1}


def test_a_forests_report_names_no_ensemble(experiment, cli):
    (workdir,) = experiment.glob("results/runs/*-forest-*")
    printed = cli("report", workdir)
    assert "Random forest, Mixup" in printed and "Ensemble" not in printed
    camix.train(workdir / "config.json", experiment / "anew")
    np.testing.assert_allclose(saved_logits(experiment / "anew"), saved_logits(workdir), atol=1e-6)


def test_its_damaged_config_is_never_replaced_by_another_runs(tmp_path, cli):
    workdir = unpack("format-1.tar.gz", tmp_path) / "run"
    (workdir / "config.json").write_text("{")
    assert "Add --rerun" in cli("train", f"--workdir={workdir}", status=2)


def test_a_folder_of_format_1_opens_whole(tmp_path, cli):
    workdir = unpack("format-1.tar.gz", tmp_path) / "run"
    config = RunFolder(workdir).config()
    test = load_dataset(**config.data).held_out["test"]
    expected = saved_logits(workdir)
    np.testing.assert_allclose(camix.load(workdir).logits(test.inputs), expected, atol=1e-4)
    assert "BatchEnsemble, CAMixup" in cli("report", workdir)
    (workdir / "result.json").unlink()
    cli("train", f"--config={workdir}/config.json", f"--workdir={workdir}", "--reuse")
    np.testing.assert_allclose(saved_logits(workdir), expected, atol=1e-4)
    RunFolder(workdir).write("result.json", {"format": 99})
    assert "newer camix" in cli("evaluate", workdir, status=2)


@pytest.fixture
def stored(tmp_path):
    """Runs, and beside each its predictions for `new.npy`; and two calibrations of `cutmix`."""
    return unpack("format-1-24ad13c.tar.gz", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sngp", "rank1", "cutmix"])
def test_a_method_whose_default_changed_keeps_its_meaning(name, stored):
    workdir = stored / name
    config = camix.load_config(workdir / "config.json")
    assert Config(config).key == RunFolder(workdir).read("run.json")["key"]
    expected = pd.read_csv(stored / f"{name}.csv").filter(like="prob_")
    found = camix.load(workdir).predict(stored / "new.npy", scaled=False)
    np.testing.assert_allclose(found.probs, expected, atol=1e-4)
    camix.train(config, stored / "anew")
    np.testing.assert_allclose(saved_logits(stored / "anew"), saved_logits(workdir), atol=2e-3)

    saved = json.loads((workdir / "config.json").read_text())
    assert Config(camix.load_config(saved)).key != Config(config).key


def test_a_subclass_keeps_the_former_defaults_of_its_kind(experiment):
    class Mine(camix.models.MCDropout):
        pass

    (workdir,) = experiment.glob("results/runs/*-dropout-*")
    config = RunFolder(workdir).config()
    config = camix.load_config(config)
    config.ensemble.options = {}  # As a subclass's config has none.
    (workdir / "config.json").write_text(json.dumps({"format": 2} | config.to_dict()))
    classifier = camix.load(workdir, kind=Mine(config.ensemble.size, config.ensemble.dropout_rate))
    test = load_dataset(**config.data).held_out["test"]
    np.testing.assert_allclose(classifier.logits(test.inputs), saved_logits(workdir), atol=1e-4)


def test_calibration_files_of_format_1_decide_as_they_did(stored, cli, monkeypatch):
    monkeypatch.chdir(stored)
    cli("predict", "cutmix", "new.npy", "--probs", "--calibration=of_run.json", "--out=run.csv")
    cli("apply", "of_file.json", "cutmix.csv", "--out=file.csv")
    for name in ("run", "file"):
        expected = pd.read_csv(f"of_{name}.csv")
        found = pd.read_csv(f"{name}.csv")[[*expected]]
        ours, theirs = (x.filter(like="prob_").to_numpy() for x in (found, expected))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
        # An adaptive set's draw is a hash of four decimals, which processors can round apart.
        # A row that repeats an earlier one no longer shares its draw.
        rows = (ours.round(4) == theirs.round(4)).all(1) & ~pd.DataFrame(theirs).duplicated()
        assert rows.sum() > 20
        pd.testing.assert_frame_equal(found[rows], expected[rows], atol=1e-4)
    words = "predict", "sngp", "new.npy", "--calibration=of_run.json"
    assert "another model" in cli(*words, status=2)


def test_a_run_with_copies_keeps_its_split_and_knows_what_it_has_seen(stored, cli, monkeypatch):
    monkeypatch.chdir(stored)
    move_to(stored, "twins")
    folder = RunFolder("twins")
    test = dataset_of(folder).held_out["test"]
    np.testing.assert_allclose(
        camix.load("twins").logits(test.inputs), saved_logits("twins"), atol=1e-4
    )
    trained = {row.tobytes() for row in dataset_of(folder).train.inputs}
    found = json.loads(cli("evaluate", "twins", "--data=twins.npz", "--json"))
    assert found["n_seen_in_training"] == 2 * len(trained) < 300

    (stored / "twins.npz").rename("moved.npz")
    words = "train", "--config=twins/config.json", "--config.data.name=moved.npz", "--workdir=next"
    assert "--reuse" in cli(*words, "--config.train.init_from=twins", status=2)
    with pytest.warns(UserWarning, match="cannot be recognised"):
        assert uses_of(folder, np.ones((1, 1), np.uint64)).trained.tolist() == [False]


def test_a_plug_in_run_predicts_as_it_was_trained_or_not_at_all(stored, cli, monkeypatch):
    monkeypatch.chdir(stored)
    move_to(stored, "own")
    words = "predict", "own", "new.npy", "--probs", "--no-scaled"
    assert "--trust-code" in cli(*words, status=2)
    source = (stored / "net.py").read_text()
    for text in (source, f"{source}# A comment."):
        (stored / "net.py").write_text(text)
        cli(*words, "--trust-code", "--out=now.csv")
        found, expected = (pd.read_csv(x).filter(like="prob_") for x in ("now.csv", "own.csv"))
        np.testing.assert_allclose(found, expected, atol=1e-4)
    (stored / "net.py").write_text(source.replace("relu", "sigmoid"))
    assert "has changed" in cli(*words, "--trust-code", status=2)


def move_to(project, run):
    """The archive's configs name their files where they were made."""
    config = project / run / "config.json"
    config.write_text(config.read_text().replace("/tmp/project", str(project)))


@pytest.mark.slow
def test_a_report_without_receipts_is_written_again_but_not_a_later_file(stored, cli):
    (report := stored / "sngp/report").mkdir()
    (report / "report.html").write_text("<li>1 of the runs: 1 × cpu; camix 0.1.0, python</li>")
    for name in ("results.csv", "table.md"):
        (report / name).write_text("as it was written")
    os.utime(report / "table.md", (time.time() + 3600,) * 2)
    assert "table.md exists" in cli("report", stored / "sngp", status=2)
    (report / "table.md").unlink()
    cli("report", stored / "sngp")


@pytest.mark.slow
def test_a_run_of_an_example_that_is_now_built_in_opens_without_its_file(tmp_path):
    camix.train(tiny_config(ensemble__method="mimo", train__loss="regmixup"), tmp_path)
    text = (tmp_path / "config.json").read_text()
    text = text.replace('"mimo"', '"/gone/examples/mimo.py:MIMO"')
    (tmp_path / "config.json").write_text(
        text.replace('"regmixup"', '"/gone/examples/regmixup.py:RegMixup"')
    )
    test = dataset_of(RunFolder(tmp_path)).held_out["test"]
    np.testing.assert_array_equal(camix.load(tmp_path).logits(test.inputs), saved_logits(tmp_path))


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """Two runs with BatchNorm, `both` combined, a student, calibrations, and what each gave."""
    monkeypatch.chdir(unpack("format-2.tar.gz", tmp_path))
    config = tmp_path / "student/config.json"
    config.write_text(config.read_text().replace("/tmp/project31", str(tmp_path)))
    return tmp_path


def assert_same_table(found, expected):
    found, expected = (pd.read_csv(x).drop(columns="made_by") for x in (found, expected))
    if "prediction_set" in expected:  # A class at a set's threshold can fall on either side.
        assert (found.prediction_set == expected.pop("prediction_set")).mean() > 0.9
        del expected["set_size"]
    pd.testing.assert_frame_equal(found[[*expected]], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("run", "calibrations"),
    [
        ("norm", ["norm", "norm-adapted"]),
        pytest.param("both", ["both", "both-adapted"], marks=pytest.mark.slow),
        pytest.param("student", ["student", "student-adapted"], marks=pytest.mark.slow),
    ],
)
def test_runs_and_calibrations_of_format_2_predict_as_they_did(run, calibrations, format_2, cli):
    cli("predict", run, "new.npy", "--probs", "--out=now.csv")
    assert_same_table("now.csv", f"{run}.csv")
    for name in calibrations:
        cli("predict", run, "new.npy", "--probs", f"--calibration={name}.json", "--out=now.csv")
        assert_same_table("now.csv", f"by-{name}.csv")
        words = "predict", "steered", "new.npy", f"--calibration={name}.json"
        assert "another model" in cli(*words, status=2)


@pytest.mark.slow
def test_files_of_format_2_go_with_those_that_are_written_now(format_2, cli):
    cli("predict", "student", "new.npy", "--probs", "--out=now.csv")
    for predictions in ("student.csv", "now.csv"):
        cli("apply", "student.json", predictions, "--out=found.csv")
        assert_same_table("found.csv", "applied.csv")
    cli("calibrate", "norm", "--coverage=0.9", "--sets=aps", "--risk=0.2", "--out=now.json")
    now, then = map(camix.Calibration.load, ("now.json", "norm.json"))
    assert now.abstention == then.abstention
    assert now.calibrator.temperature == pytest.approx(then.calibrator.temperature)
    cli("predict", "student", "labelled.npz", "--probs", "--out=labelled.csv")
    cli("calibrate", "labelled.csv", "--labels=labels.npy", "--out=now.json")
    cli("apply", "now.json", "student.csv", "--out=found.csv")
    assert "another model" in cli("apply", "now.json", "norm.csv", "--out=found.csv", status=2)

    assert (
        f"calibration={camix.Calibration.load('student.json').digest}"
        in Path("applied.csv").read_text()
    )
    assert "fitted to all" in cli(
        "score", "norm/predictions/validation.npz", "--calibration=norm.json", status=2
    )
    cli("combine", "steered", "norm", "--workdir=turned")
    words = "predict", "turned", "new.npy", "--calibration=both-adapted.json"
    assert "another model" in cli(*words, status=2)

    before = (format_2 / "both/result.json").read_bytes()
    cli("combine", "norm", "steered", "--workdir=both")
    assert (format_2 / "both/result.json").read_bytes() == before
    for run in ("both", "student"):
        assert "test" in cli("report", run)
    cli("train", "--config=student/config.json", "--workdir=student", "--reuse")


# The ends of runs' names on `digits`, as release 0.2.0 gave them. A blend is with Mixup.
KEYS = {
    "model.name=mlp": "b362602133",
    "model.name=convnet": "7f5237d582",
    "model.name=wide_resnet": "4ee52c59bc",
    "model.name=resnet18": "3577d2723d",
    "model.name=resnet50": "0ed4953bdc",
    "model.name=vit": "ac0c59f0dd",
    "model.name=airbench": "4fbb912276",
    "model.name=head": "95f91eeb74",
    "model.name=forest": "dccdc91918",
    "ensemble.method=single": "ae464710ab",
    "ensemble.method=dropout": "d50a863b7e",
    "ensemble.method=deep": "33d0e45ee0",
    "ensemble.method=lora": "e2f60398cf",
    "ensemble.method=mimo": "966e4b23ed",
    "ensemble.method=packed": "f8163a02fd",
    "ensemble.method=rank1": "31c6e64c5d",
    "ensemble.method=sngp": "3961e7d7d1",
    "ensemble.method=tabm": "0376768866",
    "mixing.method=mixup": "6a04575f7c",
    "mixing.method=camixup": "45b20c01c0",
    "mixing.method=forgetting": "fbec20cb2f",
    "mixing.method=feedback": "b071cc82ce",
    "mixing.method=steered": "8a3b175da5",
    "train.loss=focal": "30175a6c31",
    "train.loss=regmixup": "173215adbd",
    "train.loss=mit": "9b05542c70",
    "train.optimizer=sgd": "cb87765216",
    "train.optimizer=sam": "aed50fd52a",
    "train.schedule=steps": "cca75d811f",
    "train.schedule=linear": "f54f8160d4",
    "augment.method=trivial": "75c6874bbb",
    "mixing.blend=cutmix": "86381dd2d2",
    "mixing.blend=both": "d4005c6d24",
    "posterior.method=swa": "f3f0f611b4",
    "posterior.method=swag": "bf748471c4",
    "posterior.method=snapshots": "519a5d7ddc",
    "posterior.method=laplace": "d0520e12c4",
    "posterior.method=ivon": "b97d0682dc",
}


def test_a_method_keeps_its_runs_name():
    def key_of(setting):
        key, name = setting.split("=")
        mixing = {"mixing.method": "mixup"} if key == "mixing.blend" else {}
        return Config(camix.load_config("digits", mixing | {key: name})).key

    assert {setting: key_of(setting) for setting in KEYS} == KEYS
