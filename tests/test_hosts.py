"""Two real processes on loopback."""

import os
import socket
import subprocess
import time

import numpy as np
import pytest
from conftest import COMMAND, TINY_FLAGS, run_command, saved_logits

from camix.runs.folder import RunFolder

SETTINGS = [
    "model.name=convnet", "model.depth=1", "model.width=4", "mixing.method=camixup",
    "augment.crop=1", "train.optimizer=sgd", "train.batch_size=500", "train.epochs=12",
]  # fmt: skip
FLAGS = ["train", *TINY_FLAGS, *(f"--config.{setting}" for setting in SETTINGS)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start_pair():
    started = []

    def start(workdir, second=()):
        common = [
            *COMMAND,
            *FLAGS,
            f"--workdir={workdir}",
            f"--coordinator=127.0.0.1:{free_port()}",
            "--num-processes=2",
        ]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        }
        started.extend(
            subprocess.Popen([*common, f"--process-id={i}", *extra], **options)
            for i, extra in enumerate([(), second])
        )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_two_processes_match_one_and_resume_after_one_is_killed(tmp_path, cli, start_pair):
    pair, folder = start_pair(tmp_path / "two"), RunFolder(tmp_path / "two")
    while pair[1].poll() is None and not folder.has_progress():
        time.sleep(0.01)
    pair[1].kill()
    assert "Lost contact with another process" in pair[0].communicate(timeout=150)[1]
    assert pair[0].returncode == 1 and not folder.finished

    pair = start_pair(tmp_path / "two")
    (out, err), (silent, _) = (process.communicate(timeout=150) for process in pair)
    assert [process.returncode for process in pair] == [0, 0], err
    assert "Resuming after epoch" in err and "Accuracy" in out and "Accuracy" not in silent
    assert folder.read("result.json")["device"]["processes"] == 2

    cli(*FLAGS, f"--workdir={tmp_path}/one")
    np.testing.assert_allclose(
        saved_logits(tmp_path / "two"), saved_logits(tmp_path / "one"), atol=1e-3
    )
    one, two = (
        [line["policy"] for line in RunFolder(tmp_path / name).history()] for name in ("one", "two")
    )
    assert one == two


def test_processes_with_different_configs_are_refused(tmp_path, start_pair):
    for process in start_pair(tmp_path, second=["--config.seed=1"]):
        assert "differ in config or data" in process.communicate(timeout=150)[1]
        assert process.returncode == 2


@pytest.mark.parametrize("process_id", [0, 1])
def test_a_missing_peer_is_an_error_after_the_wait(tmp_path, process_id):
    flags = [
        f"--coordinator=127.0.0.1:{free_port()}",
        "--num-processes=2",
        f"--process-id={process_id}",
        "--peer-wait=1",
    ]
    result = run_command("train", *flags, f"--workdir={tmp_path}")
    assert result.returncode == 2 and "not every process joined" in result.stderr
