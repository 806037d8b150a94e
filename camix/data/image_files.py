"""Image files on disk: finding them, labelling them by folder, and hashing them."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pooch
from PIL import Image
from tqdm import tqdm

from camix.data import images
from camix.data.source import EncodedImages, Split
from camix.errors import InputError
from camix.runtime import hosts

CACHE_SURVEY_ABOVE_BYTES = 2**26
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow only recognises these.
_OTHER_PICTURES = (
    *images.HEIC_SUFFIXES,
    *(".arw", ".avif", ".cr2", ".cr3", ".dcm", ".dng", ".jxl", ".nef", ".orf", ".raf", ".rw2"),
)


class ImageFiles(EncodedImages):
    """Image files below one folder. Their names are kept as one compact array."""

    def __init__(self, root: Path, names: Iterable[str] | np.ndarray) -> None:
        self.root = root
        is_compact = isinstance(names, np.ndarray)
        self.names: Any = names if is_compact else np.array([*map(os.fsencode, names)], bytes)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self.names)

    def name(self, index: int) -> str:
        """An image's path from the root."""
        return os.fsdecode(self.names[index])

    def file(self, index: int) -> tuple[str, str]:
        """An image's whole path, twice: to open it, and to name it."""
        return (str(self.root / self.name(index)),) * 2

    def take(self, indices: np.ndarray) -> "ImageFiles":
        """The files at `indices [n]`."""
        return ImageFiles(self.root, self.names[indices])


def find_images(root: Path) -> tuple[list[str], int]:
    """The paths from `root` of the images at any depth, in order; and how many other files it has.

    Hidden files and folders are not counted. A picture that Pillow cannot open is refused, unless
    one of the same name is there in a format that it can, as beside a camera's raw file.
    """
    names = []
    for folder, children, files in os.walk(root, followlinks=True):
        children[:] = filter(is_visible, children)
        inside = os.path.relpath(folder, root) + os.sep if folder != str(root) else ""
        names += [inside + name for name in filter(is_visible, files)]
    pictures = sorted((name for name in names if is_image(name)), key=os.fsencode)
    stems = {name.rpartition(".")[0] for name in pictures}
    unread = [name for name in names if name.lower().endswith(_OTHER_PICTURES)]
    if unread := sorted(name for name in unread if name.rpartition(".")[0] not in stems):
        raise InputError(
            f"{root} holds {len(unread):,} pictures that cannot be read, such as {unread[0]}. "
            f"{images.remedy_for(unread[0]) or 'Save them as PNG or JPEG, or move them away.'}"
        )
    return pictures, len(names) - len(pictures)


def read_class_folders(root: Path, class_names: Sequence[str]) -> Split:
    """The images in `root`'s class folders, which may be some of `class_names`."""
    if not (classes := folder_classes(root, find_images(root)[0], class_names)):
        raise InputError(f"{root} holds no images in class folders. Sort them by class.")
    return Split(*labelled_files(root, classes, class_names))


def folder_classes(root: Path, names: Iterable[str], class_names: Sequence[str]) -> dict[str, str]:
    """The class of each of the images that is in a class folder, by its path from `root`."""
    if others := sorted(set(subfolders(root)) - set(class_names)):
        raise InputError(f"{root / others[0]} is no class of the training set. Rename or move it.")
    return {name: name.partition(os.sep)[0] for name in names if os.sep in name}


def labelled_files(
    root: Path, classes: Mapping[str, str], class_names: Sequence[str]
) -> tuple[ImageFiles, np.ndarray]:
    """The images below `root` that have `classes`, and their labels; by label and then by path."""
    label_of = {name: label for label, name in enumerate(class_names)}
    for image, name in classes.items():
        if name not in label_of:
            raise InputError(f"{root / image} is given the class {name!r}, which training lacks.")
    names = sorted(classes, key=lambda image: (label_of[classes[image]], os.fsencode(image)))
    labels = np.array([label_of[classes[image]] for image in names], np.int32)
    return ImageFiles(root, names), labels


def subfolders(root: Path) -> list[str]:
    """The names of the visible folders in `root`, in order."""
    with os.scandir(root) as entries:
        return sorted(each.name for each in entries if each.is_dir() and is_visible(each.name))


def is_visible(name: str) -> bool:
    """Whether a file or folder is the user's, and not the system's."""
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    """Whether Pillow decodes files with this suffix."""
    return name.lower().endswith(_suffixes())


@functools.cache
def _suffixes() -> tuple[str, ...]:
    formats = Image.registered_extensions()
    decoded = (Image.OPEN.keys() | {"MPO"}) - _NOT_DECODED
    return tuple(suffix for suffix, name in formats.items() if name in decoded)


def survey(files: ImageFiles) -> np.ndarray:
    """The SHA-256 of each file, as uint8 `[N, 32]`. All of them must be readable.

    Each host reads its part. A large set's answer is cached until a name, size or time changes.
    """

    def digests(rows: range) -> np.ndarray:
        stamp, size, own = hashlib.sha256(), 0, files.take(np.array(rows, int))
        for path in (own.file(index)[0] for index in range(len(own))):
            with images.reading(path):
                status = Path(path).stat()
            stamp.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}"))
            size += status.st_size
        home = pooch.os_cache("camix") if size > CACHE_SURVEY_ABOVE_BYTES else None
        read = joblib.Memory(home, verbose=0).cache(_read_all, ignore=["files"])
        return read(own, stamp.hexdigest())

    return hosts.in_shares(digests, len(files))


def _read_all(files: ImageFiles, stamp: str) -> np.ndarray:
    def read(index: int) -> np.ndarray:
        path, name = files.file(index)
        with images.opened(path, name) as image:
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
        return np.frombuffer(hashlib.sha256(Path(path).read_bytes()).digest(), np.uint8)

    each = images.on_every_core(read, len(files))
    shown = tqdm(each, "Checking images", len(files), False, delay=5, mininterval=5)
    return np.fromiter(shown, np.dtype((np.uint8, 32)), len(files))
