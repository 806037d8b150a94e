"""Where a study's models go wrong: by confidence, by class, and image by image."""

import math
import os
from pathlib import Path

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from camix.data import images
from camix.data.image_files import ImageFiles
from camix.errors import InputError
from camix.metrics import Predictions, metric
from camix.report.formats import Table, printable
from camix.report.study import Row, Study
from camix.report.style import line_styles, shared_legend

MOST_CLASSES_DRAWN, MOST_CLASSES_LISTED = 20, 100
_THUMBNAIL = (96, 96, 3)


def risk_coverage(study: Study) -> Figure:
    """The error among the most confident predictions, against their share. Means over seeds."""
    rows, shares = _finished(study), np.linspace(0.02, 1, 197)
    styles = line_styles(row.label() for row in rows)
    figure = Figure(figsize=(6, 3.6))
    axes = figure.subplots()
    for row in rows:
        curves = (metric.risk_coverage(run.predictions(study.split)) for run in row.finished)
        risks = [np.interp(shares * kept[-1], kept, errors / kept) for kept, errors in curves]
        axes.plot(100 * shares, 100 * np.mean(risks, 0), markevery=28, **styles[row.label()])
    axes.set(xlabel="Predictions accepted (%)", ylabel="Error among them (%)", xlim=(0, 101))
    shared_legend(figure, styles)
    return figure


def confusion(study: Study) -> Figure:
    """The share, in percent, of each true class (row) that is predicted as each class (column).

    Seeds are pooled. Of more than 20 classes, the 20 least accurate are shown.
    """
    rows = _finished(study)
    across, side = min(len(rows), 3), 4.5 if len(rows) <= 2 else 3.4
    figure = Figure(figsize=(side * across + 0.7, side * math.ceil(len(rows) / across)))
    for place, row in enumerate(rows, 1):
        predictions = _pooled(row, study.split)
        shown = _hardest(predictions, MOST_CLASSES_DRAWN)
        guesses = [predictions.predicted[predictions.labels == label] for label in shown]
        shares = 100 * np.array([(each[:, None] == shown).mean(0) for each in guesses])
        axes = figure.add_subplot(math.ceil(len(rows) / across), across, place)
        image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, vmin=0, vmax=100))
        names = [predictions.class_names[label][:16] for label in shown]
        size = min(8, 21 * side / len(shown))
        axes.set_xticks(range(len(shown)), names, rotation=90, fontsize=size)
        axes.set_yticks(range(len(shown)), names, fontsize=size)
        axes.set_title(row.label(), fontsize=8)
        axes.set(xlabel="Predicted class", ylabel="True class")
        for y, x in np.argwhere(shares >= 0.5):
            colour = "w" if shares[y, x] > 40 else "k"
            axes.text(
                x, y, f"{shares[y, x]:.0f}", ha="center", va="center", color=colour, size=size
            ).set_in_layout(False)
    lines = math.ceil(len(rows) / across)
    bar = {
        "shrink": 0.7 / lines,
        "anchor": (0, 1 - 0.1 / lines),
        "ticks": [0, 1, 5, 10, 25, 50, 100],
    }
    figure.colorbar(image, ax=figure.axes, label="Share of the true class (%)", **bar)  # type: ignore[arg-type]
    return figure


def mistakes(study: Study) -> Figure | None:
    """The most confident mistakes on the test split, from each row's first seed.

    Under each picture are its file, its true class, and the predicted class with its confidence.
    """
    found = [(row, saved) for row in _finished(study) if (saved := _saved_mistakes(row))]
    if not found or study.split != "test":
        return None
    lines = 2 if len(found) == 1 and len(found[0][1]["labels"]) > 8 else 1
    figure = Figure(figsize=(10, (1.6 * lines + 0.3) * len(found)))
    for part, (row, saved) in zip(
        figure.subfigures(len(found), squeeze=False).flat, found, strict=True
    ):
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


def classes(study: Study) -> Table:
    """Each class's accuracy and confidence gap, with a pair of columns for each row."""
    pooled = {row.label(): _pooled(row, study.split) for row in _finished(study)}
    first = next(iter(pooled.values()))
    seeds = len(_finished(study)[0].finished)

    def cells(predictions: Predictions, name: str) -> list[str]:
        own = np.flatnonzero(np.array(predictions.class_names) == name)
        if not (rows := np.isin(predictions.labels, own)).any():
            return ["n/a"] * 2
        right, gaps = predictions.right[rows], predictions.gaps[rows]
        return [f"{100 * right.mean():.1f}", f"{100 * gaps.mean():+.1f}"]

    lines = [
        [
            first.class_names[label],
            f"{np.count_nonzero(first.labels == label) // seeds:,}",
            *(cell for each in pooled.values() for cell in cells(each, first.class_names[label])),
        ]
        for label in _hardest(first, MOST_CLASSES_LISTED)
    ]
    header = ["Class", "n", *(f"{row}: {x}" for row in pooled for x in ("accuracy %", "gap %"))]
    note = (
        "By true class, over all seeds; n is the class's number of examples. Gap is confidence "
        f"minus accuracy. Of over {MOST_CLASSES_LISTED} classes, the least accurate are listed."
    )
    return Table("classes", "Each class", header, lines, note)


def _finished(study: Study) -> list[Row]:
    return [row for row in study.rows if row.finished]


def _pooled(row: Row, split: str) -> Predictions:
    seeds = [run.predictions(split).top_labels() for run in row.finished]
    return Predictions.joined([x for x in seeds if x.class_names == seeds[0].class_names])


def _hardest(predictions: Predictions, most: int) -> np.ndarray:
    """The `most` classes with the lowest accuracy, of those that have examples, in their order."""
    present, codes = np.unique(predictions.labels, return_inverse=True)
    accuracy = np.bincount(codes, predictions.right) / np.bincount(codes)
    return np.sort(present[accuracy.argsort(kind="stable")[:most]])


def _saved_mistakes(row: Row) -> dict[str, np.ndarray]:
    run = row.finished[0]
    try:
        saved = run.folder.predictions("mistakes", "files")
        if "thumbnails" not in saved:  # Format 1 kept them in the folder.
            files = ImageFiles(Path(os.fsdecode(saved["root"].item())), saved["files"])
            framing = images.Framing(_THUMBNAIL, pixel_range=tuple(run.data["pixel_range"]))
            saved["thumbnails"] = images.to_array(files, framing)
    except InputError:  # Only a run on image files has them, and only beside those files.
        return {}
    return saved if len(saved["files"]) else {}
