"""Tables that give each image file its class or its group, as `labels.csv` beside `images/`."""

import csv
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camix.data.image_files import is_image, is_visible
from camix.errors import InputError
from camix.tools.files import special_columns, table_files
from camix.tools.files.columns import (
    Columns,
    PathIndex,
    check_has_no_weights,
    is_called,
    may_group,
    role_of,
    surely_groups,
)
from camix.tools.files.table_files import Labels, TableFile, TextFormat

_OF_A_MODEL = {"origin", "prediction"}
_SCORES = ("confidence", "probability", "logit")
_AS_FILE_NAMES = "surrogateescape"  # Bytes that are not UTF-8 stay as in a file's name.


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


def read_classes(path: Path, images: Sequence[str], named: Columns) -> dict[str, Entry]:
    """The rows of those `images` that the table names; none if it is about something else.

    An image may be named by the end of its path, with or without its suffix.
    """
    if not (found := _read(path, images, named)):
        return {}
    table, names, matches = found
    labels = Labels.of(table.columns[_class_column(table)])
    split = next((x.fillna("") for k, x in table.columns.items() if role_of(k) == "split"), None)
    said = map(Entry, labels.text.tolist(), [""] * len(names) if split is None else split)
    entries: dict[str, Entry] = {}
    spellings: dict[str, str] = {}
    for line, name, own, entry in zip(np.asarray(table.lines), names, matches, said, strict=True):
        place = f"Line {line} of {path}"
        if len(own) != 1:
            fault = f"could be {own[0]} or {own[1]}" if own else "is no image there"
            raise InputError(f"{place}: {name} {fault}. Fix or drop the line.")
        if not entry.label or entries.setdefault(own[0], entry) != entry:
            raise InputError(f"{place}: {name} needs exactly one class.")
        alike = unicodedata.normalize("NFKC", entry.label).casefold().rstrip(".")
        if (first := spellings.setdefault(alike, entry.label)) != entry.label:
            raise InputError(f"{place} has {entry.label!r} for {first!r}. Use one.")
    return entries


def read_groups(path: Path, classes: Mapping[str, str], named: Columns) -> dict[str, str]:
    """The group of each image that the table gives one, of those whose `classes` are given.

    A column of weights is refused here, since training has no use for it.
    """
    if not (found := _read(path, [*classes], named, needs_header=True)):
        return {}
    table, _, matches = found
    row_of = {own[0]: row for row, own in enumerate(matches) if len(own) == 1}
    images = sorted(row_of, key=row_of.__getitem__)
    table.keep_rows(np.isin(np.arange(len(matches)), [*row_of.values()]))
    labels = Labels.of(np.array([classes[image] for image in images], object))
    cells = {name: Labels.of(column) for name, column in table.columns.items()}
    varied = [k for k, x in cells.items() if len(x.names) > 1 and (x.text != labels.text).any()]
    check_has_no_weights(varied, path, named)
    if name := special_columns.find_groups(table, [*cells], labels):
        return dict(zip(images, cells[name].text.tolist(), strict=True))
    # A column of any other name that cuts the classes into small parts may hold groups too.
    for name in (name for name in cells if role_of(name) is None and not named.group):
        count = special_columns.group_numbers(table.columns[name]).max(initial=-1) + 1
        is_within_classes = labels.count_pairs(cells[name].codes) == len(cells[name].names)
        fewest = max(special_columns.FEWEST_GROUPS, len(labels.names) + 1)
        if is_within_classes and fewest <= count <= len(images) / 2:
            raise special_columns.unclear_groups(table, name, count)
    return {}


def _read(
    path: Path, images: Sequence[str], named: Columns, needs_header: bool = False
) -> tuple[TableFile, list[str], list[list[str]]] | None:
    """The table less its column of names; those names; and the `images` that each could be.

    None if it names no images, or is a model's output with no column that could be the truth; or
    if it `needs_header` and has none. Such a file may be free text, and is read no further.
    """
    index = PathIndex(images)
    if not (found := _find_names(path, index)):
        return None
    form, key = found
    roles = {*map(role_of, form.header)}
    truths = (is_called(x, named.label) or _could_be_truth(x, roles) for x in form.header)
    if (roles & _OF_A_MODEL and not any(truths)) or (needs_header and _lacks_header(form.header)):
        return None
    table = table_files.read_text(path, named, form, as_text=True)
    names = table.columns.pop(key).fillna("").str.strip()
    # A line with one cell is a note, such as a footer, unless that is a file's name.
    is_row = np.any([names.map(is_image), *(x.notna() for x in table.columns.values())], axis=0)
    is_row &= (names != "").to_numpy()
    if not (kept := names[is_row].tolist()):
        return None
    table.keep_rows(is_row)
    return table, kept, [[images[row] for row in index.nearest(name)] for name in kept]


def _find_names(path: Path, index: PathIndex) -> tuple[TextFormat, str] | None:
    """The format and the column with which most of the first rows name different images."""
    with path.open(encoding="utf-8-sig", errors=_AS_FILE_NAMES) as file:
        lines = table_files.first_lines(file)
    best, found = (False, 0), None
    for separator in table_files.SEPARATORS:
        rows = _split(lines, separator)
        for column in range(max(map(len, rows.values()), default=0)):
            cells = {i: row[column] for i, row in rows.items() if len(row) > max(column, 1)}
            known = {i: cell for i, cell in cells.items() if index.nearest(cell)}
            score = any(map(is_image, known.values())), len({*known.values()})
            if score > best and 2 * score[1] >= len(cells):
                # Rows that name missing files must not pass for a header.
                start = min(i for i in cells if i in known or is_image(cells[i]))
                above = [rows[i] for i in cells if i < start]
                header = above[-1] if above else table_files.numbered_header(len(rows[start]))
                best, found = score, (start, separator, header, column)
    if not found:
        return None
    start, separator, header, column = found
    header[column] = key = header[column] or "unnamed"
    # Repeated columns, and cells beyond the header, get no name and so are left out.
    header = ["" if name in header[:i] else name for i, name in enumerate(header)]
    with table_files.open_text(path, _AS_FILE_NAMES) as file:
        header += [""] * (max(line.count(separator) for line in file) + 1 - len(header))
    return TextFormat(start, separator, header, errors=_AS_FILE_NAMES), key


def _split(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that are no notes, by the number of lines above them."""
    reader, rows, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), {}, 0
    try:
        for row in reader:
            rows[start], start = [cell.strip() for cell in row], reader.line_num
    except csv.Error:
        return {}
    return {i: row for i, row in rows.items() if sum(map(bool, row)) > 1 or any(map(is_image, row))}


def _lacks_header(names: Iterable[str]) -> bool:
    return {name.rstrip("0123456789") for name in names if name} == {"column "}


def _could_be_truth(name: str, roles: set[str | None]) -> bool:
    """In a model's output, with columns of these `roles`. `predict` calls its own `class`."""
    is_class = role_of(name) == "class" and "origin" not in roles
    return role_of(name) in ("truth", "label") or (is_class and "prediction" in roles)


def _class_column(table: TableFile) -> str:
    """Unlike in a file of predictions it may have any name, as `breed`, if it is the only one."""
    path, flag = table.path, table.named.flag
    first = {name: str(column.fillna("").iloc[0]).strip() for name, column in table.columns.items()}
    if _lacks_header(table.columns):
        # As Tiny ImageNet has it: the name, the class, and then a box's numbers.
        if "column 1" not in first and all(map(str.isdigit, [*first.values()][1:])):
            return "column 2"
        raise InputError(f"{path} needs a header line that names its column of classes: label.")
    if table.named.label:
        return special_columns.truth_candidates(table)[0]
    roles = {name: role_of(name) for name in first}
    others = [x for x in roles if roles[x] not in ("split", "bookkeeping", "weight")]
    others = [x for x in others if not surely_groups(x)]
    others = [x for x in others if not may_group(x)] or others
    if (present := {*roles.values()}) & _OF_A_MODEL:
        others = [x for x in others if _could_be_truth(x, present)]
    likely = [x for x in others if roles[x] in ("truth", "label", "class")] or others
    if not likely:
        raise NoClasses(
            f"{path} has no column of classes. Add one called label, "
            f"or name it with {flag('label', 'NAME')}."
        )
    scores = [name for name in roles if roles[name] in _SCORES and "." in first[name]]
    if scores and not present & {"truth", "prediction"}:
        raise UnclearTable(
            f"{path} has {scores[0]} beside {likely[0]}, so it seems to be a model's output. If it "
            f"is, move it away. If those are the true classes, add {flag('label', likely[0])}."
        )
    # Columns that agree, as a class's number and its name do, are one.
    one, *rest = (Labels.of(table.columns[name]) for name in likely)
    if not all(map(one.divides_rows_as, rest)):
        raise UnclearTable(
            f"{path} could give the class in {' or '.join(likely)}. "
            f"Say which with {flag('label', 'NAME')}."
        )
    return min(likely, key=lambda name: first[name].isdigit())
