"""Low-level statistics of inputs, such as brightness and noise, to detect covariate shift.

A `FeatureSummary` tests whether new inputs have the same mean statistics as earlier ones.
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

    def in_order(self, order: np.ndarray) -> "FeatureSummary":
        """With the classes at the places `order [K]`."""
        return FeatureSummary(
            self.sizes[order], self.class_means[order], self.mean, self.covariance
        )

    def chance_of(self, features: np.ndarray) -> float:
        """The p-value that `features [N, D]` have the same mean: Hotelling's two-sample test.

        It whitens by both samples together, so that a few outliers cannot sway it.
        """
        old, new, gap = self.sizes.sum(), len(features), features.mean(0, dtype=float) - self.mean
        between = old * new / (old + new) * np.outer(gap, gap)
        axes = _whitening(old * self.covariance + new * np.cov(features.T, bias=True) + between)
        explained, rank = np.trace(axes.T @ between @ axes), axes.shape[1]
        if not 0 < rank < old + new - 1:
            return 1.0
        shape = rank / 2, (old + new - rank - 1) / 2
        return float(scipy.special.betaincc(*shape, np.clip(explained, 0, 1)))

    def chance_as_mixture(self, features: np.ndarray, priors: np.ndarray) -> float:
        """A rough p-value that `features [N, D]` come from the classes with these `priors [K]`."""
        noise = np.square(priors) @ (1 / np.maximum(self.sizes, 1)) + 1 / len(features)
        axes = _whitening(noise * (self.covariance + np.cov(features.T)) / 2)
        distance = np.square((features.mean(0) - priors @ self.class_means) @ axes).sum()
        return float(scipy.special.chdtrc(max(axes.shape[1], 1), distance))


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Axes `[D, rank]` along which the variance is 1. Directions that never vary are left out."""
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 1e-12))
    values, axes = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    return axes[:, values > 1e-6] / np.sqrt(values[values > 1e-6]) / deviations[:, None]
