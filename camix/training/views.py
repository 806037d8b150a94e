"""What each member sees of a batch: crop, flip, AugMix and blending, inside the step.

Keys are made for the global batch and then shared out, so an example gets the same view on any
number of devices.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from camix import augment
from camix.augment.augmix import blend_chains, draw_choices, run_chains
from camix.training.devices import own_share, whole_batch


@dataclasses.dataclass(frozen=True)
class Views:
    """The config's `augment` keys and `mixing.blend`, and what they need to know of the run."""

    crop: int
    flip: bool
    augmix: bool
    augmix_severity: float
    augmix_alpha: float
    jensen_shannon: float
    blend: str
    members: int
    batch_size: int
    first_member_clean: bool
    one_at_a_time: bool  # Whether AugMix loops over images, which is the faster way on a CPU.

    def make(self, key: jax.Array, inputs: jax.Array) -> jax.Array:
        """From stored inputs `[streams, b, ...]`, float32 views `[M, b, ...]` in the same units.

        For the Jensen-Shannon loss there are three in a row, `[M, 3·b, ...]`, the clean one first.
        """
        crop_key, flip_key, *augmix_keys = jax.random.split(key, 4)
        if self.crop:
            crop = functools.partial(augment.random_crop, padding=self.crop)
            inputs = _each_example(crop)(self._keys(crop_key, len(inputs)), inputs)
        if self.flip:
            inputs = _each_example(augment.random_flip)(self._keys(flip_key, len(inputs)), inputs)
        inputs = jnp.broadcast_to(inputs, (self.members, *inputs.shape[1:]))
        clean = inputs.astype(jnp.float32)
        if self.jensen_shannon:
            return jnp.concatenate([clean, *(self._augmix(k, inputs) for k in augmix_keys)], axis=1)
        if self.augmix:
            kept = int(self.first_member_clean)
            return jnp.concatenate([clean[:kept], self._augmix(augmix_keys[0], inputs[kept:])])
        return clean

    def mix(self, key: jax.Array, lam: jax.Array, views: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The views blended with their partners', and the λ `[M, b]` to blend the labels by."""
        if self.jensen_shannon:
            return views, lam
        if views.shape[1] % 2 and views.shape[1] < self.batch_size:  # Pairs straddle devices.
            others = own_share(augment.partners(whole_batch(views)))
        else:
            others = augment.partners(views)
        if self.blend == "cutmix":
            return _each_example(augment.cutmix)(self._keys(key, len(views)), lam, views, others)
        return augment.mix(lam, views, others), lam

    def _augmix(self, key: jax.Array, images: jax.Array) -> jax.Array:
        draw = jax.vmap(lambda key: draw_choices(key, self.augmix_severity, self.augmix_alpha))
        rows = draw(self._keys(key, len(images)).ravel()), images.reshape(-1, *images.shape[2:])
        if self.one_at_a_time:
            chains = jax.lax.map(lambda row: run_chains(*row), rows)
        else:
            chains = jax.vmap(run_chains)(*rows)
        return jax.vmap(blend_chains)(*rows, chains).reshape(images.shape)

    def _keys(self, key: jax.Array, rows: int) -> jax.Array:
        return own_share(jax.random.split(key, (rows, self.batch_size)))


def _each_example(function: Callable) -> Callable:
    return jax.vmap(jax.vmap(function))
