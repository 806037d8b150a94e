"""Figures that show each row of a study as an image. Each docstring is its figure's caption."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from camix.errors import InputError
from camix.metrics.ensemble import ensemble_log_probs
from camix.report.study import Run, Study
from camix.report.style import line_styles, shared_legend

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
    schedules = {}
    for row in study.rows:
        of_seeds = [schedule for run in row.finished if (schedule := _schedule(run)) is not None]
        of_seeds = [each for each in of_seeds if len(each) == max(map(len, of_seeds))]
        if of_seeds and np.ptp(of_seeds):
            schedules[row.label()] = np.mean(of_seeds, axis=0), row.finished[0].class_names
    if not schedules:
        return None
    tallest = min(max(len(names) for _, names in schedules.values()), MOST_CLASSES_SHOWN)
    figure = Figure(figsize=(1.2 + 3 * len(schedules), 1.1 + 0.18 * tallest))
    panels = figure.subplots(1, len(schedules), squeeze=False)[0]
    for axes, (title, (schedule, names)) in zip(panels, schedules.items(), strict=True):
        shown = np.arange(len(names))
        if len(names) > MOST_CLASSES_SHOWN:
            ranked, half = np.argsort(-schedule.mean(0)), MOST_CLASSES_SHOWN // 2
            shown = np.concatenate([ranked[:half], ranked[-half:]])
        extent = (0.5, len(schedule) + 0.5, len(shown) - 0.5, -0.5)
        image = axes.imshow(
            schedule.T[shown],
            "cividis",
            vmin=0,
            vmax=1,
            aspect="auto",
            extent=extent,
            interpolation="none",
        )
        axes.set_yticks(range(len(shown)), [names[index] for index in shown])
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.colorbar(image, ax=panels, label="Share mixed")
    return figure


def _schedule(run: Run) -> np.ndarray | None:
    """`[epochs, K]`, if the run's policy logged a table."""
    try:
        tables = [line["policy"].get("probability") for line in run.folder.history()]
    except InputError:  # A damaged log costs this figure one seed, and not the whole report.
        return None
    return np.mean(tables, axis=1) if np.ndim(tables) == 3 else None
