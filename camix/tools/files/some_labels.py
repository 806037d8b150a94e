"""Reads the labels of some inputs, from a file that has one for each or that names the inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from camix.data.source import plain
from camix.errors import InputError
from camix.tools.files import array_files, extras, predictions, tables
from camix.tools.files.columns import (
    NOT_NAMED,
    Columns,
    canonical,
    check_has_no_weights,
    read_lines,
    role_of,
)
from camix.tools.files.reading import Labels, Reading, shortened

_OF_ROWS = ("row", "rows", "index", "indices", "idx", "input")  # These count from 0.
_OF_FILES = ("file", "filename", "path", "filepath", "image")


def read_some_labels(
    path: Path, count: int, names: Mapping[str, Sequence[str]], named: Columns = NOT_NAMED
) -> tuple[np.ndarray, Reading]:
    """The label of each of `count` inputs as text `[N]`, empty if it has none; and how it was read.

    `names` has what the inputs are called: a prediction file's other columns, or under "" their
    files' names. A column of the same name, or one of rows' numbers, says which input is meant.
    Any groups `[N]` of the labelled inputs are among the reading's extras.
    """
    reading = Reading(path, columns=named)
    frame = _read(reading, count)
    check_has_no_weights(map(str, frame), str(path), named.weight, "--weight-column")
    candidates = [*frame] if len(frame.columns) == 1 else reading.truth_candidates([*frame])
    if len(candidates) > 1 and role_of(candidates[0]) == role_of(candidates[1]):
        raise reading.two_truths(*candidates[:2])
    if not candidates:
        raise InputError(
            f"{path} has nothing called true_label or label. It has: {shortened([*frame])}. Name "
            "the labels with --label-column=NAME."
        )
    truth = candidates[0]
    labels = frame[truth].astype(object).fillna("").astype(str)
    others = frame.drop(columns=truth)[labels != ""]
    key, rows = _rows_of(reading, others, count, names)
    if not key:
        if len(frame) != count:
            raise InputError(
                f"{path} has {len(frame):,} labels for {count:,} inputs, and nothing says which "
                "they are for. Add a column `input`, with files' names or rows' numbers from 0; or "
                "give each input a label, with -1 where it is not known."
            )
        for name in extras.identifiers(others):
            _check_counts_rows(path, frame[name], names)
        rows = np.flatnonzero(labels != "")
    how = f" of the inputs that {key} names" if key else ", in the inputs' order"
    reading.notes.append(f"{truth} as the labels{how}")
    found, own = np.full(count, "", object), labels[labels != ""]
    found[rows] = own
    codes, distinct = pd.factorize(own)
    others = others.drop(columns=[key] if key else [])
    extras.take_groups(reading, others, [*map(str, others)], Labels(codes, [*distinct]))
    if "groups" in reading.extras:
        groups = np.full(count, "", object)
        groups[rows], reading.extras["groups"] = reading.extras["groups"], groups
    return found, reading


def _check_counts_rows(path: Path, ids: pd.Series, names: Mapping[str, Sequence[str]]) -> None:
    """Refuses `ids` that name no input, since the labels may then be in any order."""
    theirs = extras.identifiers(pd.DataFrame({key or "input": x for key, x in names.items()}))
    counts_rows = (pd.to_numeric(ids, "coerce").diff()[1:] == 1).all()
    if theirs or not counts_rows:
        wanted = f"{theirs[0]}, as the inputs have" if theirs else "input, of rows' numbers from 0"
        raise InputError(
            f"In {path}, {ids.name} seems to say which input each label is for, and names none of "
            f"them. Make it a column {wanted}; or remove it, if the labels are in their order."
        )


def _read(reading: Reading, count: int) -> pd.DataFrame:
    path = reading.path
    if not predictions.is_arrays(path):
        if tables.holds_records(path):
            return tables.read(path)
        lines = pd.Series(read_lines(path)).str.strip(',;\t "\r\n')
        if lines[:100].str.contains("[,;\t|]").any():
            frame = tables.read_table(path, lambda x: _names_labels(reading, x), lambda _: True)
            if frame is None:
                raise InputError(f"{path} has no header, such as: input,label")
            reading.lines = frame.index
            return frame
        starts = [i + 1 for i, x in lines[:100].items() if role_of(x) in ("truth", "label")]
        lines = lines[min(starts, default=0) :]  # Blank ones count only if that makes enough.
        return pd.DataFrame({"label": lines if len(lines) == count else lines[lines != ""]})
    if path.suffix.lower() == ".npy":
        found = {"label": array_files.read_array(path.open("rb"), str(path))}
    else:
        listed = array_files.list_arrays(path)
        wanted = reading.truth_candidates(listed)
        wanted += [x for x in listed if plain(x) in _OF_ROWS or role_of(x) == "weight"]
        found = array_files.read_arrays(path, listed if len(listed) == 1 else wanted)
    columns = {name: pd.Series(x.squeeze()) for name, x in found.items() if x.squeeze().ndim == 1}
    if not columns:
        raise InputError(f"{path} has no array of labels, shaped [N] and called labels.")
    return pd.DataFrame(columns)


def _names_labels(reading: Reading, names: list[str]) -> bool:
    if reading.label_column:
        return plain(reading.label_column) in map(plain, names)
    return sum(map(bool, names)) > 1 and any(
        role_of(name) in ("truth", "label", "class") for name in names
    )


def _rows_of(
    reading: Reading, frame: pd.DataFrame, count: int, names: Mapping[str, Sequence[str]]
) -> tuple[str, np.ndarray]:
    """The first column that names inputs, and their rows. One that names only some is refused."""
    by_column = {plain(name): values for name, values in names.items() if name}
    for key in map(str, frame):
        keys = frame[key].astype(object).fillna("").astype(str).map(_spelling)
        own = by_column.get(plain(key)) if plain(key) in by_column else names.get("")
        choices = [] if own is None else _lookups(own)
        if plain(key) in _OF_ROWS and plain(key) not in by_column:
            choices += _lookups([*map(str, range(count))])[:1]
        rows = max((keys.map(x) for x in choices), key=pd.Series.count, default=keys[:0])
        if rows.count() or (choices and plain(key) in (*_OF_ROWS, *_OF_FILES)):
            for is_wrong, fault in [
                (rows.isna(), "is not among the inputs"),
                (rows.duplicated(), "has a label already"),
            ]:
                if is_wrong.any():
                    value = frame[key][is_wrong].iloc[0]
                    raise InputError(f"In {reading.path}, the {key} {str(value)!r} {fault}.")
            return key, rows.to_numpy(int)
    return "", np.empty(0, int)


def _lookups(names: Sequence[str]) -> list[dict[str, int]]:
    """Each input's row by its name, its file's name or its stem, where those all differ."""
    whole = [*map(_spelling, map(str, names))]
    paths = [*map(PurePosixPath, whole)]
    forms = whole, [x.name for x in paths], [_spelling(x.stem) for x in paths]
    return [{x: row for row, x in enumerate(form)} for form in forms if len({*form}) == len(form)]


def _spelling(name: str) -> str:
    return canonical(name).replace("\\", "/").removeprefix("./")
