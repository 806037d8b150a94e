"""RegMixup (Pinto et al., 2022)."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from camix.augment import sample_lambda
from camix.losses.loss import Batch, Loss, View


@dataclasses.dataclass(frozen=True)
class RegMixup(Loss):
    """The mean of cross-entropy on the batch, and on a strongly mixed copy of it.

    It is ½ CE(x, y) + ½ CE(λx + (1 − λ)x′, λy + (1 − λ)y′), with one λ from Beta(α, α) for the
    batch (Pinto et al., 2022, https://arxiv.org/abs/2206.14502). The authors' α is 20 on CIFAR-10
    and 10 on CIFAR-100. A mixing policy acts on the first view.
    """

    alpha: float = 20.0
    title = "RegMixup"

    def __post_init__(self) -> None:
        if not self.alpha > 0:
            raise ValueError("train.loss_options.alpha must be above 0.")

    def views(self, key: jax.Array, batch: Batch) -> list[View]:
        """The run's own view, and the strong blend."""
        lambda_key, coin_key = jax.random.split(key)
        folded = sample_lambda(lambda_key, jnp.float32(self.alpha))
        lam = jnp.where(jax.random.bernoulli(coin_key), folded, 1 - folded)
        return [batch.mixed(), batch.blend(lam)]

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """The loss `[M, b]` in nats, from the two views' `logits [M, b, K]`."""
        targets = jnp.stack([view.targets for view in views])
        return optax.softmax_cross_entropy(jnp.stack(logits), targets).mean(0)
