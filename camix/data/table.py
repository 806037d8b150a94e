"""Reads a CSV or TSV file as people save it, keeping each row's line number for messages."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data import limits
from camix.errors import InputError

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100
_LONGEST_LINE = 2**22


def plain(header: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", header.strip().casefold())


def read_table(path: Path, anchors: Collection[str], text_columns: Collection[str]) -> pd.DataFrame:
    """The rows below the first line that names one of `anchors`, indexed by line number.

    Blank rows, empty columns and columns without a name are left out.
    """
    limits.check_bytes(str(path), path.stat().st_size, limits.TABLE_BYTES, "Save it as .npz.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [file.readline(_LONGEST_LINE) for _ in range(_LINES_SEARCHED)]
        start, separator, header = _find_header(path, lines, anchors)
        has_commas = separator != "," and re.search(r"\d,\d", "".join(lines[start + 1 :]))
        columns = range(
            len(header) + 1
        )  # One more, to notice rows that are longer than the header.
        table = pd.read_csv(
            path,
            sep=separator,
            decimal="," if has_commas else ".",
            encoding="utf-8-sig",
            skiprows=start + 1,
            names=list(columns),
            dtype={i: "category" for i, name in enumerate(header) if plain(name) in text_columns},
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .npz.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error
    is_too_wide = not isinstance(table.index, pd.RangeIndex)
    table.index = pd.RangeIndex(start + 2, start + 2 + len(table))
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


def _find_header(
    path: Path, lines: list[str], anchors: Collection[str]
) -> tuple[int, str, list[str]]:
    for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        names = [field.strip() for field in fields]
        if sum(map(bool, names)) > 1 and any(plain(name) in anchors for name in names):
            return number, separator, names
    raise InputError(
        f"{path} has no header that names the true labels ({', '.join(anchors)}), with columns "
        "separated by commas, semicolons or tabs. For example: true_label,pred_label,confidence"
    )


def numbers(column: pd.Series, path: Path) -> np.ndarray:
    """A column as floats. Decimal commas and percent signs are understood."""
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
    """A text column as codes into its distinct values, among which 3.0 is spelt 3."""
    if column.isna().any():
        raise InputError(f"Line {column.isna().idxmax()} of {path}: {column.name} is empty.")
    return column.cat.codes.to_numpy(), [
        canonical(name) for name in column.cat.categories.astype(str)
    ]


def canonical(label: str) -> str:
    whole = re.fullmatch(r"([+-]?\d+)([.,]0*)?", label.strip())
    return str(int(whole[1])) if whole else unicodedata.normalize("NFC", label.strip())
