"""Low-level statistics of inputs, such as brightness and noise, to detect covariate shift.

A run saves a `FeatureSummary` of validation's, which new inputs can be tested against.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy

from camix.data import batches
from camix.data.images import Framing
from camix.data.source import EncodedImages

_BANDS = np.array([0, 1 / 16, 1 / 4, 1 / 2])  # Where each starts, as a fraction of the frequencies.
_DIRECTIONS = 24
_AT_A_TIME = 64
_FEWEST_OF_A_CLASS = 3  # The mean of fewer would give an example away.


def statistics_of(inputs: np.ndarray | EncodedImages, framing: Framing) -> np.ndarray:
    """Float32 `[N, D]` for images or rows of features, as a network takes them."""
    ids = np.resize(np.arange(len(inputs)), (-(-len(inputs) // _AT_A_TIME), _AT_A_TIME))
    describe = _of_images if len(framing.shape) == 3 else _of_rows
    parts = (describe(x.astype("f4")) for x in batches.evaluation_batches(inputs, ids, framing))
    return np.concatenate([*parts], dtype=np.float32)[: len(inputs)]


def _of_images(images: np.ndarray) -> np.ndarray:
    """The energy in 4 × 4 bands of spatial frequency; each channel's mean, and its colourfulness.

    Noise raises the high bands and blur lowers them, by a factor, so energies are in logs.
    """
    channels = np.ascontiguousarray(np.moveaxis(images, -1, 1))  # Short last axes are slow.
    grey = channels.mean(1)
    energy = np.square(scipy.fft.dctn(grey, axes=(1, 2), norm="ortho"))
    energy[:, 0, 0] = 0
    for axis in (1, 2):
        starts = np.unique(np.ceil(_BANDS * (energy.shape[axis] - 1)).astype(int))
        energy = np.add.reduceat(energy, starts, axis)
    colour = (channels - grey[:, None]).var((2, 3))
    powers = np.column_stack([energy.reshape(len(images), -1) / grey[0].size, colour])
    floor = 1e-6 * np.square(images).mean((1, 2, 3))[:, None] + 1e-12
    return np.column_stack([np.log(powers + floor), channels.mean((2, 3))])


def _of_rows(rows: np.ndarray) -> np.ndarray:
    """The features, or fixed random sums of them if there are many; and the log of their size."""
    size = np.log(np.square(rows).mean(1) + 1e-12)
    if rows.shape[1] > _DIRECTIONS:
        rows = rows @ np.random.RandomState(0).normal(size=(rows.shape[1], _DIRECTIONS))
    return np.column_stack([rows, size])


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureSummary:
    """The moments of D numbers that describe each example, from which no example can be read.

    The numbers are image statistics, or measures of a model's confidence.

    Attributes:
        sizes: how many examples `[K]` each class has.
        class_means: `[K, D]`.
        mean: of all examples, `[D]`.
        covariance: of all examples, `[D, D]`.
    """

    sizes: Any
    class_means: Any
    mean: Any
    covariance: Any

    @classmethod
    def of(cls, features: np.ndarray, memberships: np.ndarray) -> "FeatureSummary":
        """From `features [N, D]`, and each example's probabilities `[N, K]` of the classes."""
        sizes, mean = memberships.sum(0, dtype=float), features.mean(0, dtype=float)
        means = memberships.T @ (features - mean) / np.maximum(sizes, 1)[:, None]
        means[sizes < _FEWEST_OF_A_CLASS] = 0
        return cls(sizes, mean + means, mean, np.cov(features.T, bias=True))
