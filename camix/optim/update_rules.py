"""How the weights are updated: what an optimiser is, AdamW and SGD, and Lookahead on top of any.

An optimiser is a function from `learning_rate` to an optax transformation or an `UpdateRule`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from camix.errors import InputError
from camix.models.ensemble import Variables


class Pass(NamedTuple):
    """What else a gradient's pass through the model gave: the `outputs` of an `UpdateRule`."""

    scalars: dict[str, Any]  # To log, with "loss" and "gradient_norm".
    logits: Any  # [M, b, K] for each view, side by side.
    collections: dict[str, Any]  # Such as BatchNorm's new statistics.

    def logging(self, **scalars: Any) -> "Pass":
        """The same, with further scalars to log."""
        return self._replace(scalars=self.scalars | scalars)


class UpdateRule(NamedTuple):
    """An optimiser that takes its own gradients: more than one, or away from the weights.

    Attributes:
        init: `params -> state`.
        update: `(gradient, params, state, key) -> (updates, state, outputs)`. The updates are
            added to the parameters. `gradient(params)` gives `(grads, outputs)` on the step's
            whole batch; return the `outputs` of the pass that is to be logged and to update
            BatchNorm. `gradient(params, in_each_group=f)` gives the mean of `f(gradient, params)`
            over the groups of `model.norm_group` examples, where each has its own `gradient`.
            `key` is new in each step, and the same on every device.
    """

    init: Callable[[Any], Any]
    update: Callable[[Callable[[Any], tuple[Any, Any]], Any, Any, Any], tuple[Any, Any, Any]]


def as_rule(made: Any) -> UpdateRule:
    """What an optimiser has returned, as a rule. An optax transformation takes one gradient."""
    if isinstance(made, UpdateRule):
        return made
    if not isinstance(made, optax.GradientTransformation):
        raise InputError(
            "An optimiser must return an optax transformation or a camix.optim.UpdateRule; "
            f"this one returned a {type(made).__name__}."
        )

    def update(gradient: Callable, params: Any, state: Any, key: Any) -> tuple[Any, Any, Any]:
        grads, outputs = gradient(params)
        return *made.update(grads, state, params), outputs

    return UpdateRule(made.init, update)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    norm_bias_rate_factor: float = 1.0,
    *,
    mask: Any = None,
    norm_biases: Any = False,
) -> optax.GradientTransformation:
    """AdamW (https://arxiv.org/abs/1711.05101): w ← w − rate · (m̂ / √v̂ + `weight_decay` · w).

    `mask` and `norm_biases` are optax masks, in the shape of the parameters. Only those in `mask`
    decay. BatchNorm's biases learn `norm_bias_rate_factor` times as fast, and decay no faster.
    """
    return optax.chain(
        optax.scale_by_adam(momentum),
        optax.masked(optax.scale(norm_bias_rate_factor), norm_biases),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    norm_bias_rate_factor: float = 1.0,
    *,
    mask: Any = None,
    norm_biases: Any = False,
) -> optax.GradientTransformation:
    """Nesterov SGD on the loss plus `weight_decay` / 2 · Σw². The masks' shapes are as in `adamw`.

    With the gradient g and momentum μ, that is v ← μ v + g, and then w ← w − rate · (g + μ v).
    """
    return optax.chain(
        optax.masked(optax.scale(norm_bias_rate_factor), norm_biases),
        optax.add_decayed_weights(weight_decay, mask),
        optax.trace(momentum, nesterov=True),
        optax.scale_by_learning_rate(learning_rate),
    )


def averaged_part(variables: Variables) -> Variables:
    """What Lookahead averages: the parameters, and BatchNorm's statistics."""
    return {name: x for name, x in variables.items() if name in ("params", "batch_stats")}


def look_ahead(
    variables: Variables, average: Variables, step: jax.Array, every: int, steps: int
) -> tuple[Variables, Variables]:
    """Lookahead (https://arxiv.org/abs/1907.08610), on the schedule of airbench (Jordan, 2024).

    Every `every` steps, the average (the slow weights) moves towards the weights and is copied back
    to them. After step t of T, it keeps the fraction 0.95^`every` · (t / T)³ of itself. Steps are
    counted back from the last, so that a run ends on its average.
    """
    is_due = (steps - step) % every == 0
    kept = 0.95**every * (step / steps) ** 3
    weights = averaged_part(variables)
    average = jax.tree.map(
        lambda old, new: jnp.where(is_due, new + kept * (old - new), old), average, weights
    )
    weights = jax.tree.map(lambda mean, own: jnp.where(is_due, mean, own), average, weights)
    return variables | weights, average


def follow_changes(average: Variables, before: Variables, after: Variables) -> Variables:
    """Copies into Lookahead's average what `Kind.end_epoch` changed, so that it is not undone."""
    parts = average, averaged_part(before), averaged_part(after)
    return jax.tree.map(lambda mean, was, now: np.where(was == now, mean, now), *parts)
