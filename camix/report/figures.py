"""The figures of lines, bars and points, and the table of all. Docstrings are captions."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from camix.data.corruptions import SEVERITIES
from camix.metrics import metric
from camix.report import heatmaps
from camix.report.formats import printable
from camix.report.leaderboard import PUBLISHED, ranked_rows
from camix.report.metric_tables import COSTS, values_at
from camix.report.study import Row, Study, describe, grouped
from camix.report.style import AXES, GUIDE, accuracy_bars, line_styles, shared_legend
from camix.runs.registry import KIND

FEWEST_IN_A_BIN = 5
_MOST_TICKS = 10


def error_and_ece(study: Study) -> Figure:
    """Error and ECE. Bars are means and dots are seeds."""
    rows = study.finished
    styles = line_styles(map(_method, rows))
    figure = Figure(figsize=(7.5, 0.8 + 0.27 * len(rows)))
    errors, eces = figure.subplots(1, 2, sharey=True)
    for place, row in enumerate(rows):
        accuracy, ece = (_seeds(row, study.split, name) for name in ("accuracy", "ece"))
        for axes, values in [(errors, 100 - accuracy), (eces, ece)]:
            axes.barh(place, values.mean(), 0.7, color=styles[_method(row)]["color"], alpha=0.8)
            axes.plot(values, [place] * len(values), "k.", markersize=3)
    errors.set_yticks(range(len(rows)), [row.label() for row in rows])
    errors.set(xlabel="Error (%)", ylim=(len(rows) - 0.5, -0.5))
    eces.set(xlabel="ECE (%)")
    return figure


def reliability(study: Study) -> Figure:
    """Confidence minus accuracy in each confidence bin: above 0 is over-confident.

    Seeds are pooled. Bars are 95% intervals for as many examples as one seed has in the bin, and
    bins with under five are left out. A dashed line is the row of its colour after a calibrator.
    """
    panels = study.by_kind()
    rows = [row for group in panels.values() for row in group]
    panels, shared = ({"": rows}, "") if len(rows) <= 5 else (panels, KIND.key)
    styles = line_styles(row.label(without=shared) for row in rows)
    calibrators = dict(zip(study.analysis.calibrators, itertools.cycle(["--", ":", "-."])))
    figure = Figure(figsize=(max(2.4 * len(panels), 5.5), 4.4))
    grid = figure.subplots(
        2, len(panels), sharex=True, sharey="row", squeeze=False, height_ratios=[3, 1]
    )
    for (top, bottom), (title, group) in zip(grid.T, panels.items(), strict=True):
        for row in group:
            style = styles[row.label(without=shared)]
            _plot_bins(top, bottom, row, study.split, style)
            for name, dashes in calibrators.items():
                hollow = {"linestyle": dashes, "markerfacecolor": "white"}
                _plot_bins(top, bottom, row, f"{study.split}.{name}", style | hollow)
        top.axhline(0, **GUIDE)
        top.set_title(title)
        bottom.set_xlabel("Confidence")
    grid[0, 0].set_ylabel(AXES["confidence_gap"].label)
    grid[1, 0].set(ylabel="Examples (%)", ylim=(0, None))  # Only now, as it ends the autoscaling.
    after = {f"After {name}": {"color": "0.3", "linestyle": x} for name, x in calibrators.items()}
    shared_legend(figure, styles | after)
    return figure


def _plot_bins(gaps: Axes, sizes: Axes, row: Row, prefix: str, style: dict[str, Any]) -> None:
    counts, accuracy, confidence = (
        row.values(f"{prefix}.bin_{name}") for name in ("count", "accuracy", "confidence")
    )
    total, shown = counts.sum(0), counts.mean(0) >= FEWEST_IN_A_BIN
    x, y = ((counts * values).sum(0)[shown] / total[shown] for values in (confidence, accuracy))
    bars = accuracy_bars(y, counts.mean(0)[shown])[::-1]  # The gap falls as accuracy rises.
    gaps.errorbar(x, 100 * (x - y), 100 * bars, elinewidth=0.6, **style)
    sizes.plot(x, 100 * total[shown] / total.sum(), **style)


def learning_curves(study: Study) -> Figure | None:
    """The training loss, and the measures on validation, after each epoch. Means over seeds.

    Mixed labels raise the training loss, so it does not compare across methods.
    """
    shown = {name: AXES[name] for name in ("accuracy", "nll", "confidence_gap")}
    titles = ["Training loss", *(axis.label for axis in shown.values())]

    def read(line: dict[str, Any]) -> list[float]:
        logged = line["validation"]  # A learner need not log all.
        return [line["loss"], *(x.scale * logged.get(name, np.nan) for name, x in shown.items())]

    curves = {row.label(): each for row in study.rows if (each := row.curve(read)) is not None}
    if not curves:
        return None
    figure, styles = Figure(figsize=(8, 5.4)), line_styles(curves)
    panels = figure.subplots(2, 2, sharex=True).ravel()
    for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        for label, curve in curves.items():
            epochs, every = np.arange(len(curve)) + 1, max(len(curve) // 6, 1)
            axes.plot(epochs, curve[:, index], markevery=every, **styles[label])
        axes.set(ylabel=title, xlabel="Epoch" if index > 1 else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panels[-1].axhline(0, **GUIDE)
    shared_legend(figure, styles)
    return figure


def label_smoothing(study: Study) -> Figure:
    """ECE and the confidence gap against label smoothing, with one standard deviation of seeds."""
    figure, styles = Figure(figsize=(7, 3.1)), line_styles(study.by_kind())
    for axes, name in zip(figure.subplots(1, 2), ("ece", "confidence_gap"), strict=True):
        for kind, rows in study.by_kind().items():
            x = [row.settings.get("train.label_smoothing", 0) for row in rows]
            _plot_spread(axes, x, [_seeds(row, study.split, name) for row in rows], styles[kind])
        axes.axhline(0, **GUIDE)
        axes.set(xlabel="Label smoothing", ylabel=AXES[name].label)
    shared_legend(figure, styles)
    return figure


def shift(study: Study) -> Figure | None:
    """Accuracy and ECE by severity of corruption, over 15 types. Severity 0 is clean."""
    if not (rows := [row for row in study.finished if row.values("shift.source").size]):
        return None
    kinds, styles = grouped(rows, lambda row: row.kind), line_styles(map(_method, rows))
    figure = Figure(figsize=(max(2.4 * len(kinds), 5), 4.8))
    grid = figure.subplots(2, len(kinds), sharex=True, sharey="row", squeeze=False)
    prefixes = ["test", *(f"shift.by_severity.{severity}" for severity in SEVERITIES)]
    x, source = range(len(prefixes)), rows[0].values("shift.source")[0]
    for panels, name in zip(grid, ("accuracy", "ece"), strict=True):
        panels[0].set_ylabel(AXES[name].label)
        for axes, group in zip(panels, kinds.values(), strict=True):
            for row in group:
                seeds = [_seeds(row, prefix, name) for prefix in prefixes]
                _plot_spread(axes, x, seeds, styles[_method(row)])
    for (top, bottom), kind in zip(grid.T, kinds, strict=True):
        top.set_title(kind)
        bottom.set(xlabel=f"Severity ({source})", xticks=x)
    shared_legend(figure, styles)
    return figure


def confidence_gap(study: Study) -> Figure | None:
    """Confidence minus accuracy, from a single network to each kind of ensemble.

    Above 0 is over-confident. Lines join the means, and each small dot is a seed.
    """
    ensembles = study.by_kind()
    styles = line_styles(_method(row) for rows in ensembles.values() for row in rows)
    singles = {_method(row): row for row in ensembles.pop(study.single_kind, [])}
    if not (singles and ensembles):
        return None
    figure = Figure(figsize=(max(2.5 * len(ensembles), 4.5), 3.8))
    panels = figure.subplots(1, len(ensembles), sharey=True, squeeze=False)[0]
    for axes, (kind, rows) in zip(panels, ensembles.items(), strict=True):
        for place, row in enumerate(rows):
            ends = enumerate([singles.get(_method(row)), row])
            gaps = {x: _seeds(end, study.split, "confidence_gap") for x, end in ends if end}
            aside = 0.07 + 0.03 * place
            _plot_seeds(axes, gaps, styles[_method(row)], offsets={0: -aside, 1: aside})
        axes.axhline(0, **GUIDE)
        axes.set_xticks([0, 1], [study.single_kind, kind])
        axes.set(xlim=(-0.3, 1.4))
    panels[0].set_ylabel(AXES["confidence_gap"].label)
    shared_legend(figure, styles)
    return figure


def swept(study: Study) -> Figure | None:
    """Each measure against a swept value. Lines join the means, and each small dot is a seed."""
    keys = dict.fromkeys(key for row in study.finished for key in row.settings)
    sweeps = {key: lines for key in keys if (lines := _swept_lines(study.finished, key))}
    if not sweeps:
        return None
    figure = Figure(figsize=(10.5, 2.5 * len(sweeps)))
    grid = figure.subplots(len(sweeps), 3, squeeze=False)
    for panels, (key, lines) in zip(grid, sweeps.items(), strict=True):
        styles = line_styles(lines)
        values = sorted({row.settings[key] for rows in lines.values() for row in rows})
        for axes, name in zip(panels, ("accuracy", "ece", "nll"), strict=True):
            for label, rows in lines.items():
                seeds = {row.settings[key]: _seeds(row, study.split, name) for row in rows}
                _plot_seeds(axes, seeds, styles[label] | {"label": label})
            axes.set(xlabel=key, ylabel=AXES[name].label)
            if values[0] > 0 and values[-1] >= 9 * values[0] and len(values) < _MOST_TICKS:
                axes.set_xscale("log")
                axes.minorticks_off()
            if len(values) <= _MOST_TICKS:
                axes.set_xticks(values, [f"{value:g}" for value in values])
        if any(lines):
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
    return figure


def _swept_lines(rows: list[Row], key: str) -> dict[str, list[Row]]:
    """The rows that differ in the number at `key` alone, in its order, by what they share."""

    def others(row: Row) -> dict[str, Any]:
        return {k: x for k, x in row.settings.items() if k != key}

    def label(row: Row) -> str:
        shown = {k: x for k, x in others(row).items() if k in row.tuned or not row.name}
        words = describe(shown, row.titles) if shown else ""
        return row.rename(printable(", ".join(filter(None, [row.name, words]))))

    numeric = (row for row in rows if type(row.settings.get(key)) in (int, float))
    lines = grouped(numeric, lambda row: repr((row.name, sorted(others(row).items())))).values()
    return {label(x[0]): sorted(x, key=lambda row: row.settings[key]) for x in lines if len(x) > 1}


def risk_coverage(study: Study) -> Figure:
    """The error among the most confident predictions, against the coverage. Means over seeds."""
    figure, coverage = Figure(figsize=(6, 3.6)), np.linspace(0.02, 1, 197)
    axes, styles = figure.subplots(), line_styles(row.label() for row in study.finished)
    for row in study.finished:
        curves = (metric.risk_coverage(run.examples.top_labels) for run in row.finished)
        risks = [np.interp(coverage * kept[-1], kept, errors / kept) for kept, errors in curves]
        axes.plot(100 * coverage, 100 * np.mean(risks, 0), markevery=28, **styles[row.label()])
    axes.set(xlabel="Predictions accepted (%)", ylabel="Error among them (%)", xlim=(0, 101))
    shared_legend(figure, styles)
    return figure


def nll_against_cost(study: Study) -> Figure | None:
    """NLL after temperature scaling against FLOPs. Towards the lower left is better.

    The line is the frontier: no row has both fewer FLOPs and a lower NLL than one on it. Those
    rows are named, and so are your own. The others are grey.
    """
    ranked = ranked_rows(study)
    panels = {x: [row for row in ranked if values_at(row.results, x.path).size] for x in COSTS[1:]}
    if not (panels := {cost: rows for cost, rows in panels.items() if rows}):
        return None
    figure, named = Figure(figsize=(6.5, 2.6)), dict[str, list[Any]]()
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (cost, rows) in zip(grid, panels.items(), strict=True):
        x = np.array([cost.scale * values_at(row.results, cost.path).mean() for row in rows])
        y = np.array([values_at(row.results, f"{study.split}.scaled.nll").mean() for row in rows])
        best = frontier(x, y)
        axes.plot(x, y, ".", color="0.7")
        axes.step([*x[best], x.max()], [*y[best], y.min()], where="post", **GUIDE)
        axes.set(xlabel=cost.heading, xscale="log", xlim=(x.min() / 1.5, 1.5 * x.max()))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if x.max() < 50 * x.min() else (1,)))
        axes.xaxis.set_major_formatter("{x:,.10g}")
        axes.minorticks_off()
        for index, row in enumerate(rows):
            if index in best or row.is_users:
                named.setdefault(row.label.removesuffix(PUBLISHED), []).append(
                    (axes, x[index], y[index])
                )
    styles = {label: style | {"linestyle": ""} for label, style in line_styles(named).items()}
    for label, points in named.items():
        for axes, *point in points:
            axes.plot(*point, **styles[label])
    grid[0].set_ylabel("Scaled NLL")
    shared_legend(figure, styles)
    return figure


def frontier(costs: np.ndarray, losses: np.ndarray) -> list[int]:
    """The rows that have a lower loss than every row of a cost as low, from the cheapest.

    Costs within 5% count as equal, so that a blend's few FLOPs put no worse row on it.

    >>> frontier(np.array([4, 1, 1.01, 2]), np.array([0.3, 0.6, 0.5, 0.55]))
    [2, 0]
    """
    return [int(i) for i in costs.argsort() if losses[i] <= losses[costs <= 1.05 * costs[i]].min()]


def _method(row: Row) -> str:
    """Its label less its kind of ensemble, so that a method looks the same in each kind."""
    return row.label(without=KIND.key)


def _seeds(row: Row, prefix: str, name: str) -> np.ndarray:
    """Each seed's value of a metric, in the units of its axis."""
    return AXES[name].scale * row.values(f"{prefix}.{name}")


def _plot_spread(axes: Axes, x: Any, seeds: list[np.ndarray], style: dict[str, Any]) -> None:
    spread = [values.std(ddof=min(len(values) - 1, 1)) for values in seeds]
    axes.errorbar(x, [values.mean() for values in seeds], spread, elinewidth=0.8, **style)


def _plot_seeds(
    axes: Axes, seeds: Mapping[Any, np.ndarray], style: dict[str, Any], offsets: Mapping = {}
) -> None:
    """A line through the means at each x, and a dot for each seed, moved along by any `offsets`."""
    axes.plot([*seeds], [values.mean() for values in seeds.values()], **style)
    for x, values in seeds.items():
        beside = np.full(len(values), x + offsets.get(x, 0))
        axes.plot(beside, values, ".", markersize=3, color=style["color"])


FIGURES: dict[str, Callable[[Study], Figure | None]] = {
    draw.__name__: draw
    for draw in (
        *(error_and_ece, reliability, label_smoothing, shift, confidence_gap, swept),
        *(learning_curves, risk_coverage, nll_against_cost, heatmaps.confidence_maps),
        *(heatmaps.mixed_classes, heatmaps.class_gaps, heatmaps.confusion, heatmaps.mistakes),
    )
}
