"""Gradient accumulation, so that only one micro-batch's activations are held at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from camix.losses import View
from camix.models.layers import FROZEN
from camix.optim import Pass

# The gradient of a micro-batch's views, given its index; or of all the views, given None.
Gradient = Callable[[list[View], jax.Array | None], tuple[Any, Pass]]


def accumulate(gradient: Gradient, views: list[View], count: int) -> tuple[Any, Pass]:
    """The mean `gradient` of `count` micro-batches, each b / `count` neighbours of `views [M, b]`.

    They act as devices do. All start from the same collections, such as BatchNorm's running
    statistics, and what they make of those is averaged. The logits return in the views' order.
    """
    if count == 1:
        return gradient(views, None)

    def cut(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    @jax.jit  # Traced once, though it is also asked for its shapes.
    def outputs_of(micro_batch: Any) -> tuple[Any, jax.Array]:
        grads, (scalars, logits, collections) = gradient(*micro_batch)
        changed = {name: tree for name, tree in collections.items() if name != FROZEN}
        return (grads, scalars, changed), jnp.stack(jnp.split(logits, len(views), axis=1))

    def add(means: Any, micro_batch: Any) -> tuple[Any, jax.Array]:
        own, logits = outputs_of(micro_batch)
        return jax.tree.map(add_to_mean, means, own), logits

    def add_to_mean(mean: jax.Array, own: jax.Array) -> jax.Array:
        return mean + own / count if jnp.issubdtype(own.dtype, jnp.floating) else own

    micro_batches = jax.tree.map(cut, views), jnp.arange(count)
    shapes, _ = jax.eval_shape(outputs_of, jax.tree.map(lambda x: x[0], micro_batches))
    (grads, scalars, collections), logits = jax.lax.scan(
        add, jax.tree.map(jnp.zeros_like, shapes), micro_batches
    )
    logits = jnp.einsum("cvmbk->mvcbk", logits)  # Of `count` micro-batches of V views.
    return grads, Pass(scalars, logits.reshape(len(logits), -1, logits.shape[-1]), collections)
