"""Data sets in an `.npz` file, under Keras's or MedMNIST's names. Nothing is unpickled."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from camix.data import limits
from camix.data.source import Source, Split
from camix.errors import InputError

_SPLIT_WORDS = {"train": ["train"], "validation": ["val", "valid", "validation"], "test": ["test"]}
_PATTERNS = [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y")]
UNSPLIT_NAMES = [("x", "y"), ("images", "labels"), ("features", "labels")]


def read_arrays(path: Path, wanted: list[str]) -> dict[str, np.ndarray]:
    """Those of the `wanted` arrays that the file has, whatever their letter case."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            if set(wanted).isdisjoint(members):
                raise InputError(
                    f"{path} has none of the arrays that camix reads, such as "
                    f"{', '.join(wanted[:4])}. It has: {', '.join(members)}."
                )
            return {
                name: read_array(archive.open(member), f"{name} in {path}")
                for name, member in members.items()
                if name in wanted
            }
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from error


def read_array(file: IO[bytes], name: str) -> np.ndarray:
    """An `.npy` stream's array, once its header shows that it is within the limit."""
    npy = np.lib.format
    try:
        with file:
            is_first_version = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = header(file)
            if dtype.hasobject:
                raise ValueError("it holds Python objects. Save numbers, or names with astype(str)")
            size = math.prod(shape) * dtype.itemsize
            limits.check_bytes("it", size, limits.ARRAY_BYTES, "Use a part of it")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {error}.") from error


def read(path: Path) -> Source:
    """Labels may be any whole numbers or names. An array `class_names` names labels 0 to K − 1."""
    candidates = {
        split: [(x.format(word), y.format(word)) for word in words for x, y in _PATTERNS]
        for split, words in _SPLIT_WORDS.items()
    }
    candidates["train"] += UNSPLIT_NAMES
    names = [name for pairs in candidates.values() for pair in pairs for name in pair]
    arrays = read_arrays(path, [*names, "class_names"])
    inputs, labels = {}, {}
    for split, pairs in candidates.items():
        if present := [pair for pair in pairs if set(pair) & set(arrays)]:
            x, y = max(present, key=lambda pair: len(set(pair) & set(arrays)))
            if missing := [name for name in (x, y) if name not in arrays]:
                raise InputError(f"{path} needs both {x} and {y}, and lacks {missing[0]}.")
            inputs[split] = as_inputs(arrays[x], f"{x} in {path}")
            labels[split] = as_labels(arrays[y], f"{y} in {path}")
    if "train" not in inputs:
        raise InputError(f"{path} needs x_train and y_train, or train_images and train_labels.")
    if len({y.dtype.kind for y in labels.values()}) > 1:
        raise InputError(f"The labels in {path} are names in one split and numbers in another.")
    values = np.unique(np.concatenate(list(labels.values())))
    class_names = arrays.get("class_names", values).astype(str).tolist()
    if "class_names" in arrays:
        values = np.array(class_names) if values.dtype.kind == "U" else np.arange(len(class_names))
    splits = {name: Split(inputs[name], _positions(labels[name], values, path)) for name in inputs}
    return Source(splits["train"], class_names, splits.get("test"), splits.get("validation"))


def _positions(labels: np.ndarray, values: np.ndarray, path: Path) -> np.ndarray:
    if len(stray := np.setdiff1d(labels, values)):
        raise InputError(f"The label {stray[0]} in {path} has no entry in its class_names.")
    order = np.argsort(values)
    return order[np.searchsorted(values, labels, sorter=order)]


def as_inputs(array: np.ndarray, name: str) -> np.ndarray:
    """Images `[N, H, W, C]`, uint8 if they are whole numbers that fit, or float32 rows `[N, F]`."""
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or not array.size:
        raise InputError(
            f"{name} must be numbers shaped [N, H, W], [N, H, W, C] or [N, F]; "
            f"it is {array.dtype} {list(array.shape)}."
        )
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
        raise InputError(f"{name} has its channels first. Save it as x.transpose(0, 2, 3, 1).")
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim == 4 and array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(np.uint8, copy=False)
    array = array.astype(np.float32, copy=False)
    finite = np.isfinite(array).reshape(len(array), -1).all(1)
    if not finite.all():
        raise InputError(f"Row {finite.argmin()} of {name} holds NaN or infinity. Fill or drop it.")
    return array


def as_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Labels `[N]`, as int64 or text."""
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{name} must hold one label for each example, as [N] or [N, 1]; it is "
            f"{list(array.shape)}. For one-hot labels, save y.argmax(1)."
        )
    labels = array.ravel()
    if labels.dtype.kind in "US":
        return np.strings.decode(labels) if labels.dtype.kind == "S" else labels
    whole = np.isfinite(labels) & (labels == np.floor(labels))
    if not whole.all():
        row = whole.argmin()
        raise InputError(
            f"Row {row} of {name} is {labels[row]}: neither a whole number nor a name."
        )
    return labels.astype(np.int64)
