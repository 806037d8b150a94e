"""Two real processes on loopback."""

import os
import platform
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from helpers import (
    COMMAND,
    TINY_FLAGS,
    run_command,
    saved_logits,
    tiny_config,
)
from PIL import Image

import camix
from camix.runs.folder import RunFolder
from camix.runtime import hosts, process

SETTINGS = [
    "model.name=convnet", "model.depth=1", "model.width=4", "mixing.method=camixup",
    "augment.crop=1", "train.optimizer=sgd", "train.batch_size=500", "train.epochs=16",
]  # fmt: skip
FLAGS = ["train", *TINY_FLAGS, *(f"--config.{setting}" for setting in SETTINGS)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start_pair():
    started = []

    def start(workdir, second=(), both=()):
        common = [
            *COMMAND,
            *FLAGS,
            *both,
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
    for each in started:
        each.kill()
        each.communicate()


@pytest.mark.slow
def test_two_processes_match_one_and_resume_after_a_kill_and_a_sigterm(tmp_path, cli, start_pair):
    pair, folder = start_pair(tmp_path / "two"), RunFolder(tmp_path / "two")
    while pair[1].poll() is None and not folder.has_progress():
        time.sleep(0.01)
    pair[1].kill()
    assert "Lost contact with another process" in pair[0].communicate(timeout=150)[1]
    assert pair[0].returncode == 1 and not folder.finished

    pair, saved = start_pair(tmp_path / "two"), folder.checkpoints.epochs()
    while pair[1].poll() is None and folder.checkpoints.epochs() == saved:
        time.sleep(0.01)
    pair[1].terminate()
    errors = [each.communicate(timeout=150)[1] for each in pair]
    last = folder.history()[-1]["epoch"]
    assert all(f"Stopped by SIGTERM after saving epoch {last}." in error for error in errors)
    assert folder.checkpoints.epochs()[-1] == last and not folder.finished

    pair = start_pair(tmp_path / "two")
    (out, err), (silent, _) = (each.communicate(timeout=150) for each in pair)
    assert [each.returncode for each in pair] == [0, 0], err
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


@pytest.mark.slow
def test_two_processes_stream_what_one_does(tmp_path, cli, start_pair):
    generator = np.random.default_rng(0)
    for index in range(60):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 128, (20, 24, 3), np.uint8) + index % 2 * 60
        Image.fromarray(pixels).save(folder / f"{index}.png")
    settings = f"data.name={tmp_path}/photos data.stream=true data.image_size=12 train.epochs=2"
    flags = [f"--config.{each}" for each in [*settings.split(), "train.batch_size=8"]]
    for each in start_pair(tmp_path / "two", both=flags):
        errors = each.communicate(timeout=150)[1]
        assert each.returncode == 0, errors
    assert RunFolder(tmp_path / "two").read("result.json")["device"]["processes"] == 2
    cli(*FLAGS, *flags, f"--workdir={tmp_path}/one")
    one, two = saved_logits(tmp_path / "one"), saved_logits(tmp_path / "two")
    assert one.std(axis=1).min() > 1e-3
    np.testing.assert_allclose(two, one, atol=1e-4)


@pytest.mark.slow
def test_each_host_reads_its_share_and_learns_of_anothers_failure():
    program = f"""
import sys, numpy as np, camix
from camix.runtime import hosts
hosts.join("127.0.0.1:{free_port()}", 2, me := int(sys.argv[1]), 100)
print("RESULT", hosts.in_shares(lambda rows: np.array([[i, me] for i in rows]), 5).tolist())
try:
    hosts.in_shares(lambda rows: np.array([1 // me for _ in rows]), 5)
except Exception as error:
    print("RESULT", error)"""
    commands = ([sys.executable, "-P", "-c", program, host] for host in "01")
    pair = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    first, second = (each.communicate(timeout=150)[0].split("RESULT ")[1:] for each in pair)
    assert first[0] == second[0] == "[[0, 0], [1, 0], [2, 1], [3, 1], [4, 1]]\n"
    assert "by zero" in first[1] and "Process 0 stopped" in second[1]


@pytest.mark.slow
def test_processes_with_different_configs_are_refused(tmp_path, start_pair):
    for each in start_pair(tmp_path, second=["--config.seed=1"]):
        assert "differ in config or data" in each.communicate(timeout=150)[1]
        assert each.returncode == 2


@pytest.mark.slow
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


@pytest.mark.slow
def test_on_a_pod_that_jax_found_by_itself_one_host_writes(tmp_path, cli, monkeypatch):
    camix.train(tiny_config(), tmp_path / "run")
    np.save(tmp_path / "x.npy", np.zeros((2, 8, 8), np.uint8))
    classifier = camix.load(tmp_path / "run")
    found = classifier.predict(tmp_path / "x.npy")
    monkeypatch.setattr("camix.tools.predict.predict_command.load", lambda workdir: classifier)
    monkeypatch.setattr(classifier, "predict", lambda *arguments: found)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert hosts.has_peers() and not hosts.is_writer() and not jax.distributed.is_initialized()
    assert cli("predict", tmp_path / "run", tmp_path / "x.npy") == ""
    cli("predict", tmp_path / "run", tmp_path / "x.npy", f"--out={tmp_path}/out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("is_ours", [True, False])
def test_several_hosts_use_only_a_cache_that_the_user_named(monkeypatch, is_ours):
    changes = {}
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax.config, "update", changes.__setitem__)
    if is_ours:
        monkeypatch.setattr(process, "_own_cache", lambda: jax.config.jax_compilation_cache_dir)
    process.drop_unshared_cache()
    assert changes == ({"jax_enable_compilation_cache": False} if is_ours else {})


@pytest.mark.parametrize(
    ("platforms", "plugins", "choice", "keeps"),
    [
        (None, [], "", True),
        (None, ["cuda"], "", False),
        ("cpu", ["cuda"], "", True),
        ("tpu,cpu", [], "", False),
        (None, ["cuda"], "1", True),
        ("cpu", [], "0", False),
    ],
)
def test_the_allocator_is_tuned_only_for_a_cpu(monkeypatch, platforms, plugins, choice, keeps):
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": platforms})
    monkeypatch.setattr(process.importlib.metadata, "entry_points", lambda group: plugins)
    monkeypatch.setenv("CAMIX_KEEP_FREED_MEMORY", choice)
    assert process.keeps_freed_memory() == keeps


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It tunes glibc's heap.")
def test_freed_memory_is_kept_until_the_heap_has_grown():
    program = """
import numpy as np
from camix.runtime import process

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**8

process.keep_freed_memory()
before = resident()
for _ in range(2):  # The second array takes the first one's place.
    np.ones(5 * 10**7)
    kept = resident() - before
    process.release_if_grown()
    print(kept >= 3, resident() - before >= 3)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False", "True", "True"], done.stderr
