"""Convolutions that XLA's CPU backend runs faster than its own, with the same result.

docs/performance.md has the measurements. Accelerators keep `layers.convolve`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from camix.models import winograd
from camix.models.layers import convolve


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`layers.convolve`, by whichever method is fastest for these shapes."""
    window, _, channels, features = kernel.shape
    batch, height, width, _ = x.shape
    if window == 1 or (window == 3 and channels <= 4):
        return _by_patches(x, kernel, stride)
    # The transforms pay off with enough channels, and enough pixels to share a kernel.
    worthwhile = min(channels, features) >= 16 and batch * height * width >= 512
    if window == 3 and stride == 1 and worthwhile and x.dtype == jnp.float32:
        return winograd.convolve(x, kernel)
    return convolve(x, kernel, stride)


def _by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """One matrix product over patches. XLA's own kernels waste their vectors on few channels."""
    window, (_, height, width, _) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (window // 2,) * 2, (window // 2,) * 2, (0, 0)])
    shifts = [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row, column in np.ndindex(window, window)
    ]
    patches = jnp.concatenate(shifts, axis=-1)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return y.reshape(*patches.shape[:3], -1)
