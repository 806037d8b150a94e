"""The report of `compounding`, and an experiment's progress on a terminal."""

import contextlib
import csv
import os
import pty
import re
import subprocess
import termios

import numpy as np
import pytest
from helpers import COMMAND, TINY_FLAGS

import camix
from camix.files import as_path
from camix.metrics.intervals import Estimate
from camix.report.differences import compounds
from camix.report.figures import confidence_gap
from camix.report.finding import read_study
from camix.runtime import progress
from camix.sweep.experiment import find_experiment


def test_its_config_is_the_small_convnet_on_6000_images():
    trials = find_experiment("compounding")[1].trials()
    assert len(trials) == 3 * 20
    small, config = (
        camix.load_config("cifar10_small", trials[0].row),
        camix.load_config(trials[0].config),
    )
    assert (config.data.train_limit, config.data.corruptions) == (6000, "generated")
    assert (50_000 * config.data.validation, 50_000 * config.data.holdout) == (1000, 2000)
    assert config.train.to_dict() == small.train.to_dict() | {"epochs": 40}


@pytest.mark.parametrize(
    ("over_ensemble", "over_mixup", "gap", "verdict"),
    [
        (3, 8, -9, "yes"),
        (-5, 5, -6, "no"),  # Mixup lowers the ensemble's ECE, as it does MC-Dropout's.
        (3, -2, -4, "no"),
        (3, 8, 9, "no"),
        (0.5, 8, -9, "within noise"),
        (0.5, 8, 9, "no"),
    ],
)
def test_a_pair_compounds_if_it_is_under_confident_and_worse_than_each_alone(
    over_ensemble, over_mixup, gap, verdict
):
    assert (
        compounds(*(Estimate(x, x - 1, x + 1) for x in (over_ensemble, over_mixup, gap))) == verdict
    )


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_effects_interactions_and_claims_follow_from_the_runs(tmp_path, cli):
    cli(
        "reproduce",
        "compounding",
        "--config=digits",
        "--seeds=2",
        *TINY_FLAGS,
        f"--workdir={tmp_path}",
    )
    folder = tmp_path / "compounding"
    runs = list(csv.DictReader((folder / "results.csv").open()))

    def points(method, metric):
        return 100 * np.array([float(run[metric]) for run in runs if run["method"] == method])

    def effect(kind, metric):
        return points(f"{kind}, Mixup", metric) - points(f"{kind}, no mixing", metric)

    def cells(name):
        lines = (folder / f"{name}.md").read_text().splitlines()[4:-2]
        return {line[2:].split(" | ")[0]: line.split(" | ")[2:] for line in lines}

    def check(cell, of_seeds):
        value, low, high = map(float, re.findall(r"[+-][\d.]+", cell))
        assert value == pytest.approx(of_seeds.mean(), abs=0.006)
        assert (
            min(high - value, value - low) > 12.7 * np.ptp(of_seeds) / 2 - 0.02
        )  # Student's, n = 2.
        return low, high

    for kind in ("BatchEnsemble", "MC-Dropout", "Deep Ensemble"):
        *found, verdict = cells("mixup_effects")[kind]
        own = [effect(kind, metric) for metric in ("accuracy", "confidence_gap", "ece")]
        own.append(points(f"{kind}, Mixup", "ece") - points("Single, Mixup", "ece"))
        own.append(points(f"{kind}, Mixup", "confidence_gap"))
        ends = [check(*each) for each in zip(found, own, strict=True)]
        assert verdict == compounds(*(Estimate(0, *each) for each in ends[2:])) + " |"

    claims = cells("claims")
    for kind in ("BatchEnsemble", "Deep Ensemble"):
        published, by_mean = (
            points(f"{kind}, CAMixup{x}", "ece") for x in ("", ", decide by ensemble")
        )
        cell, _ = claims[f"{kind}: Deciding by the ensemble lowers its ECE further"]
        check(cell, published - by_mean)
    cell, verdict = claims["Deep Ensemble: With Mixup it is under-confident"]
    assert (
        check(cell, -points("Deep Ensemble, Mixup", "confidence_gap"))[0] > 5 and "holds" in verdict
    )
    assert "holds" not in claims["Single: Mixup lowers its ECE"][1]

    panel = confidence_gap(read_study(as_path(folder))).axes[2]
    line, *dots = panel.lines[3:6]
    gaps = [points(f"{kind}, Mixup", "confidence_gap") for kind in ("Single", "Deep Ensemble")]
    np.testing.assert_allclose(line.get_ydata(), np.mean(gaps, axis=1))
    np.testing.assert_allclose([each.get_ydata() for each in dots], gaps)


def test_the_estimate_learns_each_rows_pace(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    pieces = {
        f"{row}{seed}": progress.Piece(row, work)
        for seed in (0, 1)
        for row, work in [("a", 1), ("b", 4)]
    }
    display = progress.Display(pieces)
    assert display.seconds_left() is None
    for name, seconds, left in [("a0", 10, 90), ("b0", 80, 90), ("a1", 10, 80)]:
        with display.doing(name, ""):
            clock[0] += seconds
        assert display.seconds_left() == left


@pytest.mark.slow
def test_a_terminal_shows_one_display_with_the_time_left(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [*COMMAND, "reproduce", "quickstart", "--seeds=1", *TINY_FLAGS]
    command += [f"--workdir={tmp_path}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal so.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0 and b"\n" not in shown
    assert re.search(rb"\d\d:\d\d left of about \d\d:\d\d; \d/4 BatchEnsemble", shown)
