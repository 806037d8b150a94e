"""Data sets as arrays under Keras's or MedMNIST's names, in an `.npz` file or from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from camix.data.arrays import as_inputs, as_labels, read_arrays, volumes
from camix.data.source import Source, Split
from camix.errors import InputError

_SPLIT_WORDS = {"train": ["train"], "validation": ["val", "valid", "validation"], "test": ["test"]}
_PATTERNS = [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")]
_PAIRS = {
    split: [(x.format(word), y.format(word)) for word in words for x, y in _PATTERNS]
    for split, words in _SPLIT_WORDS.items()
}
_PAIRS["train"] += [("x", "y"), ("images", "labels"), ("features", "labels")]


def read(path: Path, needs_train: bool = True) -> Source:
    """Labels may be any whole numbers or names. An array `class_names` names labels 0 to K − 1."""
    names = [name for pairs in _PAIRS.values() for pair in pairs for name in pair]
    return _from_arrays(read_arrays(path, [*names, "class_names"]), str(path), needs_train)


def as_source(data: Any) -> Source:
    """From a `Source`, a pair `(inputs [N, ...], labels [N])`, or a mapping like an `.npz`."""
    if isinstance(data, Split):
        data = data.inputs, data.labels
    if isinstance(data, tuple | list) and len(data) == 2:
        data = dict(zip("xy", data, strict=True))
    if hasattr(data, "items"):
        arrays = {str(name).lower(): np.asarray(array) for name, array in data.items()}
        return _from_arrays(arrays, "the data")
    if not isinstance(data, Source):
        raise InputError(
            "The data must be a name, a path, a pair (inputs, labels), a mapping with x_train and "
            f"y_train, or a camix.data.Source; it is a {type(data).__name__}."
        )
    return data


def _from_arrays(arrays: Mapping[str, np.ndarray], path: str, needs_train: bool = True) -> Source:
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
    if inputs and not needs_train:
        for own in (inputs, labels):
            own.setdefault("train", next(iter(own.values())))
    if "train" not in inputs:
        raise InputError(f"{path} needs x_train and y_train, or train_images and train_labels.")
    if len({y.dtype.kind for y in labels.values()}) > 1:
        raise InputError(f"The labels in {path} are names in one split and numbers in another.")
    values = np.unique(np.concatenate(list(labels.values())))
    class_names = arrays.get("class_names", values).astype(str).tolist()
    if "class_names" in arrays:
        values = np.array(class_names) if values.dtype.kind == "U" else np.arange(len(class_names))
    splits = {name: Split(inputs[name], _positions(labels[name], values, path)) for name in inputs}
    return Source(**splits, class_names=class_names, reading=f"Read {path}: {'; '.join(read)}.")  # type: ignore[arg-type]


def _positions(labels: np.ndarray, values: np.ndarray, path: str) -> np.ndarray:
    if len(stray := np.setdiff1d(labels, values)):
        raise InputError(f"The label {stray[0]} in {path} has no entry in its class_names.")
    order = np.argsort(values)
    return order[np.searchsorted(values, labels, sorter=order)]
