"""Nothing in a workdir is lost or mistaken, whatever is killed, damaged, copied or full."""

import contextlib
import errno
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from etils import epath
from helpers import (
    COMMAND,
    TINY_FLAGS,
    interrupted,
    run_command,
    saved_logits,
    tiny_config,
)

import camix
from camix import InputError
from camix.data.sources.small import digits
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.record import code_fingerprint
from camix.runtime import process
from camix.trainer import Trainer

EXPERIMENT = [
    "reproduce",
    "reliability",
    "--seeds=1",
    "--config.ensemble.method=batch",
    *TINY_FLAGS,
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("camix.runs.journal.Checkpoints.is_due", lambda self: True)
        camix.train(tiny_config(), workdir)
    return workdir


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_whole(workdir):
    """The result, the predictions and the model are all there, and all of one training."""
    assert (workdir / "result.json").exists()
    logits = camix.load(workdir).logits(digits().test.inputs)
    np.testing.assert_array_equal(logits, saved_logits(workdir))
    confidence = scipy.special.softmax(logits, -1).mean(0).max(-1).mean()
    test = RunFolder(workdir).read("result.json")["test"]
    assert test["accuracy"] + test["confidence_gap"] == pytest.approx(confidence, abs=1e-6)
    return logits


def flip_a_bit(checkpoint):
    file = max(
        (path for path in checkpoint.rglob("*") if path.is_file() and "d" in path.parts),
        key=os.path.getsize,
    )
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("record", ["{}", "[1]", "not json", '{"format": 1, "data": "mine"}'])
@pytest.mark.parametrize("flags", [[], ["--rerun"]])
def test_someone_elses_folder_is_refused_untouched(tmp_path, cli, record, flags):
    (tmp_path / "checkpoints/7").mkdir(parents=True)
    (tmp_path / "checkpoints/best.pt").write_text("weights")
    (tmp_path / "run.json").write_text(record)
    before = contents(tmp_path)
    assert "not from a camix run" in cli("train", *flags, f"--workdir={tmp_path}", status=2)
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("linked", [False, True])
def test_a_rerun_killed_at_each_step_leaves_a_whole_run(original, tmp_path, monkeypatch, linked):
    """The rerun's weights differ, so that a mixture of the two would show."""
    start = shutil.copytree(original, tmp_path / "start")
    own = ["notes.txt", "checkpoints/best.pt", "checkpoints/7/mine", "predictions/mine.csv"]
    for name in own:
        (start / name).parent.mkdir(exist_ok=True)
        (start / name).write_text(name)
    feed, old = Trainer.order, saved_logits(original)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "order", lambda self, epoch: feed(self, epoch + 9))
        patch.setattr(RunFolder, "settle", lambda *_, **__: None)
        camix.train(tiny_config(), start, rerun=True)
    np.testing.assert_array_equal(saved_logits(start), old)

    class Killed(BaseException):
        pass

    for last in itertools.count():
        workdir, moves = shutil.copytree(start, tmp_path / str(last)), itertools.count()
        if linked:
            (workdir / "checkpoints").symlink_to(
                (workdir / "checkpoints").rename(f"{workdir}-disk")
            )

        def mortal(function, last=last, moves=moves):
            def call(*arguments):
                if next(moves) == last:
                    raise Killed
                return function(*arguments)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmtree"):
                kind = type(epath.Path(workdir))
                patch.setattr(kind, name, mortal(getattr(kind, name)))
            RunFolder(workdir).settle()
        assert not np.allclose(assert_whole(workdir), old)
        assert [(workdir / name).read_text() for name in own] == own
        assert (workdir / "checkpoints").is_symlink() == linked
        if next(moves) <= last:
            break
    assert last > 8 and not list(workdir.glob("**/.rerun"))


def test_an_interrupted_rerun_keeps_the_old_run_and_resumes(
    run, monkeypatch, save_every_epoch, capsys
):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(run.parent / "disk"))
    before = RunFolder(run).read("result.json")
    interrupted(tiny_config(), run, monkeypatch, rerun=True)
    assert_whole(run)
    assert RunFolder(run).read("result.json") == before
    assert camix.train(tiny_config(), run)["seconds"] != before["seconds"]
    assert "Resuming after epoch 2" in capsys.readouterr().err
    assert_whole(run)
    assert sorted(path.name for path in (run.parent / "disk").iterdir()) == ["2", "3"]
    assert len(list((run / "tensorboard").iterdir())) <= 2 and len(RunFolder(run).history()) == 3


@pytest.mark.slow
def test_no_table_mixes_old_and_new_runs_unmarked(tmp_path, cli, monkeypatch):
    command, calls, feed = (
        [*EXPERIMENT, f"--workdir={tmp_path}"],
        itertools.count(),
        Trainer.order,
    )
    cli(*command)
    before = {path: path.read_text() for path in tmp_path.glob("runs/*/result.json")}

    def stop_in_the_second_run(self, epoch):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return feed(self, epoch)

    monkeypatch.setattr(Trainer, "order", stop_in_the_second_run)
    cli(*command, "--rerun", status=130)
    lines = cli("report", tmp_path).splitlines()
    assert ["1 awaiting rerun" in line for line in lines[2:4]] == [False, True]
    assert "rerun" not in cli(*command)
    assert all(path.read_text() != text for path, text in before.items())


def test_a_flipped_bit_is_noticed_and_the_run_goes_on_from_before(run, original, capsys):
    (run / "result.json").unlink()
    flip_a_bit(run / "checkpoints/3")
    with pytest.warns(UserWarning, match="checkpoints/3 is damaged"):
        camix.train(tiny_config(), run)
    assert "Resuming after epoch 2" in capsys.readouterr().err
    np.testing.assert_array_equal(assert_whole(run), saved_logits(original))


@pytest.mark.slow
@pytest.mark.parametrize(
    "damaged", ["checkpoints/3", "predictions/test.npz", "result.json", "config.json"]
)
def test_the_advice_mends_a_damaged_run(run, original, damaged, cli, tmp_path):
    np.save(tmp_path / "x.npy", digits().test.inputs[:2])
    if (path := run / damaged).is_dir():
        flip_a_bit(path)
    else:
        path.write_bytes(path.read_bytes()[:90])
    use = ["score", run] if "npz" in damaged else ["predict", run, tmp_path / "x.npy"]
    message = cli(*use, status=2)
    if damaged == "config.json":
        assert "Repeat the command that trained this run" in message
        cli("train", *TINY_FLAGS, "--config.seed=1", f"--workdir={run}", status=2)
        cli("train", *TINY_FLAGS, f"--workdir={run}")
    else:
        cli(*shlex.split(message.partition("To repair this run: camix")[2]))
    cli(*use)
    np.testing.assert_array_equal(assert_whole(run), saved_logits(original))


@pytest.mark.slow
def test_other_runs_are_reported_beside_a_damaged_one_and_a_copy_is_no_seed(tmp_path, cli):
    expected = cli(*EXPERIMENT, f"--workdir={tmp_path}")
    first, second = sorted(tmp_path.glob("runs/*"))
    untouched = contents(second)
    (first / "predictions/test.npz").write_text("")
    (first / "config.json").write_text("")
    for folder in (tmp_path, tmp_path / "runs"):
        cli("report", folder, status=int(folder == tmp_path))
    for page in (tmp_path / "reliability/report.html", tmp_path / "runs/report/report.html"):
        text = page.read_text()
        assert "BatchEnsemble, no mixing" in text and str(tmp_path) not in text
        assert "failed." in text or "Left out: Cannot read" in text
    assert cli(*EXPERIMENT, f"--workdir={tmp_path}") == expected and contents(second) == untouched

    shutil.copytree(first, tmp_path / "runs/backup/old")
    printed = cli("report", tmp_path / "runs")
    assert "±" not in printed.partition("Mean")[0] and "has the settings and a seed of" in printed


@pytest.mark.slow
@pytest.mark.parametrize("where", ["weights", "test"])
def test_what_is_not_finite_never_becomes_a_result(tmp_path, where):
    class Poisoned(camix.models.Backbone):
        def __call__(self, x, layers):
            layers.dense(x, 1)  # Its output is not used, so only its weights show what it holds.
            return layers.dense(jnp.exp(x) if where == "test" else x, 4)

        def initialize(self, variables, examples):
            variables["params"]["Linear_0"]["kernel"] *= np.nan if where == "weights" else 1
            return variables

    x, y = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2
    data = {"x_train": x, "y_train": y, "x_test": 1e6 * x, "y_test": y}
    with pytest.raises(camix.TrainingError, match="finite"):
        camix.train(tiny_config(), tmp_path, data=data, backbone=Poisoned())
    assert not (tmp_path / "result.json").exists()


POLICY = "import camix\ndef mine():\n    return camix.augment.mixup({})\n"


@pytest.mark.slow
@pytest.mark.parametrize("key", ["data.name", "mixing.method"])
def test_namesakes_in_different_folders_are_never_one_run(tmp_path, cli, key):
    values, images = [], digits().train
    for index, name in enumerate(["a", "b", "moved"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.py").write_text(POLICY.format(1 + index % 2))
        np.savez(
            tmp_path / name / "x.npz", x=images.inputs[index % 2 :], y=images.labels[index % 2 :]
        )
        values.append(f"{tmp_path / name}/{'x.npz' if key == 'data.name' else 'x.py:mine'}")
    flags = [*TINY_FLAGS, f"--workdir={tmp_path}/results"]
    assert "differ in name" in cli(
        "sweep", "--grid", f"{key}={values[0]},{values[1]}", *flags, status=2
    )
    first, other, moved = (
        ["sweep", "--grid", "train.epochs=1", TINY_FLAGS[0], flags[-1], f"--config.{key}={x}"]
        for x in values
    )
    printed = cli(*first)
    shutil.rmtree(tmp_path / "a")
    for rerun in ([], ["--rerun"]):
        assert "has other contents" in cli(*other, *rerun, status=2)
    assert cli(*moved) == printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["from .parts.helper import A", "__import__('lab.parts.' + 'helper')"]
)
def test_an_edit_deep_in_a_users_package_changes_the_code(use, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "lab", raising=False)
    monkeypatch.delitem(sys.modules, "lab.parts", raising=False)
    (tmp_path / "lab/parts").mkdir(parents=True)
    (tmp_path / "lab/__init__.py").write_text(f"{POLICY.format(1)}\nif False:\n    {use}")
    (tmp_path / "lab/parts/helper.py").write_text("A = 1")
    (tmp_path / "plug.py").write_text("from lab import mine")
    monkeypatch.syspath_prepend(tmp_path)
    configs = [
        tiny_config(mixing__method=name) for name in ("lab:mine", f"{tmp_path}/plug.py:mine")
    ]
    before = [*(code_fingerprint(Config(x)) for x in configs)]
    (tmp_path / "lab/parts/helper.py").write_text("A = 2")
    assert not set(before) & {code_fingerprint(Config(x)) for x in configs}


@pytest.mark.slow
def test_two_commands_share_the_work_of_one_workdir(tmp_path):
    command = [*COMMAND, *EXPERIMENT, "--seeds=3", f"--workdir={tmp_path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen(command, **pipes) for _ in range(2)]
    (one, first), (two, second) = (x.communicate(timeout=300) for x in pair)
    assert [x.returncode for x in pair] == [0, 0], first + second
    assert one == two and (first + second).count("Training digits") == 6


@pytest.mark.slow
def test_a_model_too_large_for_memory_is_refused(tmp_path):
    command = shlex.join([*COMMAND, "train", "--config.model.width=50000", "--workdir=run"])
    script = f"ulimit -v {4 * 2**20}; exec {command}"
    result = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert (
        result.returncode == 2
        and "GiB of memory" in result.stderr
        and "model.width" in result.stderr
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_array_within_the_limit_but_not_the_memory(tmp_path, monkeypatch):
    np.savez_compressed(
        tmp_path / "x.npz", x=np.zeros((2**11, 2**10), np.uint8), y=np.arange(2**11) % 2
    )
    for available, culprit in [(2**20, "it would"), (2**22, "as float32")]:
        monkeypatch.setattr(process, "available_bytes", lambda available=available: available)
        with pytest.raises(InputError, match=f"{culprit}.* of memory"):
            camix.train(tiny_config(data__name=tmp_path / "x.npz"), tmp_path / "run")


@pytest.mark.slow
def test_ctrl_c_stops_even_inside_a_garbage_collection_callback(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (tmp_path / "config.py").write_text(
        "import gc, signal\n"
        "gc.callbacks.append(lambda *_: gc.callbacks.pop() and signal.raise_signal(2))\n"
        "gc.collect()"
    )
    result = run_command("train", f"--config={tmp_path}/config.py", f"--workdir={tmp_path}")
    assert result.returncode == 130 and result.stderr.strip().startswith("camix: interrupted")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metrics.jsonl", "events", "test.npz", "result.json"])
def test_a_full_disk_is_one_line_and_the_run_goes_on_later(
    tmp_path, original, cli, monkeypatch, name
):
    kind = type(epath.Path(tmp_path))
    write = kind.write_bytes

    def full(self, content):
        if name in self.name:
            write(self, content[:5])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, content)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "write_bytes", full)
        message = cli("train", *TINY_FLAGS, f"--workdir={tmp_path}", status=2)
    assert "No space left" in message.splitlines()[-1] and not list(tmp_path.rglob("*.partial"))
    cli("train", *TINY_FLAGS, f"--workdir={tmp_path}")
    np.testing.assert_array_equal(saved_logits(tmp_path), saved_logits(original))


@pytest.mark.slow
def test_a_disk_too_full_for_a_checkpoint_is_one_line(tmp_path):
    mount = ["unshare", "-m", "sh", "-c"]
    small = "mount -t tmpfs -o size=300k none disk"
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, small], cwd=tmp_path).returncode:
        pytest.skip("this machine refuses a mount namespace")
    train = shlex.join([*COMMAND, "train", "--config.train.epochs=1", "--workdir=disk"])
    result = subprocess.run(
        [*mount, f"{small} && {train}"], cwd=tmp_path, capture_output=True, text=True
    )
    lines = [x for x in result.stderr.splitlines() if not x.startswith(("Training", "epoch"))]
    assert result.returncode == 1 and len(lines) == 1 and "no space left" in lines[0], lines


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_closed_pipe_is_silent_and_full_output_is_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full:
        closed, filled = (
            subprocess.run([*COMMAND, "list"], stdout=out, stderr=subprocess.PIPE, text=True)
            for out in (writer, full)
        )
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, "")
    assert filled.stderr == "camix: error: No space left on device: the output\n"
