"""Random crop and flip of one image `[H, W, C]`."""

import chex
import jax
import jax.numpy as jnp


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


def alternating_flip(key: jax.Array, image: jax.Array, epoch: jax.Array) -> jax.Array:
    """Mirrors `image [H, W, C]` in every other `epoch` (Jordan, 2024).

    `key` is the example's own, the same all through a run, and decides whether in the first.
    """
    chex.assert_rank(image, 3)
    return jnp.where(jax.random.bernoulli(key) ^ (epoch % 2 == 1), image[:, ::-1], image)
