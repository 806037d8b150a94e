"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable
from typing import Any

import optax

from camix.errors import InputError
from camix.optim.update_rules import UpdateRule, adamw, sgd

BASES = {"adamw": adamw, "sgd": sgd}


def sam(
    learning_rate: optax.ScalarOrSchedule,
    rho: float = 0.05,
    base: str = "adamw",
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    norm_bias_rate_factor: float = 1.0,
    *,
    per_group: bool = False,
    mask: Any = None,
    norm_biases: Any = False,
) -> UpdateRule:
    """SAM (https://arxiv.org/abs/2010.01412): `base` steps from w by the gradient at w + ρ g / ‖g‖.

    g is the gradient at w, and only its pass is logged and updates BatchNorm. Each network of a
    Deep Ensemble has its own norm. The other arguments, and the masks' shapes, are those of `base`,
    which is "adamw" or "sgd".

    With `per_group`, each `model.norm_group` examples climb by their own g, and their gradients are
    averaged. That is the paper's m-sharpness, and its code does so on each device.
    """
    if base not in BASES or not (isinstance(rho, int | float) and rho > 0):
        raise InputError(f"SAM's rho must be above 0, and its base {' or '.join(BASES)}.")
    settings = learning_rate, momentum, weight_decay, norm_bias_rate_factor
    descent = BASES[base](*settings, mask=mask, norm_biases=norm_biases)

    def at_distance_rho(grads: Any, _: Any) -> Any:
        return {
            network: optax.tree.scale(-rho / (optax.tree.norm(own) + 1e-12), own)
            for network, own in grads.items()
        }

    both = optax.contrib.sam(descent, optax.stateless(at_distance_rho), opaque_mode=True)

    def uphill(gradient: Callable, params: Any) -> tuple[Any, Any]:
        grads, outputs = gradient(params)
        return gradient(optax.tree.sub(params, at_distance_rho(grads, None)))[0], outputs

    def update(gradient: Callable, params: Any, state: Any, key: Any) -> tuple[Any, Any, Any]:
        if per_group:
            grads, outputs = gradient(params, in_each_group=uphill)
            return *descent.update(grads, state, params), outputs
        grads, outputs = gradient(params)
        updates, state = both.update(grads, state, params, grad_fn=lambda at, _: gradient(at)[0])
        return updates, state, outputs

    return UpdateRule(descent.init if per_group else both.init, update)
