"""The operations under the layers: convolution, max-pooling, and BatchNorm in training.

The last two have hand-written gradients, which move fewer bytes than automatic ones do.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Convolve = Callable[[jax.Array, jax.Array, int], jax.Array]
NHWC = ("NHWC", "HWIO", "NHWC")  # The axes of a convolution's input, kernel and output.
_Arrays = tuple[jax.Array, ...]


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves `x [B, H, W, C]` with `kernel [k, k, C, F]`, padded by k // 2 on every side."""
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=NHWC)


def convolve_for_pool(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`convolve` at a `stride` of 1, less an odd last row or column, which a pool drops."""
    height, width = x.shape[1:3]
    pad = len(kernel) // 2
    padding = [(pad, pad - height % 2), (pad, pad - width % 2)]
    if height % 2 or width % 2:
        # cuDNN pads both sides alike. Without the barrier, XLA would fold this padding back in.
        x = jax.lax.optimization_barrier(
            jnp.pad(x, [(0, 0), *((a - b, 0) for a, b in padding), (0, 0)])
        )
        padding = [(after, after) for _, after in padding]
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=NHWC)


@jax.custom_vjp
def max_pool(x: jax.Array) -> jax.Array:
    """The largest of each 2×2 pixels: `[R, H, W, C]` to `[R, H // 2, W // 2, C]`.

    The gradient goes to the first of equal pixels, as in PyTorch. It needs a byte for each
    output, where XLA's own keeps the whole input and searches it again.
    """
    return _pool_forward(x)[0]


def _pool_forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, np.ndarray]]:
    rows, height, width, channels = x.shape
    ends = rows, height // 2 * 2, width // 2 * 2, channels
    a, b, c, d = (jax.lax.slice(x, (0, *at, 0), ends, (1, 2, 2, 1)) for at in np.ndindex(2, 2))
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    winner = jnp.where(bottom > top, 2 + jnp.int8(d > c), jnp.int8(b > a))
    return jnp.maximum(top, bottom), (winner, np.empty((height, width, 0)))


def _pool_backward(saved: tuple[jax.Array, np.ndarray], gradient: jax.Array) -> tuple[jax.Array]:
    winner, (height, width, _) = saved[0], saved[1].shape
    places = np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1)
    spread = jnp.where(winner[:, :, None, :, None] == places, gradient[:, :, None, :, None], 0)
    even = spread.reshape(len(spread), height // 2 * 2, width // 2 * 2, -1)
    return (jnp.pad(even, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)]),)


max_pool.defvjp(_pool_forward, _pool_backward)


class Groups(NamedTuple):
    """Which rows share their statistics: by default, all of them on this device.

    The rows hold `members` equal runs of examples. Each of the `count` groups takes the same
    examples of every run, as one device of the paper's runs did ("ghost" BatchNorm). With an
    `axis_name`, a group covers all of its devices.
    """

    members: int = 1
    count: int = 1  # type: ignore[assignment]
    axis_name: str | None = None

    def sums(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Each group's sums `[2, G, C]` on this device, of two arrays `[R, ..., C]`.

        Each row is summed first, as a rank-1 factor's gradient is, so that XLA can share passes.
        """
        pixels = tuple(range(1, first.ndim - 1))

        def apart(*pair: jax.Array) -> _Arrays:
            return tuple(x.sum(pixels) for x in pair)

        def together(*pair: jax.Array) -> _Arrays:
            """A GPU's kernel holds two such sums, and XLA might otherwise split this pair."""
            return jax.lax.reduce(pair, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), pixels)

        of_rows = jax.lax.platform_dependent(first, second, cuda=together, default=apart)
        sizes = self.members, self.count, -1, first.shape[-1]
        return jnp.stack([each.reshape(sizes).sum((0, 2)) for each in of_rows])

    def means(self, sums: jax.Array, x: jax.Array) -> jax.Array:
        """The means over all devices, from any number of `sums [..., G, C]` of arrays like `x`."""
        means = sums / (x.size // (self.count * x.shape[-1]))
        return jax.lax.pmean(means, self.axis_name) if self.axis_name else means

    def spread(self, values: jax.Array, x: jax.Array) -> jax.Array:
        """Each group's `values [G, C]`, in a shape that broadcasts over its rows of `x`."""
        if self.count > 1:
            examples = len(x) // self.members
            values = jnp.tile(values.repeat(examples // self.count, 0), (self.members, 1))
        return jnp.expand_dims(values, range(1, x.ndim - 1))


class BatchNorm(nn.BatchNorm):
    """Flax's BatchNorm in training, with its name and variables, over `groups` of rows."""

    groups: Groups = Groups()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        x = jnp.moveaxis(x, self.axis, -1)
        shape = x.shape[-1:]
        running = [
            self.variable("batch_stats", name, start, shape)
            for name, start in [("mean", jnp.zeros), ("var", jnp.ones)]
        ]
        scale = self.param("scale", self.scale_init, shape) if self.use_scale else jnp.ones(shape)
        bias = self.param("bias", self.bias_init, shape) if self.use_bias else jnp.zeros(shape)
        groups = Groups() if self.is_initializing() else self.groups
        y, *moments = normalize(x, scale, bias, self.epsilon, groups)
        if not self.is_initializing():
            for old, new in zip(running, jax.lax.stop_gradient(moments), strict=True):
                old.value = self.momentum * old.value + (1 - self.momentum) * new.mean(0)
        return jnp.moveaxis(y, -1, self.axis).astype(self.dtype or x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def normalize(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, groups: Groups
) -> _Arrays:
    """y = scale · x̂ + bias for `x [R, ..., C]`, where x̂ = (x − μ) / √(σ² + ε) in each group.

    It also returns μ and σ², `[G, C]`, which have no gradient. All sums are in float32.
    """
    return _norm_forward(x, scale, bias, epsilon, groups)[0]


def _norm_forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, groups: Groups
) -> tuple[_Arrays, _Arrays]:
    x32 = x.astype(jnp.float32)
    mean, square = groups.means(groups.sums(x32, jnp.square(x32)), x)
    variance = jnp.maximum(square - jnp.square(mean), 0)
    factor = jax.lax.rsqrt(variance + epsilon)
    y = (x32 - groups.spread(mean, x)) * groups.spread(factor * scale, x) + bias
    return (y.astype(x.dtype), mean, variance), (x, mean, factor, scale)


def _norm_backward(epsilon: float, groups: Groups, saved: _Arrays, gradients: _Arrays) -> _Arrays:
    """From y's gradient g, x's is scale / σ · (g − mean(g) − x̂ · mean(g · x̂)).

    One pass takes both means, which also give the parameters' gradients. Automatic
    differentiation would read g once for the variance's path and once more for the mean's.
    """
    x, mean, factor, scale = saved
    spread, g = functools.partial(groups.spread, x=x), gradients[0].astype(jnp.float32)
    normal = (x.astype(jnp.float32) - spread(mean)) * spread(factor)
    sums = groups.sums(g * normal, g)
    mean_g_normal, mean_g = groups.means(sums, x)
    of_x = (g - spread(mean_g) - normal * spread(mean_g_normal)) * spread(factor * scale)
    of_scale, of_bias = sums.sum(1).astype(scale.dtype)
    return of_x.astype(x.dtype), of_scale, of_bias


normalize.defvjp(_norm_forward, _norm_backward)
