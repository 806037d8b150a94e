"""Figures that compare the rows of a study. Each docstring is its figure's caption.

Lines against each number that a study's rows vary.

Figures that show each row of a study as an image. Each docstring is its figure's caption.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from camix.data.corruptions import SEVERITIES
from camix.metrics.scores import ensemble_log_probs
from camix.report.formats import printable
from camix.report.study import Row, Study, describe
from camix.report.style import GUIDE, accuracy_bars, line_styles, shared_legend

FEWEST_IN_A_BIN = 5


def error_and_ece(study: Study) -> Figure:
    """Error and ECE. Bars are means and dots are seeds."""
    rows = [row for row in study.rows if row.finished]
    styles = line_styles(row.label(without="ensemble.method") for row in rows)
    figure = Figure(figsize=(7.5, 0.8 + 0.27 * len(rows)))
    errors, eces = figure.subplots(1, 2, sharey=True)
    for place, row in enumerate(rows):
        colour = styles[row.label(without="ensemble.method")]["color"]
        accuracy, ece = (row.values(f"{study.split}.{name}") for name in ("accuracy", "ece"))
        for axes, values in [(errors, 100 - 100 * accuracy), (eces, 100 * ece)]:
            axes.barh(place, values.mean(), 0.7, color=colour, alpha=0.8)
            axes.plot(values, [place] * len(values), "k.", markersize=3)
    errors.set_yticks(range(len(rows)), [row.label() for row in rows])
    errors.set(xlabel="Error (%)", ylim=(len(rows) - 0.5, -0.5))
    eces.set(xlabel="ECE (%)")
    return figure


def reliability(study: Study) -> Figure:
    """Confidence minus accuracy in each confidence bin: above 0 is over-confident.

    Seeds are pooled. Bars are 95% intervals for as many examples as one seed has in the bin, and
    bins with under five are left out.
    """
    panels = study.by_kind()
    rows = [row for group in panels.values() for row in group]
    panels, shared = ({"": rows}, "") if len(rows) <= 5 else (panels, "ensemble.method")
    styles = line_styles(row.label(without=shared) for row in rows)
    figure = Figure(figsize=(max(2.4 * len(panels), 5.5), 4.4))
    grid = figure.subplots(
        2, len(panels), sharex=True, sharey="row", squeeze=False, height_ratios=[3, 1]
    )
    for (top, bottom), (title, group) in zip(grid.T, panels.items(), strict=True):
        for row in group:
            counts, accuracy, confidence = (
                row.values(f"{study.split}.bin_{name}")
                for name in ("count", "accuracy", "confidence")
            )
            total = counts.sum(0)
            shown = counts.mean(0) >= FEWEST_IN_A_BIN
            x, y = (
                (counts * values).sum(0)[shown] / total[shown] for values in (confidence, accuracy)
            )
            style = styles[row.label(without=shared)]
            bars = accuracy_bars(y, counts.mean(0)[shown])[::-1]  # The gap falls as accuracy rises.
            top.errorbar(x, 100 * (x - y), 100 * bars, elinewidth=0.6, **style)
            bottom.plot(x, 100 * total[shown] / total.sum(), **style)
        top.axhline(0, **GUIDE)
        top.set_title(title)
        bottom.set_xlabel("Confidence")
    grid[0, 0].set_ylabel("Confidence − accuracy (points)")
    grid[1, 0].set(ylabel="Examples (%)", ylim=(0, None))  # Only now, as it ends the autoscaling.
    shared_legend(figure, styles)
    return figure


def learning_curves(study: Study) -> Figure | None:
    """The training loss, and the measures on validation, after each epoch. Means over seeds.

    Mixed labels raise the training loss, so it does not compare across methods.
    """
    titles = ["Training loss", "Accuracy (%)", "NLL", "Confidence − accuracy (points)"]

    def read(line: dict[str, Any]) -> list[float]:
        scales = {"accuracy": 100, "nll": 1, "confidence_gap": 100}  # A learner need not log all.
        return [line["loss"], *(x * line["validation"].get(k, np.nan) for k, x in scales.items())]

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
    groups, key = study.by_kind(), "train.label_smoothing"
    styles = line_styles(groups)
    figure = Figure(figsize=(7, 3.1))
    panels = {"ece": "ECE (%)", "confidence_gap": "Confidence − accuracy (points)"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for kind, rows in groups.items():
            values = [row.values(f"{study.split}.{metric}") for row in rows]
            _plot_means(axes, [row.settings.get(key, 0) for row in rows], values, styles[kind])
        axes.axhline(0, **GUIDE)
        axes.set(xlabel="Label smoothing", ylabel=title)
    shared_legend(figure, styles)
    return figure


def shift(study: Study) -> Figure | None:
    """Accuracy and ECE by severity of corruption, over 15 types. Severity 0 is clean."""
    groups = {
        kind: [row for row in rows if row.values("shift.source").size]
        for kind, rows in study.by_kind().items()
    }
    rows: list[Row] = [row for group in groups.values() for row in group]
    if not rows:
        return None
    styles = line_styles(row.label(without="ensemble.method") for row in rows)
    figure = Figure(figsize=(max(2.4 * len(groups), 5), 4.8))
    grid = figure.subplots(2, len(groups), sharex=True, sharey="row", squeeze=False)
    prefixes = ["test", *(f"shift.by_severity.{severity}" for severity in SEVERITIES)]
    for column, (kind, group) in zip(grid.T, groups.items(), strict=True):
        for row in group:
            for axes, metric in zip(column, ("accuracy", "ece"), strict=True):
                values = [row.values(f"{prefix}.{metric}") for prefix in prefixes]
                _plot_means(
                    axes, range(len(values)), values, styles[row.label(without="ensemble.method")]
                )
        column[0].set_title(kind)
        column[1].set(
            xlabel=f"Severity ({rows[0].values('shift.source')[0]})", xticks=range(len(prefixes))
        )
    grid[0, 0].set_ylabel("Accuracy (%)")
    grid[1, 0].set_ylabel("ECE (%)")
    shared_legend(figure, styles)
    return figure


def _plot_means(
    axes: Any, x: Sequence[float], seeds: list[np.ndarray], style: dict[str, Any]
) -> None:
    spread = [100 * values.std(ddof=min(len(values) - 1, 1)) for values in seeds]
    axes.errorbar(x, [100 * values.mean() for values in seeds], spread, elinewidth=0.8, **style)


_PANELS = {"accuracy": ("Accuracy (%)", 100), "ece": ("ECE (%)", 100), "nll": ("NLL", 1)}
_MOST_TICKS = 10


def swept(study: Study) -> Figure | None:
    """Each measure against a swept value. Lines join the means, and each small dot is a seed."""
    rows = [row for row in study.rows if row.finished]
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    sweeps = {key: lines for key in keys if (lines := _lines(rows, key))}
    if not sweeps:
        return None
    figure = Figure(figsize=(10.5, 2.5 * len(sweeps)))
    grid = figure.subplots(len(sweeps), len(_PANELS), squeeze=False)
    for panels, (key, lines) in zip(grid, sweeps.items(), strict=True):
        styles = line_styles(lines)
        for axes, (metric, (title, scale)) in zip(panels, _PANELS.items(), strict=True):
            for label, line in lines.items():
                seeds = {x.settings[key]: scale * x.values(f"{study.split}.{metric}") for x in line}
                axes.plot(
                    [*seeds], [x.mean() for x in seeds.values()], label=label, **styles[label]
                )
                for value, each in seeds.items():
                    axes.plot([value] * len(each), each, ".", ms=3, color=styles[label]["color"])
            axes.set(xlabel=key, ylabel=title)
            _place_ticks(axes, sorted({x.settings[key] for line in lines.values() for x in line}))
        if any(lines):
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
    return figure


def _lines(rows: list[Row], key: str) -> dict[str, list[Row]]:
    """The rows that differ in the number at `key` alone, in its order, by what they share."""
    groups: dict[str, list[Row]] = {}
    for row in (row for row in rows if type(row.settings.get(key)) in (int, float)):
        others = {k: x for k, x in row.settings.items() if k != key}
        groups.setdefault(repr((row.name, sorted(others.items()))), []).append(row)

    def label(row: Row) -> str:
        shown = {
            k: x for k, x in row.settings.items() if k != key and (k in row.tuned or not row.name)
        }
        words = describe(shown, row.titles) if shown else ""
        return printable(", ".join(filter(None, [row.name, words])))

    found = (group for group in groups.values() if len(group) > 1)
    return {label(x[0]): sorted(x, key=lambda row: row.settings[key]) for x in found}


def _place_ticks(axes: Any, values: list[float]) -> None:
    if values[0] > 0 and values[-1] >= 9 * values[0] and len(values) < _MOST_TICKS:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(values) <= _MOST_TICKS:
        axes.set_xticks(values, [f"{value:g}" for value in values])


MOST_CLASSES_SHOWN = 30


def confidence_maps(study: Study) -> Figure | None:
    """The model's confidence at each point of the plane, over its training points (first seed)."""
    rows = [
        row
        for row in study.rows
        if row.finished and row.finished[0].folder.has("predictions/map.npz")
    ]
    if not rows:
        return None
    names = rows[0].finished[0].class_names
    styles = line_styles(names)
    height = math.ceil(len(rows) / 2)
    figure = Figure(figsize=(6.6, 2.9 * height + 0.4))
    for place, row in enumerate(rows):
        saved = row.finished[0].folder.predictions("map")
        confidence = np.exp(ensemble_log_probs(saved["logits"]).max(-1))
        axes = figure.add_subplot(
            height, 2, place + 1, title=row.label(), xticks=[], yticks=[], aspect="equal"
        )
        surface = confidence.reshape(len(saved["y"]), -1)
        levels = np.linspace(1 / len(names), 1 + 1e-6, 17)
        image = axes.contourf(saved["x"], saved["y"], surface, levels, cmap="Greys_r")
        for label, name in enumerate(names):
            x, y = saved["points"][saved["labels"] == label].T
            axes.scatter(x, y, s=7, edgecolors="white", linewidths=0.2, **styles[name])
    figure.colorbar(image, ax=figure.axes, label="Confidence", shrink=0.6, format="%.1f")
    shared_legend(figure, {name: style | {"linestyle": ""} for name, style in styles.items()})
    return figure


def mixed_classes(study: Study) -> Figure | None:
    """Which classes were mixed in which epochs, as the share of members and seeds.

    Rows whose mixing never varied are left out. Of more than 30 classes, the 15 most and
    the 15 least mixed are shown.
    """

    def read(line: dict[str, Any]) -> np.ndarray | None:
        table = line["policy"].get("probability")
        return np.mean(table, axis=0) if np.ndim(table) == 2 else None

    curves = [(row, x) for row in study.rows if (x := row.curve(read)) is not None and np.ptp(x)]
    return _by_class_and_epoch(curves, "Share mixed", cmap="cividis", vmin=0, vmax=1)


def class_gaps(study: Study) -> Figure | None:
    """Each true class's confidence minus accuracy on validation, as a mean over members and seeds.

    CAMixup mixes a class where this is at least 0. For a row that decides from the members' mean
    prediction, as MC-Dropout does, the gap is that prediction's. Of more than 30 classes, the 15
    highest and the 15 lowest are shown.
    """

    def read(row: Row, line: dict[str, Any]) -> np.ndarray | None:
        if (members := line.get("member_class_gap")) is None:
            return None
        are_samples = len(line["policy"].get("probability", members)) != len(members)
        by_mean = are_samples or row.settings.get("mixing.decide_by") == "ensemble"
        return 100 * np.mean([line["class_gap"]] if by_mean else members, axis=0)

    logged = ((row, row.curve(functools.partial(read, row))) for row in study.rows)
    curves = [(row, gaps) for row, gaps in logged if gaps is not None]
    reach = max((np.abs(gaps).max() for _, gaps in curves), default=0)
    title = "Confidence − accuracy (points)"
    return _by_class_and_epoch(curves, title, cmap="RdBu_r", vmin=-reach, vmax=reach)


def _by_class_and_epoch(
    curves: list[tuple[Row, np.ndarray]], title: str, **colours: Any
) -> Figure | None:
    """A panel for each row, of its values `[epochs, K]`."""
    if not curves:
        return None
    tallest = min(max(values.shape[1] for _, values in curves), MOST_CLASSES_SHOWN)
    across, down = min(len(curves), 3), math.ceil(len(curves) / 3)
    figure = Figure(figsize=(1.2 + 3 * across, down * (1.1 + 0.18 * tallest)))
    for place, (row, values) in enumerate(curves, 1):
        axes, names = figure.add_subplot(down, across, place), row.finished[0].class_names
        shown = np.arange(len(names))
        if len(names) > MOST_CLASSES_SHOWN:
            ranked, half = np.argsort(-values.mean(0)), MOST_CLASSES_SHOWN // 2
            shown = np.concatenate([ranked[:half], ranked[-half:]])
        extent = (0.5, len(values) + 0.5, len(shown) - 0.5, -0.5)
        image = axes.imshow(
            values.T[shown], aspect="auto", extent=extent, interpolation="none", **colours
        )
        axes.set_yticks(range(len(shown)), [names[index] for index in shown])
        axes.set(title=row.label(), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.colorbar(image, ax=figure.axes, label=title, shrink=1 / down)
    return figure
