"""Reads a CSV or TSV file as people save it, keeping each row's line number for messages.

Reads Parquet, JSON and JSON Lines into the frame that a table's columns would give.
"""

import contextlib
import csv
import functools
import itertools
import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from camix.csv_text import is_number
from camix.data import arrays
from camix.errors import InputError
from camix.tools.files.columns import SEPARATORS, canonical, role_of

_LINES_SEARCHED = 100
_LONGEST_LINE = 2**22
_read_csv = functools.partial(pd.read_csv, skip_blank_lines=False, skipinitialspace=True)


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], is_text: Callable[[str], bool]
) -> pd.DataFrame | None:
    """The rows below the first row that `is_header`, indexed by line number; None if none is.

    If that row is numbers, other than pandas' 0, 1, 2, ..., it is the first of a table without a
    header, whose columns are then called `column 1` and so on. Columns whose name `is_text` are
    categories. Blank rows, and columns without a name, are left out.
    """
    with _at_rows(path, is_header) as (file, start, separator, header, has_commas):
        if not header:
            return None
        table = _read_csv(
            file,
            sep=separator,
            decimal="," if has_commas else ".",
            names=list(range(len(header) + 1)),  # One more, to notice rows that are longer.
            dtype={i: "category" for i, name in enumerate(header) if is_text(name)},
            keep_default_na=False,
            na_values=[""],
        )
    is_too_wide = not isinstance(table.index, pd.RangeIndex)
    table.index = pd.RangeIndex(start + 1, start + 1 + len(table))
    surplus = table.pop(len(header)).notna()
    if is_too_wide or surplus.any():
        raise InputError(
            f"Line {surplus.idxmax()} of {path} has more fields than its header. Name every "
            "column, and with decimal commas separate the fields by semicolons."
        )
    table.columns = pd.Index(header)
    table = table.loc[:, [bool(name) for name in header]].dropna(how="all")
    if table.empty:
        raise InputError(f"{path} has no rows below its header.")
    if table.columns.has_duplicates:
        raise InputError(
            f"{path} has two columns called {table.columns[table.columns.duplicated()][0]!r}."
        )
    return table


def read_text(
    path: Path,
    is_header: Callable[[list[str]], bool],
    lines: Sequence[int],
    skipped: Container[str],
) -> list[tuple[str, np.ndarray]]:
    """The cells on these `lines` as they are written, in each column that is not `skipped`."""
    with _at_rows(path, is_header) as (file, start, separator, header, _):
        if not (wanted := [i for i, name in enumerate(header) if name not in skipped]):
            return []
        options: dict[str, Any] = {"index_col": False, "dtype": object, "na_filter": False}
        table = _read_csv(
            file, sep=separator, names=[*range(len(header))], usecols=wanted, **options
        )
    rows = np.asarray(lines) - start - 1
    columns = ((header[i], table[i].to_numpy(object)[rows]) for i in wanted)
    return [(name, cells) for name, cells in columns if name or any(cells)]


@contextlib.contextmanager
def _at_rows(
    path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[tuple[TextIO, int, str, list[str], bool]]:
    """The file at its first row; what `_find_header` finds; and whether it has decimal commas."""
    arrays.check_bytes(str(path), path.stat().st_size, arrays.TABLE_BYTES, "Save it as .npz.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [file.readline(_LONGEST_LINE) for _ in range(_LINES_SEARCHED)]
            start, separator, header = _find_header(lines, is_header) or (0, "", [])
            has_commas = separator != "," and re.search(r"\d,\d", "".join(lines[start:]))
            file.seek(0)
            file.read(sum(map(len, lines[:start])))
            yield file, start, separator, header, bool(has_commas)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .npz.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def _find_header(
    lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]] | None:
    """The number of lines before the rows, the separator, and the columns' names."""
    # A title's words are separated by spaces too, so those are tried last.
    for separators in (SEPARATORS[:-1], SEPARATORS[-1:]):
        above: dict[str, list[list[str]]] = {separator: [] for separator in separators}
        for start, separator in itertools.product(range(len(lines)), separators):
            # `numpy.savetxt` begins its header with "# ".
            rest = [re.sub(r"^# (?=\w)", "", lines[start]), *lines[start + 1 :]]
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
            names = [" ".join(field.split()) for field in next(reader, [])]
            is_data = any(_is_data_below(names, earlier) for earlier in above[separator])
            above[separator].append(names)
            is_torn = separator == " " and any(name.endswith((",", ";")) for name in names)
            if is_header(names) and not (is_data or is_torn):
                named = [name for name in names if name]
                if all(map(is_number, named)) and named != [*map(str, range(max(len(named), 2)))]:
                    return start, separator, [f"column {i + 1}" for i in range(len(names))]
                return start + reader.line_num, separator, names
    return None


def _is_data_below(cells: list[str], earlier: list[str]) -> bool:
    """Whether `earlier` could be the header above these `cells`, of which one may be "True"."""
    if sum(map(bool, earlier)) < sum(map(bool, cells)):
        return False
    is_numbered = [x for x in cells if is_number(x)][:2] == ["0", "1"]  # As pandas names columns.
    return sum(map(is_number, earlier)) < sum(map(is_number, cells)) and not (
        is_numbered and not any(map(role_of, earlier))
    )


def numbers(column: pd.Series, path: Path) -> np.ndarray:
    """A column as floats `[N]`. Decimal commas and percent signs are understood."""
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        text = (
            column.astype(str).str.strip().str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        )
        scale = np.where(text.str.endswith("%"), 100, 1)
        values = pd.to_numeric(text.str.rstrip("% \N{NO-BREAK SPACE}"), errors="coerce") / scale
    if values.isna().any():
        line = values.isna().idxmax()
        found = "empty" if pd.isna(column[line]) else repr(column[line])
        raise InputError(f"Line {line} of {path}: {column.name} must be a number; it is {found}.")
    return values.to_numpy(np.float64)


def names(column: pd.Series, path: Path) -> tuple[np.ndarray, list[str]]:
    """A column as codes `[N]` into its distinct values, in their `canonical` spelling."""
    if column.isna().any():
        raise InputError(f"Line {column.isna().idxmax()} of {path}: {column.name} is empty.")
    codes, values = pd.factorize(column)
    distinct, merged = np.unique([canonical(str(value)) for value in values], return_inverse=True)
    return merged[codes], distinct.tolist()


_PARQUET, _JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")


def holds_records(path: Path) -> bool:
    """Whether the file is one of these kinds, by its name."""
    return path.suffix.lower() in (*_PARQUET, *_JSON_LINES)


def read(path: Path) -> pd.DataFrame:
    """The rows, counted from 1. A list in a cell becomes text, and an object several columns."""
    try:
        frame = _read_parquet(path) if path.suffix.lower() in _PARQUET else _read_json_lines(path)
    except InputError:
        raise
    except (ValueError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    frame = frame.reset_index(drop=frame.index.names == [None]).rename(columns=str)
    for name, first in frame.iloc[0].items():
        if isinstance(first, dict):
            frame = frame.join(pd.json_normalize(list(frame.pop(name))).add_prefix(f"{name}."))
        elif isinstance(first, list | np.ndarray):
            frame[name] = frame[name].map(lambda cell: json.dumps(np.asarray(cell).tolist()))
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def as_text(path: Path, skipped: list[str]) -> list[tuple[str, np.ndarray]]:
    """Each column that is not `skipped`, as text."""
    frame = read(path).drop(columns=skipped, errors="ignore").convert_dtypes().astype(object)
    return [(name, x.where(x.notna(), "").to_numpy().astype(str)) for name, x in frame.items()]


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    about = pyarrow.parquet.read_metadata(path)
    parts = (about.row_group(i) for i in range(about.num_row_groups))
    values = sum(x.column(i).num_values for x in parts for i in range(x.num_columns))
    arrays.check_bytes(str(path), 8 * values, arrays.TABLE_BYTES, "Save it as .npz.")
    return pd.read_parquet(path)


def _read_json_lines(path: Path) -> pd.DataFrame:
    arrays.check_bytes(str(path), path.stat().st_size, arrays.TABLE_BYTES, "Save it as .npz.")
    as_written = {"dtype": False, "convert_dates": False, "precise_float": True}
    lines = path.suffix.lower() != ".json"
    return pd.read_json(path, lines=lines, encoding="utf-8-sig", **as_written)
