"""Corrupted test sets: the published files, or generated ones. Never one in place of the other."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from camix.data.corruptions import SEVERITIES, TYPES, corrupt
from camix.data.dataset import Dataset
from camix.data.image_files import read_class_folders
from camix.data.images import are_pictures
from camix.data.source import Split
from camix.data.sources.download import data_directory
from camix.data.splits import stratified_order
from camix.errors import InputError

Choose = Callable[[np.ndarray], np.ndarray]  # From a set's labels [N], the rows [n] to take.
_Whole = Callable[[str, int], Split]  # From a corruption's name and severity.


class Reader(Protocol):
    """Loads one corrupted set: the rows that are chosen, or else as many as its limit allows."""

    def __call__(self, name: str, severity: int, choose: Choose | None = None) -> Split: ...


PUBLISHED = {
    "cifar10": ("CIFAR-10-C", 2535967),
    "cifar100": ("CIFAR-100-C", 3555552),
    "imagenet": ("ImageNet-C", 2235448),
}
LARGEST_GENERATED_SIDE = 128


def origin(name: str, choice: str) -> str:
    """Resolves `data.corruptions`: "auto" is "published" for the sets that have such files."""
    if choice == "published" and name not in PUBLISHED:
        raise InputError(f"{name} has no published corruptions. Use data.corruptions=generated.")
    return choice if choice != "auto" else "published" if name in PUBLISHED else "generated"


def corrupted_sets(
    name: str, directory: str, choice: str, dataset: Dataset, split: str = "test", limit: int = 0
) -> Reader:
    """Checks that all 75 sets can be had, and returns the function that loads one of them.

    They corrupt `split`, cut to a stratified `limit` images if that is not 0.
    """
    if split not in dataset.held_out:
        raise InputError(f"This run has no {split}. Train it with --config.data.{split}=0.1.")
    if split != "test" and dataset.resize:
        raise InputError("With a pretrained model, only the test split can be corrupted.")
    is_generated = origin(name, choice) == "generated"
    if split != "test" and not is_generated:
        raise InputError(
            f"The published corruptions are of the test split. For the {split}, pass "
            "--config.data.corruptions=generated."
        )
    whole = _to_corrupt(dataset, split) if is_generated else _published(name, directory, dataset)

    def read(name: str, severity: int, choose: Choose | None = None) -> Split:
        found = whole(name, severity)
        if choose:
            found = found.take(choose(found.labels))
        elif limit:
            found = found.take(np.sort(stratified_order(found.labels)[:limit]))
        if not is_generated:
            return found
        return dataclasses.replace(found, inputs=corrupt(np.asarray(found.inputs), name, severity))

    return read


def clean_set(dataset: Dataset, split: str) -> Split:
    """The examples that are corrupted, as they are."""
    own = dataset.held_out[split]
    return dataclasses.replace(own, inputs=_test_images(dataset)) if split == "test" else own


def _published(name: str, directory: str, dataset: Dataset) -> _Whole:
    title, record = PUBLISHED[name]
    home = data_directory(directory)
    roots = (parent / form for parent in (home, home.parent) for form in (title, title.lower()))
    root = next(filter(Path.is_dir, roots), home / title)
    try:
        return _class_folders(root, dataset) if name == "imagenet" else _arrays(root, dataset)
    except (OSError, ValueError, EOFError) as error:
        other = "" if name == "imagenet" else ", or pass --config.data.corruptions=generated"
        raise InputError(
            f"{error}. Unpack {title} from https://zenodo.org/records/{record} into {root}{other}."
        ) from error


def _test_images(dataset: Dataset) -> Any:
    """A pretrained model resizes its inputs itself, so it is given the originals corrupted."""
    return dataset.originals if dataset.resize else dataset.held_out["test"].inputs


def _to_corrupt(dataset: Dataset, split: str) -> _Whole:
    clean = clean_set(dataset, split)
    images: Any = clean.inputs
    is_array = isinstance(images, np.ndarray)
    if not (is_array and are_pictures(images)) or max(images.shape[1:]) > LARGEST_GENERATED_SIDE:
        found = f"{images.dtype} {list(images.shape[1:])}" if is_array else "read from its files"
        raise InputError(
            "Corruptions can be generated for grey or RGB uint8 images in memory, of up to "
            f"{LARGEST_GENERATED_SIDE} pixels a side. This data is {found}."
        )
    return lambda name, severity: clean


def _arrays(root: Path, dataset: Dataset) -> _Whole:
    """`NAME.npy` holds the five severities one after another."""

    def mapped(name: str) -> np.ndarray:
        try:
            return np.load(root / f"{name}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"{root / name}.npy is missing or damaged ({error})") from error

    labels, classes = mapped("labels"), np.arange(len(dataset.info.class_names))
    if labels.ndim != 1 or not labels.size or labels.size % 5 or not np.isin(labels, classes).all():
        raise ValueError(f"{root / 'labels.npy'} must hold five equal runs of this data's labels")
    wanted = (len(labels), *_test_images(dataset).shape[1:])
    for name in TYPES:
        if (array := mapped(name)).shape != wanted or array.dtype != np.uint8:
            found = f"{array.dtype} {list(array.shape)}"
            raise ValueError(f"{root / name}.npy must be uint8 {list(wanted)}; it is {found}")

    def read(name: str, severity: int) -> Split:
        images, own = (np.split(x, len(SEVERITIES))[severity - 1] for x in (mapped(name), labels))
        return Split(images, own.astype(np.int32))

    return read


def _class_folders(root: Path, dataset: Dataset) -> _Whole:
    """`NAME/SEVERITY/CLASS/`, with or without the archives' groups (`blur/`, `noise/`) above."""

    @functools.cache
    def folder(name: str, severity: int) -> Path:
        direct = root / name / str(severity)
        found = next(filter(Path.is_dir, [direct, *root.glob(f"*/{name}/{severity}")]), None)
        if found is None:
            raise FileNotFoundError(f"{direct} is missing")
        return found

    for name in TYPES:
        for severity in SEVERITIES:
            folder(name, severity)
    return lambda name, severity: read_class_folders(
        folder(name, severity), dataset.info.class_names
    )
