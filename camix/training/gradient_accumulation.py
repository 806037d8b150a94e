"""Takes a batch's gradient in parts, so that only one part's activations are held at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from camix.losses import View
from camix.models.layers import FROZEN
from camix.optim import Pass

# From some of the batch's views, and their part's number if they are not all of it.
OfPart = Callable[[list[View], jax.Array | None], tuple[Any, Pass]]


def gradient_in_parts(of_part: OfPart, views: list[View], count: int) -> tuple[Any, Pass]:
    """The mean gradient of `count` parts of `views [M, b, ...]`, each of b / `count` neighbours.

    The parts act as devices do. All start from the same collections, such as BatchNorm's running
    statistics, and what they make of those is averaged. The logits return in the views' order.
    """
    if count == 1:
        return of_part(views, None)

    def cut(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)

    @jax.jit  # Traced once, though it is also asked for its shapes.
    def outputs_of(part: Any) -> tuple[Any, jax.Array]:
        grads, (scalars, logits, collections) = of_part(*part)
        changed = {name: tree for name, tree in collections.items() if name != FROZEN}
        return (grads, scalars, changed), jnp.stack(jnp.split(logits, len(views), axis=1))

    def add_part(means: Any, part: Any) -> tuple[Any, jax.Array]:
        own, logits = outputs_of(part)
        return jax.tree.map(add_share, means, own), logits

    def add_share(mean: jax.Array, own: jax.Array) -> jax.Array:
        return mean + own / count if jnp.issubdtype(own.dtype, jnp.floating) else own

    parts = jax.tree.map(cut, views), jnp.arange(count)
    shapes, _ = jax.eval_shape(outputs_of, jax.tree.map(lambda x: x[0], parts))
    (grads, scalars, collections), logits = jax.lax.scan(
        add_part, jax.tree.map(jnp.zeros_like, shapes), parts
    )
    logits = jnp.einsum("pvmbk->mvpbk", logits)
    return grads, Pass(scalars, logits.reshape(len(logits), -1, logits.shape[-1]), collections)
