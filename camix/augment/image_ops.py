"""The operations of AugMix and TrivialAugment as Pillow computes them, on a uint8 `[H, W, C]`.

A tone operation is a look-up table `[C, 256]` and a warp is a matrix `[2, 3]`. Choosing among
tables or matrices is cheap, so a random operation costs one look-up and one warp, even under
`vmap`, where `switch` runs every branch.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

TONES = ("autocontrast", "equalize", "posterize", "solarize")
WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
_LEVELS = np.arange(256, dtype=np.int32)


def autocontrast_table(image: jax.Array) -> jax.Array:
    """Stretches each channel to span 0 to 255."""
    low = image.min((0, 1)).astype(jnp.int32)
    high = image.max((0, 1)).astype(jnp.int32)
    span = (high - low)[:, None]
    stretched = (_LEVELS - low[:, None]) * 255 // jnp.maximum(span, 1)
    stretched -= jnp.unpackbits(jnp.asarray(_rounding_shortfalls())[low, high], axis=-1)
    return jnp.where(span > 0, jnp.clip(stretched, 0, 255), _LEVELS)


@functools.cache
def _rounding_shortfalls() -> np.ndarray:
    """Bits `[low, high, level]`: where Pillow's float64 lands just under a whole number.

    Pillow then truncates to the level below. Devices may lack float64, so this is tabulated.
    """
    bits = np.zeros((256, 256, 32), np.uint8)
    for low in range(255):
        span = np.arange(1, 256 - low)[:, None]
        scale = 255.0 / span
        short = _LEVELS * scale + -low * scale < (_LEVELS - low) * 255 // span
        bits[low, low + 1 :] = np.packbits(short, axis=-1)
    return bits


def equalize_table(image: jax.Array) -> jax.Array:
    """Flattens each channel's histogram."""
    channels = image.reshape(-1, image.shape[-1]).T.astype(jnp.int32)
    histogram = jax.vmap(lambda pixels: jnp.bincount(pixels, length=256))(channels)
    brightest = jnp.take_along_axis(histogram, channels.max(1, keepdims=True), axis=1)
    step = (channels.shape[1] - brightest) // 255
    darker = jnp.cumsum(histogram, axis=1) - histogram
    equalized = jnp.minimum((darker + step // 2) // jnp.maximum(step, 1), 255)
    return jnp.where(step > 0, equalized, _LEVELS)


def posterize_table(image: jax.Array, bits: jax.Array) -> jax.Array:
    """Keeps the highest `bits` bits."""
    table = jnp.asarray(_LEVELS) >> (8 - bits) << (8 - bits)
    return jnp.broadcast_to(table, (image.shape[-1], 256))


def solarize_table(image: jax.Array, threshold: jax.Array) -> jax.Array:
    """Inverts the levels from `threshold` up."""
    table = jnp.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS)
    return jnp.broadcast_to(table, (image.shape[-1], 256))


def look_up(image: jax.Array, table: jax.Array) -> jax.Array:
    """Maps each channel's levels through its row of `table [C, 256]`."""
    chex.assert_shape(table, (image.shape[-1], 256))
    index = image.astype(jnp.int32) + 256 * jnp.arange(image.shape[-1])
    return _take(table.ravel().astype(jnp.uint8), index)


def rotation_matrix(image: jax.Array, degrees: jax.Array) -> jax.Array:
    """Turns anticlockwise about the centre."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    x, y = image.shape[1] / 2, image.shape[0] / 2
    return jnp.array([[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])


def warp(image: jax.Array, matrix: jax.Array) -> jax.Array:
    """Reads each pixel (x, y) bilinearly from `matrix` · (x, y, 1), and black from outside."""
    chex.assert_rank(image, 3)
    height, width, channels = image.shape
    rows, columns = jnp.arange(height)[:, None] + 0.5, jnp.arange(width) + 0.5
    x, y = (a * columns + b * rows + c for a, b, c in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    (left, across), (top, down) = (jnp.divmod(position - 0.5, 1) for position in (x, y))

    def pixel(row: jax.Array, column: jax.Array) -> jax.Array:
        index = jnp.clip(row, 0, height - 1) * width + jnp.clip(column, 0, width - 1)
        return _take(image.reshape(-1, channels), index.astype(jnp.int32)).astype(jnp.float32)

    def between(a: jax.Array, b: jax.Array, weight: jax.Array) -> jax.Array:
        return a + (b - a) * weight[..., None]

    upper, lower = (between(pixel(r, left), pixel(r, left + 1), across) for r in (top, top + 1))
    return jnp.where(inside[..., None], between(upper, lower, down), 0).astype(jnp.uint8)


def _take(values: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
