"""Max-pooling, with a gradient that is one pass over the image, and the convolution before it."""

import jax
import jax.numpy as jnp
import numpy as np


def convolve_for_pool(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`layers.convolve` at a `stride` of 1, less an odd last row or column, which a pool drops."""
    height, width = x.shape[1:3]
    pad, layout = len(kernel) // 2, ("NHWC", "HWIO", "NHWC")
    padding = [(pad, pad - height % 2), (pad, pad - width % 2)]
    if height % 2 or width % 2:
        # cuDNN pads both sides alike. Without the barrier, XLA would fold this padding back in.
        x = jax.lax.optimization_barrier(
            jnp.pad(x, [(0, 0), *((a - b, 0) for a, b in padding), (0, 0)])
        )
        padding = [(after, after) for _, after in padding]
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


@jax.custom_vjp
def max_pool(x: jax.Array) -> jax.Array:
    """The largest of each 2×2 pixels: `[R, H, W, C]` to `[R, H // 2, W // 2, C]`.

    The gradient goes to the first of equal pixels, as in PyTorch. It needs a byte for each
    output, where XLA's own keeps the whole input and searches it again.
    """
    return _forward(x)[0]


def _forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, np.ndarray]]:
    rows, height, width, channels = x.shape
    ends = rows, height // 2 * 2, width // 2 * 2, channels
    a, b, c, d = (jax.lax.slice(x, (0, *at, 0), ends, (1, 2, 2, 1)) for at in np.ndindex(2, 2))
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    winner = jnp.where(bottom > top, 2 + jnp.int8(d > c), jnp.int8(b > a))
    return jnp.maximum(top, bottom), (winner, np.empty((height, width, 0)))


def _backward(saved: tuple[jax.Array, np.ndarray], gradient: jax.Array) -> tuple[jax.Array]:
    winner, (height, width, _) = saved[0], saved[1].shape
    places = np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1)
    spread = jnp.where(winner[:, :, None, :, None] == places, gradient[:, :, None, :, None], 0)
    even = spread.reshape(len(spread), height // 2 * 2, width // 2 * 2, -1)
    return (jnp.pad(even, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)]),)


max_pool.defvjp(_forward, _backward)
