"""Snapshot ensembles (Huang et al., 2017)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from camix.models import Kind
from camix.models.ensemble import Variables
from camix.optim import Schedule
from camix.posterior.posterior import Clock, Posterior, check_other_weights
from camix.trained import Trained


@dataclasses.dataclass(frozen=True)
class Snapshots(Posterior):
    """The run goes through its schedule in so many `cycles`, and each one's end gives a member.

    With the default schedule those are the cosine cycles of https://arxiv.org/abs/1704.00109. They
    are counted back from the last step, and any steps left over come first, at the opening rate.
    """

    cycles: int = 4

    def __post_init__(self) -> None:
        if self.cycles < 1:
            raise ValueError("cycles must be at least 1.")

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """A cycle takes an epoch or more."""
        check_other_weights("snapshots", kind, epochs, self.cycles)

    def rate_at(self, schedule: Schedule, step: Any, steps: int) -> Any:
        """The schedule's, within the step's cycle."""
        length, left_over = divmod(steps, self.cycles)
        return schedule(jnp.maximum(step - left_over, 0) % length, length)

    def init(self, variables: Variables) -> Any:
        """Each variable with a row for each cycle."""
        return jax.tree.map(lambda x: jnp.stack([x] * self.cycles), variables)

    def observe(self, state: Any, variables: Variables, clock: Clock) -> Any:
        """Each step writes its cycle's row, so the cycle's last step stays there."""
        length, left_over = divmod(clock.steps, self.cycles)
        cycle = jnp.maximum(clock.step - 1 - left_over, 0) // length
        return jax.tree.map(lambda rows, now: rows.at[cycle].set(now), state, variables)

    def members(self, state: Any, trained: Trained) -> list[Variables]:
        """The rows, each with the statistics of its time."""
        return [jax.tree.map(lambda rows, i=i: rows[i], state) for i in range(self.cycles)]
