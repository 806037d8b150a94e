"""The optimiser and its learning-rate schedule."""

import dataclasses
from typing import Any

import jax
import optax

RANK1 = ("r", "s")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The config's `train` keys of the same names, and the length of the run."""

    steps: int
    optimizer: str
    learning_rate: float
    rank1_learning_rate_factor: float
    warmup: float
    schedule: str
    decay_at: tuple[float, ...]
    decay_factor: float
    weight_decay: float
    decay_batch_norm: bool

    def rate(self, step: Any) -> Any:
        """The learning rate: a linear warm-up, then a cosine to 0 or drops by a factor."""
        warmup = min(round(self.warmup * self.steps), self.steps - 1)
        if self.schedule == "cosine":
            decay = optax.cosine_decay_schedule(self.learning_rate, self.steps - warmup)
        else:
            drops = [round(fraction * self.steps) - warmup for fraction in self.decay_at]
            factors = {at: self.decay_factor ** drops.count(at) for at in drops}
            decay = optax.piecewise_constant_schedule(self.learning_rate, factors)
        rise = optax.linear_schedule(self.learning_rate / (warmup + 1), self.learning_rate, warmup)
        return optax.join_schedules([rise, decay], [warmup])(step)

    def build(self) -> optax.GradientTransformation:
        """AdamW, or Nesterov SGD whose weight decay is an L2 term of `weight_decay` / 2 · Σw²."""
        decay = optax.add_decayed_weights(self.weight_decay, self._decayed)
        if self.optimizer == "sgd":
            direction = [decay, optax.trace(0.9, nesterov=True)]
        else:
            direction = [optax.scale_by_adam(), decay]
        slower_rank1 = optax.masked(optax.scale(self.rank1_learning_rate_factor), _is_rank1)
        return optax.chain(*direction, slower_rank1, optax.scale_by_learning_rate(self.rate))

    def _decayed(self, params: Any) -> Any:
        def is_decayed(path: Any, _: Any) -> bool:
            in_norm = path[-2].key.startswith("BatchNorm")
            return path[-1].key not in RANK1 and (self.decay_batch_norm or not in_norm)

        return jax.tree.map_with_path(is_decayed, params)


def _is_rank1(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key in RANK1, params)
