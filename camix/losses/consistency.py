"""AugMix's consistency loss (Hendrycks et al., 2020)."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from camix.augment import jensen_shannon
from camix.losses.loss import Batch, Loss, View


@dataclasses.dataclass(frozen=True)
class Consistency(Loss):
    """Cross-entropy on the clean view, plus its Jensen-Shannon divergence with two AugMix views.

    That term is `weight` · ⅓ Σᵥ KL(pᵥ ‖ m), where m is the mean of the three views' probabilities
    pᵥ. Hendrycks et al. (2020, https://arxiv.org/abs/1912.02781) use a weight of 12. Nothing is
    mixed.
    """

    weight: float = 12.0

    def views(self, key: jax.Array, batch: Batch) -> list[View]:
        """The clean view and two draws of AugMix."""
        return [batch.clean(), batch.augmix(0), batch.augmix(1)]

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """The loss `[M, b]` in nats, from the three views' `logits [M, b, K]`."""
        stacked = jnp.stack(logits)
        clean, consistency = stacked[0], self.weight * jensen_shannon(stacked)
        return optax.softmax_cross_entropy(clean, views[0].targets) + consistency
