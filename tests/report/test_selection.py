"""`camix report` with --rows, --columns, --rename and --width."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import TINY, read_csv
from PIL import Image

from camix import Experiment
from camix.report import figures
from camix.report.finding import read_study

pytestmark = pytest.mark.slow

ROWS = Experiment.grid({"ensemble.method": ["single", "batch"], "mixing.method": ["none", "mixup"]})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    shown = {"figures": ["nll_against_cost", "reliability"], "tables": ["leaderboard"]}
    experiment = Experiment("Board", ROWS, settings=TINY, seeds=1, **shown)
    return experiment.run(tmp_path_factory.mktemp("board")).directory.parent


@pytest.fixture
def board(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "results") / "board"


def lines_of(file):
    lines = [line for line in file.read_text().splitlines() if line.startswith("| ")]
    return [line[2:-2].split(" | ") for line in (lines[0], *lines[2:])]


def test_rows_and_columns_are_chosen_ordered_and_renamed(board, cli):
    runs = {run["method"]: run for run in read_csv(board)}
    renames = ["BatchEnsemble=BE (M=4)", "Mixup=mixed", "Scaled NLL=NLL after scaling"]
    flags = ["--rows=mixup", "--columns=scaled_nll,Accuracy,training"]
    cli("report", board, *flags, *(f"--rename={x}" for x in renames))

    def line(label, old):
        nll, accuracy = (float(runs[old][name]) for name in ("scaled_nll", "accuracy"))
        return [label, f"{nll:.3f}", f"{100 * accuracy:.2f}"]

    header = ["Method", "NLL after scaling", "Accuracy %"]
    assert lines_of(board / "table.md") == [
        header,
        line("Single, mixed", "Single, Mixup"),
        line("BE (M=4), mixed", "BatchEnsemble, Mixup"),
    ]
    assert lines_of(board / "leaderboard.md")[0] == [*header, "Training, GFLOP"]
    assert lines_of(board / "differences.md")[1][:2] == ["BE (M=4), mixed", "Single, mixed"]
    caption = (board / "leaderboard.tex").read_text()
    assert "FLOPs are" in caption and "Welch" not in caption and "Disagreement" not in caption
    assert {run["method"]: run for run in read_csv(board)} == runs


def test_a_mistake_is_refused_and_leaves_the_report(board, cli):
    before = (board / "table.md").read_text()
    for flag, message in {
        "--rows=SWAG": "matches no label of: Single, no mixing;",
        "--rows=*Mixup*": "regular expression",
        "--columns=acuracy": "Did you mean 'accuracy'",
        "--columns=scaled": "scaled_ece",
        "--rename=Mix=Blend": "None has those of 'Mix=Blend'",
        "--rename=Single": "takes OLD=NEW",
        "--rename=Single=BatchEnsemble": "two rows one label",
        "--width=0": "from 2 to 20",
    }.items():
        assert message in cli("report", board, flag, status=2), flag
    assert (board / "table.md").read_text() == before


def test_a_reliability_plot_shows_a_calibrator(board):
    study = read_study(board, {"calibrators": ["temperature"]})
    study.rows = study.rows[-1:]
    (_, scaled), (run,) = figures.reliability(study).axes[1].lines, study.runs
    logits = np.log(run.predictions().probs) / run.result["temperature"]
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    last_bin = confidence[confidence > 14 / 15]
    assert scaled.get_xdata()[-1] == pytest.approx(last_bin.mean(), abs=1e-4)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_a_table_and_a_figure_fit_a_column_of_a_paper(board, cli, rendered_figures):
    cli("report", board, "--columns=accuracy,ece,scaled_nll", "--width=3.1")
    for name in ("nll_against_cost", "reliability", "risk_coverage", "learning_curves"):
        assert Image.open(board / f"{name}.png").width / 200 == pytest.approx(3.1, abs=0.05), name
    (board / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}Text."
        r"\input{leaderboard}\begin{figure}\includegraphics{nll_against_cost}\end{figure}"
        r"\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    log = subprocess.check_output(command, cwd=board, stdin=subprocess.DEVNULL, errors="replace")
    assert "(1 page" in log and "Overfull" not in log, log
