"""ImageNet (ILSVRC 2012), from class folders or from TFDS. It cannot be downloaded."""

import dataclasses

from camix.data.image_files import read_class_folders, subfolders
from camix.data.source import Source
from camix.data.sources import tfds
from camix.data.sources.download import data_directory
from camix.errors import InputError

MEAN = [255 * x for x in (0.485, 0.456, 0.406)]
STD = [255 * x for x in (0.229, 0.224, 0.225)]


def read(directory: str) -> Source:
    """The official validation images are the test set, so no mixing policy reads them."""
    if "://" in directory:
        return _from_tfds(directory)
    home = data_directory(directory)
    for root in (home, home / "imagenet"):
        if (root / "train").is_dir() and (root / "val").is_dir():
            class_names = subfolders(root / "train")
            train, test = (
                read_class_folders(root / part, class_names) for part in ("train", "val")
            )
            return Source(train, class_names, test, mean=MEAN, std=STD)
    if (home / "imagenet2012").is_dir():
        return _from_tfds(str(home))
    raise InputError(
        f"ImageNet is not in {home}. Set --config.data.dir to a folder with train/CLASS/ and "
        "val/CLASS/, or to a TFDS folder with imagenet2012/. It is available from image-net.org."
    )


def _from_tfds(directory: str) -> Source:
    return dataclasses.replace(tfds.read("imagenet2012", directory), mean=MEAN, std=STD)
