"""An optimiser is a function from `learning_rate` to an optax transformation or an `UpdateRule`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from camix.errors import InputError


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
