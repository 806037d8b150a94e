"""What every posterior has."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from camix.errors import InputError
from camix.models import Kind
from camix.optim import Schedule
from camix.trained import Trained, Variables


class Clock(NamedTuple):
    """Where a run stands: `step` of its `steps` are done. `step` is traced, and counts from 1."""

    step: Any
    steps: int
    steps_per_epoch: int


@dataclasses.dataclass(frozen=True)
class Posterior:
    """Watches training, or fits afterwards. Subclass this as a frozen dataclass of its settings.

    As it stands it keeps nothing, and the last step's weights predict.
    """

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """Raises `InputError` if it cannot work in such a run."""

    def rate_at(self, schedule: Schedule, step: Any, steps: int) -> Any:
        """The learning rate at `step`, from 0, of `steps`. By default it is the `schedule`'s."""
        return schedule(step, steps)

    def init(self, variables: Variables) -> Any:
        """A state of arrays, from the first weights. It is checkpointed with the run."""
        return None

    def observe(self, state: Any, variables: Variables, clock: Clock) -> Any:
        """The state, in the same shapes, after an update. It runs in the compiled step."""
        return state

    def members(self, state: Any, trained: Trained) -> Sequence[Variables]:
        """S sets of variables whose S·M members predict, or none for the last step's weights.

        A collection that a set leaves out, such as "batch_stats", is the last step's.
        """
        return ()


def check_other_weights(name: str, kind: Kind, epochs: int, fewest_epochs: int = 1) -> None:
    """For the posterior of this `name`, which watches training and predicts with other weights."""
    if kind.acts_between_epochs:
        raise InputError(
            f"posterior.method={name} predicts with other weights than the last, and "
            f"{type(kind).__name__} fits part of its model to those between epochs. Set "
            "posterior.method=none, or use another kind."
        )
    if epochs < fewest_epochs:
        raise InputError(
            f"posterior.method={name} learns from the run's own steps, so with these options "
            f"train.epochs must be at least {fewest_epochs}."
        )
