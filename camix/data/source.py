"""What a reader returns."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import IO

import numpy as np


class EncodedImages(abc.ABC):
    """Images that stay on disk until they are asked for."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def file(self, index: int) -> tuple[str | IO[bytes], str]:
        """An image's path or its open bytes, and what to call it in a message."""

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
