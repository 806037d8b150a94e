"""BatchNorm in training (Ioffe and Szegedy, 2015), with a gradient that takes two passes.

New statistics for BatchNorm, as a factor and an offset on what enters each layer.

Each member gets its own, even where the members share the layer. So C counts every channel of every
such layer once for each member, in the order in which the layers are called.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


RENEWAL = "renewal"  # A collection that `camix adapt` adds: a `factor [C]` and an `offset [C]`.


class NormLayer(NamedTuple):
    """A BatchNorm layer: the network that it is in, and its place among the C channels."""

    network: str
    epsilon: float
    channels: slice


def before_norms(
    examples: int, renewal_of: Callable[[NormLayer, jax.Array], tuple[Any, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Meanwhile each BatchNorm layer takes x · factor + offset, in a pass over B `examples`.

    `renewal_of` gives the two for a layer's channels, from its inputs `[G, B, places, channels]`.
    G is the number of members that share the layer.
    """
    first = 0

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal first
        module = context.module
        is_norm = isinstance(module, nn.BatchNorm) and context.method_name == "__call__"
        if not (is_norm and module.axis == -1 and args and len(args[0]) % examples == 0):
            return call(*args, **kwargs)
        x, *rest = args
        rows = x.astype(jnp.float32).reshape(len(x) // examples, examples, -1, x.shape[-1])
        channels = slice(first, first := first + len(rows) * x.shape[-1])
        found = renewal_of(NormLayer(module.path[0], module.epsilon, channels), rows)
        factor, offset = (each.reshape(len(rows), 1, 1, -1) for each in found)
        return call((rows * factor + offset).reshape(x.shape).astype(x.dtype), *rest, **kwargs)

    return nn.intercept_methods(intercept)


def renewing(variables: dict[str, Any], examples: int) -> contextlib.AbstractContextManager[None]:
    """Meanwhile any renewal among the `variables` applies, in a pass over so many `examples`."""
    if not (own := variables.get(RENEWAL)):
        return contextlib.nullcontext()
    return before_norms(
        examples, lambda at, _: (own["factor"][at.channels], own["offset"][at.channels])
    )
