"""The benchmark sets by their published sizes alone, to count a run's cost without its data."""

from pathlib import Path
from typing import Any

import numpy as np

from camix.data import splits
from camix.data.dataset import DataInfo, Dataset
from camix.data.image_files import ImageFiles
from camix.data.source import Split

# The training images, their shape, and the classes.
SIZES = {
    "fashion_mnist": (60_000, (28, 28, 1), 10),
    "cifar10": (50_000, (32, 32, 3), 10),
    "cifar100": (50_000, (32, 32, 3), 100),
    "imagenet": (1_281_167, (224, 224, 3), 1_000),
}


def blank_dataset(name: str, image_size: int = 0, stream: bool = False, **keys: Any) -> Dataset:
    """Splits of the sizes that these `data` keys give. Their images take no memory."""
    count, shape, classes = SIZES[name]
    shape = (image_size, image_size, shape[-1]) if image_size else shape
    labels = np.arange(count, dtype=np.int32) % classes

    def blank(ids: np.ndarray) -> Split:
        if stream:
            return Split(ImageFiles(Path(), [""] * len(ids)), labels[ids])
        return Split(np.broadcast_to(np.uint8(0), (len(ids), *shape)), labels[ids])

    parts = {part: blank(ids) for part, ids in splits.choose(labels, {"test"}, **keys).items()}
    moments = (128.0,) * shape[-1], (64.0,) * shape[-1]
    info = DataInfo(tuple(map(str, range(classes))), shape, "uint8", *moments, fingerprint="")
    return Dataset(parts.pop("train"), parts, info)
