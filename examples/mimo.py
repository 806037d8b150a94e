"""A kind of ensemble of your own: MIMO (Havasi et al., 2021), several members in one network.

camix train --config.ensemble.method=examples/mimo.py:MIMO --config.ensemble.size=3 \
    --config.ensemble.options.batch_repetitions=2 --workdir=runs/mimo
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from camix.models import Kind, Layers, Network


@dataclasses.dataclass(frozen=True)
class MIMO(Kind):
    """One network takes `size` inputs, stacked on their channels, and has a head for each.

    In training the inputs are different examples, so each head learns to follow its own. In
    prediction they are one example. A step sees each example `batch_repetitions` times, and in the
    share `input_repetition` of its rows all members get the same one.
    """

    size: int = 3
    batch_repetitions: int = 4
    input_repetition: float = 0.0

    def __post_init__(self) -> None:
        if self.batch_repetitions < 1 or not 0 <= self.input_repetition <= 1:
            raise ValueError("batch_repetitions is at least 1, and input_repetition from 0 to 1.")

    def members(self, train: bool) -> int:
        return self.size

    def arrange(self, generator: np.random.Generator, ids: np.ndarray) -> np.ndarray:
        """Each member's examples `[M, repetitions · B]`, from the batch's `ids [1, B]`."""
        rows = generator.permutation(np.tile(ids[0], self.batch_repetitions))
        shared, free = np.split(rows, [round(self.input_repetition * len(rows))])
        return np.stack([[*shared, *generator.permutation(free)] for _ in range(self.size)])

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        return layers.dense(features, self.size * classes)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]` from `x [M, B, ..., C]`, in one pass over `[B, ..., M · C]`."""
        logits = network(jnp.concatenate(list(x), axis=-1))
        return jnp.stack(jnp.split(logits, self.size, axis=-1))

    def objective(self, losses: jax.Array) -> jax.Array:
        return losses.sum()
