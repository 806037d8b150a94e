"""Random crop and flip of one image `[H, W, C]`."""

import chex
import jax
import jax.numpy as jnp


def random_crop(key: jax.Array, image: jax.Array, padding: int) -> jax.Array:
    """Shifts `image [H, W, C]` by up to `padding` pixels each way, filling with black."""
    chex.assert_rank(image, 3)
    padded = jnp.pad(image, [(padding, padding), (padding, padding), (0, 0)])
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def random_flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Mirrors `image [H, W, C]` left and right, half of the time."""
    chex.assert_rank(image, 3)
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)
