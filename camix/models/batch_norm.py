"""BatchNorm in training (Ioffe and Szegedy, 2015), with a gradient that takes two passes."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

_Arrays = tuple[jax.Array, ...]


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
            """A GPU's kernel holds two such sums, and XLA might otherwise part this pair."""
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
    """Flax's layer in training, with its name and variables, over `groups` of rows."""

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
    return _forward(x, scale, bias, epsilon, groups)[0]


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, groups: Groups
) -> tuple[_Arrays, _Arrays]:
    x32 = x.astype(jnp.float32)
    mean, square = groups.means(groups.sums(x32, jnp.square(x32)), x)
    variance = jnp.maximum(square - jnp.square(mean), 0)
    factor = jax.lax.rsqrt(variance + epsilon)
    y = (x32 - groups.spread(mean, x)) * groups.spread(factor * scale, x) + bias
    return (y.astype(x.dtype), mean, variance), (x, mean, factor, scale)


def _backward(epsilon: float, groups: Groups, saved: _Arrays, gradients: _Arrays) -> _Arrays:
    """From y's gradient g, x's is scale / σ · (g − mean(g) − x̂ · mean(g · x̂)).

    One pass takes both means, which also give the parameters' gradients. Automatic
    differentiation would read g once for the variance's path and once more for the mean's.
    """
    x, mean, factor, scale = saved
    spread, g = functools.partial(groups.spread, x=x), gradients[0].astype(jnp.float32)
    normal = (x.astype(jnp.float32) - spread(mean)) * spread(factor)
    sums = groups.sums(g * normal, g)
    along, level = groups.means(sums, x)
    of_x = (g - spread(level) - normal * spread(along)) * spread(factor * scale)
    of_scale, of_bias = sums.sum(1).astype(scale.dtype)
    return of_x.astype(x.dtype), of_scale, of_bias


normalize.defvjp(_forward, _backward)
