"""From a data set's name to its splits, ready to train on.

The benchmark sets by their published sizes alone, to count a run's cost without its data.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from camix import plugins
from camix.data import arrays, example_hashes, groups, image_files, images, leaks, splits
from camix.data.image_files import ImageFiles
from camix.data.images import Framing, Resize
from camix.data.leaks import Pool
from camix.data.source import EncodedImages, Source, Split
from camix.data.sources import cifar, fashion_mnist, imagenet, tfds, toy
from camix.errors import InputError, unknown
from camix.runtime import resources
from camix.tools.files import image_folders, npz
from camix.tools.files.columns import Columns, plain

READERS: dict[str, Callable[[str], Source]] = {
    "digits": lambda directory: toy.digits(),
    "five_clusters": lambda directory: toy.five_clusters(),
    "fashion_mnist": fashion_mnist.read,
    "cifar10": functools.partial(cifar.read, classes=10),
    "cifar100": functools.partial(cifar.read, classes=100),
    "imagenet": imagenet.read,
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
        example_marks: the `marks.of_examples` of each split.
    """

    train: Split
    held_out: dict[str, Split]
    info: DataInfo
    reading: str = ""
    originals: np.ndarray | EncodedImages | None = None
    resize: Resize | None = None
    folds: np.ndarray | None = None
    example_marks: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def framing(self) -> Framing:
        """How an image file becomes one of its inputs."""
        is_streamed = isinstance(self.train.inputs, EncodedImages)
        return framing_of(self.info, is_streamed)._replace(
            resize=(is_streamed and self.resize) or None
        )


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
    `earlier` has the marks of what earlier runs have trained on, and `steered` of what their
    mixing policies have read.
    """
    source = read_source(name, dir, **keys)
    given = {part: own for part in ("validation", "test") if (own := getattr(source, part))}
    made = splits.choose(source.train.labels, given, **keys)
    check_not_empty(name, made)
    pool = Pool.of(source, made, given)
    with images.naming_all_unreadable(*(split.inputs for split in pool.parts)):
        framing = _framing(source.train, made["train"], image_size, stream, pixel_range)
        framed = pool if stream else pool.in_memory(framing)
        streams_files = stream and isinstance(source.train.inputs, image_files.ImageFiles)
        digests = pool.gather(image_files.survey) if streams_files else None
        contents = (
            _content_marks(pool, framed) if digests is None else example_hashes.of_digests(digests)
        )

        known = example_hashes.of_examples(contents, pool.group_marks)
        copies = "apart" if is_published(name) else copies
        links = leaks.links_of(contents, pool.group_marks, copies)
        found = pool.separate(links, known, earlier, steered)
        ids = {part: found.ids[part] for part in _ORDER if part in found.ids}
        parts = framed.splits(ids, found)
        info = describe(source, parts, framing)
    if digests is not None:
        in_order = digests[np.concatenate([*ids.values()])]
        info = dataclasses.replace(info, contents=hashlib.sha256(in_order.data).hexdigest()[:16])
    reading = " ".join(filter(None, [_reading(source, framing), *found.sentences]))
    originals = pool.splits({"test": ids["test"]}, found)["test"].inputs
    own = {part: known[rows] for part, rows in ids.items()}
    return Dataset(parts.pop("train"), parts, info, reading, originals, example_marks=own)


def dataset_of_arrays(train: Any, validation: Any) -> Dataset:
    """Two pairs of `inputs [N, ...]` and `labels [N]`, checked and taken as they are split."""
    given = {"train": Split(*train), "validation": Split(*validation)}
    check_not_empty("The data", given)
    labels = np.concatenate(
        [arrays.as_labels(np.asarray(x.labels), "the data") for x in given.values()]
    )
    if labels.dtype.kind != "i" or labels.max() >= arrays.CLASSES:
        raise InputError("The labels must be the classes' numbers, counting from 0.")
    names = [str(label) for label in range(labels.max() + 1)]
    source = _checked(Source(given["train"], names, validation=given["validation"]), "the data", "")
    parts = {name: getattr(source, name) for name in given}
    info = describe(source, parts, Framing(parts["train"].inputs.shape[1:]))
    return Dataset(parts.pop("train"), parts, info)


def _framing(
    train: Split,
    ids: np.ndarray,
    image_size: int,
    stream: bool,
    pixel_range: tuple[int, int] | None,
) -> Framing:
    """From the training images alone, which are at `ids`. All of an array's are alike."""
    train = train.take(ids) if isinstance(train.inputs, EncodedImages) else train
    if not pixel_range and isinstance(train.inputs, image_files.ImageFiles):
        pixel_range = images.find_pixel_range(train.inputs)
    shape = _input_shape(train, image_size, stream)
    return Framing(shape, pixel_range=pixel_range or images.FULL_RANGE)


def _content_marks(given: Pool, framed: Pool) -> np.ndarray:
    """Of each example as it is `given`; and as `framed`, which tells a copy in another format."""
    is_same = all(a.inputs is b.inputs for a, b in zip(given.parts, framed.parts, strict=True))
    pools = [given] if is_same else [given, framed]
    return np.column_stack([pool.gather(example_hashes.of_inputs) for pool in pools])


def read_source(
    name: str,
    dir: str = "",
    layout: str = "auto",
    label_column: str = "",
    group_column: str = "",
    weight_column: str = "",
    **_: object,
) -> Source:
    """The data that `data.name` names, checked and not yet split."""
    columns = Columns(label_column, group_column, weight_column)
    source = _checked(_read(name, dir, layout, columns), plugins.short_name(name), group_column)
    given = (getattr(source, part) for part in ("train", "validation", "test"))
    size = sum(getattr(split.inputs, "nbytes", 0) for split in given if split)
    resources.check_fits(f"Splitting {plugins.short_name(name)}", 2 * size, "Use a part of it.")
    return source


def check_not_empty(name: str, parts: Mapping[str, Sized]) -> None:
    """Refuses splits of the data called `name` that have no example."""
    for part, split in parts.items():
        if not len(split):
            raise InputError(f"{name} has too few examples to spare any for the {part} split.")


def describe(source: Source, parts: dict[str, Split], framing: Framing) -> DataInfo:
    """What a run records of these splits of `source`."""
    sample = _sample(parts["train"], framing)
    mean = _means(sample) if source.mean is None else source.mean
    std = _deviations(sample) if source.std is None else source.std
    return DataInfo(
        class_names=tuple(source.class_names),
        shape=framing.shape,
        dtype=sample.dtype.name,
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        fingerprint=_fingerprint(parts, sample),
        pixel_range=framing.pixel_range,
    )


def _reading(source: Source, framing: Framing) -> str:
    if not source.reading:
        return ""
    made = " and ".join(part for part in ("validation", "test") if not getattr(source, part))
    sentences = [
        source.reading,
        *([f"Examples for {made} are set aside from train."] if made else []),
    ]
    if framing.pixel_range != images.FULL_RANGE:
        sentences.append(
            "16-bit pixels are black at {} and white at {}.".format(*framing.pixel_range)
        )
    return " ".join(sentences)


def _read(name: str, directory: str, layout: str, columns: Columns) -> Source:
    if name.startswith("tfds:"):
        return tfds.read(name.removeprefix("tfds:"), directory)
    if not is_path(name):
        found = plugins.find("data.name", name, READERS)
        return found(directory) if callable(found) else found
    path = Path(name)
    if path.is_dir():
        return image_folders.read(path, layout, columns)
    if path.is_file():
        return npz.read(path, columns=columns)
    hint = unknown("data.name", path.name, [*READERS, "tfds:NAME", "FOLDER", "FILE.npz"])
    raise InputError(f"{hint} There is no file or folder {path}.")


def _checked(source: Source, name: str, group_column: str) -> Source:
    """The source with its arrays in standard form, whoever wrote its reader."""
    if not isinstance(source, Source):
        raise InputError(f"{name} must return a camix.data.Source, not {type(source).__name__}.")
    classes = len(source.class_names)
    if not 2 <= classes <= arrays.CLASSES:
        raise InputError(f"{name} must have 2 to {arrays.CLASSES:,} classes; it has {classes:,}.")
    parts, forms = {}, {}
    for part in ("train", "validation", "test"):
        if (split := getattr(source, part)) is None:
            continue
        where = f"the {part} split of {name}"
        inputs, labels = split.inputs, arrays.as_labels(np.asarray(split.labels), where)
        if not isinstance(inputs, EncodedImages):
            inputs = arrays.as_inputs(np.asarray(inputs), where)
            forms[part] = f"{inputs.dtype} {list(inputs.shape[1:])}"
        if len(inputs) != len(labels):
            raise InputError(f"There are {len(inputs)} inputs but {len(labels)} labels in {where}.")
        if labels.dtype.kind != "i" or labels.min() < 0 or labels.max() >= classes:
            raise InputError(f"The labels in {where} must be numbers from 0 to {classes - 1}.")
        own = None if group_column == groups.NONE else split.groups
        if own is not None and (own := np.ravel(own)).shape != labels.shape:
            raise InputError(f"There are {len(own)} groups but {len(labels)} labels in {where}.")
        parts[part] = Split(inputs, labels.astype(np.int32), groups=own)
    is_other = plain(source.grouped_by or group_column) not in plain(group_column)
    if group_column not in ("", groups.NONE) and (parts["train"].groups is None or is_other):
        raise InputError(
            f"{name} has no {group_column!r}, which data.group_column names. Among arrays from "
            "Python, call the groups `groups`."
        )
    if len(set(forms.values())) > 1:
        raise InputError(f"The inputs of {name} must have one type and shape; they are {forms}.")
    return dataclasses.replace(source, **parts)  # type: ignore[arg-type]


def _input_shape(train: Split, image_size: int, stream: bool) -> tuple[int, ...]:
    inputs = train.inputs
    if isinstance(inputs, EncodedImages):
        return (image_size, image_size, 3) if image_size else images.typical_shape(inputs)
    if stream:
        raise InputError(
            "data.stream is for image folders and TFDS. Set it to false for this data."
        )
    if not image_size:
        return inputs.shape[1:]
    if inputs.dtype != np.uint8 or inputs.shape[-1] not in (1, 3):
        raise InputError(
            "data.image_size resizes grey or RGB uint8 images. Set it to 0 for this data."
        )
    return image_size, image_size, inputs.shape[-1]


def _sample(train: Split, framing: Framing) -> np.ndarray:
    """Evenly spaced training inputs: enough for a mean and a standard deviation."""
    size = math.prod(framing.shape)
    wanted = 64 if isinstance(train.inputs, EncodedImages) else max(2**23 // size, 64)
    indices = np.linspace(0, len(train) - 1, min(wanted, len(train))).astype(int)
    return images.to_array(train.take(indices).inputs, framing)


def _means(sample: np.ndarray) -> np.ndarray:
    return sample.reshape(-1, sample.shape[-1]).mean(0, dtype=np.float64)


def _deviations(sample: np.ndarray) -> np.ndarray:
    std = sample.reshape(-1, sample.shape[-1]).std(0, dtype=np.float64)
    return np.where(std > 0, std, 1)


def _fingerprint(parts: dict[str, Split], sample: np.ndarray) -> str:
    """Covers all labels and all inputs in memory; of streamed images, the sample."""
    digest = hashlib.sha256(np.ascontiguousarray(sample).data)
    for split in parts.values():
        for array in (split.inputs, split.labels):
            if isinstance(array, np.ndarray):
                digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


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
