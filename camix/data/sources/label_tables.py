"""Tables that give each image file its class, such as `labels.csv` beside `images/`."""

import collections
import csv
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from camix.data.cells import SEPARATORS, canonical, read_lines
from camix.data.image_files import is_image, is_visible
from camix.data.roles import plain, role_of
from camix.errors import InputError, unknown

_ROWS_SEARCHED = 100


class Row(NamedTuple):
    """What a table says of one image. `split` is empty unless it has such a column."""

    label: str
    split: str


class UnclearTable(InputError):
    """A table with several columns that could be the class."""


class NoClasses(InputError):
    """A table that lists images and nothing that could be their class, as a test set's may."""


def tables_in(folder: Path, *suffixes: str) -> list[Path]:
    """The files in `folder` that could be such tables. A sample submission's labels are made up."""
    suffixes = suffixes or (".csv", ".tsv", ".txt")
    paths = (path for path in folder.iterdir() if path.name.lower().endswith(suffixes))
    return sorted(p for p in paths if is_visible(p.name) and "submission" not in p.name.lower())


def read(path: Path, images: Sequence[str], label_column: str) -> dict[str, Row]:
    """The rows of those `images` that the table names; none if it is about something else.

    An image may be named by the end of its path, with or without its suffix.
    """
    lines = read_lines(path)
    index = _index(images)
    separator, column, start = _find_names(lines[:_ROWS_SEARCHED], index)
    if not separator:
        return {}
    rows = _split(lines, separator)
    header = next((row for _, row in reversed(rows[:start]) if len(row) > max(column, 1)), [])
    rows = [(line, row) for line, row in rows[start:] if any(row[column : column + 1])]
    label, split = _find_columns(path, header, [row for _, row in rows], column, label_column)

    found: dict[str, Row] = {}
    spellings: dict[str, str] = {}
    for line, row in rows:
        matches, row = _look_up(row[column], index), [*row, *[""] * len(header), ""]
        if len(matches) != 1:
            fault = f"could be {matches[0]} or {matches[1]}" if matches else "is no image there"
            raise InputError(
                f"Line {line} of {path}: {row[column]} {fault}. Mend or drop the line."
            )
        said = Row(canonical(row[label]), "" if split is None else row[split])
        if not said.label or found.setdefault(matches[0], said) != said:
            raise InputError(f"Line {line} of {path}: {row[column]} needs exactly one class.")
        alike = unicodedata.normalize("NFKC", said.label).casefold().rstrip(".\0")
        if (first := spellings.setdefault(alike, said.label)) != said.label:
            raise InputError(f"Line {line} of {path} has {said.label!r} for {first!r}. Use one.")
    return found


def _index(images: Sequence[str]) -> dict[str, list[str]]:
    index = collections.defaultdict(list)
    for image in images:
        path = PurePosixPath(unicodedata.normalize("NFC", image))
        for start in range(len(path.parts)):
            ending = PurePosixPath(*path.parts[start:])
            for key in {str(ending), str(ending.with_suffix(""))}:
                index[key].append(image)
    return index


def _look_up(name: str, index: dict[str, list[str]]) -> list[str]:
    """The images whose paths end as `name` does, in as much of it as any do."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((index[ending] for ending in endings if ending in index), [])


def _split(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [(line, row) for line, row in rows if sum(map(bool, row)) > 1 or any(map(is_image, row))]


def _find_names(lines: list[str], index: dict[str, list[str]]) -> tuple[str, int, int]:
    """The separator, column and first row with which most rows name different images."""
    best, found = (False, 0), ("", 0, 0)
    for separator in SEPARATORS:
        rows = [row for _, row in _split(lines, separator)]
        for column in range(max(map(len, rows), default=0)):
            cells = {i: row[column] for i, row in enumerate(rows) if len(row) > max(column, 1)}
            named = {i: cell for i, cell in cells.items() if _look_up(cell, index)}
            score = any(map(is_image, named.values())), len(set(named.values()))
            if score > best and 2 * score[1] >= len(cells):
                best, found = score, (separator, column, min(named))
                # Rows that name missing files must not pass for a header.
                found = (*found[:2], min([found[2], *(i for i in cells if is_image(cells[i]))]))
    return found


def _find_columns(
    path: Path, header: list[str], rows: list[list[str]], names: int, wanted: str
) -> tuple[int, int | None]:
    """The columns of the class and of the split."""
    if not header:  # As Tiny ImageNet has it: the name, the class, and then a box's numbers.
        if names == 0 and all(cell.isdigit() for cell in rows[0][2:]):
            return 1, None
        raise InputError(f"{path} needs a header line that names its column of classes: label.")
    roles = {i: role_of(name) for i, name in enumerate(header) if name and i != names}
    split = next((i for i in roles if roles[i] == "split"), None)
    if wanted:
        if not (named := [i for i in roles if plain(header[i]) == plain(wanted)]):
            raise unknown(f"column of {path}:", wanted, [header[i] for i in roles])
        return named[0], split
    others = [i for i in roles if roles[i] not in ("split", "bookkeeping")]
    likely = [i for i in others if roles[i] in ("truth", "label", "class")] or others
    if not likely:
        raise NoClasses(f"{path} has no column of classes. Add one called label.")
    groups = {len({tuple(row[i : i + 1]) for row in rows}) for i in likely}
    together = len({tuple(tuple(row[i : i + 1]) for i in likely) for row in rows})
    if groups != {together}:  # Columns that agree, as a class's number and its name do, are one.
        raise UnclearTable(
            f"{path} could give the class in {' or '.join(header[i] for i in likely)}. "
            "Say which with --config.data.label_column=NAME."
        )
    return min(likely, key=lambda i: rows[0][i].isdigit()), split
