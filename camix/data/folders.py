"""Images in class folders, with or without `train`, `val` and `test` above them."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from camix.data import images
from camix.data.source import EncodedImages, Source, Split
from camix.errors import InputError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class ImageFiles(EncodedImages):
    """Image files below one folder. Their names are kept as one compact array."""

    def __init__(self, root: Path, names: np.ndarray) -> None:
        self.root, self.names = root, names

    @classmethod
    def below(cls, root: Path) -> "ImageFiles":
        """The images at any depth, in order of name. Hidden and other files are ignored."""
        names = []
        for folder, children, files in os.walk(root, followlinks=True):
            children[:] = filter(_is_visible, children)
            inside = Path(folder).relative_to(root)
            pictures = (name for name in files if name.lower().endswith(SUFFIXES))
            names += [os.fsencode(inside / name) for name in filter(_is_visible, pictures)]
        return cls(root, np.array(sorted(names), bytes))

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def open(self, index: int) -> Image.Image:
        path = str(self.root / self.name(index))
        return images.decode(path, path)

    def take(self, indices: np.ndarray) -> "ImageFiles":
        return ImageFiles(self.root, self.names[indices])


def read(root: Path) -> Source:
    """Classes are the folders' names, in sorted order."""
    children = {name.lower(): root / name for name in subfolders(root)}
    found = {
        split: children[name]
        for split, names in SPLIT_FOLDERS.items()
        for name in names
        if name in children
    }
    folders = found if "train" in found else {"train": root}
    class_names = subfolders(folders["train"])
    if len(class_names) < 2:
        raise InputError(
            f"{folders['train']} must hold a folder of images for each class, two or more; "
            f"it has {class_names or 'none'}."
        )
    splits = {name: read_split(folder, class_names) for name, folder in folders.items()}
    sizes = np.bincount(splits["train"].labels, minlength=len(class_names))
    if not sizes.all():
        raise InputError(
            f"{folders['train'] / class_names[sizes.argmin()]} holds no images "
            f"({', '.join(SUFFIXES)}). Fill or remove it."
        )
    return Source(splits["train"], class_names, splits.get("test"), splits.get("validation"))


def read_split(root: Path, class_names: Sequence[str]) -> Split:
    """The images in `root`'s class folders, which may be some of `class_names`."""
    label_of = {name: label for label, name in enumerate(class_names)}
    names, labels = [], []
    for folder in subfolders(root):
        if folder not in label_of:
            raise InputError(f"{root / folder} is no class of the training set. Rename or move it.")
        found = ImageFiles.below(root / folder).names
        names.append(np.strings.add(os.fsencode(folder + os.sep), found))
        labels.append(np.full(len(found), label_of[folder], np.int32))
    if not sum(map(len, labels)):
        raise InputError(
            f"{root} holds no images in class folders. Sort them by class, or move it."
        )
    return Split(ImageFiles(root, np.concatenate(names)), np.concatenate(labels))


def subfolders(root: Path) -> list[str]:
    return sorted(path.name for path in root.iterdir() if path.is_dir() and _is_visible(path.name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
