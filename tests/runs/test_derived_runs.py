"""Runs that are made from other runs: combined, distilled, or taken from a larger ensemble."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import (
    TINY_FLAGS,
    assert_close,
    digits,
    loss_of,
    saved_logits,
    tiny_config,
)

import camix
from camix import Experiment
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.from_runs import student_config
from camix.runs.identity import Config
from camix.runs.run import RunJob
from camix.sweep.sharing import with_sources

SETTINGS = {
    "a": {"ensemble__method": "single"},
    "b": {"ensemble__method": "single", "seed": 1},
    "wide": {"ensemble__size": 2, "model__width": 48, "mixing__method": "camixup"},
    "noisy": {"ensemble__method": "dropout", "ensemble__size": 2, "seed": 2},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    for name, settings in SETTINGS.items():
        camix.train(tiny_config(**settings), home / name)
    return home


def held_out(split="test"):
    return digits(**tiny_config().data).held_out[split]


@pytest.mark.slow
def test_a_combined_run_is_its_parts_mean_and_outlives_them(runs, tmp_path, cli):
    shutil.copytree(runs, tmp_path / "parts")
    printed = cli(
        "combine", *(tmp_path / "parts" / x for x in SETTINGS), f"--workdir={tmp_path}/all"
    )
    shutil.rmtree(tmp_path / "parts")
    logits, test = np.concatenate([saved_logits(runs / name) for name in SETTINGS]), held_out()
    probs = scipy.special.softmax(np.float64(logits), -1).mean(0)
    result = json.loads(cli("evaluate", tmp_path / "all", "--json"))
    nll = -np.log(probs[np.arange(len(test)), test.labels]).mean()
    assert result["test"]["nll"] == pytest.approx(nll, rel=1e-5) and "member 5" in printed
    sizes = [RunFolder(runs / name).read("result.json")["parameters"] for name in SETTINGS]
    assert result["parameters"] == sum(sizes)
    assert_close(camix.load(tmp_path / "all").predict(test.inputs, scaled=False).probs, probs)
    assert "--rerun" not in cli(
        "train", f"--config={tmp_path}/all/config.json", f"--workdir={tmp_path}/x", status=2
    )
    assert "combines several" in cli(
        "train",
        *TINY_FLAGS,
        f"--config.train.init_from={tmp_path}/all",
        f"--workdir={tmp_path}/y",
        status=2,
    )
    guarantee = ["calibrate", tmp_path / "all", f"--out={tmp_path}/cal.json", "--coverage=0.9"]
    assert "mixing policy has read" in cli(*guarantee, status=2)


@pytest.mark.slow
def test_a_combined_run_calibrates_exports_reports_and_combines_again(runs, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    both, cal, test = tmp_path / "home/both", tmp_path / "cal.json", held_out()
    cli("combine", runs / "a", runs / "b", f"--workdir={both}")
    cli("calibrate", both, f"--out={cal}", "--coverage=0.9")
    assert (
        camix.load(both).decide(test.inputs, cal).sets[np.arange(len(test)), test.labels].mean()
        > 0.85
    )
    assert "Under generated" in cli("evaluate", both, "--shift", "--limit=10")
    camix.combine([both, runs / "wide"], tmp_path / "three")
    cli("export", tmp_path / "three", f"--out={tmp_path}/model.onnx")
    (probs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"inputs": test.inputs}
    )
    three = camix.load(tmp_path / "three")
    assert_close(probs, np.asarray(three.predict(test.inputs).probs), 1e-4)
    assert_close(three.logits(test.inputs), saved_logits(tmp_path / "three"))
    table = cli("report", tmp_path / "home").splitlines()
    assert table[2].startswith("Single, no mixing, 2 runs combined") and "One seed" in table[3]


@pytest.mark.slow
def test_a_report_knows_every_part_of_a_combined_run(runs, tmp_path, cli):
    for name, own in {"c": {"seed": 2}, "8": {"model__width": 8}, "9": {"model__width": 9}}.items():
        camix.train(tiny_config(**SETTINGS["a"] | own), tmp_path / name)
    camix.combine([runs / "a", tmp_path / "8"], tmp_path / "widths/a")
    camix.combine([runs / "b", tmp_path / "9"], tmp_path / "widths/b")
    table = cli("report", tmp_path / "widths")
    assert "/8" in table and "/9" in table and "±" not in table.partition("Mean")[0]

    camix.combine([runs / "a", runs / "b"], tmp_path / "seeds/ab")
    camix.combine([tmp_path / "c", runs / "b"], tmp_path / "seeds/cb")
    assert "cb has the settings and a seed of" in cli("report", tmp_path / "seeds")

    cli("report", tmp_path / "c")
    board = f"--compare={tmp_path}/c/report/results.csv"
    assert "[published]" in cli("report", tmp_path / "seeds", board)
    assert "has model.width=8" in cli("report", tmp_path / "widths", board)


@pytest.mark.slow
def test_no_guarantee_rests_on_what_an_earlier_runs_policy_has_read(tmp_path, cli):
    def student(name, of, **overrides):
        flags = (f"--config.{key.replace('__', '.')}={x}" for key, x in overrides.items())
        cli("distill", tmp_path / of, f"--workdir={tmp_path / name}", *flags)
        return "calibrate", tmp_path / name, f"--out={tmp_path}/{name}.json", "--coverage=0.9"

    steered = {"mixing__method": "camixup", "data__validation": 0.2}
    camix.train(tiny_config(**steered), tmp_path / "teacher")
    late = student("late", "teacher", data__holdout=0.1)
    read = dataset_of(RunFolder(tmp_path / "teacher")).held_out["validation"].inputs
    held = dataset_of(RunFolder(tmp_path / "late")).held_out["holdout"].inputs
    assert {*map(bytes, held)} <= {*map(bytes, read)}
    assert f"less {len(held)} examples" in cli(*late, status=2)

    np.save(tmp_path / "read.npy", read)
    words = "predict", tmp_path / "late", tmp_path / "read.npy", "--probs", "--no-scaled"
    assert pd.read_csv(io.StringIO(cli(*words)))["seen_in_training"].all()

    shutil.rmtree(tmp_path / "teacher")
    assert "mixing policy has read" in cli(*student("second", "late"), status=2)
    camix.combine([tmp_path / "late", tmp_path / "second"], tmp_path / "both")
    assert "mixing policy has read" in cli("calibrate", tmp_path / "both", *late[2:], status=2)

    camix.train(tiny_config(**steered, data__holdout=0.1), tmp_path / "fair")
    assert "fitted on the holdout" in cli(*student("early", "fair"))


@pytest.mark.slow
def test_a_student_is_not_tested_on_what_its_teachers_policy_has_read(tmp_path, cli):
    np.savez(tmp_path / "data.npz", x=held_out().inputs, y=held_out().labels)
    config = tiny_config(mixing__method="camixup", data__name=str(tmp_path / "data.npz"))
    camix.train(config, tmp_path / "t")
    cli("distill", tmp_path / "t", f"--workdir={tmp_path}/s", "--config.data.test=0.3")
    teacher, student = (dataset_of(RunFolder(tmp_path / name)).held_out for name in "ts")
    assert {*map(bytes, student["test"].inputs)} <= {*map(bytes, teacher["test"].inputs)}
    assert saved_logits(tmp_path / "s").shape[1] == len(student["test"]) > 0


@pytest.mark.slow
def test_a_combination_stays_until_the_next_is_whole_and_is_known_by_its_order(
    runs, tmp_path, cli, monkeypatch
):
    a, b, both = runs / "a", runs / "b", tmp_path / "both"
    camix.combine([a, b, runs / "wide"], both)
    for name in ("parts/notes.txt", "parts/0/notes.txt"):
        (both / name).write_text("mine")

    def contents():
        return {path: path.read_bytes() for path in both.rglob("*") if path.is_file()}

    def fail(*_):
        raise OSError("File too large")

    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr("camix.runs.from_runs._result", fail)
        assert "too large" in cli("combine", a, b, f"--workdir={both}", "--rerun", status=2)
    assert contents() == before

    camix.combine([b, a], both, rerun=True)
    assert sorted(path.name for path in (both / "parts").iterdir()) == ["0", "1", "notes.txt"]
    assert (both / "parts/0/notes.txt").read_text() == "mine"
    assert_close(camix.load(both).logits(held_out().inputs), saved_logits(both))
    camix.combine([a, b], tmp_path / "other")
    cli("calibrate", tmp_path / "other", f"--out={tmp_path}/cal.json")
    assert "another model" in cli("score", both, f"--calibration={tmp_path}/cal.json", status=2)


@pytest.mark.slow
def test_a_calibrator_may_read_the_members(runs, tmp_path, cli):
    (tmp_path / "own.py").write_text(
        "import dataclasses, camix\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Second(camix.posthoc.Calibrator):\n"
        "    def fit(self, predictions): return self\n"
        "    def apply(self, predictions): return predictions.members[1]\n"
    )
    path, run = tmp_path / "cal.json", tmp_path / "both"
    camix.combine([runs / "a", runs / "b"], run)
    cli("calibrate", run, f"--method={tmp_path}/own.py:Second", f"--out={path}")
    found = camix.load(run).decide(held_out().inputs, path).probs
    assert_close(found, scipy.special.softmax(saved_logits(run)[1], -1))
    with pytest.raises(camix.InputError, match="each member's scores"):
        camix.Calibration.load(path).apply(found.copy())


@pytest.mark.slow
def test_a_teacher_without_epochs_asks_for_the_students(runs, tmp_path, cli):
    start = {"train__init_from": str(runs / "a"), "train__epochs": 0}
    camix.train(tiny_config(**SETTINGS["a"], **start, posterior__method="laplace"), tmp_path / "t")
    words = "distill", tmp_path / "t", f"--workdir={tmp_path}/s"
    assert "no epochs of its own" in cli(*words, status=2)
    cli(*words, "--config.train.epochs=1")


@pytest.mark.slow
def test_combining_refuses_leaks_copies_and_other_work(runs, tmp_path, cli):
    def refused(*sources, workdir=tmp_path / "new"):
        return cli("combine", *sources, f"--workdir={workdir}", status=2)

    a, b, both = runs / "a", runs / "b", tmp_path / "both"
    camix.train(tiny_config(**SETTINGS["a"], data__validation=0.3), tmp_path / "split")
    assert "other data or splits" in refused(a, tmp_path / "split")
    assert "two runs" in refused(a) and "count twice" in refused(a, a)
    assert "holds no run" in refused(a, tmp_path) and not (tmp_path / "new").exists()
    assert "other work" in refused(a, b, workdir=runs / "wide")
    first = camix.combine([a, b], both)
    assert camix.combine([a, b], both) == first and "count twice" in refused(both, a)
    assert "--rerun" in refused(a, runs / "wide", workdir=both)
    assert "among the runs" in refused(both / "parts/0", runs / "wide", workdir=both)
    assert len(camix.combine([a, runs / "wide"], both, rerun=True)["test"]["members"]) == 3


@pytest.mark.slow
def test_teacher_and_student_see_the_same_mixed_inputs(runs, tmp_path):
    config = student_config(RunFolder(runs / "wide"), None, {"augment.crop": 1})
    job = RunJob(Config(config), RunFolder(tmp_path))
    trainer = camix.Trainer(job.learner.recipe, job.dataset, config.seed)
    state, ids = trainer.initial_state(), np.arange(64)[None]
    (batch,) = trainer.feed.stream(np.int32(ids)[None], 1)
    views = trainer.devices.map(lambda *both: trainer.step(1).views(*both)[1][0].inputs)
    seen = np.asarray(views(trainer.devices.replicate(state), batch))[0, 0]
    teacher = camix.load(runs / "wide").trained
    wanted = scipy.special.softmax(teacher.forward(teacher.variables, seen), -1).mean(0)
    probs = scipy.special.softmax(trainer.finish(state).forward(state.variables, seen)[0], -1)
    assert (seen % 1).any()
    assert loss_of(trainer, state, ids) == pytest.approx(
        scipy.special.rel_entr(wanted, probs).sum(-1).mean(), 1e-4
    )


@pytest.mark.slow
def test_a_student_is_a_run_that_remembers_its_teacher(runs, tmp_path, cli):
    teacher, student = tmp_path / "teacher", tmp_path / "student"
    shutil.copytree(runs / "wide", teacher)
    words = ["distill", teacher, f"--workdir={student}", "--config.model.width=32"]
    words.append("--config.train.epochs=9")
    cli(*words)
    (ours,), theirs = (
        saved_logits(student),
        scipy.special.softmax(saved_logits(teacher), -1).mean(0),
    )
    assert (ours.argmax(-1) == theirs.argmax(-1)).mean() > 0.9
    assert len(RunFolder(student).history()) == 9
    guarantee = ["calibrate", student, f"--out={tmp_path}/cal.json", "--coverage=0.9"]
    assert "mixing policy has read" in cli(*guarantee, status=2)
    for flag, message in {
        "data.name=five_clusters": "teacher's classes",
        "mixing.blend=manifold": "inside its student",
        "train.loss=focal": "go together",
    }.items():
        assert message in cli(
            "distill", teacher, f"--workdir={tmp_path}/no", f"--config.{flag}", status=2
        )

    cli(
        "distill",
        teacher,
        f"--workdir={tmp_path}/more",
        "--config.data.validation=0.5",
        "--config.train.epochs=1",
    )
    sizes = (
        RunFolder(x).read("result.json")["validation"]["n"] for x in (teacher, tmp_path / "more")
    )
    assert next(sizes) >= next(sizes)  # What the teacher trained on is never held out.

    result = RunFolder(teacher).read("result.json")
    RunFolder(teacher).write("result.json", result | {"model": "0" * 12})
    assert "train.teacher" in cli(*words, status=2)
    shutil.rmtree(teacher)
    assert_close(camix.load(student).logits(held_out().inputs)[0], ours)
    cli("train", f"--config={student}/config.json", f"--workdir={student}")


def sources(rows, **settings):
    trials = with_sources(Experiment("", rows, settings=settings).trials(seeds=1))
    names = [trial.name for trial in trials]
    return [names.index(t.source) if t.source in names else t.source and "other" for t in trials]


def test_only_members_that_train_apart_are_taken_from_a_larger_ensemble():
    sizes, deep = Experiment.grid({"ensemble.size": [1, 3, 2]}), {"ensemble.method": "deep"}
    assert (
        sources(sizes, **deep)
        == sources(sizes, **deep, **{"mixing.method": "camixup"})
        == [1, "", 1]
    )
    for together in [
        {"ensemble.method": "batch"},
        deep | {"mixing.method": "feedback"},
        deep | {"mixing.method": "camixup", "mixing.decide_by": "ensemble"},
        deep | {"posterior.method": "swag"},
    ]:
        assert sources(sizes, **together) == [""] * 3
    posteriors = Experiment.grid({"posterior.method": ["laplace", "none", "swa"]})
    assert sources(posteriors) == [1, "", ""] and sources(posteriors[:1]) == ["other"]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.usefixtures("rendered_figures")
def test_a_sweep_over_sizes_trains_the_largest_once(jobs, tmp_path, cli):
    deep = {"ensemble.method": "deep", "augment.crop": 1}
    flags = [*TINY_FLAGS, *(f"--config.{key}={x}" for key, x in deep.items()), f"--jobs={jobs}"]
    cli("sweep", "--grid", "ensemble.size=1,2,3", *flags, f"--workdir={tmp_path}")
    folders = sorted(
        map(RunFolder, tmp_path.glob("runs/*")), key=lambda x: x.config().ensemble.size
    )
    assert [len(folder.history()) for folder in folders] == [0, 0, 3]
    assert (tmp_path / "sweep/swept.png").exists()
    camix.train(folders[1].config(), tmp_path / "alone")
    assert_close(saved_logits(folders[1].path), saved_logits(tmp_path / "alone"), 1e-4)
    assert_close(
        camix.load(folders[1].path).logits(held_out().inputs), saved_logits(folders[1].path)
    )


@pytest.mark.slow
def test_the_posteriors_experiment_fits_laplace_to_the_plain_runs(tmp_path, cli):
    flags = [*TINY_FLAGS, "--config=digits", "--seeds=1", "--config.posterior.options.samples=2"]
    printed = cli("reproduce", "posteriors", *flags, f"--workdir={tmp_path}")
    assert sum(bool(RunFolder(x).history()) for x in tmp_path.glob("runs/*")) == 4
    effects = printed.partition("Mixup's effect\n")[2].splitlines()[1:4]
    assert [x.split("  ")[0] for x in effects] == ["Single", "Single, SWAG", "Single, Laplace"]
