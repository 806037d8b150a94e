"""Convolutions that XLA's CPU backend runs faster than its own, with the same result.

docs/performance.md has the measurements. Accelerators keep `layers.convolve`.
"""

import functools

import jax
import jax.numpy as jnp

from camix.models.layers import convolve
from camix.runtime.cpu import amx, winograd

_Pair = tuple[jax.Array, jax.Array]
_barrier = jax.lax.optimization_barrier


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`layers.convolve`, by whichever method is fastest for these shapes."""
    window, _, channels, _ = kernel.shape
    if window == 1 or (window == 3 and channels <= 4):
        return _by_patches(x, kernel, stride)
    if _is_large(x, kernel, stride):
        return winograd.convolve(x, kernel)
    return _directly(x, kernel, stride)


def convolve_with_amx(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`convolve_on_cpu`, but for the large convolutions, which multiply in bfloat16."""
    if _is_large(x, kernel, stride):
        return amx.convolve(x, kernel)
    return convolve_on_cpu(x, kernel, stride)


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
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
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
