"""New inputs for a trained model, brought into the form that it was trained on."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from camix.data import images, npz
from camix.data.dataset import DataInfo
from camix.data.folders import SUFFIXES, ImageFiles
from camix.data.source import EncodedImages
from camix.errors import InputError

# In order of preference, for an `.npz` with several arrays.
_ARRAY_NAMES = ["x", "images", "features", "x_test", "test_images", "test_x", "arr_0"]


def read_inputs(source: Any, info: DataInfo) -> tuple[list[str], np.ndarray | EncodedImages]:
    """A name for each input, and the inputs, from an array or a path."""
    if isinstance(source, EncodedImages):
        return [str(row) for row in range(len(source))], source
    if not isinstance(source, str | os.PathLike):
        return _from_array(np.asarray(source), "The input", info)
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.suffix.lower() == ".npy":
        return _from_array(npz.read_array(path.open("rb"), str(path)), str(path), info)
    if path.suffix.lower() == ".npz":
        arrays = npz.read_arrays(path, _ARRAY_NAMES)
        name = min(arrays, key=_ARRAY_NAMES.index)
        return _from_array(arrays[name], f"{name} in {path}", info)
    if info.dtype != "uint8" or info.shape[-1] not in (1, 3):
        raise InputError(
            f"This model was trained on {info.dtype} arrays of {list(info.shape)}, not on image "
            "files. Give it an .npy or .npz file of such arrays."
        )
    files = (
        ImageFiles.below(path)
        if path.is_dir()
        else ImageFiles(path.parent, np.array([os.fsencode(path.name)]))
    )
    if not len(files):
        raise InputError(f"{path} holds no images ({', '.join(SUFFIXES)}).")
    return [files.name(index) for index in range(len(files))], files


def _from_array(array: np.ndarray, name: str, info: DataInfo) -> tuple[list[str], np.ndarray]:
    is_flat = array.ndim == 2 and array.shape[1] == math.prod(info.shape)
    if is_flat and len(info.shape) > 1:  # It would pass for one wide picture.
        raise InputError(f"{name} holds flattened images. Reshape it to {['N', *info.shape]}.")
    inputs = npz.as_inputs(array[None] if _is_one_example(array.shape, info.shape) else array, name)
    if inputs.dtype != info.dtype:
        raise InputError(
            f"{name} must be on the training data's scale, which was "
            f"{'images of whole numbers from 0 to 255' if info.dtype == 'uint8' else 'floats'}; "
            f"it is {array.dtype} {list(array.shape)}."
        )
    if inputs.dtype == np.uint8 and {inputs.shape[-1], info.shape[-1]} <= {1, 3}:
        inputs = images.to_array(inputs, info.shape)
    if inputs.shape[1:] != info.shape:
        raise InputError(f"{name} must be shaped {['N', *info.shape]}; it is {list(array.shape)}.")
    return [str(row) for row in range(len(inputs))], inputs


def _is_one_example(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Three axes are either an image `[H, W, C]` or grey images `[N, H, W]`."""
    if len(expected) == 1:
        return len(shape) == 1
    is_grey_batch = (*shape[1:], 1) == expected
    return len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4 and not is_grey_batch)
