"""MIMO (Havasi et al., 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from camix.models.kinds.kind import Network, SizedKind
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class MIMO(SizedKind):
    """One network with `size` inputs, stacked on their channels, and a head for each.

    Training minimises Σᵢ loss(fᵢ(x₁, x₂, …), yᵢ) on different examples, and member i predicts
    fᵢ(x, x, …) (Havasi et al., 2021, https://arxiv.org/abs/2010.06610). A step has each example
    `batch_repetitions` times, and so costs that many steps of a single network. In the fraction
    `input_repetition` of its rows, all members see the same example.
    """

    batch_repetitions: int = 4
    input_repetition: float = 0.0
    title = "MIMO"
    keeps_kernels = False

    def __post_init__(self) -> None:
        if self.batch_repetitions < 1:
            raise ValueError("ensemble.options.batch_repetitions must be at least 1.")
        if not 0 <= self.input_repetition <= 1:
            raise ValueError("ensemble.options.input_repetition must be from 0 to 1.")

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """All members' logits side by side, `[B, M·K]`."""
        return layers.dense(features, self.size * classes)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]` from `x [M, B, ..., C]`, in one pass over `[B, ..., M·C]`."""
        stacked = jnp.concatenate(list(x), axis=-1)  # The ONNX converter misreads an array here.
        return jnp.stack(jnp.split(network(stacked), self.size, axis=-1))

    def as_rows(self, examples: jax.Array) -> jax.Array:
        """`[n, ..., M·C]`: each of `examples [n, ..., C]` beside M − 1 others."""
        return jnp.concatenate([jnp.roll(examples, i, axis=0) for i in range(self.size)], axis=-1)

    def arrange(self, generator: np.random.Generator, ids: np.ndarray) -> np.ndarray:
        """Each member's examples `[M, repetitions · B]`, from the batch's `ids [1, B]`."""
        repeated = generator.permutation(np.tile(ids[0], self.batch_repetitions))
        rows = np.tile(repeated, (self.size, 1))
        for own in rows[:, round(self.input_repetition * len(repeated)) :]:
            generator.shuffle(own)
        return rows

    def objective(self, losses: jax.Array) -> jax.Array:
        """The sum of `losses [M]`, as published."""
        return losses.sum()
