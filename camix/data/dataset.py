"""From a data set's name to its splits, ready to train on."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from camix import plugins
from camix.data import example_hashes, image_files, images, splits
from camix.data.image_files import ImageFiles
from camix.data.images import Framing, Resize
from camix.data.source import CLASSES, EncodedImages, Source, Split, as_labels, checked, splits_of
from camix.data.sources import cifar, imagenet, small, tfds
from camix.data.splits import Pool, check_not_empty
from camix.errors import InputError, unknown
from camix.runtime import process
from camix.tool_table import tool

READERS: dict[str, Callable[[str], Source]] = {
    "digits": lambda directory: small.digits(),
    "five_clusters": lambda directory: small.five_clusters(),
    "fashion_mnist": small.fashion_mnist,
    "cifar10": functools.partial(cifar.read, classes=10),
    "cifar100": functools.partial(cifar.read, classes=100),
    "imagenet": imagenet.read,
}
# Each benchmark's number of training images, their shape, and its number of classes.
SIZES = {
    "fashion_mnist": (60_000, (28, 28, 1), 10),
    "cifar10": (50_000, (32, 32, 3), 10),
    "cifar100": (50_000, (32, 32, 3), 100),
    "imagenet": (1_281_167, (224, 224, 3), 1_000),
}
_ORDER = ("train", "validation", "test", "holdout")  # The fingerprint depends on it.


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """What a trained model must remember of its data. It is saved in `run.json`."""

    class_names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fingerprint: str
    pixel_range: tuple[int, int] = images.FULL_RANGE
    contents: str = ""  # A digest of streamed files, of which the fingerprint sees only a sample.

    def is_same_data(self, other: "DataInfo") -> bool:
        """Whether the examples and class names are the same, as far as both recorded them."""
        both_streamed = self.contents and other.contents
        return (self.fingerprint, self.class_names) == (other.fingerprint, other.class_names) and (
            not both_streamed or self.contents == other.contents
        )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "DataInfo":
        """From the entry "data" of `run.json`."""
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        return cls(**fields)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What a learner gets. `held_out` has `validation`, `test` and, if asked for, `holdout`.

    Attributes:
        reading: a line that tells the user how their files were understood.
        originals: the test images as the source has them, before any resizing.
        resize: a pretrained model's, by which the images were framed or are to be.
        folds: each training example's fold `[N]`, where validation is by cross-validation.
        hashes: the `example_hashes.of_examples` of each split.
    """

    train: Split
    held_out: dict[str, Split]
    info: DataInfo
    reading: str = ""
    originals: np.ndarray | EncodedImages | None = None
    resize: Resize | None = None
    folds: np.ndarray | None = None
    hashes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def framing(self) -> Framing:
        """How an image file becomes one of its inputs."""
        is_streamed = isinstance(self.train.inputs, EncodedImages)
        framing = framing_of(self.info, is_streamed)
        return framing._replace(resize=self.resize) if is_streamed else framing


def framing_of(info: DataInfo, is_streamed: bool) -> Framing:
    """A streamed run trains on random crops, and so is evaluated on a central one."""
    return Framing(info.shape, images.CENTRAL_SHARE if is_streamed else 1.0, info.pixel_range)


def is_published(name: str) -> bool:
    """Whether `data.name` is a benchmark, whose splits stay as they are so that figures compare."""
    return name in READERS or name.startswith("tfds:")


def is_path(name: str) -> bool:
    """Whether `data.name` is a folder or a file of data, and not a reader's name."""
    return not (is_published(name) or plugins.is_reference(name))


def load_dataset(
    name: str,
    dir: str = "",
    image_size: int = 0,
    stream: bool = False,
    pixel_range: tuple[int, int] | None = None,
    copies: str = "together",
    earlier: bytes = b"",
    steered: bytes = b"",
    **keys: Any,
) -> Dataset:
    """Reads and splits a data set. The arguments are the config's `data` keys.

    `pixel_range` is black and white in 16-bit files; by default it is found from the training set.
    `earlier` and `steered` keep what earlier runs have used out of the held-out splits, as
    `Pool.separate` describes.
    """
    source = read_source(name, dir, **keys)
    pool = Pool(name, source.train, held_out_of(source), **keys)
    inputs = [part.inputs for part in pool.parts]
    with images.naming_all_unreadable(*inputs):
        framing = Framing(
            _input_shape(pool, image_size, stream), pixel_range=pixel_range or pixel_range_of(pool)
        )
        framed = None if stream else [images.to_array(x, framing) for x in inputs]
        if streams_files := stream and isinstance(inputs[0], ImageFiles):
            digests = pool.gather(image_files.survey)
            contents = example_hashes.of_digests(digests)
        else:
            contents = pool.gather(example_hashes.of_inputs)
        if framed and any(a is not b for a, b in zip(framed, inputs, strict=True)):
            # The pixels tell a copy that is saved in another format.
            pixels = np.concatenate([*map(example_hashes.of_inputs, framed)])
            contents = np.column_stack([contents, pixels])

        copies = "apart" if is_published(name) else copies
        groups = example_hashes.group_numbers(contents, pool.group_hashes, copies)
        hashes = example_hashes.of_examples(contents, pool.group_hashes)
        pool.separate(groups, hashes, earlier, steered)
        ids = {part: pool.ids[part] for part in _ORDER if part in pool.ids}
        parts = {part: pool.split(part, framed) for part in ids}
        info = describe(source, parts, framing)
    if streams_files:
        in_order = digests[np.concatenate([*ids.values()])]
        info = dataclasses.replace(info, contents=hashlib.sha256(in_order.data).hexdigest()[:16])
    return Dataset(
        parts.pop("train"),
        parts,
        info,
        reading=" ".join([*_how_it_was_read(source, framing), *pool.notes]),
        originals=pool.split("test").inputs,
        hashes={part: hashes[rows] for part, rows in ids.items()},
    )


def dataset_of_arrays(train: Any, validation: Any) -> Dataset:
    """Two pairs of `inputs [N, ...]` and `labels [N]`, checked and taken as they are split."""
    given = {"train": Split(*train), "validation": Split(*validation)}
    check_not_empty("The data", given)
    labels = np.concatenate([as_labels(np.asarray(x.labels), "the data") for x in given.values()])
    if labels.dtype.kind != "i" or labels.max() >= CLASSES:
        raise InputError("The labels must be the classes' numbers, counting from 0.")
    names = [str(label) for label in range(labels.max() + 1)]
    source = checked(Source(given["train"], names, validation=given["validation"]), "the data")
    parts = splits_of(source)
    info = describe(source, parts, Framing(np.asarray(parts["train"].inputs).shape[1:]))
    return Dataset(parts.pop("train"), parts, info)


def blank_dataset(name: str, image_size: int = 0, stream: bool = False, **keys: Any) -> Dataset:
    """A benchmark's splits with blank images, which take no memory, to count a run's FLOPs."""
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


def read_source(name: str, dir: str = "", **keys: Any) -> Source:
    """The data that `data.name` names, checked and not yet split. `keys` are other `data` keys."""
    if name.startswith("tfds:"):
        source = tfds.read(name.removeprefix("tfds:"), dir)
    elif not is_path(name):
        found = plugins.find("data.name", name, READERS)
        source = found(dir) if callable(found) else found
    elif (path := Path(name)).exists():
        source = tool("reading your own data")(path, **keys)
    else:
        hint = unknown("data.name", path.name, [*READERS, "tfds:NAME", "FOLDER", "FILE.npz"])
        raise InputError(f"{hint} There is no file or folder {path}.")
    name = plugins.short_name(name)
    source = checked(source, name, keys.get("group_column", ""))
    size = sum(getattr(split.inputs, "nbytes", 0) for split in splits_of(source).values())
    process.check_fits(f"Splitting {name}", 2 * size, "Use a part of it.")
    return source


def held_out_of(source: Source) -> dict[str, Split]:
    """The validation and test splits that the data itself gives."""
    return {part: split for part, split in splits_of(source).items() if part != "train"}


def pixel_range_of(pool: Pool) -> tuple[int, int]:
    """Black and white in 16-bit files, from the training images alone."""
    if isinstance(files := pool.parts[0].inputs, ImageFiles):
        return images.find_pixel_range(files.take(pool.ids["train"]))
    return images.FULL_RANGE


def _input_shape(pool: Pool, image_size: int, stream: bool) -> tuple[int, ...]:
    inputs = pool.parts[0].inputs
    if isinstance(inputs, EncodedImages):
        train = inputs.take(pool.ids["train"])
        return (image_size, image_size, 3) if image_size else images.typical_shape(train)
    if stream:
        raise InputError(
            "data.stream is for image folders and TFDS. Set it to false for this data."
        )
    if not image_size:
        return inputs.shape[1:]
    if not images.are_pictures(inputs):
        raise InputError(
            "data.image_size resizes grey or RGB uint8 images. Set it to 0 for this data."
        )
    return image_size, image_size, inputs.shape[-1]


def _how_it_was_read(source: Source, framing: Framing) -> list[str]:
    """Sentences on a user's own files; none for a built-in set."""
    if not source.reading:
        return []
    sentences = [source.reading]
    if made := " and ".join(x for x in ("validation", "test") if x not in splits_of(source)):
        sentences.append(f"Examples for {made} are set aside from train.")
    if framing.pixel_range != images.FULL_RANGE:
        black, white = framing.pixel_range
        sentences.append(f"16-bit pixels are black at {black} and white at {white}.")
    return sentences


def describe(source: Source, parts: dict[str, Split], framing: Framing) -> DataInfo:
    """What a run records of these splits of `source`."""
    sample = _sample(parts["train"], framing)
    values, mean, std = sample.reshape(-1, sample.shape[-1]), source.mean, source.std
    if mean is None:
        mean = values.mean(0, dtype=np.float64)
    if std is None:
        std = [x if x > 0 else 1 for x in values.std(0, dtype=np.float64)]
    return DataInfo(
        class_names=tuple(source.class_names),
        shape=framing.shape,
        dtype=sample.dtype.name,
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        fingerprint=_fingerprint(parts, sample),
        pixel_range=framing.pixel_range,
    )


def _sample(train: Split, framing: Framing) -> np.ndarray:
    """Evenly spaced training inputs: enough for a mean and a standard deviation."""
    size = math.prod(framing.shape)
    wanted = 64 if isinstance(train.inputs, EncodedImages) else max(2**23 // size, 64)
    indices = np.linspace(0, len(train) - 1, min(wanted, len(train))).astype(int)
    return images.to_array(train.take(indices).inputs, framing)


def _fingerprint(parts: dict[str, Split], sample: np.ndarray) -> str:
    """Covers all labels and all inputs in memory; of streamed images, the sample."""
    digest = hashlib.sha256(np.ascontiguousarray(sample).data)
    for split in parts.values():
        for array in (split.inputs, split.labels):
            if isinstance(array, np.ndarray):
                digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
