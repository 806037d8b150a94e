"""The kinds that the paper compares BatchEnsemble with: one network, Deep Ensembles, MC-Dropout."""

import dataclasses

import jax
import jax.numpy as jnp

from camix.models.kinds.kind import Kind, Network, SizedKind
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class Single(Kind):
    """An ordinary network, as an ensemble of M = 1."""

    title = "Single"

    def members(self, train: bool) -> int:
        """Always one."""
        return 1


@dataclasses.dataclass(frozen=True)
class DeepEnsemble(SizedKind):
    """`size` independent networks, trained side by side.

    They predict p = (1/M) Σₘ softmax(fₘ(x)) (Lakshminarayanan et al., 2017,
    https://arxiv.org/abs/1612.01474). Each has its own weights, data order and augmentation, and
    gets the gradient of its own B examples that it would get alone.
    """

    title = "Deep Ensemble"

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]`, each member's from its own network and its row of `x [M, B, ...]`."""
        # Unrolled: `vmap` over weights would turn into slow grouped convolutions.
        return jnp.stack([network(rows, index) for index, rows in enumerate(x)])

    def streams(self) -> int:
        """One for each member."""
        return self.size

    def objective(self, losses: jax.Array) -> jax.Array:
        """The sum of `losses [M]`; their mean would give each network 1/M of its gradient."""
        return losses.sum()


@dataclasses.dataclass(frozen=True)
class MCDropout(Kind):
    """One network, whose members are `size` samples of its dropout.

    It predicts p = (1 / M) Σᵢ softmax(f(x, maskᵢ)) (Gal and Ghahramani, 2016,
    https://arxiv.org/abs/1506.02142). Dropout stays on in prediction, which therefore needs a
    "dropout" key too. BatchNorm then uses its running statistics. With `fixed_noise`, a run gives
    every input the same `size` masks.
    """

    size: int = 4
    dropout_rate: float = 0.1
    fixed_noise: bool = dataclasses.field(default=True, kw_only=True)
    title = "MC-Dropout"

    def members(self, train: bool) -> int:
        """One in training, and `size` in prediction."""
        return 1 if train else self.size

    def layers(self, plain: Layers) -> Layers:
        """Layers whose dropout drops each unit with the probability `dropout_rate`."""
        return dataclasses.replace(plain, dropout_rate=self.dropout_rate)
