"""A 3×3 convolution as bfloat16 matrix products over patches, for a CPU with Intel's AMX.

Inputs are rounded to bfloat16, and sums and results are float32. Shapes have N images of H × W
pixels, C channels and F features.

XLA reaches AMX only for a product whose left operand is stored in rows, so the kernel's gradient
builds its patches transposed. The barriers keep each gather alone, where it is several times as
fast as fused with a reshape or a mask.
"""

import jax
import jax.numpy as jnp
import numpy as np

from camix.runtime.cpu.chunks import in_chunks

_WORKSPACE = 2**19  # The values in a chunk's patches, so that they stay in the cache.
_FEWEST_PIXELS = 256  # In a chunk, to share the cost of reading the kernel.

_Pair = tuple[jax.Array, jax.Array]
_barrier = jax.lax.optimization_barrier


@jax.custom_vjp
def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`layers.convolve` of `x [N, H, W, C]` with `kernel [3, 3, C, F]`, at stride 1."""
    matrix = _rounded(kernel).reshape(-1, kernel.shape[-1])
    y = jax.lax.map(lambda chunk: _product(_patches(chunk), matrix), _chunks(x))
    return y.reshape(*x.shape[:3], -1)


def _gradients(saved: _Pair, gradient: jax.Array) -> _Pair:
    """x's is a convolution of the output's with the turned kernel. The kernel's is the product of
    x's transposed patches with the output's."""
    x, kernel, gradient = _barrier((*saved, gradient))  # Or x would be transformed far too soon.
    channels, features = kernel.shape[2:]

    def add_chunk(sums: jax.Array, chunk: _Pair) -> tuple[jax.Array, None]:
        return sums + _product(_transposed_patches(chunk[0]), _with_gaps(chunk[1])), None

    inputs = _chunks(x)
    chunks = inputs, gradient.reshape(*inputs.shape[:-1], features)
    sums, _ = jax.lax.scan(add_chunk, jnp.zeros((9 * channels, features)), chunks)
    return convolve(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), sums.reshape(kernel.shape)


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), _gradients)


def _chunks(x: jax.Array) -> jax.Array:
    """`x [N, H, W, C]` as `[N / n, n, H, W, C]`, with the largest n that the workspace allows."""
    _, height, width, channels = x.shape
    most = max(_WORKSPACE // (9 * channels), _FEWEST_PIXELS, height * width) // (height * width)
    return in_chunks(x, most)


def _patches(x: jax.Array) -> jax.Array:
    """The nine pixels around each pixel: `[N·H·W, 9C]`."""
    pixels = x.reshape(-1, x.shape[-1])
    count = len(pixels)
    pixels = _rounded(jnp.pad(pixels, [(0, 1), (0, 0)]))  # The last row stands for the border.
    numbers = np.arange(count).reshape(x.shape[:3])
    numbers = np.pad(numbers, [(0, 0), (1, 1), (1, 1)], constant_values=count)
    around = np.lib.stride_tricks.sliding_window_view(numbers, (3, 3), axis=(1, 2))
    return _barrier(pixels[around.ravel()]).reshape(count, -1)


def _with_gaps(x: jax.Array) -> jax.Array:
    """The pixels, with a zero after each line and a line of them after each image: `[P, C]`.

    Each of a pixel's neighbours is then at a fixed distance from it, or is a zero.
    """
    return _rounded(jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])).reshape(-1, x.shape[-1])


def _transposed_patches(x: jax.Array) -> jax.Array:
    """The nine neighbours of each row of `_with_gaps(x)`: `[9C, P]`."""
    pixels, line = _with_gaps(x), x.shape[2] + 1
    # Flattening makes XLA move the values. It would only relabel the axes of a matrix.
    planes = _barrier(pixels.T.ravel()).reshape(-1, len(pixels))
    planes = _barrier(jnp.pad(planes, [(0, 0), (line + 1, line + 1)]))
    starts = np.array([row * line + column for row, column in np.ndindex(3, 3)])
    shifted = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(planes, start, len(pixels), 1))
    return _barrier(shifted(starts)).reshape(-1, len(pixels))


def _rounded(x: jax.Array) -> jax.Array:
    return _barrier(x.astype(jnp.bfloat16))


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32)
