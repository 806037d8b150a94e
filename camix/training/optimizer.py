"""The optimiser and its learning-rate schedule."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map

from camix.models.layers import RANK1


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The `train` keys of the same names, the run's length, and its kind's factors on the rate."""

    optimizer: str
    learning_rate: float
    warmup: float
    schedule: str
    decay_at: tuple[float, ...]
    decay_factor: float
    weight_decay: float
    decay_batch_norm: bool
    momentum: float
    first_rate_factor: float
    last_rate_factor: float
    norm_bias_rate_factor: float
    lookahead: int
    pretrained_rate_factor: float = 1.0
    steps: int = 0
    rate_factors: tuple[tuple[str, float], ...] = ()  # By the parameter's name.
    loaded: tuple[str, ...] = ()  # The pretrained parameters, as `Backbone.loaded` gives them.

    def rate(self, step: Any) -> Any:
        """The learning rate: a linear warm-up, then a cosine to 0, a line, or drops by a factor."""
        warmup = min(round(self.warmup * self.steps), self.steps - 1)
        if self.schedule == "linear":
            corners = jnp.array([0, warmup, self.steps], float)
            factors = jnp.array([self.first_rate_factor, 1, self.last_rate_factor])
            return self.learning_rate * jnp.interp(jnp.float32(step), corners, factors)
        if self.schedule == "cosine":
            decay = optax.cosine_decay_schedule(self.learning_rate, self.steps - warmup)
        else:
            drops = [round(fraction * self.steps) - warmup for fraction in self.decay_at]
            scales = {at: self.decay_factor ** drops.count(at) for at in drops}
            decay = optax.piecewise_constant_schedule(self.learning_rate, scales)
        rise = optax.linear_schedule(self.learning_rate / (warmup + 1), self.learning_rate, warmup)
        return optax.join_schedules([rise, decay], [warmup])(step)

    def build(self, collections: dict[str, Any]) -> optax.GradientTransformation:
        """AdamW, or Nesterov SGD whose weight decay is an L2 term of `weight_decay` / 2 · Σw².

        BatchNorm layers are known by their statistics in `collections`, whatever their names.
        Their biases learn at `norm_bias_rate_factor` times the rate, but decay no faster.
        """
        statistics = flatten_dict(collections.get("batch_stats", {}))
        norms = {path[:-1] for path in statistics if path[-1] == "var"}

        def is_decayed(path: tuple[Any, ...], _: Any) -> bool:
            is_spared = path[-1] in RANK1 or self._is_loaded(path, None)
            return not is_spared and (self.decay_batch_norm or path[:-1] not in norms)

        def is_norm_bias(path: tuple[Any, ...], _: Any) -> bool:
            return path[-1] == "bias" and path[:-1] in norms

        decay = optax.add_decayed_weights(
            self.weight_decay, functools.partial(path_aware_map, is_decayed)
        )
        hasten = optax.masked(
            optax.scale(self.norm_bias_rate_factor), functools.partial(path_aware_map, is_norm_bias)
        )
        if self.optimizer == "sgd":
            direction = [hasten, decay, optax.trace(self.momentum, nesterov=True)]
        else:
            direction = [optax.scale_by_adam(self.momentum), hasten, decay]
        factors = [optax.masked(optax.scale(x), _named(name)) for name, x in self.rate_factors]
        if self.loaded:
            slow = optax.scale(self.pretrained_rate_factor)
            factors.append(optax.masked(slow, functools.partial(path_aware_map, self._is_loaded)))
        return optax.chain(*direction, *factors, optax.scale_by_learning_rate(self.rate))

    def _is_loaded(self, path: tuple[Any, ...], _: Any) -> bool:
        return "/".join(map(str, path[1:])) in self.loaded


def _named(name: str) -> Any:
    return functools.partial(path_aware_map, lambda path, _: path[-1] == name)
