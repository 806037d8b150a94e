"""Manifold Mixup: blending inside the network, wherever a backbone calls `layers.mark`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from camix.augment import Blend
from camix.errors import InputError
from camix.losses import View
from camix.models.ensemble import AtMark
from camix.runtime import devices


def count_places(blend: Blend, marks: int) -> int:
    """At how many places inside a backbone of so many `marks` the `blend` may act, or 0."""
    if blend.acts_inside and not marks:
        raise InputError(
            "This backbone marks no place at which to blend. Pass its rows through layers.mark "
            "after each stage, or set mixing.blend=mixup."
        )
    return blend.places(marks) if blend.acts_inside else 0


def blend_at_marks(blend: Blend, views: Sequence[View], key: jax.Array, networks: int) -> AtMark:
    """Blends the rows of those `views` whose `place` is the mark at hand, and leaves the others."""

    def at_mark(rows: jax.Array, network: int, mark: int) -> jax.Array:
        lam = jnp.stack([view.lam for view in views], axis=1)  # [M, V, b], as the rows are.
        unplaced = jnp.zeros(views[0].lam.shape, int)
        place = jnp.stack([unplaced if x.place is None else x.place for x in views], axis=1)
        if networks == len(lam):  # Each member has its own.
            lam, place = lam[network], place[network]
        if lam.size != len(rows):
            raise InputError(
                "This kind's members share their rows inside the network, so each cannot have "
                "its own blend there. Set mixing.blend=mixup, or use another kind."
            )
        lam = lam.reshape(-1, lam.shape[-1])
        own = rows.reshape(*lam.shape, *rows.shape[1:])
        deal = functools.partial(devices.deal_keys, shape=lam.shape)
        own_key = jax.random.fold_in(jax.random.fold_in(key, mark), network)
        blended, _ = blend.on_batch(own_key, lam, own, devices.partners(own), deal)
        is_here = jnp.expand_dims(place.ravel() == mark, range(1, rows.ndim))
        return jnp.where(is_here, blended.reshape(rows.shape).astype(rows.dtype), rows)

    return at_mark
