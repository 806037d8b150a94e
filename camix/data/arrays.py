"""The largest inputs that camix accepts. Each is checked before the memory is allocated.

Reads `.npy` and `.npz` files, and checks inputs and labels. Nothing is unpickled.
"""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from camix.errors import InputError
from camix.runtime import resources

ARRAY_BYTES = 16 * 2**30
TABLE_BYTES = 4 * 2**30
IMAGE_PIXELS = 160_000_000
CLASSES = 100_000


def check_bytes(what: str, size: int, limit: int, remedy: str) -> None:
    """Refuses `size` bytes that are past `limit`, or more than the memory that is left."""
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB; "
            f"the limit is {limit / 2**30:g} GiB. {remedy}"
        )
    resources.check_fits(what, size, remedy)


def list_arrays(path: Path) -> list[str]:
    """The names of the arrays in an `.npz` file."""
    with _opened(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_arrays(path: Path, wanted: list[str]) -> dict[str, np.ndarray]:
    """Those of the `wanted` arrays that an `.npz` file has, whatever their letter case."""
    with _opened(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        members = {name.lower(): member for name, member in members.items()} | members
        if set(wanted).isdisjoint(members):
            raise InputError(
                f"{path} has none of the arrays that camix reads, such as "
                f"{', '.join(wanted[:4])}. It has: {', '.join(list_arrays(path))}."
            )
        found = filter(members.__contains__, dict.fromkeys(wanted))
        return {n: read_array(archive.open(members[n]), f"{n} in {path}") for n in found}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    check_is_no_table(path)
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file: {error}") from error


def check_is_no_table(path: Path) -> None:
    """Refuses a table of features, where images or arrays are wanted."""
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".parquet", ".jsonl", ".xlsx", ".xls"):
        raise InputError(
            f"{path} is a table, and camix takes rows of features from an .npz file. Make one with "
            "table = pandas.read_csv(FILE); y = table.pop('label').tolist(); "
            "numpy.savez('data.npz', x=table.to_numpy(float), y=y), leaving out y for `predict`. "
            "If the table names image files, give their folder instead."
        )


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
            check_bytes("it", size, ARRAY_BYTES, "Use a part of it")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {error}.") from error


def as_inputs(array: np.ndarray, name: str) -> np.ndarray:
    """Images `[N, H, W, C]`, uint8 if they are whole numbers that fit, or float32 rows `[N, F]`."""
    if array.ndim == 5:
        raise volumes(name, array)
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
    if array.dtype != np.float32:
        check_bytes(f"{name}, as float32,", 4 * array.size, ARRAY_BYTES, "Use less.")
    array = array.astype(np.float32, copy=False)
    axes = tuple(range(1, array.ndim))
    finite = np.isfinite(array.min(axes)) & np.isfinite(array.max(axes))
    if not finite.all():
        raise InputError(f"Row {finite.argmin()} of {name} holds NaN or infinity. Fill or drop it.")
    return array


def volumes(name: str, array: np.ndarray) -> InputError:
    """The error for an array of 3D examples."""
    return InputError(
        f"{name} is {list(array.shape)}: 3D volumes or videos, and camix classifies 2D images "
        "[N, H, W, C]. Save one slice of each, or flatten each to a row of features."
    )


def as_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Labels `[N]`, as int64 or text."""
    is_marks = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
    if is_marks and (several := array.sum(1) != 1).any():
        raise InputError(
            f"{name} holds multi-label targets: row {several.argmax()} does not mark exactly one "
            "class. camix gives each example one class; choose one column as the label."
        )
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{name} must hold one label for each example, as [N] or [N, 1]; it is "
            f"{list(array.shape)}. For one-hot labels, save y.argmax(1)."
        )
    labels = array.ravel()
    if labels.dtype.kind == "O":  # As pandas gives names.
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "US":
        return (
            np.strings.decode(labels, "utf-8", "surrogateescape")
            if labels.dtype.kind == "S"
            else labels
        )
    whole = np.isfinite(labels) & (labels == np.floor(labels))
    if not whole.all():
        row = whole.argmin()
        raise InputError(
            f"Row {row} of {name} is {labels[row]}: neither a whole number nor a name."
        )
    return labels.astype(np.int64)
