"""A loss of your own: RegMixup (Pinto et al., 2022), which adds Mixup to the clean loss.

camix train --config.train.loss=examples/regmixup.py:RegMixup --workdir=runs/regmixup
camix train --config.train.loss=examples/regmixup.py:RegMixup \
    --config.train.loss_options.alpha=10 --workdir=runs/regmixup-10
"""

import dataclasses
from collections.abc import Sequence

import jax
import optax

from camix.losses import Batch, Loss, View


@dataclasses.dataclass(frozen=True)
class RegMixup(Loss):
    """½ · (cross-entropy on the batch + cross-entropy on the batch mixed by one λ ~ Beta(α, α)).

    The authors use α = 20 on CIFAR-10, and 10 on CIFAR-100, so that λ is near ½.
    """

    alpha: float = 20.0

    def views(self, key: jax.Array, batch: Batch) -> list[View]:
        """The run's own view, which is unmixed unless a policy is set, and the strong blend."""
        return [batch.mixed(), batch.blend(jax.random.beta(key, self.alpha, self.alpha))]

    def __call__(self, logits: Sequence[jax.Array], views: Sequence[View]) -> jax.Array:
        """The loss `[M, b]` in nats, from the two views' `logits [M, b, K]`."""
        clean, mixed = map(optax.softmax_cross_entropy, logits, [view.targets for view in views])
        return (clean + mixed) / 2
