"""Which of an image set's folders are its splits, whatever they are called or wrapped in."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from camix.data.image_files import subfolders
from camix.data.sources import label_tables
from camix.errors import InputError

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("dev", "val", "valid", "validation"),
    "test": ("test", "testing"),
}


def split_named(name: str) -> str | None:
    """The split that a name such as `seg_train`, `TestSet` or `val2017` speaks of."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = {re.sub(r"(?<=...)(set|data|images|labels)$", "", word) for word in words}
    found = [split for split, spellings in SPLIT_WORDS.items() if stems & set(spellings)]
    return found[0] if len(found) == 1 else None


def find_splits(root: Path) -> dict[str, Path]:
    """The folder of each split, if one is for training."""
    named = collections.defaultdict(list)
    for name in subfolders(root):
        named[split_named(name)].append(name)
    found = {}
    for split, words in SPLIT_WORDS.items():
        names = [name for name in named[split] if name.lower() in words][-1:] or named[split]
        if len(names) > 1 and all(len(subfolders(unwrapped(root / name))) > 1 for name in names):
            raise InputError(
                f"{' and '.join(names)} in {root} could each be the {split} split. "
                f"Rename the one that is to {split}."
            )
        if len(names) == 1:
            found[split] = root / names[0]
    return found if "train" in found else {}


def unwrapped(folder: Path, classes: Sequence[str] = ()) -> Path:
    """Inside any folders that only wrap another, as in `seg_train/seg_train/`."""
    inner = subfolders(folder)
    is_wrapper = len(inner) == 1 and inner[0] not in classes and subfolders(folder / inner[0])
    if is_wrapper and not label_tables.tables_in(folder, ".csv", ".tsv"):
        return unwrapped(folder / inner[0], classes)
    return folder


def below(root: Path, folder: Path, images: Iterable[str]) -> dict[str, str]:
    """For each of the images that is in `folder`, its path from there."""
    start = "" if folder == root else f"{folder.relative_to(root)}{os.sep}"
    return {image: image.removeprefix(start) for image in images if image.startswith(start)}
