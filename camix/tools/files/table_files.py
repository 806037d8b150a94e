"""The one reader of users' tables: text, Parquet, JSON, and the arrays of an `.npz` or `.npy`.

Whatever its form, a file becomes a `TableFile` of named columns. Nothing is unpickled.
"""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import itertools
import json
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

import numpy as np
from etils import epy

from camix.data import source
from camix.errors import InputError
from camix.report.formats import is_number
from camix.tools.files.columns import Columns, canonical, could_be_extra, is_called, role_of

with epy.lazy_imports():  # It is slow to import and starts a thread, and most images have no table.
    import pandas as pd

SEPARATORS = ",;\t| "
LINES_SEARCHED = 100  # For the header.
_LONGEST_LINE = 2**22
_ARRAYS, _PARQUET, _JSON = (".npy", ".npz"), (".parquet", ".pq"), (".json", ".jsonl", ".ndjson")
_UNREAD = (".xlsx", ".xls", ".pkl", ".pt", ".pth", ".gz", ".mat", ".rds")


class Labels(NamedTuple):
    """A column of classes, as `codes [N]` into its distinct `names`."""

    codes: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, column: Any) -> Labels:
        """With the names in their `canonical` spelling. An empty cell's is ""."""
        codes, values = pd.factorize(column)
        spelt = [canonical(str(value)) for value in values]
        names, merged = np.unique([*spelt, ""] if -1 in codes else spelt, return_inverse=True)
        return cls(merged[codes], names.tolist())

    @property
    def text(self) -> np.ndarray:
        """Each row's name, `[N]`."""
        return np.array(self.names)[self.codes]

    def count_pairs(self, codes: np.ndarray) -> int:
        """How many different pairs these classes make with another column's `codes [N]`."""
        return len(pd.unique(codes * len(self.names) + self.codes))

    def divides_rows_as(self, other: Labels) -> bool:
        """Whether the two are the same classes, whatever they are called."""
        return self.count_pairs(other.codes) == len(self.names) == len(other.names)

    def means_the_same_as(self, other: Labels) -> bool:
        """Whether the two are equal, or one numbers the classes that the other names."""
        if set(self.names) & set(other.names):
            return self.names == other.names and np.array_equal(self.codes, other.codes)
        # If no class comes twice, any two columns divide the rows alike.
        is_told = len(self.codes) > len(self.names) or any(map(is_number, self.names + other.names))
        return is_told and self.divides_rows_as(other)


class TextFormat(NamedTuple):
    """Where a text table's rows start, and how they are written."""

    start: int  # The number of lines above them.
    separator: str
    header: list[str]  # A column whose name is empty is left out.
    has_decimal_commas: bool = False
    errors: str = "strict"  # What `open` does with bytes that are not UTF-8.


@dataclasses.dataclass
class TableFile:
    """A file that is being read. Columns are taken out of it as they are understood.

    Attributes:
        named: the columns that the user has named.
        columns: each has a value for each row.
        others: the names of an archive's arrays that are no columns, for `read_array`.
        lines: the number of each row's line, unless the file holds arrays.
        text_format: of a text file.
        notes: what was understood; they become a line to show.
    """

    path: Path
    named: Columns
    columns: dict[str, pd.Series] = dataclasses.field(default_factory=dict)
    others: list[str] = dataclasses.field(default_factory=list)
    lines: pd.Index | None = None
    text_format: TextFormat | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return f"Read {self.path}: {'; '.join(self.notes)}."

    @property
    def names(self) -> list[str]:
        """Of all its columns and other arrays."""
        return [*self.columns, *self.others]

    def fault(self, rows: Any, message: str) -> InputError:
        """The error for the first of `rows [N]` that is true."""
        row = int(np.argmax(rows))
        if self.lines is None:
            return InputError(f"Row {row} of {self.path} (counting from 0){message}")
        return InputError(f"Line {self.lines[row]} of {self.path}{message}")

    def keep_rows(self, rows: np.ndarray) -> None:
        """Leaves out all but the `rows [N]` that are true."""
        self.columns = {name: column[rows] for name, column in self.columns.items()}
        self.lines = None if self.lines is None else self.lines[rows]

    def as_numbers(self, column: pd.Series) -> np.ndarray:
        """A column as floats `[N]`. Decimal commas and percent signs are understood."""
        values = column
        if not pd.api.types.is_numeric_dtype(column):
            text = column.astype(str).str.strip().str.replace(",", ".")
            text = text.str.replace("\N{MINUS SIGN}", "-")
            scale = np.where(text.str.endswith("%"), 100, 1)
            values = pd.to_numeric(text.str.rstrip("% \N{NO-BREAK SPACE}"), "coerce") / scale
        if (missing := values.isna()).any():
            cell = column[missing].iloc[0]
            found = "empty" if pd.isna(cell) else repr(cell)
            raise self.fault(missing, f": {column.name} must be a number; it is {found}.")
        return values.to_numpy(np.float64)

    def as_labels(self, column: pd.Series) -> Labels:
        """A column of classes, none of them empty."""
        if (missing := column.isna()).any():
            raise self.fault(missing, f": {column.name} is empty.")
        return Labels.of(column)


def is_text(path: Path) -> bool:
    """Whether a table is text, by its name. One that cannot be read at all is refused."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _UNREAD:
        raise InputError(
            f"Cannot read {path.suffix} files. Save {path} as .npz, CSV, TSV, Parquet or .jsonl."
        )
    return path.suffix.lower() not in (*_ARRAYS, *_PARQUET, *_JSON)


def holds_arrays(path: Path) -> bool:
    """Whether a file is an `.npy` or an `.npz`, by its name."""
    return path.suffix.lower() in _ARRAYS


def read_table(path: Path, named: Columns, as_text: bool = False) -> TableFile:
    """A file of any form. With `as_text`, none of a text file's cells is read as a number."""
    if is_text(path):
        return read_text(path, named, _find_text_format(path, named), as_text)
    if holds_arrays(path):
        return _read_archive(path, named)
    frame = _read_records(path)
    return TableFile(path, named, dict(frame.items()), lines=frame.index)


def read_as_written(table: TableFile, skipped: Container[str]) -> list[tuple[str, np.ndarray]]:
    """The file once more, less the `skipped` columns, to copy it. A table's cells come as text."""
    path, found = table.path, []
    if holds_arrays(path):
        for name in (name for name in list_arrays(path) if name not in skipped):
            try:
                found.append((name, read_array(path, name)))
            except InputError as error:
                warnings.warn(f"{error} It is left out.", stacklevel=1)
        return found
    if (form := table.text_format) is None:
        frame = _read_records(path)
        frame = frame[[x for x in frame if x not in skipped]].convert_dtypes().astype(object)
        return [(name, x.where(x.notna(), "").to_numpy().astype(str)) for name, x in frame.items()]
    if wanted := [i for i, name in enumerate(form.header) if name not in skipped]:
        options = {"usecols": wanted, "index_col": False, "dtype": object, "na_filter": False}
        frame = _read_csv(path, form, len(form.header), **options)
        rows = np.asarray(table.lines) - form.start - 1
        found = [(form.header[i], frame[i].to_numpy(object)[rows]) for i in wanted]
    return [(name, cells) for name, cells in found if name or any(cells)]


def read_text(path: Path, named: Columns, form: TextFormat, as_text: bool) -> TableFile:
    """The rows of a text file in this `form`, less the blank ones."""
    header, roles = form.header, ("truth", "label", "prediction", "class", "origin")
    classes = [i for i, x in enumerate(header) if role_of(x) in roles or is_called(x, named.label)]
    frame = _read_csv(
        path,
        form,
        len(header) + 1,  # One more, to notice rows that are longer.
        decimal="," if form.has_decimal_commas else ".",
        dtype=object if as_text else dict.fromkeys(classes, "category"),
        keep_default_na=False,
        na_values=[""],
    )
    is_too_wide = not isinstance(frame.index, pd.RangeIndex)
    frame.index = pd.RangeIndex(form.start + 1, form.start + 1 + len(frame))
    surplus = frame.pop(len(header)).notna()
    if is_too_wide or surplus.any():
        raise InputError(
            f"Line {surplus.idxmax()} of {path} has more fields than its header. Name every "
            "column, and with decimal commas separate the fields by semicolons."
        )
    frame = frame.loc[:, [bool(name) for name in header]].dropna(how="all")
    if frame.empty:
        raise InputError(f"{path} has no rows below its header.")
    table = TableFile(path, named, lines=frame.index, text_format=form)
    for index in frame:
        if (name := header[index]) in table.columns:
            raise InputError(f"{path} has two columns called {name!r}.")
        table.columns[name] = frame[index].rename(name)
    return table


def _read_csv(path: Path, form: TextFormat, width: int, **options: Any) -> pd.DataFrame:
    """A row for each line from the form's start, with columns numbered from 0."""
    with open_text(path, form.errors) as file:
        for _ in range(form.start):
            file.readline()
        options |= {"sep": form.separator, "names": range(width), "encoding_errors": form.errors}
        return pd.read_csv(file, skip_blank_lines=False, skipinitialspace=True, **options)


@contextlib.contextmanager
def open_text(path: Path, errors: str) -> Iterator[TextIO]:
    """A UTF-8 file within the size limit. A fault in it, found now or in parsing, is named."""
    _check_size(path, path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as .npz.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def first_lines(file: TextIO) -> list[str]:
    """Those among which a header is looked for."""
    return [file.readline(_LONGEST_LINE) for _ in range(LINES_SEARCHED)]


def _check_size(path: Path, size: int) -> None:
    source.check_bytes(str(path), size, source.TABLE_BYTES, "Save it as .npz, or move it away.")


def _find_text_format(path: Path, named: Columns) -> TextFormat:
    """The header is the row that names the labels; failing that, the first that is no title."""

    def has_several(names: list[str]) -> bool:
        return sum(map(bool, names)) > 1

    def names_labels(names: list[str]) -> bool:
        if not (has_several(names) or names[:1] == [""]):  # pandas leaves its index unnamed.
            return False
        if named.label:
            return any(is_called(name, named.label) for name in names)
        return any(role_of(name) in ("truth", "label", "class") for name in names)

    is_by_place = named.label.isdigit()  # As for a table without a header.
    with open_text(path, "strict") as file:
        lines = first_lines(file)
        for is_header in [has_several, any] if is_by_place else [names_labels, has_several, any]:
            if form := _find_header(lines, is_header):
                rows = "".join(lines[form.start :])
                has_commas = form.separator != "," and re.search(r"\d,\d", rows)
                return form._replace(has_decimal_commas=bool(has_commas))
    raise InputError(f"{path} has no header and no rows.")


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> TextFormat | None:
    """By the first row that `is_header`.

    If that row is numbers, other than pandas' 0, 1, 2, ..., it is the first of a table without a
    header, whose columns are then called `column 1` and so on.
    """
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
                    return TextFormat(start, separator, numbered_header(len(names)))
                return TextFormat(start + reader.line_num, separator, names)
    return None


def numbered_header(width: int) -> list[str]:
    """The names that the columns get in a table without a header."""
    return [f"column {index + 1}" for index in range(width)]


def _is_data_below(cells: list[str], earlier: list[str]) -> bool:
    """Whether `earlier` could be the header above these `cells`, of which one may be "True"."""
    if sum(map(bool, earlier)) < sum(map(bool, cells)):
        return False
    is_numbered = [x for x in cells if is_number(x)][:2] == ["0", "1"]  # As pandas names columns.
    return sum(map(is_number, earlier)) < sum(map(is_number, cells)) and not (
        is_numbered and not any(map(role_of, earlier))
    )


def _read_records(path: Path) -> pd.DataFrame:
    """Parquet or JSON, with rows counted from 1. A list becomes text, and an object columns."""
    try:
        if path.suffix.lower() in _PARQUET:
            import pyarrow.parquet

            about = pyarrow.parquet.read_metadata(path)
            parts = (about.row_group(i) for i in range(about.num_row_groups))
            values = sum(x.column(i).num_values for x in parts for i in range(x.num_columns))
            _check_size(path, 8 * values)
            frame = pd.read_parquet(path)
        else:
            _check_size(path, path.stat().st_size)
            as_written = {"dtype": False, "convert_dates": False, "precise_float": True}
            lines = path.suffix.lower() != ".json"
            frame = pd.read_json(path, lines=lines, encoding="utf-8-sig", **as_written)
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


def _read_archive(path: Path, named: Columns) -> TableFile:
    """Arrays of one value a row are its columns, whose lengths may differ. Others stay on disk."""
    table = TableFile(path, named)
    for name in list_arrays(path):
        try:
            with _open_array(path, name) as (_, shape, _):
                # Weights or groups of any shape are taken up, to be used or refused.
                is_column = shape[1:] in ((), (1,)) or could_be_extra(name, named)
            if is_column:
                table.columns[name] = as_column(read_array(path, name), name)
                continue
        except InputError:
            if role_of(name) not in (None, "bookkeeping") or could_be_extra(name, named):
                raise
        table.others.append(name)
    return table


def as_column(array: np.ndarray, name: str) -> pd.Series:
    """An array's values as a table's column. Booleans become 0 and 1."""
    values, kind = array.ravel(), array.dtype.kind
    if kind in "USO":
        text = np.strings.decode(values, "utf-8", "surrogateescape") if kind == "S" else values
        return pd.Series(text, name=name, dtype=object)
    if kind not in "biufmM":
        raise InputError(f"{name} must hold numbers or text; it is {array.dtype}.")
    native = int if kind == "b" else values.dtype.newbyteorder("=")
    return pd.Series(values.astype(native, copy=False), name=name)


def list_arrays(path: Path) -> list[str]:
    """The names of the arrays in an `.npz` file. An `.npy` has one."""
    if path.suffix.lower() == ".npy":
        return ["the array"]
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from error


def read_array(path: Path, name: str) -> np.ndarray:
    """One of `list_arrays`, once its header shows that it is within the limit."""
    with _open_array(path, name) as (file, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        source.check_bytes("it", size, source.ARRAY_BYTES, "Use a part of it")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _open_array(path: Path, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """An array's stream, shape and type. A fault in it, found now or in reading, is named."""
    npy, is_alone = np.lib.format, path.suffix.lower() == ".npy"
    try:
        with contextlib.ExitStack() as stack:
            if is_alone:
                file: IO[bytes] = stack.enter_context(path.open("rb"))
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                file = archive.open(name if name in archive.namelist() else f"{name}.npy")
            is_first_version = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = header(file)
            if dtype.hasobject:
                raise ValueError("it holds Python objects. Save numbers, or names with astype(str)")
            yield file, shape, dtype
    except (OSError, ValueError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {name} in {path}: {error}.") from error
