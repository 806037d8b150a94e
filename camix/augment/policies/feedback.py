"""Two policies that follow the ensemble's confidence gap on validation, by one rule.

`feedback` sets how often each class is mixed. `steered` sets how soft its mixed labels are.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from camix.augment.blend import sample_lambda
from camix.augment.policies.policy import Pairs, Policy, Table
from camix.metrics.scores import average_members
from camix.plugins import titled

GAIN = 4.0
PRIOR_EXAMPLES = 50  # A class's gap counts for half when it rests on this many examples.
FIRST_SOFTNESS = 0.5
AMBIGUOUS = 2 / 3  # An input with less than this weight on itself has no right hard label.


@jax.jit
def steer(probability: jax.Array, probs: jax.Array, labels: jax.Array) -> jax.Array:
    """The next epoch's mixing probabilities `[..., K]`, from the ensemble's `probs [N, K]`.

    Each moves by `GAIN` times the confidence gap of the examples predicted as its class. That gap
    is shrunk toward the overall one, which a class that is never predicted follows alone.
    """
    classes = probability.shape[-1]
    chex.assert_shape(probs, (len(labels), classes))
    predicted = probs.argmax(-1)
    gap = probs.max(-1) - (predicted == labels)
    total = jax.ops.segment_sum(gap, predicted, classes) + PRIOR_EXAMPLES * gap.mean()
    count = jnp.bincount(predicted, length=classes) + PRIOR_EXAMPLES
    return jnp.clip(probability + GAIN * total / count, 0, 1)


def feedback(alpha: float = 1.0) -> Policy:
    """Mixes each class with a probability that follows the ensemble's confidence gap.

    The rule is camix's own: pₖ ← clip(pₖ + 4 · (nₖ gₖ + 50 g) / (nₖ + 50), 0, 1). gₖ is confidence
    minus accuracy over the nₖ examples predicted as class k, and g is that over all. The state is a
    `Table` whose `probability [M, K]` is the same for all members. It starts at 0, and each update
    moves it by `steer`, from validation `probs [M, N, K]` and `labels [N]`.

    >>> policy = feedback()
    >>> probs, labels = jnp.array([[[0.625, 0.375], [0.375, 0.625]]]), jnp.array([0, 0])
    >>> table = policy.update(policy.init(1, 2, 100), probs, labels)
    >>> [f"{p:.2f}" for p in table.probability[0]]
    ['0.46', '0.54']
    """

    def init(members: int, classes: int, examples: int) -> Table:
        return Table.full(members, classes, probability=0.0, alpha=alpha)

    def update(table: Table, probs: jax.Array, labels: jax.Array) -> Table:
        return table._replace(probability=steer(table.probability, average_members(probs), labels))

    return Policy(init, update)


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
