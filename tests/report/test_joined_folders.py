"""Reports that join folders from several machines, and published rows."""

import csv
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import (
    ROOT,
    TINY,
    TINY_FLAGS,
    cells,
    read_csv,
    tiny_config,
)

import camix
from camix import Experiment
from camix.report import figures, heatmaps, leaderboard, style
from camix.report.finding import distinctions, read_study
from camix.report.metric_tables import values_at
from camix.report.results_csv import read_published
from camix.report.study import Analysis, Study, word
from camix.runs.folder import RunFolder
from camix.sweep.experiment import find_experiment

SCRIPT = """import camix
rows = [
    {"label": "Plain"},
    {"label": "Smooth", "tune": {"train.label_smoothing": [0.3, 0.01]}},
]
settings = {"ensemble.method": "single", "data.holdout": 0.2, "model.width": 32, "train.epochs": 3}
EXPERIMENT = camix.Experiment("Board", rows, settings=settings, seeds=2, tables=["leaderboard"],
                              most_trials=2)
"""
FLAGS = [
    "--config.ensemble.method=single",
    "--config.data.holdout=0.2",
    "--config.model.width=32",
    "--config.train.epochs=3",
]


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """Two tasks, each in a workdir of its own."""
    home = tmp_path_factory.mktemp("machines")
    (home / "board.py").write_text(SCRIPT)
    for task in (1, 2):
        words = ["reproduce", f"{home}/board.py", f"--task={task}/2", f"--workdir={home}/{task}"]
        assert camix.cli.main(words) == 0
    return home


@pytest.fixture(scope="module")
def board(machines, tmp_path_factory):
    """Their joint results.csv."""
    home = tmp_path_factory.mktemp("board")
    shutil.copytree(machines, home, dirs_exist_ok=True)
    assert camix.cli.main(["report", f"{home}/1", f"{home}/2"]) == 0
    return home / "1/board/results.csv"


@pytest.mark.slow
def test_tasks_write_no_report_and_leave_nothing_to_train(
    machines, board, tmp_path, cli, monkeypatch
):
    assert not list(machines.glob("*/*/report.html"))
    names = [{x.name for x in machines.glob(f"{task}/runs/*")} for task in (1, 2)]
    assert sorted(map(len, names)) == [2, 3] and not names[0] & names[1]
    for task in (1, 2):
        shutil.copytree(machines / f"{task}/runs", tmp_path / "runs", dirs_exist_ok=True)
    monkeypatch.setattr("camix.trainer.Trainer.epochs", None)
    for task in ("0/2", "1/2"):
        cli("reproduce", machines / "board.py", f"--workdir={tmp_path}", f"--task={task}")
    assert len(read_study(tmp_path / "board").runs) == 4
    cli("reproduce", machines / "board.py", f"--workdir={tmp_path}")
    joined, whole = (
        sorted((x["method"], x["seed"], x["nll"], x["training_flops"]) for x in read_csv(folder))
        for folder in (board.parent, tmp_path / "board")
    )
    assert joined == whole and len(whole) == 4


@pytest.mark.slow
def test_a_task_does_not_wait_for_a_run_that_another_process_has(tmp_path, cli):
    words = [
        "reproduce",
        "quickstart",
        *TINY_FLAGS,
        "--seeds=1",
        "--task=0/4",
        f"--workdir={tmp_path}",
    ]
    (name,) = (line.split()[-1] for line in cli(*words, "--dry-run").splitlines())
    with RunFolder(tmp_path / "runs" / name).lock():
        cli(*words)
    assert not RunFolder(tmp_path / "runs" / name).finished


@pytest.mark.slow
def test_joining_counts_a_copy_once_and_keeps_other_recipes_apart(machines, tmp_path, cli):
    for name in ("a", "b"):
        shutil.copytree(machines / "2", tmp_path / name)
    longer = ["--config.train.epochs=4", "--seeds=1", "--task=0/2", f"--workdir={tmp_path}/c"]
    cli("reproduce", machines / "board.py", *longer)
    camix.train(tiny_config(data__holdout=0.2), tmp_path / "loose/run")
    cli("report", *(tmp_path / name for name in ("a", "b", "c", "loose")), status=1)  # No task 1.
    assert [(x["method"], x["seed"]) for x in read_csv(tmp_path / "a/board")] == [
        ("Plain (train.epochs=3)", "0"),
        ("Plain (train.epochs=3)", "1"),
        ("Plain (train.epochs=4)", "0"),
        ("BatchEnsemble, no mixing", "0"),
    ]
    assert "no runs" in cli("report", tmp_path / "a", tmp_path / "loose/run/tensorboard", status=2)


@pytest.mark.slow
def test_a_row_joins_published_ones_only_on_their_data(board, tmp_path, cli):
    def compared(name, *flags, status=0):
        cli("train", *FLAGS, *flags, f"--workdir={tmp_path}/{name}/run")
        return cli("report", tmp_path / name, f"--compare={board}", status=status)

    compared("own", "--config.train.optimizer=ivon")
    ranking = cells(Study(tmp_path / "own/report", "", [], Analysis()), "leaderboard")
    lines = {line["Method"].replace("\\", ""): line for line in ranking}
    assert len(lines) == 3 and any("IVON" in name and "published" not in name for name in lines)
    nlls = [float(x["scaled_nll"]) for x in read_csv(board.parent) if x["method"] == "Smooth"]
    smooth = lines["Smooth [published]"]
    assert smooth["Scaled NLL"] == f"{np.mean(nlls):.3f} ± {np.std(nlls, ddof=1):.3f}"
    assert smooth["Chosen"].startswith("label smoothing")
    assert len(read_csv(tmp_path / "own/report")) == 1
    assert "other data or splits" in compared("split", "--config.data.holdout=0.1", status=2)
    assert "cifar10_6k" in cli("report", tmp_path / "own", "--compare", status=2)
    early = ["reproduce", "quickstart", f"--compare={board}", f"--workdir={tmp_path}/early"]
    assert "other data" in cli(*early, status=2) and not (tmp_path / "early").exists()
    for name, content in {
        "empty": "",
        "other": "a,b\n1,2\n",
        "cut": board.read_text().split("\n")[0],
    }.items():
        (tmp_path / name).write_text(content)
        assert name in cli("report", tmp_path / "own", f"--compare={tmp_path / name}", status=2)


@pytest.mark.slow
def test_any_run_on_their_data_is_ranked_labelled_and_charged(board, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("train", *FLAGS, "--workdir=runs/first")
    cli("train", *FLAGS, "--config.model.width=16", "--config.seed=1", "--workdir=narrow")
    cli("combine", "runs/first", "narrow", "--workdir=runs/both")
    laplace = "init_from=runs/first", "epochs=0"
    laplace = *(f"--config.train.{x}" for x in laplace), "--config.posterior.method=laplace"
    cli("train", "--config=runs/first/config.json", *laplace, "--workdir=runs/laplace")
    cli("distill", "runs/first", "--workdir=runs/student")
    printed = cli("report", "runs", f"--compare={board}", "--calibrator=vector")
    both, first, laplace, student = runs = read_csv(Path("runs/report"))
    assert both["method"] == "Single, no mixing, 2 runs combined, epochs 3"
    assert ["teacher" in run["method"] for run in runs] == [False, False, False, True]
    assert f"{both['method']} has model.width=16" in printed

    study = Study(Path("runs/report"), "", [], Analysis())
    ranking = {x["Method"].replace("\\", ""): x for x in cells(study, "leaderboard")}
    marked = (f"{run['method']} [other recipe]" for run in (both, laplace, student))
    assert len(ranking) == 2 + 2 * 4 and {first["method"], *marked} < ranking.keys()
    calibrated = ranking[f"{first['method']}, vector"]
    assert calibrated["Scaled NLL"] == f"{float(first['vector_nll']):.3f}"

    plain = next(x for x in read_csv(board.parent) if x["method"] == "Plain")
    for cost in ("training_flops", "prediction_flops"):
        assert float(first[cost]) == float(plain[cost]) == float(laplace[cost])
        assert 1.3 < float(both[cost]) / float(first[cost]) < 1.5  # By their parameters, 1.43.
    assert float(student["training_flops"]) > 2 * float(first["training_flops"])

    monkeypatch.setitem(camix.data.dataset.READERS, "digits", None)  # No count needs the data.
    assert "Ranking" in cli("report", "runs") and Path("runs/report/nll_against_cost.pdf").exists()
    for alone, compared in zip(read_csv(Path("runs/report")), runs, strict=True):
        assert all(alone[x] == compared[x] != "" for x in ("aurc", "training_flops"))
    shutil.move("runs/first", "moved")
    assert "laplace are not counted" in cli("report", "runs", f"--compare={board}")


@pytest.mark.slow
def test_loose_runs_are_ranked_only_among_rows_of_the_same_data(tmp_path, cli):
    for width in (16, 32):
        camix.train(tiny_config(model__width=width), tmp_path / f"loose/{width}")
    for holdout in (0, 0.2):
        settings = TINY | {"data.holdout": holdout}
        Experiment("E", [{"label": "E"}], settings=settings, seeds=1).run(tmp_path / str(holdout))
        assert ("Ranking" in cli("report", tmp_path / "loose", tmp_path / str(holdout))) != bool(
            holdout
        )


@pytest.mark.slow
def test_a_report_of_one_task_names_the_other_runs_and_no_winner(machines, tmp_path, capsys):
    def run(*words):
        return camix.cli.main([*map(str, words)]), capsys.readouterr().out

    sweep = "sweep", *FLAGS, "--grid=train.label_smoothing=0,0.3", f"--workdir={tmp_path}/sweep"
    run(*sweep, "--task=1/2")
    other = run(*sweep, "--task=2/2", "--dry-run")[1].split()[-1]
    status, printed = run("report", tmp_path / "sweep")
    assert status == 1 and other in printed and "Best by" not in printed
    run(*sweep, "--task=2/2")
    status, printed = run("report", tmp_path / "sweep")
    assert status == 0 and "Best by" in printed
    status, printed = run("report", shutil.copytree(machines / "2", tmp_path / "2"))
    assert status == 1 and "Smooth seed=1" in printed


@pytest.mark.slow
def test_only_the_first_folder_is_written_to(board, tmp_path, cli):
    shutil.copytree(board.parents[2] / "2", tmp_path / "a")
    shutil.copytree(board.parents[1], tmp_path / "b")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "b").rglob("*")}
    cli("report", tmp_path / "a", tmp_path / "b")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "b").rglob("*")} == before
    assert (tmp_path / "a/board_tuning/report.html").exists()


@pytest.mark.slow
def test_the_shipped_rows_have_the_leaderboards_recipe_and_a_method_adds_one_row(tmp_path, cli):
    shipped, experiment = read_published("leaderboard"), find_experiment("leaderboard")[1]
    (data,) = {line["data"] for line in shipped.lines}
    for trial in experiment.trials(seeds=1):
        assert not shipped.check(trial.label, data[1:], trial.config, trial.row)
    shipped.check_shift("Mine", "generated", 1000)
    with pytest.raises(camix.InputError, match="corruption_limit=1000"):
        shipped.check_shift("Mine", "generated", 10_000)
    assert {len(values_at(x, "test.scaled.nll")) for x in shipped.results().values()} == {3}
    assert "Name a method" in cli("reproduce", "leaderboard", "--compare", "--dry-run", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "method"),
    [
        ("ensemble.method", "camix.models.kinds.lora:LoRAEnsemble"),
        ("mixing.method", "forgetting"),
        ("train.loss", "examples/repulsion.py:Repulsion"),
        ("train.optimizer", "optax:lion"),
        ("posterior.method", "examples/moving_average.py:MovingAverage"),
        ("augment.method", "examples/cutout.py:cutout"),
    ],
)
def test_a_users_method_is_one_new_row_of_the_leaderboard(key, method, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    experiment = find_experiment("leaderboard")[1]
    before, after = (experiment.trials(None, flags, 1) for flags in ({}, {key: method}))
    assert [t.name for t in after if t.label] == [t.name for t in before]
    assert len(after) == len(before) + 1
    listed = cli("reproduce", "leaderboard", f"--config.{key}={method}", "--compare", "--dry-run")
    assert listed.count("to do") == 3  # Its three trials.


def ranked(tmp_path, nlls, flops):
    rows = {
        f"A method with a long name, number {index}": [
            {"test": {"scaled": {"nll": nll}}, "training_flops": size} for nll in own
        ]
        for index, (own, size) in enumerate(zip(nlls, flops, strict=True))
    }
    return Study(tmp_path, "", [], Analysis(), published=rows)


def test_rows_are_not_told_apart_only_where_welchs_test_was_made(tmp_path):
    nlls = [[1.0, 1.01, 1.02], [1.0, 1.02, 1.03], [0.9, 1.1, 1.3], [1.2, 1.21, 1.22], [1.3]]
    table = leaderboard.leaderboard(ranked(tmp_path, nlls, [1] * 5))
    untested = "too few seeds to test"
    assert [line[2] for line in table.rows] == ["2–3", "1, 3", "1–2, 4", "3", untested]
    table = leaderboard.leaderboard(ranked(tmp_path, nlls[3:], [1] * 2))
    assert [line[2] for line in table.rows] == [untested] * 2 and "level" not in table.note
    tests = (scipy.stats.ttest_ind(nlls[3], x, equal_var=False).pvalue for x in nlls[:3])
    assert [p > 0.05 for p in tests] == [False, False, True]


@pytest.mark.parametrize("width", [None, 3.3])
def test_the_plot_of_cost_names_the_frontier_and_no_other_row(width, tmp_path, generator):
    nlls, flops = generator.normal(1.1, 0.1, 32), generator.choice([1e11, 4e11, 3e12], 32)
    beaten = ((flops[:, None] >= flops) & (nlls[:, None] > nlls)).any(1)
    with style.styled(width):
        figure = figures.nll_against_cost(ranked(tmp_path, nlls[:, None], flops))
        style.set_width(figure, width or figure.get_figwidth())
        figure.draw_without_rendering()
        (axes,), (legend,) = figure.axes, figure.legends
        box, panel = legend.get_window_extent(), axes.get_tightbbox()
    assert {int(x.get_text().split()[-1]) for x in legend.texts} == {*np.flatnonzero(~beaten)}
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not box.overlaps(panel) and figure.get_figheight() < 4


@dataclasses.dataclass(frozen=True)
class Pair(camix.models.Kind):
    def members(self, train):
        return 2


@pytest.mark.slow
def test_a_swept_value_gets_lines_and_a_kind_without_a_size_shows_none(tmp_path, cli):
    rows = Experiment.grid({"ensemble.method": ["batch", Pair], "ensemble.size": [3, 2]})
    study = Experiment("Sizes", rows, settings=TINY, seeds=2).run(tmp_path)
    labels = [row.label() for row in study.rows]
    assert (
        labels[:3] == ["BatchEnsemble, size 3", "BatchEnsemble, size 2", "Pair"]
        and len(labels) == 3
    )
    line, *dots = figures.swept(study).axes[2].lines
    seeds = [study.rows[index].values("test.nll") for index in (1, 0)]
    np.testing.assert_allclose(line.get_xydata(), [[2, seeds[0].mean()], [3, seeds[1].mean()]])
    np.testing.assert_allclose([each.get_ydata() for each in dots], seeds)

    *panels, bar = heatmaps.confusion(study).axes
    assert all(len(x.texts) >= 10 and x.get_xlabel() and x.get_ylabel() for x in panels)
    assert len(panels) == 3 and "%" in bar.get_ylabel()
    cli("report", tmp_path / "runs")
    assert not any(
        "Pair" in x["method"] and "size" in x["method"] for x in read_csv(tmp_path / "runs/report")
    )
    assert "tab:sizes-table" in (tmp_path / "sizes/table.tex").read_text()
    assert "tab:runs-table" in (tmp_path / "runs/report/table.tex").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [(",ACCURACY,", ",#REF!,"), (",ACCURACY,", ",inf,"), (",finished,", ",Finished,")],
)
def test_an_edited_cell_of_published_rows_is_named(old, new, tmp_path):
    text = (Path(leaderboard.__file__).parent / "leaderboard.csv").read_text("utf-8")
    old = old.replace("ACCURACY", next(csv.DictReader(text.splitlines()))["accuracy"])
    (tmp_path / "saved.csv").write_text(text + ",,,\n", "utf-8-sig", newline="\r\n")
    assert read_published(f"{tmp_path}/saved.csv") == read_published("leaderboard")
    (tmp_path / "edited.csv").write_text(text.replace(old, new, 1), "utf-8")
    with pytest.raises(camix.InputError, match=new.strip(",")):
        read_published(f"{tmp_path}/edited.csv")


def test_a_computed_value_is_shown_without_its_rounding_error():
    key = "train.learning_rate"
    assert word(key, 3 * 0.006, {}) == "learning rate 0.018"
    assert distinctions([{key: 3 * 0.006}, {key: 1.0}]) == [
        f" ({key}=0.018)",
        f" ({key}=1.0)",
    ]
    assert len({*distinctions([{key: 3 * 0.006}, {key: 0.018}])}) == 2
