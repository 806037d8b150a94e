"""Steered labels: always mix the inputs, and let calibration decide how soft the labels are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from camix.augment.blend import sample_lambda
from camix.augment.policies.feedback import steer
from camix.augment.policies.policy import Pairs, Policy
from camix.metrics.scores import average_members
from camix.plugins import titled

FIRST_SOFTNESS = 0.5
AMBIGUOUS = 2 / 3  # An input with less than this share of its own has no right hard label.


class Softness(NamedTuple):
    """How far each class's labels follow the mixing of its inputs, `[K]`; and Mixup's α."""

    softness: jax.Array
    alpha: jax.Array


@titled("steered labels")
def steered(alpha: float = 1.0) -> Policy:
    """Mixes every input, and softens its label only as far as calibration asks.

    The input is mixed by λ `[M, B]` from Beta(α, α), and the label by 1 − s · (1 − λ). The softness
    s `[K]` is that of the example's own class: at 1 this is Mixup, and at 0 the label stays hard.
    It starts at ½, and follows the ensemble's confidence gap on validation by the rule of
    `feedback`. An input that keeps less than two thirds of itself always has Mixup's label. Setting
    a label's softness from validation's calibration, and letting it grow with the distortion, are
    the ideas of AutoLabel (Qin et al., 2023, https://arxiv.org/abs/2302.11188).
    """

    def init(members: int, classes: int, examples: int) -> Softness:
        return Softness(jnp.full(classes, FIRST_SOFTNESS, jnp.float32), jnp.float32(alpha))

    return Policy(init, _update, _draw, describe=_describe, label_lambda=_label_lambda)


def _draw(state: Softness, key: jax.Array, pairs: Pairs) -> jax.Array:
    return sample_lambda(key, jnp.full(pairs.labels.shape, state.alpha))


def _label_lambda(state: Softness, pairs: Pairs, lam: jax.Array) -> jax.Array:
    return jnp.where(lam < AMBIGUOUS, lam, 1 - state.softness[pairs.labels] * (1 - lam))


def _update(state: Softness, probs: jax.Array, labels: jax.Array) -> Softness:
    return state._replace(softness=steer(state.softness, average_members(probs), labels))


def _describe(state: Softness) -> dict[str, jax.Array]:
    return {"softness": state.softness}
