"""A Deep Ensemble that is made of single runs, and rows that are relative to the config."""

import shutil

import numpy as np
import pytest
import scipy.special
import sklearn.datasets
from helpers import TINY, read_csv, saved_logits

from camix import Experiment
from camix.runs.folder import RunFolder
from camix.sweep.experiment import find_experiment
from camix.sweep.sharing import in_waves, trials_of_task

ROWS = Experiment.grid({"ensemble.method": ["single", "deep"]})
SETTINGS = TINY | {"ensemble.size": 3, "data.corruption_limit": 10}
SCRIPT = f"""import camix
EXPERIMENT = camix.Experiment(
    "Both", {ROWS}, settings={SETTINGS}, seeds=2, shift=True, tables=["leaderboard"],
    combines_singles=True,
)
"""


def planned(rows=ROWS, **overrides):
    return Experiment("", rows, settings=SETTINGS, combines_singles=True).trials(None, overrides, 2)


def test_an_ensembles_first_member_is_the_single_rows_run_and_no_other_is_shared():
    single, deep, _, later = trials = planned()
    assert deep.members[0].name == single.name
    assert len({x.name for x in deep.members + later.members}) == 6
    singles, ensembles = in_waves(trials)
    assert len(singles) == 6 and [x.name for x in ensembles] == [deep.name, later.name]
    assert trials_of_task(trials, 0, 2) == [single, deep]


@pytest.mark.parametrize(
    "together",
    [
        {"mixing.method": "feedback"},
        {"mixing.method": "camixup", "mixing.decide_by": "ensemble"},
        {"posterior.method": "laplace"},
        {"ensemble.size": 1},
    ],
)
def test_members_that_do_not_train_apart_stay_one_run(together):
    assert not any(trial.members for trial in planned([ROWS[1] | together]))


def test_a_row_that_is_relative_to_the_config_follows_a_flag():
    rows = [{"label": "Own"}, {"label": "Longer", "train.epochs": lambda own: 4 * own}]
    assert [t.config.train.epochs for t in planned(rows)[:2]] == [3, 12]
    assert [t.config.train.epochs for t in planned(rows, **{"train.epochs": 5})[:2]] == [5, 20]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cifar10_12k", "cifar10_fast"])
def test_the_fast_boards_longer_and_wider_networks_have_an_ensembles_flops(config, cli, tmp_path):
    words = "reproduce", "leaderboard_fast", f"--config={config}", f"--workdir={tmp_path}"
    listed = cli(*words, "--seeds=1", "--dry-run").splitlines()
    units = {"MFLOP": 1e6, "TFLOP": 1e12, "PFLOP": 1e15}
    flops = {x[-1]: float(x[2]) * units[x[3]] for x in map(str.split, listed)}
    trials = {t.label: t for t in find_experiment("leaderboard_fast")[1].trials(config, seeds=1)}
    cost = {label: sum(flops[x.name] for x in t.members or [t]) for label, t in trials.items()}
    rivals = (
        "Single, longer",
        "Single, wider",
        "Turned ensemble, wide",
        "Deep Ensemble of two, wide",
    )
    for label in rivals:
        assert cost[label] == pytest.approx(cost["Deep Ensemble"], rel=0.1), label
    assert cost["Single, wide"] == pytest.approx(cost["Turned ensemble"], rel=0.1)


def test_the_table_at_85_percent_trains_no_deep_ensemble_and_no_row_of_the_board_again():
    table, board = (
        find_experiment(name)[1].trials(seeds=1)
        for name in ("main_table_diverse", "leaderboard_fast")
    )
    shared = [trial for trial in table if trial.name in {each.name for each in board}]
    assert [trial.row["mixing.method"] for trial in shared] == ["none"] * 3
    singles, deep = table[:3], table[6:]
    assert [trial.members[0].name for trial in deep] == [trial.name for trial in singles]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_deep_ensemble_is_the_mean_of_single_runs_and_follows_them(jobs, tmp_path, cli):
    (tmp_path / "both.py").write_text(SCRIPT)
    words = "reproduce", tmp_path / "both.py", f"--workdir={tmp_path}", f"--jobs={jobs}"
    cli(*words)
    single, _, deep, _ = read_csv(tmp_path / "both")
    assert deep["method"] == "Deep Ensemble"
    assert len([*tmp_path.glob("runs/*/metrics.jsonl")]) == 6
    assert len([*tmp_path.glob("runs/*/shift.json")]) == 4
    members = [tmp_path / "runs" / member.name for member in planned()[1].members]
    probs = scipy.special.softmax(np.float64([saved_logits(x)[0] for x in members]), -1).mean(0)
    labels = RunFolder(members[0]).predictions("test")["labels"]
    assert float(deep["nll"]) == pytest.approx(-np.log(probs[range(len(labels)), labels]).mean())
    for cost in ("parameters", "training_flops", "prediction_flops"):
        assert float(deep[cost]) == pytest.approx(3 * float(single[cost]), rel=0.02)
    if jobs > 1:
        return

    result = tmp_path / "runs" / deep["run"] / "result.json"
    written = result.stat().st_mtime_ns
    assert "to do" not in cli(*words, "--dry-run")
    cli(*words)
    assert result.stat().st_mtime_ns == written
    (result.parent / "predictions/test.npz").write_text("damaged")
    cli(*words)
    assert read_csv(tmp_path / "both")[2]["nll"] == deep["nll"]
    written = result.stat().st_mtime_ns
    shutil.rmtree(members[2])
    cli(*words, "--config.ensemble.method=deep", "--seeds=1", "--rerun")
    assert result.stat().st_mtime_ns > written and RunFolder(members[2]).finished
    assert read_csv(tmp_path / "both")[0]["shift_nll"] == deep["shift_nll"]


@pytest.mark.slow
def test_an_ensemble_whose_member_fails_says_so(tmp_path):
    settings = SETTINGS | {"train.learning_rate": 1e30}
    study = Experiment("Bad", ROWS[1:], settings=settings, seeds=1, combines_singles=True)
    (run,) = study.run(tmp_path).runs
    assert run.status == "failed" and "member digits-mlp-single-none-seed0" in run.failure
    assert "non-finite" in run.failure


@pytest.mark.slow
def test_an_ensemble_follows_new_test_labels_that_leave_its_members_weights_alone(tmp_path):
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    settings = SETTINGS | {"data.name": str(tmp_path / "data.npz"), "ensemble.size": 2}
    board = Experiment("Two", ROWS[1:], settings=settings, seeds=1, combines_singles=True)

    def accuracy(test_labels):
        np.savez(
            tmp_path / "data.npz",
            x_train=x[300:],
            y_train=y[300:],
            x_test=x[:300],
            y_test=test_labels,
        )
        for member in board.trials()[0].members:
            shutil.rmtree(tmp_path / "runs" / member.name, ignore_errors=True)
        return board.run(tmp_path).runs[0].value("test.accuracy")

    assert accuracy(y[:300]) > 0.5 > accuracy(y[:300][::-1])
