"""What release 0.1.0 wrote still opens, and its seeds still give its logits.

Both archives were written by commit 4067d36. Never regenerate them.
"""

import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from conftest import saved_logits

import camix
from camix.data.dataset import load_dataset
from camix.runs import identity
from camix.runs.folder import RunFolder


def unpack(name, directory):
    with tarfile.open(Path(__file__).parent / "data" / name) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def experiment(tmp_path):
    """`kinds.py`, and in `results/` its runs: one of each kind, and a forest."""
    return unpack("format-1-experiment.tar.gz", tmp_path)


@pytest.mark.parametrize("kind", ["single", "batch", "dropout", "deep"])
def test_each_kind_loads_resumes_and_trains_to_the_same_logits(kind, experiment):
    (workdir,) = experiment.glob(f"results/runs/*-{kind}-*")
    config, expected = RunFolder(workdir).config(), saved_logits(workdir)
    assert identity.run_name(config) == workdir.name
    test = load_dataset(**config.data).held_out["test"]
    np.testing.assert_allclose(camix.load(workdir).logits(test.inputs), expected, atol=1e-4)

    (workdir / "result.json").unlink()
    shutil.rmtree(workdir / "checkpoints/3")
    before = RunFolder(workdir).history()[:2]
    with pytest.warns(UserWarning, match="code has changed"):
        camix.train(workdir / "config.json", workdir)
    assert RunFolder(workdir).history()[:2] == before  # Times and all, so it did resume.
    np.testing.assert_allclose(saved_logits(workdir), expected, atol=1e-3)

    camix.train(config, experiment / "anew")
    np.testing.assert_allclose(saved_logits(experiment / "anew"), expected, atol=1e-3)


def test_its_runs_are_reported_and_reused_with_a_warning(experiment, cli):
    results = experiment / "results"
    before = {path: path.read_bytes() for path in results.glob("runs/*/*.json")}
    assert "Deep Ensemble, forgetting CAMixup, blend cutmix" in cli("report", results)
    with pytest.warns(UserWarning, match="code has changed since .* and 4 more"):
        camix.Experiment("Kinds", **rows_of(experiment / "kinds.py")).run(results)
    assert "1 (1 on older code)" in cli(
        "reproduce", experiment / "kinds.py", f"--workdir={results}"
    )
    assert {path: path.read_bytes() for path in results.glob("runs/*/*.json")} == before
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
    cli("train", f"--config={workdir}/config.json", f"--workdir={workdir}")
    np.testing.assert_allclose(saved_logits(workdir), expected, atol=1e-4)
    RunFolder(workdir).write("result.json", {"format": 99})
    assert "newer camix" in cli("evaluate", workdir, status=2)
