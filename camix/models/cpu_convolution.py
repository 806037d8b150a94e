"""Convolutions that XLA's CPU backend runs faster than its own, with the same result.

docs/performance.md has the measurements. Accelerators keep `layers.convolve`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from camix.models.layers import convolve

# Winograd's F(4, 3), in the notation of Lavin and Gray (2016): y = Aᵀ [(G w) ∘ (Bᵀ x)].
_BT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_AT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`layers.convolve`, by whichever method is fastest for these shapes."""
    window, _, channels, features = kernel.shape
    batch, height, width, _ = x.shape
    if window == 1 or (window == 3 and channels <= 4):
        return _by_patches(x, kernel, stride)
    tiles_fit = window == 3 and stride == 1 and height % 4 == width % 4 == 0
    # The transforms pay off with many channels, few pixels and enough tiles to share a kernel.
    worthwhile = min(channels, features) >= 2 * max(height, width) and batch * height * width >= 512
    if tiles_fit and worthwhile and x.dtype == jnp.float32:
        return _by_winograd(x, kernel)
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


def _by_winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution in 4×4 tiles, with a quarter of the multiplications; its gradients too."""
    batch, height, width, channels = x.shape
    tiles = jnp.einsum("ath,nhwc->atnwc", _tile_transform(height), x)
    tiles = jnp.einsum("buw,atnwc->abtunc", _tile_transform(width), tiles)
    kernels = _in_both_directions(_G) @ kernel.reshape(9, -1)
    products = tiles.reshape(36, -1, channels) @ kernels.reshape(36, channels, -1)
    y = _in_both_directions(_AT) @ products.reshape(36, -1)
    y = y.reshape(4, 4, height // 4, width // 4, batch, -1)
    return y.transpose(4, 2, 0, 3, 1, 5).reshape(batch, height, width, -1)


def _tile_transform(size: int) -> np.ndarray:
    """`[6, tiles, size]`: pads a line of pixels, cuts it into overlapping sixes and applies Bᵀ."""
    tiles = [np.pad(_BT, [(0, 0), (start, size - 4 - start)]) for start in range(0, size, 4)]
    return np.stack(tiles, axis=1)[..., 1:-1].astype(np.float32)


def _in_both_directions(transform: np.ndarray) -> jax.Array:
    return jnp.asarray(np.kron(transform, transform), jnp.float32)
