"""The figures that show each row of a study as an image. A docstring is its figure's caption."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from camix.data import images
from camix.data.image_files import ImageFiles
from camix.errors import InputError
from camix.metrics import Predictions, ensemble_log_probs
from camix.metrics.metric import hardest_classes
from camix.report.formats import printable
from camix.report.study import Row, Study
from camix.report.style import AXES, line_styles, shared_legend

MOST_CLASSES_SHOWN, MOST_CLASSES_IN_CONFUSION = 30, 20
_THUMBNAIL = (96, 96, 3)


def _panels(
    rows: list[Row], across: int, height: float, width: float, more_height: float = 0
) -> tuple[Figure, list[Axes]]:
    """A figure of this `width`, with a titled panel of this `height` for each row, in inches."""
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(width, down * height + more_height))
    places = enumerate(rows, 1)
    return figure, [figure.add_subplot(down, across, i, title=row.label()) for i, row in places]


def confidence_maps(study: Study) -> Figure | None:
    """The model's confidence at each point of the plane, over its training points (first seed)."""
    if not (rows := [x for x in study.finished if x.finished[0].folder.has("predictions/map.npz")]):
        return None
    names = rows[0].finished[0].class_names
    styles = line_styles(names)
    figure, panels = _panels(rows, 2, height=2.9, width=6.6, more_height=0.4)
    for axes, row in zip(panels, rows, strict=True):
        saved = row.finished[0].folder.predictions("map")
        confidence = np.exp(ensemble_log_probs(saved["logits"]).max(-1))
        axes.set(xticks=[], yticks=[], aspect="equal")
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
    """Which classes were mixed in which epochs, as the fraction of members and seeds.

    Rows whose mixing never varied are left out. Of more than 30 classes, the 15 most and
    the 15 least mixed are shown.
    """

    def read(line: dict[str, Any]) -> np.ndarray | None:
        table = line["policy"].get("probability")
        return np.mean(table, axis=0) if np.ndim(table) == 2 else None

    curves = [(row, x) for row in study.rows if (x := row.curve(read)) is not None and np.ptp(x)]
    return _by_class_and_epoch(curves, "Fraction mixed", cmap="cividis", vmin=0, vmax=1)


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
    title = AXES["confidence_gap"].label
    return _by_class_and_epoch(curves, title, cmap="RdBu_r", vmin=-reach, vmax=reach)


def _by_class_and_epoch(
    curves: list[tuple[Row, np.ndarray]], title: str, **colours: Any
) -> Figure | None:
    """A panel for each row, of its values `[epochs, K]`."""
    if not curves:
        return None
    tallest = min(max(values.shape[1] for _, values in curves), MOST_CLASSES_SHOWN)
    rows, across = [row for row, _ in curves], min(len(curves), 3)
    figure, panels = _panels(rows, across, height=1.1 + 0.18 * tallest, width=1.2 + 3 * across)
    for axes, (row, values) in zip(panels, curves, strict=True):
        names = row.finished[0].class_names
        shown = np.arange(len(names))
        if len(names) > MOST_CLASSES_SHOWN:
            ranked, half = np.argsort(-values.mean(0)), MOST_CLASSES_SHOWN // 2
            shown = np.concatenate([ranked[:half], ranked[-half:]])
        extent = (0.5, len(values) + 0.5, len(shown) - 0.5, -0.5)
        image = axes.imshow(
            values.T[shown], aspect="auto", extent=extent, interpolation="none", **colours
        )
        axes.set_yticks(range(len(shown)), [names[index] for index in shown])
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.colorbar(image, ax=panels, label=title, shrink=1 / math.ceil(len(rows) / across))
    return figure


def confusion(study: Study) -> Figure:
    """The percentage of each true class (row) that is predicted as each class (column).

    Seeds are pooled. Of more than 20 classes, the 20 least accurate are shown.
    """
    rows = study.finished
    across, side = min(len(rows), 3), 4.5 if len(rows) <= 2 else 3.4
    figure, panels = _panels(rows, across, height=side, width=side * across + 0.7)
    for axes, row in zip(panels, rows, strict=True):
        predictions = row.pooled()
        shown = hardest_classes(predictions, MOST_CLASSES_IN_CONFUSION)
        guesses = [predictions.predicted[predictions.labels == label] for label in shown]
        rates = 100 * np.array([(each[:, None] == shown).mean(0) for each in guesses])
        image = axes.imshow(rates, cmap="Blues", norm=PowerNorm(0.5, vmin=0, vmax=100))
        names = [predictions.class_names[label][:16] for label in shown]
        size = min(8, 21 * side / len(shown))
        axes.set_xticks(range(len(shown)), names, rotation=90, fontsize=size)
        axes.set_yticks(range(len(shown)), names, fontsize=size)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.title.set_fontsize(8)
        centred: dict[str, Any] = {"ha": "center", "va": "center", "size": size, "in_layout": False}
        for y, x in np.argwhere(rates >= 0.5):
            axes.text(x, y, f"{rates[y, x]:.0f}", color="w" if rates[y, x] > 40 else "k", **centred)
    down = math.ceil(len(rows) / across)
    bar = figure.colorbar(image, ax=panels, shrink=0.7 / down, anchor=(0, 1 - 0.1 / down))
    bar.set_ticks([0, 1, 5, 10, 25, 50, 100])
    bar.set_label("Fraction of the true class (%)")
    return figure


def mistakes(study: Study) -> Figure | None:
    """The most confident mistakes on the test split, from each row's first seed.

    Under each picture are its file, its true class, and the predicted class with its confidence.
    """
    found = [(row, saved) for row in study.finished if (saved := _saved_mistakes(row))]
    if not found or study.split != "test":
        return None
    lines = 2 if len(found) == 1 and len(found[0][1]["labels"]) > 8 else 1
    figure = Figure(figsize=(10, (1.6 * lines + 0.3) * len(found)))
    parts = figure.subfigures(len(found), squeeze=False).flat
    for part, (row, saved) in zip(parts, found, strict=True):
        part.suptitle(row.label(), fontsize=9)
        names = row.finished[0].class_names
        wrong = Predictions.from_logits(saved["logits"], saved["labels"], names)
        for index, axes in enumerate(part.subplots(lines, 8, squeeze=False).flat):
            axes.set_axis_off()
            if index < len(wrong):
                axes.imshow(saved["thumbnails"][index])
                file = printable(saved["files"][index].decode(errors="backslashreplace"))[-22:]
                true, guess = (names[x[index]][:16] for x in (wrong.labels, wrong.predicted))
                text = f"{file}\n{true}\nas {guess}, {wrong.confidence[index]:.0%}"
                axes.text(
                    0.5, -0.04, text, size=6.5, ha="center", va="top", transform=axes.transAxes
                )
    return figure


def _saved_mistakes(row: Row) -> dict[str, np.ndarray]:
    run = row.finished[0]
    try:
        saved = run.folder.predictions("mistakes", "files")
        if "thumbnails" not in saved:
            files = ImageFiles(Path(os.fsdecode(saved["root"].item())), saved["files"])
            framing = images.Framing(_THUMBNAIL, pixel_range=tuple(run.data["pixel_range"]))
            saved["thumbnails"] = images.to_array(files, framing)
    except InputError:  # Only a run on image files has them, and only beside those files.
        return {}
    return saved if len(saved["files"]) else {}
