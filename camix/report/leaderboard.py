"""Methods in order of their NLL, beside what each costs."""

import dataclasses
from typing import Any

import numpy as np
import scipy.optimize
import scipy.stats
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from camix.report.formats import Table
from camix.report.published import MARK, OTHER_SETS
from camix.report.study import Row, Study
from camix.report.style import COLOURS
from camix.report.tables import Column, best_cells, cell, column, member_columns

_COSTS = [
    Column("Parameters", "parameters", ",.0f", 1, cost=float),
    Column("Training, GFLOP", "training_flops", ",.0f", 1e-9, cost=float),
    Column("Prediction, MFLOP", "prediction_flops", ",.2f", 1e-6, cost=float),
]
_LABEL_HEIGHT = 0.135  # In inches.
_LEADER = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.5, "shrinkA": 0}
_UNLIKE = " [other recipe]"


@dataclasses.dataclass
class _Entry(Row):
    """A study's row in the ranking: as it is, or with a `calibrator` in its temperature's place."""

    calibrator: str = ""
    has_shift: bool = True

    def values(self, path: str) -> np.ndarray:
        split, _, metric = path.partition(".")
        if split == "shift" and not self.has_shift:
            return np.empty(0)
        if self.calibrator and metric:
            path = f"{split}.{self.calibrator}.{metric.removeprefix('scaled.')}"
        return super().values(path)


def leaderboard(study: Study) -> Table:
    """Every row's means, raw and scaled, clean and corrupted, from the lowest scaled NLL."""

    def measures(prefix: str, before: str) -> list[Column]:
        raw = [column(metric, prefix, before) for metric in ("accuracy", "nll", "ece")]
        after = f"{before} scaled".strip().capitalize()
        return raw + [column(metric, f"{prefix}scaled.", after) for metric in ("nll", "ece")]

    def shown(row: Row, column: Column) -> str:
        values = row.values(column.path)
        has_spread = column.path.endswith(("test.accuracy", "scaled.nll"))
        return cell(lambda _: values if has_spread or not values.size else values.mean(), column)

    rows = _ranked(study)
    columns = [*measures(f"{study.split}.", ""), column("aurc", f"{study.split}.")]
    columns += member_columns(study)
    columns += measures("shift.mean.", "Corrupted") if study.shift else []
    columns = [x for x in columns + _COSTS if any(row.values(x.path).size for row in rows)]
    nlls = [row.values(f"{study.split}.scaled.nll") for row in rows]
    lines = [
        [
            *(row.label(), str(rank), _not_told_apart(own, nlls), row.chosen or "not tuned"),
            *(str(len(own)), *(shown(row, each) for each in columns)),
        ]
        for rank, (row, own) in enumerate(zip(rows, nlls, strict=True), 1)
    ]
    header = ["Method", "Rank", "Not told apart from", "Chosen", "Seeds"]
    header += [each.heading for each in columns]
    note = (
        f"Means over seeds on the {study.split} split, in order of scaled NLL; ± is their standard "
        "deviation. A row is not told apart from the ranks for which Welch's test over seeds finds "
        "no difference at 95%. That does not show them equal, and the test takes two seeds on each "
        "side. Scaled is after temperature scaling on validation. Chosen settings had the lowest "
        "scaled NLL on the holdout. FLOPs are XLA's count, for all training steps and for "
        "predicting one input."
    )
    if study.analysis.calibrators:
        note += " In a calibrator's row it replaces the temperature, raw or scaled."
    for label, differences in study.unlike.items():
        note += f" {label} has {', '.join(differences)}."
    if study.published:
        note += f" Rows marked{MARK} are read from a file, and were not trained here."
    if study.shift and (sizes := sorted({n for row in rows for n in row.values("shift.n")})):
        note += f" Each corrupted set has {' or '.join(f'{n:,.0f}' for n in sizes)} test images."
    return Table("leaderboard", "Ranking", header, lines, note, best_cells(rows, columns, first=5))


def _not_told_apart(own: np.ndarray, every: list[np.ndarray]) -> str:
    """The ranks in `every` that were tested against `own` and do not differ, as in "2–4, 7"."""
    others = {rank: x for rank, x in enumerate(every, 1) if x is not own and len(x) > 1}
    if len(own) < 2 or not others:
        return "too few seeds to test"

    def differs(other: np.ndarray) -> bool:
        summaries = ((x.mean(), x.std(ddof=1), len(x)) for x in (own, other))
        test = scipy.stats.ttest_ind_from_stats(*next(summaries), *next(summaries), equal_var=False)
        return test.pvalue <= 0.05

    ranks = np.array([rank for rank, x in others.items() if not differs(x)], int)
    spans = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1) if ranks.size else []
    return ", ".join(f"{x[0]}–{x[-1]}" if len(x) > 1 else f"{x[0]}" for x in spans) or "none"


def nll_against_cost(study: Study) -> Figure | None:
    """NLL after temperature scaling against each cost. Towards the lower left is better.

    A row is missing from a panel if that cost was not recorded for it. Published rows are grey.
    """
    ranked = _ranked(study)
    panels = {x: rows for x in _COSTS if (rows := [r for r in ranked if r.values(x.path).size])}
    if not panels:
        return None
    height = max(_LABEL_HEIGHT * (len(ranked) + 2), 1.8)
    figure = Figure(figsize=(8, (height + 0.55) * len(panels)))
    for axes, (cost, rows) in zip(
        figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        x = np.array([cost.scale * row.values(cost.path).mean() for row in rows])
        y = np.array([row.values(f"{study.split}.scaled.nll").mean() for row in rows])
        colours = ["0.55" if row.label().endswith(MARK) else COLOURS[0] for row in rows]
        axes.scatter(x, y, 14, colours, zorder=3)
        axes.set(xlabel=cost.heading, ylabel="Scaled NLL", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.minorticks_off()
        _label_points(axes, x, y, [row.label().removesuffix(MARK) for row in rows], height)
    return figure


def _label_points(
    axes: Any, x: np.ndarray, y: np.ndarray, labels: list[str], height: float
) -> None:
    """Each label goes beside its point, on a line of its own. `y` is in order."""
    gap = (np.ptp(y) or 0.01) * _LABEL_HEIGHT / height
    for _ in range(10):  # The labels stretch the axis, and so need more of it.
        steps = gap * np.arange(len(y))
        places = scipy.optimize.isotonic_regression(y - steps).x + steps
        low, high = min(y[0], places[0]) - gap, max(y[-1], places[-1]) + gap
        gap = (high - low) * _LABEL_HEIGHT / height
    width = max(np.log(x.max() / x.min()), 1)
    axes.set(ylim=(low, high), xlim=(x.min() / np.exp(0.35 * width), x.max() * np.exp(0.7 * width)))
    for label, point, place in zip(labels, zip(x, y, strict=True), places, strict=True):
        length = width * (0.06 + 0.012 * len(label))
        ahead = np.log(x[np.abs(y - place) < 0.7 * gap] / point[0])
        is_in_the_way = ((ahead > 0.04 * width) & (ahead < length)).any()
        goes_left = is_in_the_way and np.log(point[0] / x.min()) + 0.35 * width > length
        beside = point[0] * np.exp((-0.05 if goes_left else 0.05) * width), place
        line = _LEADER | {"relpos": (int(goes_left), 0.5)}
        side = "right" if goes_left else "left"
        axes.annotate(label, point, beside, arrowprops=line, ha=side, va="center", fontsize=7)


def _ranked(study: Study) -> list[Row]:
    def entry(row: Row, calibrator: str) -> Row:
        unlike = study.unlike.get(row.label(), ())
        name = ", ".join(filter(None, [row.label(), calibrator]))
        name += _UNLIKE if {*unlike} - {OTHER_SETS} else ""
        has_shift = not (calibrator or OTHER_SETS in unlike)
        return _Entry(
            row.settings, row.runs, row.titles, name, "", row.tuned, calibrator, has_shift
        )

    own = [entry(row, x) for row in study.rows for x in ("", *study.analysis.calibrators)]
    rows = [*(row for row in own if row.finished), *study.published]
    return sorted(rows, key=lambda row: row.values(f"{study.split}.scaled.nll").mean())
