"""Reads `.npy` and `.npz` files. Nothing is unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from camix.data.arrays import ARRAY_BYTES, check_bytes
from camix.errors import InputError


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
