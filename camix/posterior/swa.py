"""Stochastic weight averaging (Izmailov et al., 2018), and SWAG (Maddox et al., 2019)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from camix.models import Kind
from camix.models.ensemble import Variables
from camix.optim import Schedule
from camix.posterior.posterior import Clock, Posterior, check_other_weights, refit_norm
from camix.trained import Trained


@dataclasses.dataclass(frozen=True)
class SWA(Posterior):
    """The mean of the weights at the ends of the last epochs (https://arxiv.org/abs/1803.05407).

    The run's schedule is squeezed into its first fraction `start`, and never falls below
    `rate_factor` times the peak. There the rate then stays, and the epochs from then on are
    averaged. BatchNorm's statistics are re-estimated for the mean.
    """

    start: float = 0.54
    rate_factor: float = 0.1

    def __post_init__(self) -> None:
        if not (0 <= self.start < 1 and 0 < self.rate_factor <= 1):
            raise ValueError(
                "start must be from 0 to below 1, and rate_factor above 0 and up to 1."
            )

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """It needs a run to watch."""
        check_other_weights("swa", kind, epochs)

    def rate_at(self, schedule: Schedule, step: Any, steps: int) -> Any:
        """The schedule's at first, and then a constant."""
        first, held = int(self.start * steps), self.rate_factor * schedule.learning_rate
        return jnp.where(step < first, jnp.maximum(schedule(step, max(first, 1)), held), held)

    def is_due(self, clock: Clock) -> Any:
        """Whether the step has ended an epoch that counts."""
        has_begun = clock.step > int(self.start * clock.steps)
        return has_begun & (clock.step % clock.steps_per_epoch == 0)

    def init(self, variables: Variables) -> Any:
        """The `count` of epochs so far, and their `mean`."""
        return {"count": jnp.int32(0), "mean": variables["params"]}

    def observe(self, state: Any, variables: Variables, clock: Clock) -> Any:
        """At the end of the n-th epoch that counts, the mean moves 1/n of the way."""
        count = state["count"] + self.is_due(clock)
        weight = self.is_due(clock) / jnp.maximum(count, 1)
        apart = optax.tree.sub(variables["params"], state["mean"])
        return {"count": count, "mean": optax.tree.add_scale(state["mean"], weight, apart)}

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The mean alone."""
        return [refit_norm(trained, {"params": state["mean"]})]


@dataclasses.dataclass(frozen=True)
class SWAG(SWA):
    """`samples` from a Gaussian over the epochs that `SWA` averages.

    It also keeps the weights' variance σ², and the last k = `rank` deviations D from their running
    mean. A sample is mean + √`scale` · (σ ∘ ε₁ + D ε₂ / √(k − 1)), for standard normal ε
    (https://arxiv.org/abs/1902.02476). BatchNorm's statistics are re-estimated for each.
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

        squares = optax.tree.add_scale(state["squares"], is_due, optax.tree.mul(before, after))
        deviations = jax.tree.map(keep, state["deviations"], after)
        return averaged | {"squares": squares, "deviations": deviations}

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The samples. Each network of a Deep Ensemble is drawn on its own."""
        generator, samples = np.random.RandomState(trained.predictor.seed), []
        for _ in range(self.samples):
            params = {network: self._draw(state, network, generator) for network in state["mean"]}
            samples.append(refit_norm(trained, {"params": params}))
        return samples

    def _draw(self, state: Any, network: str, generator: np.random.RandomState) -> Any:
        count = int(state["count"])
        along = generator.normal(size=self.rank) / math.sqrt(max(min(count, self.rank) - 1, 1))

        def draw(mean: np.ndarray, squares: np.ndarray, deviations: np.ndarray) -> np.ndarray:
            diagonal = np.sqrt(np.maximum(squares, 0) / count) * generator.normal(size=mean.shape)
            spread = diagonal + np.tensordot(along, deviations, 1)
            return np.float32(mean + math.sqrt(self.scale) * spread)  # type: ignore[return-value]

        return jax.tree.map(draw, *(state[x][network] for x in ("mean", "squares", "deviations")))
