"""What a reader returns."""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image


class EncodedImages(abc.ABC):
    """Images that stay on disk until they are asked for."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def open(self, index: int) -> Image.Image:
        """The decoded image, in RGB."""

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> "EncodedImages":
        """A subset, still on disk."""


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs, as uint8 images `[N, H, W, C]` or float32 rows `[N, F]`, and int labels `[N]`."""

    inputs: np.ndarray | EncodedImages
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> "Split":
        inputs = self.inputs
        subset = inputs[indices] if isinstance(inputs, np.ndarray) else inputs.take(indices)
        return Split(subset, self.labels[indices])


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as it is published. Missing splits and statistics are made from `train`.

    `mean` and `std` are per channel or feature, in the inputs' own units.
    """

    train: Split
    class_names: Sequence[str]
    test: Split | None = None
    validation: Split | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
