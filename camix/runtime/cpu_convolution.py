"""Convolutions that XLA's CPU backend runs faster than its own, with the same result.

Shapes have N images of H × W pixels, C channels and F features. Accelerators keep `ops.convolve`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from camix.models.ops import NHWC, convolve
from camix.runtime import winograd

_Pair = tuple[jax.Array, jax.Array]
_barrier = jax.lax.optimization_barrier


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`ops.convolve`, by whichever method is fastest for these shapes."""
    window, _, channels, _ = kernel.shape
    if window == 1 or (window == 3 and channels <= 4):
        return _by_patches(x, kernel, stride)
    if _is_large(x, kernel, stride):
        return winograd.convolve(x, kernel)
    return _directly(x, kernel, stride)


def convolve_with_amx(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`convolve_on_cpu`, but for the large convolutions, which multiply in bfloat16."""
    if _is_large(x, kernel, stride):
        return _with_amx(x, kernel)
    return convolve_on_cpu(x, kernel, stride)


def folds_rank1_on_cpu(channels: int, stride: int) -> bool:
    """Whether a kernel for each member is faster than scaling the activations.

    It spares a first layer its input's gradient, and keeps a strided one within the cache.
    """
    return stride > 1 or channels <= 4


def _is_large(x: jax.Array, kernel: jax.Array, stride: int) -> bool:
    """Whether it is 3×3 at stride 1, with channels and pixels enough to pay for a transform."""
    window, _, channels, features = kernel.shape
    batch, height, width, _ = x.shape
    worthwhile = min(channels, features) >= 16 and batch * height * width >= 512
    return window == 3 and stride == 1 and worthwhile and x.dtype == jnp.float32


def _by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """One matrix product over patches. XLA's own kernels waste their vectors on few channels."""
    window, (_, height, width, _) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (window // 2,) * 2, (window // 2,) * 2, (0, 0)])
    # Across and then down. All nine shifts at once would be copied three values at a time.
    across = jnp.concatenate([padded[:, :, at : at + width : stride] for at in range(window)], -1)
    patches = jnp.concatenate([across[:, at : at + height : stride] for at in range(window)], -1)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return y.reshape(*patches.shape[:3], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _directly(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """XLA's own convolution and gradients, less its slow way to transpose `x` for the kernel's."""
    return convolve(x, kernel, stride)


def _gradients(stride: int, saved: _Pair, gradient: jax.Array) -> _Pair:
    """x's is a convolution of the output's with the turned kernel. The kernel's is one of x with
    the output's, in which images act as channels.

    Both have the only layout that is fast inside a loop, where XLA does not bring them to it.
    """
    x, kernel, gradient = _barrier((*saved, gradient))  # Or x would be transformed far too soon.
    sizes = zip(kernel.shape[:2], x.shape[1:3], gradient.shape[1:3], strict=True)
    ends = [(k, k - k // 2 + (after - 1) * stride - before) for k, before, after in sizes]
    convolution = functools.partial(
        jax.lax.conv_general_dilated, window_strides=(1, 1), dimension_numbers=NHWC
    )
    of_x = convolution(
        gradient,
        _barrier(kernel[::-1, ::-1].swapaxes(2, 3)),
        padding=[(k - 1 - k // 2, k - 1 - end) for k, end in ends],
        lhs_dilation=(stride,) * 2,
    )
    # One transposition would miss the cache at every value. Each of these three stays within it.
    for order in [(1, 2, 0, 3), (0, 1, 3, 2), (2, 0, 1, 3)]:
        x = _barrier(x.transpose(order))
    of_kernel = convolution(
        x,
        _barrier(gradient.transpose(1, 2, 0, 3)),
        padding=[(k // 2, end) for k, end in ends],
        rhs_dilation=(stride,) * 2,
    )
    return of_x, _barrier(of_kernel).transpose(1, 2, 0, 3)


_directly.defvjp(lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _gradients)


@jax.custom_vjp
def _with_amx(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution at stride 1, as bfloat16 matrix products over patches, for Intel's AMX.

    Inputs are rounded to bfloat16, and sums and results are float32. The barriers keep each gather
    alone, where it is several times as fast as fused with a reshape or a mask.
    """
    matrix = _rounded(kernel).reshape(-1, kernel.shape[-1])
    y = jax.lax.map(lambda chunk: _product(_patches(chunk), matrix), _amx_chunks(x))
    return y.reshape(*x.shape[:3], -1)


def _amx_gradients(saved: _Pair, gradient: jax.Array) -> _Pair:
    """x's is a convolution of the output's with the turned kernel. The kernel's is the product of
    x's transposed patches with the output's, as AMX needs its left operand stored in rows."""
    x, kernel, gradient = _barrier((*saved, gradient))  # Or x would be transformed far too soon.
    channels, features = kernel.shape[2:]

    def add_chunk(sums: jax.Array, chunk: _Pair) -> tuple[jax.Array, None]:
        return sums + _product(_transposed_patches(chunk[0]), _with_gaps(chunk[1])), None

    inputs = _amx_chunks(x)
    chunks = inputs, gradient.reshape(*inputs.shape[:-1], features)
    sums, _ = jax.lax.scan(add_chunk, jnp.zeros((9 * channels, features)), chunks)
    return _with_amx(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), sums.reshape(kernel.shape)


_with_amx.defvjp(lambda x, kernel: (_with_amx(x, kernel), (x, kernel)), _amx_gradients)


def _amx_chunks(x: jax.Array) -> jax.Array:
    return winograd.in_chunks(x, x.shape[1] * x.shape[2], 9 * x.shape[3])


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
