"""New statistics for BatchNorm, as a factor and an offset on what enters each layer.

Each member gets its own, even where the members share the layer. So C counts every channel of every
such layer once for each member, in the order in which the layers are called.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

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
