"""A run belongs to the code and data that made it, and only trusted code runs."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_FLAGS, loss_of, simulated, tiny_config, trainer_for

import camix
from camix.cli import main
from camix.losses import Consistency, Loss
from camix.plugins import sources
from camix.runs import assemble, record, schema
from camix.runs.identity import Config

NET = """
import jax
from sizes_of_mine import WIDTH

def net(x, layers):
    return jax.nn.relu(layers.dense(x.reshape(len(x), -1), WIDTH))

def figure(study):
    return None
"""
SCALE, SIZES = 1.0, [8]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sizes_of_mine", raising=False)
    Path("net.py").write_text(NET)
    Path("sizes_of_mine.py").write_text("WIDTH = 8\n")
    np.save("new.npy", np.zeros((2, 8, 8), np.uint8))


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


TRAIN = "train", *TINY_FLAGS, "--config.model.name=net.py:net", "--workdir=run"


@pytest.mark.slow
def test_an_edited_model_is_refused_and_a_harmless_edit_is_not(cli):
    cli(*TRAIN)
    before = cli("predict", "run", "new.npy")
    edit("net.py", "return None", "return 1  # A figure changes no result.")
    edit("net.py", "layers):\n", 'layers):\n    """One layer."""\n')
    cli(*TRAIN)
    edit("net.py", "len(x)", "x.shape[0]")
    assert cli("predict", "run", "new.npy") == before
    edit("net.py", "relu", "sigmoid")
    for words in [("predict", "run", "new.npy"), ("export", "run", "--out=m.onnx")]:
        assert "net.py:net has changed" in cli(*words, status=2)
    assert re.search("code has changed.*--rerun.*--reuse", cli(*TRAIN, status=2))
    cli(*TRAIN, "--reuse")
    cli(*TRAIN, "--rerun")
    assert cli("predict", "run", "new.npy") != before


@pytest.mark.slow
def test_a_constant_in_an_imported_module_counts(cli):
    cli(*TRAIN)
    edit("sizes_of_mine.py", "8", "16")
    assert "code has changed" in cli(*TRAIN, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("SCALE", 2.0), ("SIZES", [8, 8])])
def test_a_global_that_an_object_reads_counts(name, value, monkeypatch):
    calls = []

    def backbone(x, layers):
        outputs = [x.reshape(len(x), -1)]
        for size in SIZES:
            outputs.append(SCALE * layers.dense(outputs[-1], size))
        calls.append(len(calls))
        return outputs[-1]

    for _ in range(2):
        camix.train(tiny_config(), "run", backbone=backbone)
    monkeypatch.setitem(globals(), name, value)
    with pytest.raises(camix.InputError, match="code has changed"):
        camix.train(tiny_config(), "run", backbone=backbone)


@pytest.mark.slow
def test_a_retrained_start_makes_a_run_stale(cli):
    second = "train", *TINY_FLAGS, "--config.train.init_from=first", "--workdir=second"
    camix.train(tiny_config(), "first")
    cli(*second)
    shutil.rmtree("first")
    camix.train(tiny_config(seed=1), "first")
    assert "train.init_from has changed" in cli(*second, status=2)


def test_augmixs_settings_count_for_a_loss_that_asks_for_it():
    configs = (tiny_config(train__loss=Consistency, augment__augmix_severity=x) for x in (1, 10))
    assert len({Config(x).key for x in configs}) == 2


def test_a_tuple_of_integers_stays_one():
    @dataclasses.dataclass(frozen=True)
    class Sized(camix.models.Backbone):
        sizes: tuple = ()

        def __call__(self, x, layers):
            return x

    config = tiny_config(model__name=Sized, model__options__sizes="(64, 128)")
    assert repr(assemble.model_recipe(schema.flatten(config)).backbone.sizes) == "(64, 128)"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deep", "batch"])
def test_a_loss_can_ask_for_one_batch_for_all_members(kind):
    @dataclasses.dataclass(frozen=True)
    class Spread(Loss):
        def __call__(self, logits, views):
            spread = (
                jnp.ptp(views[0].inputs, axis=0).sum() + jnp.ptp(views[0].targets, axis=0).sum()
            )
            return 0 * jax.nn.logsumexp(logits[0], -1) + spread

    class Same(Spread):
        same_batch = True

    def spread(loss):
        varied = {"mixing__method": "mixup", "augment__crop": 1}
        trainer = trainer_for(ensemble__method=kind, train__loss=loss, **varied)
        return loss_of(trainer, trainer.initial_state(), trainer.order(1)[0])

    assert spread(Same) == 0 < spread(Spread)


@pytest.mark.slow
def test_a_result_names_the_commit_if_there_is_one(tmp_path, monkeypatch):
    def git(*words):
        words = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.check_output(words, text=True).strip()

    monkeypatch.setattr(camix, "__file__", str(tmp_path / "camix/__init__.py"))
    monkeypatch.setattr(record, "commit", record.commit.__wrapped__)
    git("init", "-q"), git("add", "net.py"), git("commit", "-qm", "First")
    versions = camix.train(tiny_config(), "run")["versions"]
    assert (versions["camix"], versions["commit"]) == (camix.__version__, git("rev-parse", "HEAD"))
    edit("net.py", "relu", "gelu")
    assert record.commit() == git("rev-parse", "HEAD") + "-dirty"


THEIRS = """
import pathlib
pathlib.Path("ran").touch()
from camix.posthoc import Temperature
from camix.models import mlp
from camix.data.sources import small
data = lambda folder: small.digits()
figure = lambda study: None
"""


def edit_json(name, change):
    document = json.loads(Path(name).read_text())
    change(document)
    Path(name).write_text(json.dumps(document))


@pytest.mark.parametrize("home", ["theirs.py", "theirs"])
def test_a_calibration_runs_no_code_of_its_own_choice(home, cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    Path("theirs.py").write_text(THEIRS)
    logits, labels = simulated(100)
    np.savez("fit.npz", logits=logits, labels=labels)
    cli("calibrate", "fit.npz", "--method=temperature", "--out=cal.json")
    edit_json("cal.json", lambda x: x.update(method=f"{home}:Temperature"))
    words = "apply", "cal.json", "fit.npz", "--out=out.csv"
    assert "--trust-code" in cli(*words, status=2)
    with pytest.raises(camix.InputError, match="trust_code=True"):
        camix.Calibration.load("cal.json")
    assert not Path("ran").exists()
    cli(*words, "--trust-code")
    assert Path("ran").exists() and "--trust-code" in cli(*words, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), [("model", "mlp"), ("data", "data")])
def test_a_run_folder_runs_no_code_of_its_own_choice(group, name, cli):
    Path("theirs.py").write_text(THEIRS)
    camix.train(tiny_config(), "run")
    edit_json("run/config.json", lambda x: x[group].update(name=f"theirs.py:{name}"))
    for words in [
        ("calibrate", "run", "--out=cal.json"),
        ("evaluate", "run", "--shift"),
        ("evaluate", "run", "--ood=new.npy"),
        ("train", "--config=run/config.json", "--workdir=again"),
        ("reproduce", "quickstart", "--config=run/config.json"),
        *([("predict", "run", "new.npy")] if group == "model" else []),
    ]:
        assert "--trust-code" in cli(*words, status=2)
    cli("report", "run"), cli("evaluate", "run"), cli("score", "run")
    assert not Path("ran").exists()
    cli("calibrate", "run", "--out=cal.json", "--trust-code")
    assert Path("ran").exists()


@pytest.mark.slow
def test_an_experiments_folder_runs_no_code_of_its_own_choice(capsys):
    Path("theirs.py").write_text(THEIRS)
    camix.Experiment("One", [{}], config=tiny_config(), seeds=1).run("results")
    edit_json("results/one/runs.json", lambda x: x.update(figures=["theirs.py:figure"]))
    assert main(["report", "results"]) == 0 and "--trust-code" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.slow
def test_ones_own_code_needs_no_flag_in_a_later_process(cli, monkeypatch, tmp_path):
    cli(*TRAIN)
    monkeypatch.setattr(sources, "_named", set())
    cli("predict", "run", "new.npy")
    monkeypatch.setattr(sources, "state_directory", lambda: tmp_path / "a colleague's")
    assert "--trust-code" in cli("predict", "run", "new.npy", status=2)
    assert camix.load("run", trust_code=True).predict("new.npy").probs.shape == (2, 10)
