"""A command replaces only what it wrote itself."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_FLAGS, simulated, tiny_config

import camix
from camix.files import OutputFiles, format_of

COMMANDS = {
    "calibrate": ("calibrate fit.npz --out={}", "check.csv"),
    "apply": ("apply cal.json fit.npz --out={}", "run/predictions/test.npz"),
    "predict": ("predict run new.npy --out={}", "labels.csv"),
    "score": ("score fit.npz --plot={}", "photo.png"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    camix.train(tiny_config(), folder / "run")
    logits, labels = simulated(300)
    np.savez(folder / "fit.npz", logits=logits, labels=labels)
    camix.calibrate(logits, labels, logits=True, method="none").save(folder / "cal.json")
    np.save(folder / "new.npy", np.zeros((2, 8, 8), np.uint8))
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_anothers_file_needs_force_and_its_own_does_not(name, cli):
    line, target = COMMANDS[name]
    words, target = line.format(target).split(), Path(target)
    if not target.exists():
        target.write_text("mine")
    before = target.read_bytes()
    assert "--force" in cli(*words, status=2) and target.read_bytes() == before
    cli(*words, "--force")
    cli(*words)
    target.write_bytes(edited := target.read_bytes() + b"my note")
    assert "edited" in cli(*words, status=2) and target.read_bytes() == edited


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_an_empty_file_is_written_and_a_huge_one_is_refused_unread(name, cli):
    line, target = COMMANDS[name]
    empty, huge = (Path(x).with_suffix(Path(target).suffix) for x in ("empty", "huge"))
    empty.touch()
    cli(*line.format(empty).split())
    assert empty.stat().st_size
    huge.touch()
    os.truncate(huge, 2**40)  # It is sparse, and reading it would take an hour.
    assert "--force" in cli(*line.format(huge).split(), status=2)
    huge.unlink()


def test_an_empty_file_needs_no_suffix():
    Path("tmp.Xk3vQ9aZ1b").touch()
    assert [format_of("", x, "csv", "npz") for x in ("tmp.Xk3vQ9aZ1b", "a.NPZ")] == ["csv", "npz"]
    with pytest.raises(camix.InputError, match=r"--out must name a \.csv or \.npz file"):
        format_of("--out", "a.parquet", "csv", "npz")


def test_a_large_output_is_replaced_unless_it_was_edited(monkeypatch):
    monkeypatch.setattr("camix.files.LARGE", 4)
    for content in (b"first output", b"the next"):
        OutputFiles("predict").write("out", content)
    Path("out").write_bytes(b"THE NEXT")
    with pytest.raises(camix.InputError, match="edited"):
        OutputFiles("predict").check("out")


def test_one_command_does_not_replace_anothers_output_or_its_own_input(cli):
    cli("predict", "run", "new.npy", "--out=out.csv")
    assert "--force" in cli("apply", "cal.json", "fit.npz", "--out=out.csv", status=2)
    assert "the input" in cli("apply", "cal.json", "fit.npz", "--out=fit.npz", "--force", status=2)


def test_a_pipe_and_a_device_are_written_to(cli):
    os.mkfifo("pipe")
    tables = []
    reader = threading.Thread(target=lambda: tables.append(pd.read_csv("pipe")), daemon=True)
    reader.start()
    cli("apply", "cal.json", "fit.npz", "--out=pipe")
    reader.join(20)
    assert len(tables[0]) == 300 and Path("pipe").is_fifo()
    terminal, device = os.openpty()
    cli("predict", "run", "new.npy", f"--out={os.ttyname(device)}")
    assert os.read(terminal, 11) == b"input,class"


def test_a_read_only_file_is_refused_and_a_private_one_stays_private(cli):
    words, out = ("predict", "run", "new.npy", "--out=out.csv"), Path("out.csv")
    cli(*words)
    out.chmod(0o600)
    cli(*words)
    assert out.stat().st_mode & 0o777 == 0o600
    out.chmod(0o444)
    assert "read-only" in cli(*words, "--force", status=2)


@pytest.mark.slow
def test_a_report_replaces_only_a_report_even_after_a_move(cli):
    Path("run/report").mkdir()
    Path("run/report/results.csv").write_text("mine")
    assert "results.csv exists" in cli("report", "run", status=2)
    assert [path.name for path in Path("run/report").iterdir()] == ["results.csv"]
    cli("report", "run", "--force")
    cli("report", shutil.move("run", "moved"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["runs.json", "results.csv"])
def test_an_experiment_is_refused_before_it_trains(name, cli):
    Path("results/quickstart").mkdir(parents=True)
    Path("results/quickstart", name).write_text("[]")
    assert "--force" in cli("reproduce", "quickstart", *TINY_FLAGS, status=2)
    assert not Path("results/runs").exists()
