"""Reads another framework's predictions from a file. docs/scoring.md lists the forms."""

from pathlib import Path

import pandas as pd

from camix.data.cells import read_lines
from camix.data.roles import plain, role_of
from camix.errors import InputError
from camix.metrics import Predictions
from camix.scoring import archives, columns, table
from camix.scoring.reading import Labels, Reading
from camix.scoring.truth import find_truth

_UNREAD = (".xlsx", ".xls", ".pkl", ".pt", ".pth", ".parquet", ".json", ".gz", ".mat", ".rds")


def read_predictions(
    path: Path, logits: bool = False, labels: Path | None = None, label_column: str = ""
) -> tuple[Predictions, str]:
    """The predictions in an `.npz`, an `.npy` or a table, and a line on how they were read.

    `logits` says what unmarked scores are. The true labels are in the file `labels`, if that is
    given, and `label_column` names their column or array.
    """
    reading = Reading(path, logits, "" if labels else label_column)
    given = _read_labels(Reading(labels, label_column=label_column)) if labels else None
    reading.notes += [f"{labels} as the true labels"] * bool(labels)
    if _is_arrays(path):
        return archives.read_predictions(reading, given), str(reading)
    frame = _read_table(reading, needs_truth=not given)
    reading.check_length(len(frame), given)
    return columns.interpret(reading, frame, given), str(reading)


def _is_arrays(path: Path) -> bool:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _UNREAD:
        raise InputError(f"Cannot read {path.suffix} files. Save {path} as .npz, CSV or TSV.")
    return path.suffix.lower() in (".npy", ".npz")


def _read_table(reading: Reading, needs_truth: bool) -> pd.DataFrame:
    """Below the row that names the truth; failing that, from the first row that is not a title."""

    def has_several(names: list[str]) -> bool:
        return sum(map(bool, names)) > 1

    def names_truth(names: list[str]) -> bool:
        if reading.label_column:
            return has_several(names) and plain(reading.label_column) in map(plain, names)
        return has_several(names) and any(role_of(name) in ("truth", "label") for name in names)

    headers = [names_truth, has_several] if needs_truth else [has_several, any]
    for is_header in headers[reading.label_column.isdigit() :]:  # A number is a column's place.
        if (frame := table.read_table(reading.path, is_header, reading.is_text)) is not None:
            reading.lines = frame.index
            return frame
    raise InputError(
        f"{reading.path} has no header with columns separated by commas, semicolons or tabs. "
        "For example: true_label,pred_label,confidence"
    )


def _read_labels(reading: Reading) -> Labels:
    """From a file that holds the labels alone, one to a line, or among other columns or arrays."""
    if _is_arrays(reading.path):
        return archives.read_labels(reading)
    lines = read_lines(reading.path)
    cells = [cell for line in lines if (cell := line.strip(',;\t "\r\n'))]
    is_header = (role_of(x) in ("truth", "label") or x == reading.label_column for x in cells[:100])
    starts = [i + 1 for i, found in enumerate(is_header) if found and cells.count(cells[i]) == 1]
    cells = cells[max(starts, default=0) :]
    if any(separator in cell for cell in cells[:100] for separator in ",;\t|"):
        return find_truth(reading, _read_table(reading, needs_truth=True))[1]
    return reading.labels(pd.Series(cells, name="label", dtype=object))
