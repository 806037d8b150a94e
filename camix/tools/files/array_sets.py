"""Data sets as arrays under Keras's or MedMNIST's names, in an `.npz` file or from Python."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from camix.data.source import Source, Split, as_inputs, as_labels, volumes
from camix.errors import InputError
from camix.tools.files.columns import NOT_NAMED, Columns, check_has_no_weights, is_called, may_group
from camix.tools.files.special_columns import find_groups
from camix.tools.files.table_files import TableFile, as_column, list_arrays, read_array

_SPLIT_WORDS = {"train": ["train"], "validation": ["val", "valid", "validation"], "test": ["test"]}
_PATTERNS = [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")]
_PAIRS = {
    split: [(x.format(word), y.format(word)) for word in words for x, y in _PATTERNS]
    for split, words in _SPLIT_WORDS.items()
}
_PAIRS["train"] += [("x", "y"), ("images", "labels"), ("features", "labels")]


def read(path: Path, needs_train: bool = True, columns: Columns = NOT_NAMED) -> Source:
    """Labels may be any whole numbers or names. An array `class_names` names labels 0 to K − 1."""
    names = [name for pairs in _PAIRS.values() for pair in pairs for name in pair]
    arrays = read_arrays(path, [*names, "class_names"]) | _read_groups(path, columns)
    return _from_arrays(arrays, str(path), needs_train, columns)


def read_arrays(path: Path, wanted: list[str]) -> dict[str, np.ndarray]:
    """Those of the `wanted` arrays that an `.npz` file has, whatever their letter case."""
    check_is_no_table(path)
    listed = list_arrays(path)
    names = {name.lower(): name for name in listed} | {name: name for name in listed}
    if set(wanted).isdisjoint(names):
        raise InputError(
            f"{path} has none of the arrays that camix reads, such as "
            f"{', '.join(wanted[:4])}. It has: {', '.join(listed)}."
        )
    return {name: read_array(path, names[name]) for name in dict.fromkeys(wanted) if name in names}


def check_is_no_table(path: Path) -> None:
    """Refuses a table of features, where images or arrays are wanted."""
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".parquet", ".jsonl", ".xlsx", ".xls"):
        raise InputError(
            f"{path} is a table, and camix takes rows of features from an .npz file. Make one with "
            "table = pandas.read_csv(FILE); y = table.pop('label').tolist(); "
            "numpy.savez('data.npz', x=table.to_numpy(float), y=y), leaving out y for `predict`. "
            "If the table names image files, give their folder instead."
        )


def as_source(data: Any) -> Source:
    """From a `Source`, a pair `(inputs [N, ...], labels [N])`, or a mapping like an `.npz`."""
    if isinstance(data, Split):
        groups = {} if data.groups is None else {"groups": data.groups}
        data = {"x": data.inputs, "y": data.labels} | groups
    if isinstance(data, tuple | list) and len(data) == 2:
        data = dict(zip("xy", data, strict=True))
    if hasattr(data, "items"):
        arrays = {str(name).lower(): np.asarray(array) for name, array in data.items()}
        check_has_no_weights(map(_less_split, arrays), "the data", None)
        return _from_arrays(arrays, "the data", True, NOT_NAMED)
    if not isinstance(data, Source):
        raise InputError(
            "The data must be a name, a path, a pair (inputs, labels), a mapping with x_train and "
            f"y_train, or a camix.data.Source; it is a {type(data).__name__}."
        )
    return data


def _from_arrays(
    arrays: Mapping[str, np.ndarray], path: str, needs_train: bool, columns: Columns
) -> Source:
    inputs, labels, read = {}, {}, []
    for split, pairs in _PAIRS.items():
        if present := [pair for pair in pairs if set(pair) & set(arrays)]:
            x, y = max(present, key=lambda pair: len(set(pair) & set(arrays)))
            if missing := [name for name in (x, y) if name not in arrays]:
                raise InputError(f"{path} needs both {x} and {y}, and lacks {missing[0]}.")
            shape = arrays[x].shape
            if len(shape) == 4 and min(shape[1:]) > 4 and shape[2] == shape[3]:
                raise volumes(f"{x} in {path}", arrays[x])
            read.append(f"{x} and {y} as {split}")
            inputs[split] = as_inputs(arrays[x], f"{x} in {path}")
            labels[split] = as_labels(arrays[y], f"{y} in {path}")
    group_name, groups = _groups(arrays, path, columns)
    read += [f"{group_name} as their groups"] if groups else []
    if inputs and not needs_train:
        first = next(iter(inputs))
        for own in (inputs, labels, groups):
            own.setdefault("train", own.get(first))  # type: ignore[arg-type]
    if "train" not in inputs:
        raise InputError(f"{path} needs x_train and y_train, or train_images and train_labels.")
    if len({y.dtype.kind for y in labels.values()}) > 1:
        raise InputError(f"The labels in {path} are names in one split and numbers in another.")
    values = np.unique(np.concatenate(list(labels.values())))
    class_names = arrays.get("class_names", values).astype(str).tolist()
    if "class_names" in arrays:
        values = np.array(class_names) if values.dtype.kind == "U" else np.arange(len(class_names))
    splits = {
        name: Split(inputs[name], _positions(labels[name], values, path), groups=groups.get(name))
        for name in inputs
    }
    reading = f"Read {path}: {'; '.join(read)}."
    return Source(**splits, class_names=class_names, reading=reading, grouped_by=group_name or None)  # type: ignore[arg-type]


def groups_in(path: Path, count: int, columns: Columns) -> np.ndarray | None:
    """The groups `[count]` of the inputs that `predict` reads from an `.npz`, if it has any."""
    found = _groups(_read_groups(path, columns), str(path), columns)[1]
    return next((found[x] for x in ("test", "train") if len(found.get(x, ())) == count), None)


def _read_groups(path: Path, columns: Columns) -> dict[str, np.ndarray]:
    """The file's arrays that could group its examples. Weights are refused."""
    names = list_arrays(path)
    check_has_no_weights(map(_less_split, names), path, columns)
    return {name: read_array(path, name) for name in names if _could_group(name, columns.group)}


def _groups(
    arrays: Mapping[str, np.ndarray], path: str, columns: Columns
) -> tuple[str, dict[str, Any]]:
    """The name of the arrays that group the examples, such as `groups_train`, and each split's."""
    found: dict[str, dict[str, np.ndarray]] = {}
    for name in (name for name in arrays if _could_group(name, columns.group)):
        words = {*name.lower().split("_")}
        split = next((k for k, own in _SPLIT_WORDS.items() if words & {*own}), "train")
        found.setdefault(_less_split(name), {})[split] = np.ravel(arrays[name])
    whole = {name: as_column(np.concatenate([*own.values()]), name) for name, own in found.items()}
    asked = _less_split(columns.group) or ("groups" if "groups" in found else "")
    table = TableFile(Path(path), columns._replace(group=asked), whole)
    name = find_groups(table, [*whole], None)
    return name, found.get(name, {})


def _could_group(name: str, asked: str) -> bool:
    name = _less_split(name)
    return is_called(name, _less_split(asked)) if asked else may_group(name)


def _less_split(name: str) -> str:
    """`groups` for `groups_train` and for `train_groups`."""
    words = "|".join(word for own in _SPLIT_WORDS.values() for word in own)
    return re.sub(f"(?i)^({words})_|_({words})$", "", name)


def _positions(labels: np.ndarray, values: np.ndarray, path: str) -> np.ndarray:
    if len(stray := np.setdiff1d(labels, values)):
        raise InputError(f"The label {stray[0]} in {path} has no entry in its class_names.")
    order = np.argsort(values)
    return order[np.searchsorted(values, labels, sorter=order)]
