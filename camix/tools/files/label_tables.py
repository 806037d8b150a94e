"""Tables that give each image file its class, such as `labels.csv` beside `images/`."""

import collections
import csv
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from camix.data.image_files import is_image, is_visible
from camix.data.source import plain
from camix.errors import InputError, unknown
from camix.tools.files import columns as groups
from camix.tools.files.columns import (
    GROUP_FLAG,
    SEPARATORS,
    Columns,
    canonical,
    check_has_no_weights,
    may_group,
    read_lines,
    role_of,
    surely_groups,
)

_ROWS_SEARCHED = 100
_OF_A_MODEL = {"origin", "prediction"}
_SCORES = ("confidence", "probability", "logit")
Rows = list[tuple[int, list[str]]]  # Each with its line's number.


class Entry(NamedTuple):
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


def read(path: Path, images: Sequence[str], label_column: str) -> dict[str, Entry]:
    """The rows of those `images` that the table names; none if it is about something else.

    An image may be named by the end of its path, with or without its suffix.
    """
    index = _index(images)
    header, column, rows = _parse(path, index)
    if not rows or _holds_only_predictions(header, label_column):
        return {}
    label, split = _find_columns(path, header, [row for _, row in rows], column, label_column)

    found: dict[str, Entry] = {}
    spellings: dict[str, str] = {}
    for line, row in rows:
        matches, row = _look_up(row[column], index), [*row, *[""] * len(header), ""]
        if len(matches) != 1:
            fault = f"could be {matches[0]} or {matches[1]}" if matches else "is no image there"
            raise InputError(
                f"Line {line} of {path}: {row[column]} {fault}. Mend or drop the line."
            )
        said = Entry(canonical(row[label]), "" if split is None else row[split])
        if not said.label or found.setdefault(matches[0], said) != said:
            raise InputError(f"Line {line} of {path}: {row[column]} needs exactly one class.")
        alike = unicodedata.normalize("NFKC", said.label).casefold().rstrip(".\0")
        if (first := spellings.setdefault(alike, said.label)) != said.label:
            raise InputError(f"Line {line} of {path} has {said.label!r} for {first!r}. Use one.")
    return found


def read_groups(path: Path, classes: Mapping[str, str], asked: Columns) -> dict[str, str]:
    """The group of each image that the table gives one, of those whose `classes` are given.

    A column of weights is refused here, since training has no use for it.
    """
    index = _index([*classes])
    header, column, rows = _parse(path, index)
    if _holds_only_predictions(header, asked.label):
        return {}
    matches = ((_look_up(row[column], index), row) for _, row in rows)
    cells = {found[0]: [*row, *[""] * len(header)] for found, row in matches if len(found) == 1}
    columns = {name: [row[i] for row in cells.values()] for i, name in enumerate(header) if name}
    labels = [classes[image] for image in cells]
    varied = [k for k, x in columns.items() if len({*x}) > 1 and [*map(canonical, x)] != labels]
    check_has_no_weights(varied, str(path), asked.weight)
    if asked.group:
        name = next((name for name in columns if plain(name) == plain(asked.group)), "")
    else:
        others = {k: x for k, x in columns.items() if role_of(k) is None and k != header[column]}
        name = _find_groups(others, labels, path)
    return dict(zip(cells, map(canonical, columns[name]), strict=True)) if name else {}


def _holds_only_predictions(header: list[str], wanted: str) -> bool:
    """Whether a table is a model's output, with no column that could be the truth."""
    roles = {*map(role_of, header)}
    if wanted and plain(wanted) in map(plain, header):
        return False
    return bool(roles & _OF_A_MODEL) and not any(_could_be_truth(x, roles) for x in header)


def _could_be_truth(name: str, roles: set[str | None]) -> bool:
    """In a model's output, with columns of these `roles`. `predict` calls its own `class`."""
    is_class = role_of(name) == "class" and "origin" not in roles
    return role_of(name) in ("truth", "label") or (is_class and "prediction" in roles)


def _find_groups(columns: dict[str, list[str]], labels: list[str], path: Path) -> str:
    """By a column's name. One of another name that cuts the classes into small parts is refused."""
    distinct, pure = {}, {}
    for name, cells in columns.items():
        distinct[name] = len({*cells} - {""}) + cells.count("")
        pure[name] = len({*zip(cells, labels, strict=True)}) == len({*cells})
    # One that has a value for each class is the class, under another name.
    candidates = [k for k in columns if not (pure[k] and distinct[k] <= len({*labels}))]
    named = {name: distinct[name] for name in candidates if may_group(name)}
    if found := groups.choose_column(named, len(labels), str(path), GROUP_FLAG):
        return found
    for name in candidates:
        if pure[name] and groups.FEWEST_GROUPS <= distinct[name] <= len(labels) / 2:
            raise groups.unclear_column(name, distinct[name], str(path), GROUP_FLAG)
    return ""


def _parse(path: Path, index: dict[str, list[str]]) -> tuple[list[str], int, Rows]:
    """The header, the column of the images' names, and the rows with their line numbers."""
    lines = read_lines(path)
    separator, column, start = _find_names(lines[:_ROWS_SEARCHED], index)
    if not separator:
        return [], 0, []
    rows = _split(lines, separator)
    header = next((row for _, row in reversed(rows[:start]) if len(row) > max(column, 1)), [])
    return header, column, [(line, row) for line, row in rows[start:] if any(row[column:][:1])]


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


def _split(lines: list[str], separator: str) -> Rows:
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
    others = [i for i in roles if roles[i] not in ("split", "bookkeeping", "weight")]
    others = [i for i in others if not surely_groups(header[i])]
    others = [i for i in others if not may_group(header[i])] or others
    if (present := {*roles.values()}) & _OF_A_MODEL:
        others = [i for i in others if _could_be_truth(header[i], present)]
    likely = [i for i in others if roles[i] in ("truth", "label", "class")] or others
    if not likely:
        raise NoClasses(
            f"{path} has no column of classes. Add one called label, "
            "or name it with --config.data.label_column=NAME."
        )
    scores = [
        header[i] for i in roles if roles[i] in _SCORES and "." in "".join(rows[0][i : i + 1])
    ]
    if scores and not present & {"truth", "prediction"}:
        raise UnclearTable(
            f"{path} has {scores[0]} beside {header[likely[0]]}, so it seems to be a model's "
            "output. If it is, move it away. If those are the true classes, add "
            f"--config.data.label_column={header[likely[0]]}."
        )
    counts = {len({tuple(row[i : i + 1]) for row in rows}) for i in likely}
    together = len({tuple(tuple(row[i : i + 1]) for i in likely) for row in rows})
    if counts != {together}:  # Columns that agree, as a class's number and its name do, are one.
        raise UnclearTable(
            f"{path} could give the class in {' or '.join(header[i] for i in likely)}. "
            "Say which with --config.data.label_column=NAME."
        )
    return min(likely, key=lambda i: rows[0][i].isdigit()), split
