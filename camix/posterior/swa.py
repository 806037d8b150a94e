"""Stochastic weight averaging (Izmailov et al., 2018)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax

from camix.models import Kind
from camix.optim import Schedule
from camix.posterior.posterior import Clock, Posterior, check_other_weights, refit_norm
from camix.trained import Trained, Variables


@dataclasses.dataclass(frozen=True)
class SWA(Posterior):
    """The mean of the weights at the ends of the last epochs (https://arxiv.org/abs/1803.05407).

    The run's schedule is squeezed into its first share `start`, and never falls below
    `rate_factor` times the peak. There the rate then stays, and the epochs from then on are
    averaged. BatchNorm's statistics are taken anew for the mean.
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
        share = self.is_due(clock) / jnp.maximum(count, 1)
        apart = optax.tree.sub(variables["params"], state["mean"])
        return {"count": count, "mean": optax.tree.add_scale(state["mean"], share, apart)}

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The mean alone."""
        return [refit_norm(trained, {"params": state["mean"]})]
