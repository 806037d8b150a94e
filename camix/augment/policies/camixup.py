"""CAMixup (Wen et al., 2021): mix only the classes on which the model is over-confident."""

import chex
import jax
import jax.numpy as jnp

from camix.augment.policies.policy import Policy, Table
from camix.errors import unknown
from camix.metrics.scores import average_members
from camix.plugins import titled


def decide(probability: jax.Array, probs: jax.Array, labels: jax.Array) -> jax.Array:
    """One member's switches `[K]` for the next epoch, from validation `probs [N, K]`.

    A class is left unmixed if its accuracy exceeds its mean confidence, and is mixed otherwise.
    A class with no validation example keeps its setting.
    """
    chex.assert_shape(probs, (len(labels), len(probability)))
    gap = probs.max(-1) - (probs.argmax(-1) == labels)
    class_gap = jax.ops.segment_sum(gap, labels, len(probability))
    present = jnp.bincount(labels, length=len(probability)) > 0
    return jnp.where(present, class_gap >= 0, probability)


@titled("CAMixup")
def camixup(alpha: float = 1.0, decide_by: str = "member") -> Policy:
    """Mixup of only the classes on which the model is over-confident (CAMixup).

    For an example of class k, λ = 1 if accuracyₖ > confidenceₖ on validation, and otherwise λ is
    Mixup's (Wen et al., 2021, https://arxiv.org/abs/2010.09875). The state is a `Table` whose
    `probability [M, K]` is 0 or 1. It starts at 0, and each update sets it from validation
    `probs [M, N, K]` and `labels [N]`, by `decide`. `decide_by` is "member", each by its own
    predictions as published, or "ensemble", all by their mean.

    >>> policy = camixup()
    >>> probs, labels = jnp.array([[[0.9, 0.1], [0.8, 0.2]]]), jnp.array([0, 1])
    >>> policy.update(policy.init(1, 2, 100), probs, labels).probability
    Array([[0., 1.]], dtype=float32)
    """
    if decide_by not in ("member", "ensemble"):
        raise unknown("decide_by", decide_by, ["member", "ensemble"])

    def init(members: int, classes: int, examples: int) -> Table:
        return Table.full(members, classes, probability=0.0, alpha=alpha)

    def update(table: Table, probs: jax.Array, labels: jax.Array) -> Table:
        if decide_by == "ensemble":
            probs = jnp.broadcast_to(average_members(probs), probs.shape)
        return table._replace(probability=_decide_for_each(table.probability, probs, labels))

    return Policy(init, update)


_decide_for_each = jax.jit(jax.vmap(decide, in_axes=(0, 0, None)))
