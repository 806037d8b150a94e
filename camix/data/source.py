"""What a data set's reader returns, and the form and size that its arrays must have."""

import abc
import dataclasses
import io
import re
from collections.abc import Sequence

import numpy as np

from camix.errors import InputError
from camix.runtime import process

NONE = "none"  # In place of the name of a column of groups or weights: there is no such column.
# The largest inputs that camix accepts. Each is checked before the memory is allocated.
ARRAY_BYTES = 16 * 2**30
TABLE_BYTES = 4 * 2**30
IMAGE_PIXELS = 160_000_000
CLASSES = 100_000


class EncodedImages(abc.ABC):
    """Images that stay on disk until they are asked for."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def file(self, index: int) -> tuple[str | io.BytesIO, str]:
        """An image's path or its bytes, and what to call it in a message."""

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> "EncodedImages":
        """A subset, still on disk."""


def take(inputs: np.ndarray | EncodedImages, indices: np.ndarray) -> np.ndarray | EncodedImages:
    """The `inputs` at `indices [n]`, in that order."""
    return inputs[indices] if isinstance(inputs, np.ndarray) else inputs.take(indices)


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs, as uint8 images `[N, H, W, C]` or float32 rows `[N, F]`, and int labels `[N]`.

    `groups [N]` has a name or a number that examples share if they belong together, as one
    patient's do. A group is never divided among splits.
    """

    inputs: np.ndarray | EncodedImages
    labels: np.ndarray
    groups: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        """The examples at `indices [n]`, in that order."""
        groups = None if self.groups is None else self.groups[indices]
        return Split(take(self.inputs, indices), self.labels[indices], groups=groups)


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as it is published. Missing splits and statistics are made from `train`.

    Attributes:
        train: the examples to learn from, and to take the missing splits from.
        class_names: a name for each of the labels 0 to K − 1.
        test: if the set has its own.
        validation: if the set has its own.
        mean: of each channel or feature, `[C]`, in the inputs' own units.
        std: likewise.
        reading: a line that tells the user how their files were understood.
        grouped_by: the name of the array that the groups came from, if any.
    """

    train: Split
    class_names: Sequence[str]
    test: Split | None = None
    validation: Split | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    reading: str = ""
    grouped_by: str | None = dataclasses.field(default=None, kw_only=True)


def splits_of(source: Source) -> dict[str, Split]:
    """The splits that `source` has, by name."""
    splits = {"train": source.train, "validation": source.validation, "test": source.test}
    return {part: split for part, split in splits.items() if split is not None}


def checked(source: Source, name: str, group_column: str = "") -> Source:
    """The source with its arrays in standard form, whoever wrote its reader."""
    if not isinstance(source, Source):
        raise InputError(f"{name} must return a camix.data.Source, not {type(source).__name__}.")
    classes = len(source.class_names)
    if not 2 <= classes <= CLASSES:
        raise InputError(f"{name} must have 2 to {CLASSES:,} classes; it has {classes:,}.")
    parts, forms = {}, {}
    for part, split in splits_of(source).items():
        where = f"the {part} split of {name}"
        inputs, labels = split.inputs, as_labels(np.asarray(split.labels), where)
        if not isinstance(inputs, EncodedImages):
            inputs = as_inputs(np.asarray(inputs), where)
            forms[part] = f"{inputs.dtype} {list(inputs.shape[1:])}"
        if len(inputs) != len(labels):
            raise InputError(f"There are {len(inputs)} inputs but {len(labels)} labels in {where}.")
        if labels.dtype.kind != "i" or labels.min() < 0 or labels.max() >= classes:
            raise InputError(f"The labels in {where} must be numbers from 0 to {classes - 1}.")
        groups = None if group_column == NONE else split.groups
        if groups is not None and (groups := np.ravel(groups)).shape != labels.shape:
            raise InputError(f"There are {len(groups)} groups but {len(labels)} labels in {where}.")
        parts[part] = Split(inputs, labels.astype(np.int32), groups=groups)
    is_other = plain(source.grouped_by or group_column) not in plain(group_column)
    if group_column not in ("", NONE) and (parts["train"].groups is None or is_other):
        raise InputError(
            f"{name} has no {group_column!r}, which data.group_column names. Among arrays from "
            "Python, call the groups `groups`."
        )
    if len(set(forms.values())) > 1:
        raise InputError(f"The inputs of {name} must have one type and shape; they are {forms}.")
    return dataclasses.replace(source, **parts)  # type: ignore[arg-type]


def plain(name: str) -> str:
    """A name without letter case, spaces or punctuation: `.pred_class` and `Pred Class` agree."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name  # A class may be called "+".


def check_bytes(what: str, size: int, limit: int, remedy: str) -> None:
    """Refuses `size` bytes that are past `limit`, or more than the memory that is left."""
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB; "
            f"the limit is {limit / 2**30:g} GiB. {remedy}"
        )
    process.check_fits(what, size, remedy)


def as_inputs(array: np.ndarray, name: str) -> np.ndarray:
    """Images `[N, H, W, C]`, uint8 if they are whole numbers that fit, or float32 rows `[N, F]`."""
    if array.ndim == 5:
        raise volumes(name, array)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or not array.size:
        raise InputError(
            f"{name} must be numbers shaped [N, H, W], [N, H, W, C] or [N, F]; "
            f"it is {array.dtype} {list(array.shape)}."
        )
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
        raise InputError(f"{name} has its channels first. Save it as x.transpose(0, 2, 3, 1).")
    array = array[..., None] if array.ndim == 3 else array
    if array.ndim == 4 and array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255:
        return array.astype(np.uint8, copy=False)
    if array.dtype != np.float32:
        check_bytes(f"{name}, as float32,", 4 * array.size, ARRAY_BYTES, "Use less.")
    array = array.astype(np.float32, copy=False)
    axes = tuple(range(1, array.ndim))
    finite = np.isfinite(array.min(axes)) & np.isfinite(array.max(axes))
    if not finite.all():
        raise InputError(f"Row {finite.argmin()} of {name} holds NaN or infinity. Fill or drop it.")
    return array


def volumes(name: str, array: np.ndarray) -> InputError:
    """The error for an array of 3D examples."""
    return InputError(
        f"{name} is {list(array.shape)}: 3D volumes or videos, and camix classifies 2D images "
        "[N, H, W, C]. Save one slice of each, or flatten each to a row of features."
    )


def as_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Labels `[N]`, as int64 or text."""
    is_indicator = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
    if is_indicator and (several := array.sum(1) != 1).any():
        raise InputError(
            f"{name} holds multi-label targets: row {several.argmax()} does not mark exactly one "
            "class. camix gives each example one class; choose one column as the label."
        )
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{name} must hold one label for each example, as [N] or [N, 1]; it is "
            f"{list(array.shape)}. For one-hot labels, save y.argmax(1)."
        )
    labels = array.ravel()
    if labels.dtype.kind == "O":  # As pandas gives names.
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "US":
        return (
            np.strings.decode(labels, "utf-8", "surrogateescape")
            if labels.dtype.kind == "S"
            else labels
        )
    whole = np.isfinite(labels) & (labels == np.floor(labels))
    if not whole.all():
        row = whole.argmin()
        raise InputError(
            f"Row {row} of {name} is {labels[row]}: neither a whole number nor a name."
        )
    return labels.astype(np.int64)
