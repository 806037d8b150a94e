"""Experiments, sweeps, reports and extensions."""

import doctest
import itertools
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import ROOT, TINY_FLAGS, read_csv

import camix
from camix.files import as_path
from camix.plugins.sources import shipped
from camix.report import figures, formats
from camix.report.finding import read_study
from camix.report.formats import to_csv
from camix.runs import assemble
from camix.runs.config import resolve
from camix.runs.folder import RunFolder
from camix.runs.run import RunJob
from camix.sweep.experiment import find_experiment


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_the_quickstart_shows_the_harm_and_the_mend(cli, tmp_path):
    printed = cli(
        "reproduce",
        "quickstart",
        "--seeds=1",
        "--config.model.width=64",
        "--config.train.learning_rate=0.006",
        f"--workdir={tmp_path}",
    )
    single, plain, mixup, camixup = read_csv(tmp_path / "quickstart")
    assert float(mixup["confidence_gap"]) < -0.05 and float(mixup["ece"]) > 2 * float(plain["ece"])
    assert float(camixup["ece"]) < float(mixup["ece"]) / 2
    assert f"{100 * float(camixup['ece']):.2f}" in printed

    differences = (tmp_path / "quickstart/differences.md").read_text().splitlines()[4:-2]
    pairs = itertools.combinations([single, plain, mixup, camixup], 2)
    for line, (base, own) in zip(differences, pairs, strict=True):
        method, minus, *cells = line.strip("| ").split(" | ")
        assert (method, minus) == (own["method"], base["method"])
        columns = [(key, key, 100) for key in ("accuracy", "ece", "confidence_gap")]
        columns += [("nll", "nll", 1), ("nll", "scaled_nll", 1), ("scaled_nll", "scaled_nll", 1)]
        for cell, (key, base_key, scale) in zip(cells, columns, strict=True):
            value = float(cell.split()[0])
            expected = scale * (float(own[key]) - float(base[base_key]))
            assert value == pytest.approx(expected, abs=0.006 if scale > 1 else 0.0006)

    def nll(row):
        saved = RunFolder(tmp_path / "runs" / row["run"]).predictions("test")
        probs = scipy.special.softmax(saved["logits"], -1).mean(0)
        return -np.log(probs[np.arange(len(probs)), saved["labels"]])

    low, high = scipy.stats.ttest_rel(nll(camixup), nll(mixup)).confidence_interval()
    assert f"({low:+.3f} to {high:+.3f})" in differences[-1]

    written = {path.name: path.read_bytes() for path in (tmp_path / "quickstart").glob("[!.]*")}
    for name in written.keys() - {"runs.json"}:
        (tmp_path / "quickstart" / name).unlink()
    for checkpoints in tmp_path.glob("runs/*/checkpoints"):
        shutil.rmtree(checkpoints)
    assert cli("report", tmp_path) == printed
    for name in ("results.csv", "table.md", "table.tex", "reliability.png", "report.html"):
        assert (tmp_path / "quickstart" / name).read_bytes() == written[name]
    assert not re.search(r'(src|href)="(?!data:)', written["report.html"].decode())


@pytest.mark.slow
def test_experiments_share_runs_and_list_them(cli, tmp_path, monkeypatch):
    def listed(name, *flags):
        return set(
            cli("reproduce", name, "--dry-run", *flags, f"--workdir={tmp_path}/none").splitlines()
        )

    paper = sorted(line.split() for line in listed("paper", "--config.ensemble.method=single"))
    assert len(paper) == 9 and {(line[3], line[5]) for line in paper} == {("PFLOP", "MB")}
    # A WRN-16-4 has 392 million multiplications an image, and its gradient has twice as many more.
    assert float(paper[0][2]) == pytest.approx(6 * 392e6 * 47_500 * 60 / 1e15, rel=0.1)
    monkeypatch.setattr("camix.cli.experiments._cost", lambda job: None)
    counts = {name: len(listed(name)) for name in shipped("camix.experiments")}
    assert (counts["quickstart"], counts["camixup"], counts["forest"], counts["imagenet"]) == (
        12,
        45,
        8,
        15,
    )
    assert listed("reliability") < listed("mixup_ensembles") and listed("shift") == listed(
        "camixup"
    )
    assert len(listed("camixup", "--config.ensemble.method=deep", "--seeds=2")) == 6
    assert not (tmp_path / "none").exists()
    assert all(name in cli("list") for name in [*counts, "cifar10_small"])
    script = [sys.executable, ROOT / "experiments/forest.py", "--dry-run"]
    assert set(subprocess.check_output(script, text=True, cwd=tmp_path).splitlines()) == listed(
        "forest"
    )


def test_a_dry_run_needs_no_earlier_run_yet(cli, tmp_path):
    flags = ["--grid", "train.epochs=1", "--dry-run", f"--workdir={tmp_path}"]
    plain = cli("sweep", *flags).split()
    continued = cli("sweep", *flags, f"--config.train.init_from={tmp_path}/first").split()
    assert "?" not in plain and continued[:-1] == plain[:-1]


def test_flops_are_counted_on_the_data_that_a_run_has(tmp_path):
    """Folders with a part of ImageNet are read as `imagenet` too."""
    digits = assemble.dataset(name="digits")

    def flops(name):
        config = resolve("digits", {"data.name": name})
        return RunJob(config, RunFolder(tmp_path), lambda **keys: digits).count_flops()

    assert flops("imagenet") == flops("digits")


def test_a_config_does_not_leak_into_what_an_experiment_fixes():
    def trials(name, config=None, **overrides):
        return find_experiment(name)[1].trials(config, overrides, seeds=1)

    assert {t.config.mixing.method for t in trials("label_smoothing", "images")} == {"none"}
    assert len({t.name for c in shipped("camix.configs") for t in trials("five_clusters", c)}) == 4
    assert len(trials("feedback", **{"mixing.method": "feedback"})) == 1


def test_each_row_gets_its_kinds_recipe():
    trials = find_experiment("camixup")[1].trials("cifar10", {"train.epochs": "2"}, seeds=1)
    found = {
        t.config.ensemble.method: (t.config.train.learning_rate, t.config.train.epochs)
        for t in trials
    }
    assert found == {"batch": (0.1, 2), "dropout": (0.2, 2), "deep": (0.4, 2)}


PLUGINS = """
import flax.linen as nn
import numpy as np
import camix
from camix.data import Source, Split
from camix.data.sources import small

def blobs(directory):
    source = small.five_clusters()
    names = ["<script>x</script>", "$\\\\frac{$", "=1+1", "_a&c", "|"]
    return Source(source.train, names, source.test)

def one_layer(x, layers, width=8):
    return nn.tanh(layers.dense(x, width))

def brittle(alpha):
    def update(table, probs, labels):
        if len(probs) == 1:
            raise RuntimeError("<i>no</i> single networks")
        return table._replace(probability=np.ones(table.probability.shape))
    return camix.augment.Policy(camix.augment.camixup(alpha).init, update)

def get_config(kind="batch"):
    config = camix.load_config("digits", {"ensemble.method": kind, "train.epochs": 2})
    config.data.name = f"{__file__}:blobs"
    config.model.name = f"{__file__}:one_layer"
    config.mixing.method = f"{__file__}:brittle"
    return config

EXPERIMENT = camix.Experiment(
    "<b>50% of $5</b>",
    camix.Experiment.grid({"ensemble.method": ["single", "batch"], "mixing.method": ["mixup"]}),
    ["confidence_maps", "mixed_classes", "label_smoothing", "error_and_ece"],
    config=__file__,
    seeds=1,
)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_a_users_file_extends_everything_and_one_failure_loses_nothing(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    assert "no</i> single networks" in cli(
        "reproduce", tmp_path / "mine.py", f"--workdir={tmp_path}", status=1
    )
    statuses = {row["method"]: row["status"] for row in read_csv(tmp_path / "mine")}
    assert statuses == {
        "Single, Mixup": "finished",
        "Single, brittle": "failed",
        "BatchEnsemble, Mixup": "finished",
        "BatchEnsemble, brittle": "finished",
    }
    assert "0 (1 failed)" in (tmp_path / "mine/table.md").read_text()
    page = (tmp_path / "mine/report.html").read_text()
    assert page.count("<img") == 7 and "failed." in page and "<b>" not in page and "<i>" not in page
    assert r"50\% of \$5" in (tmp_path / "mine/table.tex").read_text()
    figure = figures.FIGURES["mixed_classes"](read_study(as_path(tmp_path / "mine")))
    assert figure.axes[0].get_yticklabels()[1].get_text() == "$\\frac{$"
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), [[0, 1]] * 5)


def test_text_stays_text_in_every_format():
    table = formats.Table("t", "T", ["a", "b"], [["x|y\n<b>", r"\input{z}_^"]])
    assert r"| x\|y \<b\> |" in table.markdown()
    assert r"\textbackslash{}input\{z\}\_\textasciicircum{}" in table.latex()
    assert to_csv(["=a"], [["@b", "-1", -2.5, "-c"]]) == b"'=a\r\n'@b,-1,-2.5,'-c\r\n"


@pytest.mark.slow
def test_the_example_policy_joins_the_table(cli, tmp_path):
    flags = [
        f"--config={ROOT}/examples/my_policy.py",
        "--config.ensemble.method=batch",
        "--seeds=1",
        *TINY_FLAGS,
    ]
    assert "BatchEnsemble, hardest_classes" in cli(
        "reproduce", "quickstart", *flags, f"--workdir={tmp_path}"
    )
    last = RunFolder(next(tmp_path.glob("runs/*hardest*"))).history()[-1]
    assert np.sum(last["policy"]["probability"], 1).tolist() == [2] * 4
    assert "size" in cli(
        "train", *flags[:1], "--config.mixing.options.size=1", f"--workdir={tmp_path}/x", status=2
    )


@pytest.mark.slow
def test_the_example_flax_loop():
    train = runpy.run_path(str(ROOT / "examples/flax_loop.py"))["train"]
    mixup, camixup = train(camix.augment.mixup()), train(camix.augment.camixup())
    assert camixup["accuracy"] > 0.95 and camixup["ece"] < mixup["ece"] / 2


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_the_shift_experiment(cli, tmp_path):
    flags = ["--config.ensemble.method=batch", "--seeds=1", *TINY_FLAGS, f"--workdir={tmp_path}"]
    assert "Under generated corruptions" in cli("reproduce", "shift", *flags)
    assert all(
        0.3 < float(row["shift_accuracy"]) < float(row["accuracy"])
        for row in read_csv(tmp_path / "shift")
    )
    assert (tmp_path / "shift/shift.pdf").read_bytes().startswith(b"%PDF")

    plain, mixup = (
        RunFolder(tmp_path / "runs" / row["run"]).read("shift.json")["by_corruption"].values()
        for row in read_csv(tmp_path / "shift")[:2]
    )
    paired = scipy.stats.ttest_rel([x["ece"] for x in mixup], [x["scaled"]["ece"] for x in plain])
    line = (tmp_path / "shift/shift_differences.md").read_text().splitlines()[4]
    low, high = 100 * np.array(paired.confidence_interval())
    assert line.split(" | ")[4] == f"{(low + high) / 2:+.2f} ({low:+.2f} to {high:+.2f})"

    for path in tmp_path.glob("runs/*/shift.json"):
        path.unlink()
    shutil.rmtree(next(tmp_path.glob("runs/*-mixup-*/checkpoints")))
    assert "mixup-seed0" in cli("reproduce", "shift", *flags, status=1).splitlines()[-1]
    assert [bool(row["shift_ece"]) for row in read_csv(tmp_path / "shift")] == [True, False, True]


@pytest.mark.slow
def test_a_sweep_ranks_on_the_holdout_and_never_shows_test(cli, tmp_path):
    printed = cli(
        "sweep",
        *TINY_FLAGS,
        "--config.mixing.method=mixup",
        "--grid",
        "mixing.alpha=8,0.05",
        f"--workdir={tmp_path}",
    )
    rows = read_csv(tmp_path / "sweep")
    best = min(rows, key=lambda row: float(row["holdout_nll"]))
    assert (
        f"Best by holdout.nll ({float(best['holdout_nll']):.6f}): --config.mixing.alpha=0.05"
        in printed
    )
    assert "nll" not in rows[0] and "accuracy" not in rows[0]
    for grid, message in [
        ("mixing.alfa=1,2", "Did you mean 'mixing.alpha'"),
        ("mixing.alpha", "KEY=A,B"),
        ("mixing.alpha=0.2,1", "mixing.alpha gives the same run"),
        ("train.batch_size=8,5000", "larger than"),
    ]:
        assert message in cli("sweep", "--grid", grid, f"--workdir={tmp_path}", status=2)
    assert read_csv(tmp_path / "sweep") == rows and len(list(tmp_path.glob("runs/*"))) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_the_manuals_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testfile(
        str(ROOT / "docs/api.md"), module_relative=False, optionflags=doctest.ELLIPSIS
    )
    assert outcome.attempted > 10 and not outcome.failed
