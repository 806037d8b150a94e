"""`--jobs`: runs side by side on one host."""

import json
import subprocess
import time

import numpy as np
import psutil
import pytest
from helpers import COMMAND, TINY_FLAGS, run_command, saved_logits

from camix.runtime import progress
from camix.runtime.process import divide

EXPERIMENT = """
import os, signal
from camix import Experiment

def killed(x, layers):
    if os.getppid() != int(os.environ["TEST_PROCESS"]):  # In a job, and not in the command.
        os.kill(os.getpid(), signal.SIGKILL)
    return x.reshape(len(x), -1)

rows = [{"mixing.method": name} for name in ("none", "mixup")]
EXPERIMENT = Experiment("Jobs", [{"model.name": __file__ + ":killed"}, *rows], seeds=1, shift=True)
"""


@pytest.mark.slow
def test_jobs_give_the_runs_of_one_process_and_outlive_a_death(tmp_path, cli, monkeypatch):
    (file := tmp_path / "jobs.py").write_text(EXPERIMENT)
    monkeypatch.setenv("TEST_PROCESS", str(psutil.Process().pid))
    result = run_command("reproduce", file, *TINY_FLAGS, "--jobs=2", f"--workdir={tmp_path}/two")
    assert result.returncode == 1 and "ended with status -9" in result.stderr, result.stderr
    assert "leaked" not in result.stderr
    assert "[job 1] Training" in result.stderr and "[job 2] Training" in result.stderr
    dead, *sound = json.loads((tmp_path / "two/jobs/runs.json").read_bytes())["runs"]
    assert dead["failure"] and [run["failure"] for run in sound] == [None, None]
    for run, method in zip(sound, ("none", "mixup"), strict=True):
        folder, alone = tmp_path / "two/runs" / run["name"], tmp_path / method
        cli("train", *TINY_FLAGS, f"--config.mixing.method={method}", f"--workdir={alone}")
        np.testing.assert_array_equal(saved_logits(folder), saved_logits(alone))
        assert (folder / "shift.json").exists()


@pytest.mark.slow
def test_jobs_end_with_their_command(tmp_path):
    flags = ["--grid", "train.learning_rate=0.001,0.002", "--config.train.epochs=100000"]
    command = [*COMMAND, "sweep", *flags, "--jobs=2", f"--workdir={tmp_path}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len([*tmp_path.glob("runs/*/config.json")]) < 2:
            time.sleep(0.1)
        children = psutil.Process(process.pid).children()
        process.kill()
    deadline, running = time.monotonic() + 60, children
    while running and time.monotonic() < deadline:
        alive = psutil.wait_procs(running, timeout=0.2)[1]
        running = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    assert len(children) >= 2 and running == []


@pytest.mark.parametrize(
    ("jobs", "gpus", "cores", "cards"),
    [
        (2, "", [[4, 5], [6]], [None, None]),
        (4, "", [[4], [5], [6], [4]], [None] * 4),
        (2, "abcd", [[4, 5], [6]], ["a,b", "c,d"]),
        (3, "abcd", [[4], [5], [6]], ["a", "c", "d"]),  # Equal shares, so that rows compare.
        (3, "ab", [[4], [5], [6]], ["a", "b", "a"]),
    ],
)
def test_each_job_has_its_share(jobs, gpus, cores, cards):
    shares = divide(jobs, [4, 5, 6], list(gpus))
    assert [share.cores for share in shares] == cores
    assert [share.environment.get("CUDA_VISIBLE_DEVICES") for share in shares] == cards
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE" in share.environment for share in shares}
    assert shared == {0 < len(gpus) < jobs}


def test_jobs_share_a_containers_quota(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    assert [share.usable for share in divide(2, [*range(64)], [])] == [2, 2]


def test_the_estimate_counts_on_every_job():
    display = progress.Display({x: progress.Piece("row", 1) for x in "abcd"}, jobs=2)
    display.seconds_per_work["row"] = 10
    assert display.seconds_left() == 20
    for name in "abc":
        display.waiting.pop(name)
    assert display.seconds_left() == 10


@pytest.mark.slow  # It needs the extra [ray].
@pytest.mark.parametrize("flag", ["--ray=local", "--distributed", "--jobs=0"])
def test_jobs_are_for_one_host(cli, tmp_path, flag):
    assert "--jobs" in cli(
        "reproduce", "quickstart", "--jobs=2", flag, f"--workdir={tmp_path}", status=2
    )
