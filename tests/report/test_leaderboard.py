"""Tuning on the holdout, the leaderboard, and what a report gives an author."""

import dataclasses
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import ROOT, TINY, TINY_FLAGS, cells, read_csv
from matplotlib.figure import Figure

import camix
from camix import Experiment, InputError
from camix.data.corruptions import corrupt
from camix.data.dataset import load_dataset
from camix.report import Table, figures, heatmaps, style
from camix.report.differences import contrast
from camix.sweep.experiment import find_experiment
from camix.sweep.trials import candidates

ALPHAS = [8.0, 0.05, 1.0]
SINGLE = {"ensemble.method": "single"}
BOARD = Experiment(
    "Board",
    [
        {"label": "Plain", "mixing.method": "none", "ensemble.size": 2},
        {"label": "Mixed", **SINGLE, "mixing.method": "mixup", "tune": {"mixing.alpha": ALPHAS}},
        {"label": "Steered", **SINGLE, "mixing.method": "steered"},
    ],
    figures=["nll_against_cost", "reliability", "class_gaps"],
    tables=["leaderboard"],
    metrics=["aurc"],
    settings=TINY | {"data.holdout": 0.2},
    seeds=2,
    most_trials=3,
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return BOARD.run(tmp_path_factory.mktemp("board"))


@pytest.mark.slow
def test_every_method_has_three_trials_and_compoundings_runs_are_reused():
    board, paper = (
        find_experiment(name)[1].trials(seeds=1) for name in ("leaderboard", "compounding")
    )
    labels = [trial.label for trial in candidates(board)]
    assert {*map(labels.count, labels)} == {3}
    assert [t.label for t in board if t.label not in labels] == [
        "Single, untuned",
        "Deep Ensemble, untuned",
    ]
    assert len({trial.name for trial in candidates(board)}) == len(labels)
    assert len({trial.name for trial in board} & {trial.name for trial in paper}) == 7


@pytest.mark.slow
def test_a_row_takes_the_holdouts_best_value_and_tuning_shows_no_test_figure(study):
    tried = read_csv(study.directory.parent / "board_tuning")
    assert [float(run["mixing.alpha"]) for run in tried] == ALPHAS
    assert {run["seed"] for run in tried} == {"0"} and "nll" not in tried[0]
    best = float(min(tried, key=lambda run: float(run["holdout_scaled_nll"]))["mixing.alpha"])
    assert best != ALPHAS[0]
    assert [run.folder.config().mixing.alpha for run in study.rows[1].runs] == [best] * 2
    assert len(list(study.directory.parent.glob("runs/*"))) == 3 * 2 + 2
    assert {x["Method"]: x["Chosen"] for x in cells(study, "leaderboard")}[
        "Mixed"
    ] == f"alpha {best}"


@pytest.mark.slow
def test_a_key_that_the_user_sets_is_not_tuned_and_mistakes_are_refused(cli, tmp_path):
    trials = BOARD.trials(None, {"mixing.alpha": 0.3}, 1)
    assert len(trials) == 3 and not candidates(trials)
    for row in [{"tune": ["mixing.alpha"]}, {"tune": {"mixing.alpha": 1}}]:
        with pytest.raises(InputError, match="gives each key a list"):
            Experiment("", [row]).trials(seeds=1)
    with pytest.raises(InputError, match="has no effect"):
        Experiment("", [{"tune": {"mixing.alpha": [1, 2]}}]).trials(seeds=1)
    with pytest.raises(InputError, match="seed cannot be tuned"):
        Experiment("", [{"label": "A", "tune": {"seed": [1, 2]}}]).trials(seeds=1)
    flags = ["reproduce", "leaderboard", "--config=digits", f"--workdir={tmp_path}/none"]
    assert "data.holdout" in cli(*flags, status=2)
    assert "SNGP; MC-Dropout" in cli(*flags, "--config.data.holdout=0.1", "--baseline=x", status=2)
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_an_override_narrows_or_joins_the_board_and_mislabels_no_row():
    def board(config=None, **overrides):
        return find_experiment("leaderboard")[1].trials(config, overrides, 1)

    assert [t.label for t in board(**{"train.loss": "focal"})] == ["Deep Ensemble, focal loss"]
    assert ["both" in t.label for t in board(**{"mixing.blend": "both"})] == [True] * 3
    mine = f"{ROOT}/camix/losses/regmixup.py:RegMixup"
    (joined,) = [t for t in board(**{"train.loss": mine}) if t.config.train.loss == mine]
    assert not joined.label and not any("loss_options" in key for key in joined.config)
    assert list(joined.tune) == ["train.weight_decay"]
    others = [t for t in board(**{"mixing.method": "forgetting"}) if not t.label]
    assert [list(t.tune) for t in others] == [["mixing.alpha"]]
    assert board("cifar10_fast")[1].tune["train.weight_decay"][0] == 0.00133


@pytest.mark.slow
def test_a_failed_trial_loses_and_is_reported(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import camix\n"
        "rows = [{'ensemble.method': 'single', 'tune': {'train.learning_rate': [1e30, 0.02]}}]\n"
        "settings = {'data.holdout': 0.2, 'model.width': 32, 'train.epochs': 3}\n"
        "EXPERIMENT = camix.Experiment('Mine', rows, settings=settings, seeds=1, most_trials=2)"
    )
    assert "non-finite" in cli("reproduce", tmp_path / "mine.py", f"--workdir={tmp_path}", status=1)
    (run,) = read_csv(tmp_path / "mine")
    assert (run["method"], run["train.learning_rate"]) == ("Single", "0.02")
    assert "Tuning left out" in (tmp_path / "mine/report.html").read_text()


@pytest.mark.slow
def test_the_shipped_leaderboard_runs(cli, tmp_path):
    flags = [*TINY_FLAGS, "--config=digits", "--config.data.holdout=0.2", f"--workdir={tmp_path}"]
    flags = ["reproduce", "leaderboard", *flags, "--config.ensemble.method=dropout", "--seeds=1"]
    assert cli(*flags, "--dry-run").count("to do") == 3
    printed = cli(*flags)
    (run,) = read_csv(tmp_path / "leaderboard")
    line = printed.partition("\nRanking\n")[2].splitlines()[1]
    assert "dropout rate" in line and f"{float(run['shift_scaled_nll']):.3f}" in line
    assert len(list(tmp_path.glob("runs/*/shift.json"))) == 1
    assert "One seed" in printed and "±" not in (tmp_path / "leaderboard/table.md").read_text()

    again = cli(*flags, "--config.data.corruption_limit=30")
    (saved,) = tmp_path.glob("runs/*/shift.json")
    assert {each["n"] for each in json.loads(saved.read_text())["sets"]} == {30}
    assert "Each corrupted set has 30 test images" in again and "(n=30)" in again
    assert len(list(tmp_path.glob("runs/*"))) == 3


@pytest.mark.slow
def test_the_ranking_has_each_rows_means_and_costs(study):
    rows, ranking = {row.label(): row for row in study.rows}, cells(study, "leaderboard")
    assert [x["Scaled NLL"] for x in ranking] == sorted(x["Scaled NLL"] for x in ranking)
    for line in ranking:
        row = rows[line["Method"]]
        assert line["Scaled NLL"].startswith(f"{row.values('test.scaled.nll').mean():.3f} ± ")
        assert line["AURC %"] == f"{100 * row.values('test.aurc').mean():.2f}"
        assert (row.values("prediction_seconds") > 0).all()
        shown = 1e9 * float(line["Training, GFLOP"])
        assert shown == pytest.approx(row.values("training_flops")[0], rel=0.005)
    assert rows["Mixed"].values("parameters")[0] == 65 * 32 + 33 * 32 + 33 * 10
    run = rows["Mixed"].runs[0]
    assert run.value("training_seconds") == 3 * sorted(x["seconds"] for x in run.history)[1]


@pytest.mark.slow
def test_differences_compare_a_method_as_it_is_with_a_scaled_rival(study):
    rows = {row.label(): row for row in study.rows}
    for line in cells(study, "differences"):
        own, base = rows[line["Method"]], rows[line["Minus"]]
        wanted = own.values("test.nll").mean() - base.values("test.scaled.nll").mean()
        assert float(line["Δ NLL, from scaled"].split()[0]) == pytest.approx(wanted, abs=6e-4)


@pytest.mark.slow
def test_the_page_says_what_was_trained(study):
    page = (study.directory / "report.html").read_text()
    terms = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    wanted = {"Data": "digits", "Model": "mlp", "Depth": "2", "Width": "32", "Epochs": "3"}
    assert wanted.items() <= terms.items() and "1" in terms["Mixing&#39;s α"].split(", ")
    curve = figures.learning_curves(study).axes[1].lines[0].get_ydata()
    assert curve[-1] == pytest.approx(100 * study.rows[0].values("validation.accuracy").mean())


@pytest.mark.slow
def test_the_experiments_own_table_stands_before_the_figures(study):
    before, after = (study.directory / "report.html").read_text().split("<figure>", 1)
    assert re.findall("<h2>(.*?)</h2>", before) == ["Ranking"] and "<table>" in after


@pytest.mark.slow
def test_each_classs_validation_gap_is_logged_and_drawn(study):
    def gaps(run):
        saved = run.folder.predictions("validation")
        probs, labels = scipy.special.softmax(saved["logits"], -1), saved["labels"]
        each = probs.max(-1) - (probs.argmax(-1) == labels)
        return np.stack([each[:, labels == k].mean(1) for k in range(10)], axis=1)

    runs = study.rows[0].runs
    np.testing.assert_allclose(runs[0].history[-1]["member_class_gap"], gaps(runs[0]), atol=1e-5)
    assert runs[0].history[-1]["class_gap"] == runs[0].value("validation.class_gap")
    drawn = heatmaps.class_gaps(study).axes[0].images[0].get_array()[:, -1]
    np.testing.assert_allclose(drawn, 100 * np.mean([*map(gaps, runs)], (0, 1)), atol=1e-3)


@pytest.mark.slow
def test_reliability_has_the_tables_sign_and_error_bars(study):
    top, _ = figures.reliability(study).axes
    row, (line, _, (bars,)) = study.rows[0], top.containers[0]
    counts, accuracy, confidence = (
        row.values(f"test.bin_{name}")[:, -1] for name in ("count", "accuracy", "confidence")
    )
    accuracy, confidence = (np.average(x, weights=counts) for x in (accuracy, confidence))
    assert line.get_ydata()[-1] == pytest.approx(100 * (confidence - accuracy))
    low, high = sorted(confidence - bars.get_segments()[-1][:, 1] / 100)
    n, mistakes = counts.mean(), counts.mean() * (1 - accuracy)
    # Wilson's end is the accuracy from which the observed one is 1.96 deviations away.
    assert accuracy - low == pytest.approx(1.96 * np.sqrt(low * (1 - low) / n), abs=1e-5)
    # The most confident bin has so few mistakes that its upper end is Clopper and Pearson's.
    exact = scipy.stats.beta.ppf(0.975, n - mistakes + 1, mistakes) if mistakes else 1
    assert mistakes <= 3 and high == pytest.approx(exact, abs=1e-5)


@pytest.mark.slow
def test_no_lower_panel_of_reliability_is_clipped(study):
    plain, mixed, _ = study.rows
    rows = [
        dataclasses.replace(row, settings={"ensemble.method": kind})
        for row, kind in [(plain, "batch"), (mixed, "single")] * 3
    ]
    first, second = figures.reliability(dataclasses.replace(study, rows=rows)).axes[2:]
    assert first.dataLim.y1 * 1.1 < second.dataLim.y1 < second.get_ylim()[1]


def test_a_long_legend_covers_no_panel():
    labels = [f"Deep Ensemble, a method with a long name, number {i}" for i in range(40)]
    with style.styled():
        figure = Figure(figsize=(5.5, 4.4))
        axes = figure.subplots()
        style.shared_legend(figure, style.line_styles(labels))
        figure.draw_without_rendering()
    plot, legend = axes.get_window_extent(), figure.legends[0].get_window_extent()
    assert legend.y1 < plot.y0 and plot.height > 3 * figure.dpi


@pytest.mark.slow
@pytest.mark.usefixtures("rendered_figures")
def test_differences_cover_examples_and_seeds_against_any_baseline(study, cli, tmp_path):
    def nll(run):
        saved = run.folder.predictions("test")
        probs = scipy.special.softmax(saved["logits"], -1).mean(0)
        return -np.log(probs[np.arange(len(probs)), saved["labels"]])

    def reach(values):
        return np.ptp(scipy.stats.ttest_1samp(values, 0).confidence_interval()) / 2

    base, own = (np.array([*map(nll, row.runs)]) for row in study.rows[:2])
    both = np.hypot(reach((own - base).mean(0)), reach((own - base).mean(1)))
    found = map(float, re.findall(r"[+-][\d.]+", cells(study, "differences")[0]["Δ NLL"]))
    assert [*found] == pytest.approx((own - base).mean() + np.array([0, -both, both]), abs=6e-4)

    first = type(study.rows[0])({}, study.rows[0].runs[:1])  # Other seeds cannot be paired.
    value, _, high = contrast((1, study.rows[1], "nll"), (-1, first, "nll"))
    both = np.hypot(reach(own.mean(0) - base[0]), reach(own.mean(1)))
    assert high - value == pytest.approx(both, rel=1e-3)

    shutil.copytree(study.directory.parent, tmp_path, dirs_exist_ok=True)
    cli("report", tmp_path / "board", "--baseline=Mixed")
    lines = (tmp_path / "board/differences.md").read_text().splitlines()[4:-2]
    assert [x[2:].split(" | ")[:2] for x in lines] == [["Plain", "Mixed"], ["Steered", "Mixed"]]
    assert "Plain; Mixed; Steered" in cli("report", tmp_path / "board", "--baseline=x", status=2)


@pytest.mark.slow
def test_latex_has_the_best_in_bold_a_label_and_true_minus_signs(study):
    text = (study.directory / "table.tex").read_text()
    lines = [x.split(" & ") for x in text.splitlines() if x.endswith(r"\\")][1:]
    for place, path, cost in [(2, "accuracy", np.negative), (4, "confidence_gap", abs)]:
        best = np.argmin([cost(row.values(f"test.{path}").mean()) for row in study.rows])
        assert [i for i, x in enumerate(lines) if x[place].startswith(r"\textbf")] == [best]
    assert r"\label{tab:board-table}" in text
    signs = Table("t", "T", ["a"], [["Rank-1 -0.5 (-2 to +1) 1e-3"]]).latex()
    assert "Rank-1 $-$0.5 ($-$2 to +1) 1e-3" in signs


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_table_compiles(study, tmp_path):
    cell = r"[x] \input{nowhere} 5% & $_#^~<>| α λ Δ × − é --flag"
    odd = Table("a b%}", cell, [cell, cell], [[cell, cell], ["*", "-1"]], cell, {(0, 1)})
    tables = [odd.latex(), *(file.read_text() for file in study.directory.glob("*.tex"))]
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    body = "\n\\clearpage\n".join(tables)
    (tmp_path / "paper.tex").write_text(f"{start}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and f"({len(tables)} pages" in log and "Overfull" not in log, log


@pytest.mark.slow
def test_shift_takes_part_of_the_holdout_and_saves_nothing(study, cli):
    folder = study.rows[1].runs[0].folder
    flags = ["evaluate", folder.path, "--split=holdout", "--json"]
    whole, part = (json.loads(cli(*flags, "--shift", *more)) for more in ([], ["--limit=30"]))
    holdout = load_dataset(**folder.config().data).held_out["holdout"]
    noisy = corrupt(holdout.inputs, "gaussian_noise", 1)
    probs = camix.load(folder.path).predict(noisy, scaled=False).probs
    expected = float(camix.ece(probs, holdout.labels))
    assert whole["sets"][0]["ece"] == pytest.approx(expected, abs=1e-5)
    assert {each["n"] for each in part["sets"]} == {30} and len(part["sets"]) == 75
    assert not folder.has("shift.json") and "Add --shift" in cli(*flags, status=2)
