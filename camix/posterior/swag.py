"""SWAG, a Gaussian around the weights' average (Maddox et al., 2019)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from camix.models import Kind
from camix.posterior.posterior import Clock, check_other_weights, refit_norm
from camix.posterior.swa import SWA
from camix.trained import Trained, Variables


@dataclasses.dataclass(frozen=True)
class SWAG(SWA):
    """`samples` from a Gaussian over the epochs that `SWA` averages.

    It also keeps the weights' variance σ², and the last k = `rank` deviations D from their running
    mean. A sample is mean + √`scale` · (σ ∘ ε₁ + D ε₂ / √(k − 1)), for standard normal ε
    (https://arxiv.org/abs/1902.02476). Each gets BatchNorm's statistics anew.
    """

    rank: int = 20
    samples: int = 30
    scale: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank < 2 or self.samples < 1 or self.scale <= 0:
            raise ValueError("rank must be at least 2, samples at least 1, and scale above 0.")

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """A variance needs two epochs."""
        check_other_weights("swag", kind, epochs, math.floor(1 / (1 - self.start) + 1e-9) + 1)

    def init(self, variables: Variables) -> Any:
        """`SWA`'s state, each weight's sum of `squares` about the mean, and its `deviations`."""
        params = variables["params"]
        deviations = jax.tree.map(lambda x: jnp.zeros((self.rank, *x.shape)), params)
        own = {"squares": optax.tree.zeros_like(params), "deviations": deviations}
        return super().init(variables) | own

    def observe(self, state: Any, variables: Variables, clock: Clock) -> Any:
        """Welford's update, since a mean of squares would lose the variance in float32."""
        averaged, is_due = super().observe(state, variables, clock), self.is_due(clock)
        before, after = (optax.tree.sub(variables["params"], x["mean"]) for x in (state, averaged))
        row = state["count"] % self.rank

        def keep(rows: jax.Array, deviation: jax.Array) -> jax.Array:
            return rows.at[row].set(jnp.where(is_due, deviation, rows[row]))

        return averaged | {
            "squares": optax.tree.add_scale(
                state["squares"], is_due, optax.tree.mul(before, after)
            ),
            "deviations": jax.tree.map(keep, state["deviations"], after),
        }

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The samples. Each network of a Deep Ensemble is drawn on its own."""
        generator = np.random.RandomState(trained.predictor.seed)
        return [
            refit_norm(
                trained, {"params": {x: self._draw(state, x, generator) for x in state["mean"]}}
            )
            for _ in range(self.samples)
        ]

    def _draw(self, state: Any, network: str, generator: np.random.RandomState) -> Any:
        count = int(state["count"])
        along = generator.normal(size=self.rank) / math.sqrt(max(min(count, self.rank) - 1, 1))

        def draw(mean: np.ndarray, squares: np.ndarray, deviations: np.ndarray) -> np.ndarray:
            diagonal = np.sqrt(np.maximum(squares, 0) / count) * generator.normal(size=mean.shape)
            spread = diagonal + np.tensordot(along, deviations, 1)
            return np.float32(mean + math.sqrt(self.scale) * spread)  # type: ignore[return-value]

        return jax.tree.map(draw, *(state[x][network] for x in ("mean", "squares", "deviations")))
