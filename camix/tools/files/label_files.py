"""Files of labels, and matching their rows to the inputs or predictions that they are for."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.files import table_files
from camix.tools.files.columns import (
    COMMAND_FLAGS,
    NOT_NAMED,
    Columns,
    PathIndex,
    canonical,
    check_has_no_weights,
    may_group,
    role_of,
)
from camix.tools.files.special_columns import (
    Extras,
    drop_other_lengths,
    has_fractions,
    take_groups,
    take_truth,
)
from camix.tools.files.table_files import LINES_SEARCHED, Labels, TableFile

Ids = Mapping[str, np.ndarray]  # By its name, each column `[N]` that may name the rows.
_OF_ROWS = ("row", "rows", "index", "indices", "idx", "input")  # These count from 0.
_OF_FILES = ("file", "filename", "path", "filepath", "image")
_MANY_ROWS = 100_000  # Sorting more names takes a while, so it needs a reason.


def read_labels(path: Path, named: Columns, extras: Extras) -> tuple[Labels, Ids, list[str]]:
    """A label for each of a file's predictions, in order; the rows' names; and notes to show.

    Any weights and groups beside the labels are put into `extras`.
    """
    table = _read(path, named)
    labels = table.as_labels(take_truth(table, is_of_labels=True))
    drop_other_lengths(table, labels)
    ids = ids_in(table, len(labels.codes))
    extras.take_from(table, labels)
    return labels, ids, [f"{path} as the true labels", *table.notes]


def read_some_labels(
    path: Path, count: int, names: Mapping[str, Sequence[str]], named: Columns = NOT_NAMED
) -> tuple[np.ndarray, np.ndarray | None, str]:
    """The label and any group `[N]` of each of `count` inputs, or ""; and how they were read.

    `names` has what the inputs are called: a prediction file's other columns, or under "" their
    files' names. A column of the same name, or one of rows' numbers, says which input is meant.
    """
    table = _read(path, named, count)
    check_has_no_weights(table.names, path, table.named)
    truth = take_truth(table, is_of_labels=True)
    everyone = Labels.of(truth)
    drop_other_lengths(table, everyone, [x for x in table.columns if plain(x) in _OF_ROWS])
    columns, is_known = table.columns, everyone.text != ""
    table.keep_rows(is_known)
    if key_and_rows := _find_rows(table, count, names):
        key, rows = key_and_rows
        table.notes.append(f"{truth.name} as the labels of the inputs that {key} names")
        del table.columns[key]
    elif len(truth) != count:
        raise InputError(
            f"{path} has {len(truth):,} labels for {count:,} inputs, and nothing says which "
            "they are for. Add a column `input`, with files' names or rows' numbers from 0; or "
            "give each input a label, with -1 where it is not known."
        )
    else:
        for name in _identifiers(table.columns):
            _check_counts_rows(path, columns[name], names)
        rows = np.flatnonzero(is_known)
        table.notes.append(f"{truth.name} as the labels, in the inputs' order")

    def for_each_input(values: np.ndarray) -> np.ndarray:
        found = np.full(count, "", object)
        found[rows] = values
        return found

    labels = Labels.of(truth[is_known])
    groups = take_groups(table, [*table.columns], labels)
    groups = None if groups is None else for_each_input(groups)
    return for_each_input(labels.text), groups, str(table)


def _read(path: Path, named: Columns, count: int | None = None) -> TableFile:
    """A table, or one label to a line. Blank lines are unknown labels if that makes `count`."""
    named = named._replace(flags=COMMAND_FLAGS)
    if table_files.is_text(path):
        with table_files.open_text(path, "surrogateescape") as file:
            cells = [line.strip(',;\t "\n') for line in file]
        for row, cell in reversed([*enumerate(cells[:LINES_SEARCHED])]):
            is_heading = role_of(cell) in ("truth", "label") or (cell and cell == named.label)
            if is_heading and cells.count(cell) == 1:  # A class may be called "true".
                cells = cells[row + 1 :]
                break
        labels = [*filter(None, cells)]
        if not any(mark in cell for cell in labels[:LINES_SEARCHED] for mark in ",;\t|"):
            column = pd.Series(cells if len(cells) == count else labels, name="label", dtype=object)
            return TableFile(path, named, {"label": column})
    return table_files.read_table(path, named, as_text=count is not None)


def _find_rows(
    table: TableFile, count: int, names: Mapping[str, Sequence[str]]
) -> tuple[str, np.ndarray] | None:
    """The first column that names inputs, and their rows. One that names only some is refused."""
    theirs = {plain(name): [*map(str, values)] for name, values in names.items()}
    for key, column in table.columns.items():
        choices = [theirs.get(plain(key), theirs.get("", []))]
        if plain(key) in _OF_ROWS and plain(key) not in theirs:
            choices.append([*map(str, range(count))])
        cells = Labels.of(column).text.tolist()
        found = [_rows_named(cells, x) for x in choices if x and len({*x}) == len(x)]
        rows = max(found, key=lambda rows: (rows >= 0).sum(), default=None)
        if rows is not None and ((rows >= 0).any() or plain(key) in (*_OF_ROWS, *_OF_FILES)):
            for is_wrong, fault in [
                (rows < 0, "is not among the inputs, or names several"),
                (pd.Index(rows).duplicated(), "has a label already"),
            ]:
                if is_wrong.any():
                    value = str(column[is_wrong].iloc[0])
                    raise InputError(f"In {table.path}, the {key} {value!r} {fault}.")
            return key, rows
    return None


def _rows_named(cells: list[str], names: list[str]) -> np.ndarray:
    """For each cell the one input that it names, wholly or by its path's end; or −1."""
    whole, index = (
        {canonical(name): [row] for row, name in enumerate(names)},
        PathIndex(names, canonical),
    )
    matches = (whole.get(cell) or index.find(cell) for cell in cells)
    return np.array([rows[0] if len(rows) == 1 else -1 for rows in matches], int)


def _identifiers(columns: Mapping[str, pd.Series]) -> list[str]:
    """The columns that are named as ids are. An unnamed one is only pandas's index."""
    names = (x for x in columns if role_of(x) == "bookkeeping" or may_group(x))
    named = (x for x in names if not plain(x).startswith("unnamed"))
    return [x for x in named if columns[x].is_unique and not has_fractions(columns[x])]


def _check_counts_rows(path: Path, ids: pd.Series, names: Mapping[str, Sequence[str]]) -> None:
    """Refuses `ids` that name no input, since the labels may then be in any order."""
    theirs = _identifiers({key or "input": pd.Series(x) for key, x in names.items()})
    counts_rows = (pd.to_numeric(ids, "coerce").diff()[1:] == 1).all()
    if theirs or not counts_rows:
        wanted = f"{theirs[0]}, as the inputs have" if theirs else "input, of rows' numbers from 0"
        raise InputError(
            f"In {path}, {ids.name} seems to say which input each label is for, and names none of "
            f"them. Make it a column {wanted}; or remove it, if the labels are in their order."
        )


def ids_in(table: TableFile, count: int) -> Ids:
    """The columns of `count` texts or whole numbers whose first values all differ."""
    found = {k: x for k, x in table.columns.items() if len(x) == count and x[:1000].is_unique}
    arrays = {name: np.asarray(column) for name, column in found.items()}
    return {name: x for name, x in arrays.items() if x.dtype.kind in "iuO"}


def check_same_order(ours: Ids, theirs: Ids, path: Path, labels: Path) -> None:
    """Refuses two columns with the same names in other orders. Bare numbers could be anything."""
    for (name, x), (other, y) in itertools.product(ours.items(), theirs.items()):
        is_comparable = plain(name) == plain(other) or x.dtype.kind == y.dtype.kind == "O"
        if is_comparable and not np.array_equal(x, y) and not plain(name).startswith("unnamed"):
            x, y = x.astype(str), y.astype(str)
            if x[0] in y and (x != y).any() and {*x} == {*y}:
                raise InputError(
                    f"{path} and {labels} have their rows in different orders, as {name} shows. "
                    "Sort both by that column, or join them into one table."
                )


def other_orders(
    ours: Ids, theirs: Ids, predictions: Predictions, labels: Path
) -> dict[str, np.ndarray]:
    """The labels `[N]` as they would lie had either file been sorted by its names, or both."""
    if len(predictions) > _MANY_ROWS and predictions.gaps.mean() < 0.1:
        return {}
    pairs = itertools.product(ours.values(), theirs.values())
    if any(x.dtype.kind == "O" and np.array_equal(x, y) for x, y in pairs):
        return {}
    as_it_is, found = [("", np.arange(len(predictions)))], {}
    for (name, rows), (other, places) in itertools.product(
        [*_orders(ours), *as_it_is], [*_orders(theirs), *as_it_is]
    ):
        if not np.array_equal(rows, places):
            how = [f"the predictions were sorted by {name}"] * bool(name)
            how += [f"{labels} were sorted by {other}"] * bool(other)
            sentence = f"if {' and '.join(how)}. Put both files' rows in one order, or join them"
            found[sentence] = predictions.labels[places[rows.argsort()]]
    return found


def _orders(ids: Ids) -> Iterator[tuple[str, np.ndarray]]:
    """Each column's rows as numbers sort, with `img_2` before `img_10`, and as text does."""
    for name, column in ids.items():
        text = np.char.rpartition(np.char.replace(column.astype(str), "\\", "/"), "/")[:, 2]
        as_text = text.argsort(stable=True)
        yield f"{name}, as numbers", as_text[np.strings.str_len(text)[as_text].argsort(stable=True)]
        yield f"{name}, as text", as_text
