"""A user's path as a data set, as new inputs for a trained model, or as labelled examples."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camix.data.dataset import read_source
from camix.data.image_files import ImageFiles, find_images, read_class_folders, subfolders
from camix.data.images import Framing
from camix.data.source import Source, Split, splits_of
from camix.errors import InputError
from camix.runs.model import Named, check_takes_files, from_array
from camix.runtime.progress import say
from camix.tools.files import array_sets, image_folders, table_files
from camix.tools.files.columns import Columns, respelt

# In order of preference, for an `.npz` with several arrays.
_ARRAY_NAMES = ["x", "images", "features", "x_test", "test_images", "test_x", "arr_0"]


def read_data(
    path: Path,
    layout: str = "auto",
    label_column: str = "",
    group_column: str = "",
    weight_column: str = "",
    **_: object,
) -> Source:
    """The folder or the `.npz` file that `data.name` names. The rest are the other `data` keys."""
    columns = Columns(label_column, group_column, weight_column)
    if path.is_dir():
        return image_folders.read(path, layout, columns)
    return array_sets.read(path, columns=columns)


def read_files(source: Any, dtype: str, framing: Framing) -> Named:
    """A name for each of N inputs, and the inputs, from a path or an array of images' paths."""
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source), dtype, framing)
    return _from_files(Path(), [*map(os.fspath, source.tolist())], dtype, framing)


def _from_path(path: Path, dtype: str, framing: Framing) -> Named:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.suffix.lower() == ".npy":
        return from_array(table_files.read_array(path, "the array"), str(path), dtype, framing)
    if path.suffix.lower() == ".npz":
        name, array = next(iter(array_sets.read_arrays(path, _ARRAY_NAMES).items()))
        return from_array(array, f"{name} in {path}", dtype, framing)
    if not path.is_dir():
        array_sets.check_is_no_table(path)
        return _from_files(path.parent, [path.name], dtype, framing)
    names, others = find_images(path)
    if not names:
        raise InputError(f"{path} holds no images that Pillow can open.")
    if others:
        say(f"Skipped {others:,} of the files in {path}, which are not images.")
    return _from_files(path, names, dtype, framing)


def _from_files(root: Path, names: list[str], dtype: str, framing: Framing) -> Named:
    check_takes_files(dtype, framing)
    return names, ImageFiles(root, names)


def groups_in(
    source: Any, names: list[str], classes: Sequence[str], columns: Columns
) -> np.ndarray | None:
    """The group `[N]` of each input from `source`, by its `.npz` or by a table among the images."""
    if not isinstance(source, str | os.PathLike):
        return None
    if (path := Path(source)).is_dir():
        return image_folders.groups_in(path, names, classes, columns)
    is_archive = path.suffix.lower() == ".npz"
    return array_sets.groups_in(path, len(names), columns) if is_archive else None


def read_labelled(name: str, class_names: Sequence[str], columns: Columns) -> tuple[Split, str]:
    """The examples at `name`, labelled by their places in `class_names`; and how they were read.

    `name` is anything that `data.name` takes. If it has splits, its test split is read.
    """
    path = Path(name)
    homes = subfolders(path) if path.is_dir() else []
    if homes and set(respelt(homes, class_names)) <= set(class_names):  # One class is enough.
        split = read_class_folders(path, homes)
        groups = image_folders.groups_in(path, [*split.inputs], homes, columns)  # type: ignore[misc]
        source = Source(dataclasses.replace(split, groups=groups), homes)
    elif path.is_dir():
        source = image_folders.read(path, columns=columns)
    else:
        source = array_sets.read(path, False, columns) if path.is_file() else read_source(name)
    part, split = [*splits_of(source).items()][-1]  # Test, or else validation, or else train.
    names = respelt(source.class_names, class_names)
    places, how = {name: place for place, name in enumerate(class_names)}, "by name"
    if path.is_file() and all(map(str.isdigit, names)) and not any(map(str.isdigit, class_names)):
        places, how = {str(place): place for place in places.values()}, "by number, from 0"
    if unknown := [names[x] for x in np.unique(split.labels) if names[x] not in places]:
        raise InputError(
            f"{name} has the class {unknown[0]!r}, and the model knows only "
            f"{', '.join(class_names[:10])}{', ...' if len(class_names) > 10 else ''}. Rename or "
            "remove it; to test whether the model notices unknown classes, give them to --ood."
        )
    labels = np.array([places.get(name, -1) for name in names], np.int32)[split.labels]
    which = f"the {part} split of " if split is not source.train else ""
    line = f"Read {which}{name}: {len(split):,} examples of {len(np.unique(labels))} classes"
    return Split(split.inputs, labels, groups=split.groups), f"{line}, matched {how}."
