"""Random crop and flip of one image `[H, W, C]`, and what any further augmentation has."""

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
