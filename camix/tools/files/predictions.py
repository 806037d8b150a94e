"""Reads another framework's predictions from a file. docs/scoring.md lists the forms."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.calibration.calibration import Calibration
from camix.tools.files import archives, extras, score_columns, tables
from camix.tools.files.columns import NOT_NAMED, Columns, read_lines, respelt, role_of
from camix.tools.files.reading import (
    Labels,
    Reading,
    check_same_order,
    find_truth,
    has_fractions,
    ids_in,
    other_orders,
)

_UNREAD = (".xlsx", ".xls", ".pkl", ".pt", ".pth", ".gz", ".mat", ".rds")


def read_predictions(
    path: Path, logits: bool = False, labels: Path | None = None, named: Columns = NOT_NAMED
) -> tuple[Predictions, Reading]:
    """The predictions in an `.npz`, an `.npy` or a table, and how they were read.

    `logits` says what unmarked scores are. The true labels are in the file `labels`, if that is
    given. `named` has the columns or arrays that the user has named, in either file.
    """
    reading = Reading(path, logits, named._replace(label="") if labels else named)
    given = None
    if labels:
        reading.notes.append(f"{labels} as the true labels")
        given = _read_labels(
            Reading(labels, False, named, None, reading.notes, extras=reading.extras)
        )
    if is_arrays(path):
        predictions = archives.read_predictions(reading, given)
        ids = archives.ids(reading, len(predictions)) if labels else {}
    else:
        frame = _read_table(reading, needs_truth=not given)
        reading.check_length(len(frame), given)
        ids = ids_in(frame) if labels else {}
        predictions = score_columns.interpret(reading, frame, given)
    attached = extras.attached(reading, predictions)
    if labels:
        ours = {name: x for name, x in ids.items() if name not in reading.scores}
        check_same_order(ours, theirs := reading.extras.get("ids", {}), path, labels)
        others = other_orders(ours, theirs, predictions, labels)
        reading.rivals = {how: x[extras.kept(reading)] for how, x in others.items()}
    return attached, reading


def read_unlabelled(
    path: Path,
    calibration: Calibration,
    logits: bool = False,
    named: Columns = NOT_NAMED,
    only_warns: bool = False,
) -> tuple[Predictions, Reading]:
    """As `read_predictions`, for a file whose labels, if it has any, are not read.

    The `calibration` settles what the labels otherwise would: which classes there are, and whether
    a single score is a class's probability or the confidence in a prediction.
    """
    reading = Reading(path, logits, named, calibration=calibration, only_warns=only_warns)
    if is_arrays(path):
        return extras.attached(reading, archives.read_predictions(reading, None)), reading
    frame = _read_table(reading, needs_truth=True, may_lack_it=True)
    truths = [x for x in reading.ignored_truths(list(frame)) if not has_fractions(frame[x])]
    if "prediction" not in map(role_of, frame) and any(
        reading.is_top_score(x) for _, x in frame.items()
    ):
        truths = [x for x in truths if role_of(x) == "truth" or x == reading.label_column]
    predictions = score_columns.interpret(
        reading, frame.drop(columns=truths), reading.stand_ins(len(frame))
    )
    return extras.attached(reading, predictions), reading


def named_as(expected: Sequence[str], predictions: Predictions, reading: Reading) -> Predictions:
    """With its classes spelt as `expected`. Columns without names are taken in that order."""
    names = respelt(predictions.class_names, expected)
    if not reading.names_classes and len(names) == len(expected) and names != tuple(expected):
        reading.notes.append("its columns as the calibration's classes, in order")
        names = tuple(expected)
    return dataclasses.replace(predictions, class_names=names)


def other_columns(reading: Reading) -> list[tuple[str, np.ndarray]]:
    """What a file that has been read holds beside its scores. A table's cells come as text."""
    if tables.holds_records(reading.path):
        return tables.as_text(reading.path, reading.scores)
    if reading.is_header is None or reading.lines is None:
        return [*archives.other_arrays(reading).items()]
    return tables.read_text(reading.path, reading.is_header, reading.lines, {*reading.scores})


def is_arrays(path: Path) -> bool:
    """Whether a file is an `.npy` or an `.npz`. One that cannot be read at all is refused."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _UNREAD:
        raise InputError(
            f"Cannot read {path.suffix} files. Save {path} as .npz, CSV, TSV, Parquet or .jsonl."
        )
    return path.suffix.lower() in (".npy", ".npz")


def _read_table(reading: Reading, needs_truth: bool, may_lack_it: bool = False) -> pd.DataFrame:
    """Below the row that names the truth; failing that, from the first row that is not a title."""
    if tables.holds_records(reading.path):
        frame = tables.read(reading.path)
        reading.lines = frame.index
        return frame

    def has_several(names: list[str]) -> bool:
        return sum(map(bool, names)) > 1

    def names_truth(names: list[str]) -> bool:
        if reading.label_column:
            return has_several(names) and plain(reading.label_column) in map(plain, names)
        return has_several(names) and any(role_of(name) in ("truth", "label") for name in names)

    headers: list[Any] = [names_truth, has_several] if needs_truth else [has_several, any]
    headers += [any] if may_lack_it else []
    for is_header in headers[reading.label_column.isdigit() :]:  # A number is a column's place.
        if (frame := tables.read_table(reading.path, is_header, reading.is_text)) is not None:
            reading.lines, reading.is_header = frame.index, is_header
            return frame
    raise InputError(
        f"{reading.path} has no header with columns separated by commas, semicolons or tabs. "
        "For example: true_label,pred_label,confidence"
    )


def _read_labels(reading: Reading) -> Labels:
    """From a file that holds the labels alone, one to a line, or among other columns or arrays."""
    if is_arrays(reading.path):
        labels = archives.read_labels(reading)
        reading.extras["ids"] = archives.ids(reading, len(labels.codes))
        return labels
    if tables.holds_records(reading.path):
        return _labels_among_columns(reading)
    lines = read_lines(reading.path)
    cells = [cell for line in lines if (cell := line.strip(',;\t "\r\n'))]
    is_header = (role_of(x) in ("truth", "label") or x == reading.label_column for x in cells[:100])
    starts = [i + 1 for i, found in enumerate(is_header) if found and cells.count(cells[i]) == 1]
    cells = cells[max(starts, default=0) :]
    if any(separator in cell for cell in cells[:100] for separator in ",;\t|"):
        return _labels_among_columns(reading)
    return reading.labels(pd.Series(cells, name="label", dtype=object))


def _labels_among_columns(reading: Reading) -> Labels:
    frame = _read_table(reading, needs_truth=True)
    name, labels = find_truth(reading, frame)
    reading.extras["ids"] = ids_in(frame.drop(columns=name))
    extras.take(reading, frame.drop(columns=name), labels)
    return labels
