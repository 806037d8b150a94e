"""Whole runs: their folders, resuming, and what can go wrong."""

import json
import os
import shutil
import signal
import struct
import subprocess
import time

import jax
import numpy as np
import pytest
import scipy.special
from helpers import (
    COMMAND,
    TINY_FLAGS,
    interrupted,
    run_command,
    saved_logits,
    slow,
    tiny_config,
)

import camix
from camix.data.dataset import load_dataset
from camix.runs import record
from camix.runs.folder import RunFolder
from camix.runs.journal import Checkpoints, ocp
from camix.runtime.backend import choices_for
from camix.trained import Predictor
from camix.training import feed, recipe


@pytest.mark.slow
def test_tensorboards_library_reads_the_events(tmp_path):
    pytest.importorskip("tensorboardX")
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import masked_crc32c

    journal = camix.runs.journal.Journal(tmp_path, None)
    journal.go_back_to(299)
    line = {"epoch": 300, "loss": 0.25, "learning_rate": 2.0, "policy": {"α": [1, 2]}}
    journal.log(line | {"validation": {"ece": float("inf")}})
    content, found = next(tmp_path.glob("tensorboard/*tfevents*")).read_bytes(), []
    while content:
        size, checksum = struct.unpack_from("<QI", content)
        event, (own,) = content[12 : 12 + size], struct.unpack_from("<I", content, 12 + size)
        assert (checksum, own) == (masked_crc32c(content[:8]), masked_crc32c(event))
        found.append(Event.FromString(event))
        content = content[16 + size :]
    version, start, logged = found
    assert version.file_version == "brain.Event:2" and logged.wall_time > 1e9
    assert (start.step, start.session_log.status, logged.step) == (300, SessionLog.START, 300)
    values = {each.tag: each.simple_value for each in logged.summary.value}
    expected = {"train/loss": 0.25, "train/learning_rate": 2.0, "validation/ece": float("inf")}
    assert values == expected | {"policy/α": 1.5}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run") / "é run"
    camix.train(tiny_config(mixing__method="camixup"), workdir)
    return workdir


def test_the_folder_holds_what_the_manual_says(finished):
    result, saved = (
        json.loads((finished / "result.json").read_text()),
        np.load(finished / "predictions/test.npz"),
    )
    assert result["format"] == 3 and saved["logits"].shape == (4, 539, 10)
    probs = scipy.special.softmax(saved["logits"], -1).mean(0)
    assert result["test"]["n"] == 539
    assert result["test"]["accuracy"] == pytest.approx(np.mean(probs.argmax(-1) == saved["labels"]))
    assert result["test"]["accuracy"] > 0.8
    assert result["test"]["ece"] == pytest.approx(
        float(camix.ece(probs, saved["labels"])), abs=1e-6
    )
    scaled = scipy.special.softmax(np.log(probs) / result["temperature"], -1)
    assert result["test"]["scaled"]["ece"] == pytest.approx(
        float(camix.ece(scaled, saved["labels"])), abs=1e-5
    )
    assert result["validation"]["scaled"]["nll"] <= result["validation"]["nll"]
    assert b"validation/ece" in next((finished / "tensorboard").glob("events.*")).read_bytes()


@pytest.mark.parametrize(
    ("method", "members"), [("batch", 4), *slow(("dropout", 1), ("deep", 4), ("single", 1))]
)
def test_camixups_logged_decisions_follow_from_validation(method, members, tmp_path, monkeypatch):
    seen, predict = [], Predictor.logits
    monkeypatch.setattr(Predictor, "logits", lambda *args: seen.append(predict(*args)) or seen[-1])
    camix.train(tiny_config(mixing__method="camixup", ensemble__method=method), tmp_path)
    tables = np.array([line["policy"]["probability"] for line in RunFolder(tmp_path).history()])
    assert tables.shape == (3, members, 10) and not tables[0].any() and tables.any()
    labels, probs = (
        np.load(tmp_path / "predictions/validation.npz")["labels"],
        scipy.special.softmax(seen[1], -1),
    )
    probs = probs.mean(0, keepdims=True) if method == "dropout" else probs
    gaps = probs.max(-1) - (probs.argmax(-1) == labels)
    np.testing.assert_array_equal(tables[2], gaps @ np.eye(10)[labels] >= 0)
    test = load_dataset(**tiny_config().data).held_out["test"]
    np.testing.assert_array_equal(camix.load(tmp_path).logits(test.inputs), saved_logits(tmp_path))


def test_a_saved_config_reruns_to_the_same_logits(finished, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli("train", f"--config={finished}/config.json", "--workdir=./run")
    np.testing.assert_array_equal(saved_logits("run"), saved_logits(finished))
    assert cli("evaluate", finished).startswith(printed)
    cli("train", f"--config={finished}/config.json", "--config.seed=1", "--workdir=./other")
    assert not np.allclose(saved_logits("other"), saved_logits(finished))


@pytest.mark.slow
def test_one_compilation_serves_all_seeds_and_table_policies(tmp_path, caplog):
    with jax.log_compiles():
        for seed, method in enumerate(["camixup", "mixup", "none"]):
            camix.train(
                tiny_config(seed=seed, mixing__method=method, model__width=12), tmp_path / method
            )
            compiled = [line for line in caplog.messages if line.startswith("Compiling")]
            steps = [line for line in compiled if "uint8[1,1006,8,8,1]" in line]
            assert (len(steps) == 1) if seed == 0 else not compiled
            caplog.clear()


@pytest.mark.slow
def test_a_repeated_command_compiles_nothing(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": "",
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_EXPLAIN_CACHE_MISSES": "1",
    }
    first, second = (
        run_command(
            "train",
            *TINY_FLAGS,
            f"--config.seed={seed}",
            f"--config.mixing.method={method}",
            f"--workdir={tmp_path / method}",
            env=environment,
        )
        for seed, method in enumerate(["camixup", "mixup"])
    )
    assert first.returncode == second.returncode == 0
    assert "PERSISTENT COMPILATION CACHE MISS" in first.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" not in second.stderr
    assert "steps/s" in second.stderr and "left" in second.stderr and "\r" not in second.stderr


@pytest.mark.parametrize("method", ["camixup", *slow("feedback", "forgetting")])
def test_resuming_is_bit_identical(method, tmp_path, monkeypatch, save_every_epoch):
    config = tiny_config(mixing__method=method)
    camix.train(config, tmp_path / "whole")
    interrupted(config, tmp_path / "broken", monkeypatch)
    camix.train(config, tmp_path / "broken")
    np.testing.assert_array_equal(
        saved_logits(tmp_path / "broken"), saved_logits(tmp_path / "whole")
    )
    histories = [
        [line | {"seconds": 0} for line in RunFolder(tmp_path / name).history()]
        for name in ("whole", "broken")
    ]
    assert histories[0] == histories[1]
    assert sorted(path.name for path in (tmp_path / "broken/checkpoints").iterdir()) == ["2", "3"]


SLOW_POLICY = """
import os, time
import camix

def slow():
    policy = camix.augment.camixup()

    def update(*arguments):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return policy.update(*arguments)

    return camix.augment.Policy(policy.init, update)
"""


@pytest.mark.slow
def test_signals_lose_only_the_work_since_the_last_checkpoint(tmp_path, cli):
    # A suite started in the background ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (tmp_path / "policy.py").write_text(SLOW_POLICY)
    flags = [
        "train",
        *TINY_FLAGS,
        "--config.train.epochs=30",
        f"--config.mixing.method={tmp_path}/policy.py:slow",
    ]
    folder = Checkpoints(RunFolder(tmp_path / "broken").path / "checkpoints")
    for sent, status in [
        (signal.SIGINT, 130),
        (signal.SIGTERM, -signal.SIGTERM),
        (signal.SIGKILL, -signal.SIGKILL),
    ]:
        before = folder.epochs()
        with subprocess.Popen(
            [*COMMAND, *flags, f"--workdir={tmp_path}/broken"],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PAUSE": "0.5"},
        ) as process:
            while process.poll() is None and folder.epochs() == before:
                time.sleep(0.02)
            process.send_signal(sent)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
    before = RunFolder(tmp_path / "broken").history()[: folder.epochs()[-1]]
    for name in ("broken", "whole"):
        cli(*flags, f"--workdir={tmp_path / name}")
    assert RunFolder(tmp_path / "broken").history()[: len(before)] == before  # Times and all.
    np.testing.assert_array_equal(
        saved_logits(tmp_path / "broken"), saved_logits(tmp_path / "whole")
    )


@pytest.mark.slow
def test_saved_on_two_devices_and_resumed_on_one(tmp_path, monkeypatch, save_every_epoch):
    def use(count):
        monkeypatch.setattr(
            recipe,
            "choices_for",
            lambda *model: choices_for(*model)._replace(most_cpu_devices=count),
        )

    config = tiny_config(mixing__method="mixup", train__optimizer="sgd")
    use(2)
    assert camix.train(config, tmp_path / "whole")["device"]["count"] == 2
    interrupted(config, tmp_path / "moved", monkeypatch)
    use(1)
    assert camix.train(config, tmp_path / "moved")["device"]["count"] == 1
    np.testing.assert_allclose(
        saved_logits(tmp_path / "moved"), saved_logits(tmp_path / "whole"), atol=1e-4
    )


def test_a_checkpoint_that_cannot_be_written(tmp_path, monkeypatch, save_every_epoch):
    interrupted(tiny_config(), tmp_path, monkeypatch)

    def full_disk(self, directory, *args, **kwargs):
        (directory.parent / "3.orbax-checkpoint-tmp").mkdir()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(camix.TrainingError, match="No space left"):
        patch.setattr(ocp.Checkpointer, "save", full_disk)
        camix.train(tiny_config(), tmp_path)
    assert Checkpoints(RunFolder(tmp_path).path / "checkpoints").epochs() == [1, 2]
    assert camix.train(tiny_config(), tmp_path)["test"]["accuracy"] > 0.8


@pytest.mark.slow
def test_a_loss_that_turns_non_finite_keeps_the_last_good_checkpoint(
    tmp_path, cli, save_every_epoch
):
    flags = ["optimizer=sgd", "schedule=steps", "decay_at=0.34", "decay_factor=1e12"]
    message = cli(
        "train",
        *TINY_FLAGS,
        *(f"--config.train.{flag}" for flag in flags),
        f"--workdir={tmp_path}",
        status=1,
    )
    assert "non-finite in epoch 2" in message
    saved = Checkpoints(RunFolder(tmp_path).path / "checkpoints")
    assert saved.epochs() == [1] and not (tmp_path / "result.json").exists()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved.variables(1)))


def test_running_out_of_memory_names_the_batch_size(tmp_path, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            feed, "run", lambda *args: jax.numpy.zeros((2**24, 2**24)).block_until_ready()
        )
        assert "train.batch_size (now 64)" in cli(
            "train", *TINY_FLAGS, f"--workdir={tmp_path}", status=2
        )
    cli("train", *TINY_FLAGS, "--config.seed=1", f"--workdir={tmp_path}")  # Nothing there to lose.


def test_a_workdir_is_never_overwritten_by_accident(finished, cli, tmp_path):
    before = (finished / "result.json").read_bytes()
    for extra in ([], ["--rerun"]):
        assert "mixing.method is 'camixup', not 'none'" in cli(
            "train", *TINY_FLAGS, *extra, f"--workdir={finished}", status=2
        )
    with RunFolder(finished).lock():
        assert "Another process" in cli(
            "train", f"--config={finished}/config.json", f"--workdir={finished}", status=2
        )
    assert (finished / "result.json").read_bytes() == before
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best.pt").touch()
    assert "not from a camix run" in cli("train", f"--workdir={tmp_path}", status=2)
    assert "holds no run" in cli("evaluate", tmp_path, status=2)


def test_changed_code_is_refused_and_rerun_trains_again(finished, tmp_path, monkeypatch):
    workdir, config = shutil.copytree(finished, tmp_path / "run"), RunFolder(finished).config()
    monkeypatch.setattr(record, "code_fingerprint", lambda config: "edited")
    with pytest.raises(camix.InputError, match=r"code has changed.*--reuse"):
        camix.train(config, workdir)
    reused = camix.train(config, workdir, reuse=True)
    assert reused == RunFolder(finished).read("result.json")
    assert camix.train(config, workdir, rerun=True)["seconds"] != reused["seconds"]
    assert RunFolder(workdir).read("run.json")["code"] == "edited"
