"""The learning rate at each step."""

import abc
import dataclasses
from typing import Any

import optax


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """A rate that rises to `learning_rate` over the first fraction `warmup` of the run."""

    learning_rate: float = 2e-3
    warmup: float = 0.0

    @abc.abstractmethod
    def __call__(self, step: Any, steps: int) -> Any:
        """The rate at `step`, which counts from 0, in a run of `steps`."""

    def _warmup_steps(self, steps: int) -> int:
        return min(round(self.warmup * steps), steps - 1)

    def _after_warmup(self, decay: optax.Schedule, steps: int) -> optax.Schedule:
        warmup = self._warmup_steps(steps)
        rise = optax.linear_schedule(self.learning_rate / (warmup + 1), self.learning_rate, warmup)
        return optax.join_schedules([rise, decay], [warmup])


class Cosine(Schedule):
    """After the warm-up, the peak times ½ (1 + cos πt), as t runs from 0 to 1."""

    def __call__(self, step: Any, steps: int) -> Any:
        """The rate at `step` of `steps`."""
        decay = optax.cosine_decay_schedule(self.learning_rate, steps - self._warmup_steps(steps))
        return self._after_warmup(decay, steps)(step)


@dataclasses.dataclass(frozen=True)
class Steps(Schedule):
    """The rate is multiplied by `decay_factor` at each of the fractions `decay_at` of the run."""

    decay_at: tuple[float, ...] = ()
    decay_factor: float = 0.2

    def __call__(self, step: Any, steps: int) -> Any:
        """The rate at `step` of `steps`."""
        drops = [round(at * steps) - self._warmup_steps(steps) for at in self.decay_at]
        scales = {at: self.decay_factor ** drops.count(at) for at in drops}
        decay = optax.piecewise_constant_schedule(self.learning_rate, scales)
        return self._after_warmup(decay, steps)(step)


@dataclasses.dataclass(frozen=True)
class Linear(Schedule):
    """Two lines: from `first_rate_factor` of the peak up to it, and down to `last_rate_factor`."""

    first_rate_factor: float = 0.0
    last_rate_factor: float = 0.0

    def __call__(self, step: Any, steps: int) -> Any:
        """The rate at `step` of `steps`."""
        peak, warmup = self.learning_rate, self._warmup_steps(steps)
        rise = optax.linear_schedule(self.first_rate_factor * peak, peak, warmup)
        fall = optax.linear_schedule(peak, self.last_rate_factor * peak, steps - warmup)
        return optax.join_schedules([rise, fall], [warmup])(step)
