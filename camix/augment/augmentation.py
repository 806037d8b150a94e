"""Random crop and flip of one image `[H, W, C]`, what any further augmentation has, and Cutout."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp

from camix.errors import InputError


def random_crop(key: jax.Array, image: jax.Array, padding: int, fill: str = "black") -> jax.Array:
    """Shifts `image [H, W, C]` by up to `padding` pixels each way.

    What comes into view is "black", or with `fill="reflect"` the image's mirror in its edge.
    """
    chex.assert_rank(image, 3)
    mode = {"black": "constant", "reflect": "reflect"}[fill]
    padded = jnp.pad(image, [(padding, padding), (padding, padding), (0, 0)], mode)
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def random_flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Mirrors `image [H, W, C]` left and right, half of the time."""
    chex.assert_rank(image, 3)
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def alternating_flips(key: jax.Array, images: jax.Array, ids: jax.Array, epoch: Any) -> jax.Array:
    """Mirrors each of `images [M, B, H, W, C]` in every other `epoch` (Jordan, 2024).

    `key` is the same all through a run. With the examples' `ids [M, B]`, it decides the first.
    """
    keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))(jax.random.split(key, len(ids)), ids)
    is_mirrored = jax.vmap(jax.vmap(jax.random.bernoulli))(keys) ^ (epoch % 2 == 1)
    return jnp.where(is_mirrored[..., None, None, None], images[..., ::-1, :], images)


class Augmentation(abc.ABC):
    """What follows crop and flip. A plain function `(key, image) -> image` will do instead."""

    needs_pixels: ClassVar[bool] = False  # Whether it takes only images of levels from 0 to 255.

    @abc.abstractmethod
    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """A random view of one float32 `image [H, W, C]` in the data's units, such as 0 to 255."""

    def on_batch(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        """The same for `keys [n]` and `images [n, H, W, C]`."""
        views = jax.vmap(self)(keys, images.astype(jnp.float32))
        if views.shape != images.shape:
            raise InputError(
                f"An augmentation must keep an example's shape, {images.shape[1:]}; this one gives "
                f"{views.shape[1:]}."
            )
        return views.astype(jnp.float32)

    def for_data(self, mean: tuple[float, ...]) -> "Augmentation":
        """The augmentation for a training set with this `mean` of each channel."""
        return self


@dataclasses.dataclass(frozen=True)
class AugmentationFunction(Augmentation):
    """A plain function as an augmentation."""

    function: Callable[[jax.Array, jax.Array], jax.Array]

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """The function's view."""
        return self.function(key, image)


@dataclasses.dataclass(frozen=True)
class Cutout(Augmentation):
    """Covers a random square of `size` pixels in every image.

    That is DeVries and Taylor (2017, https://arxiv.org/abs/1708.04552), but the square lies wholly
    inside the image, as in airbench (Jordan, 2024). A `size` of 0 is half of the shorter side.
    `fill` is the square's colour. In a run it is by default the training set's mean, which is 0 to
    the network; outside one, it is the image's own mean.
    """

    size: int = 0
    fill: tuple[float, ...] = ()

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """`image [H, W, C]` with one square covered."""
        if image.ndim != 3 or not 0 <= self.size <= min(image.shape[:2]):
            raise InputError(
                f"Cutout of augment.options.size={self.size} needs images [H, W, C] that hold such "
                f"a square, and these inputs are {list(image.shape)}."
            )
        size = self.size or min(image.shape[:2]) // 2
        sides = image.shape[:2]
        corner = jax.random.randint(key, (2,), 0, jnp.array(sides) - size + 1)
        rows, columns = (jnp.arange(side) - at for side, at in zip(sides, corner, strict=True))
        square = ((rows >= 0) & (rows < size))[:, None] & (columns >= 0) & (columns < size)
        fill = jnp.array(self.fill) if self.fill else image.mean((0, 1))
        return jnp.where(square[..., None], fill, image)

    def for_data(self, mean: tuple[float, ...]) -> "Cutout":
        """With the data's `mean` as its colour, unless it has one."""
        return dataclasses.replace(self, fill=self.fill or mean)
