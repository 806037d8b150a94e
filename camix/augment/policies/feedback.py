"""Feedback: mix each class as often as it takes to close the ensemble's confidence gap."""

import chex
import jax
import jax.numpy as jnp

from camix.augment.policies.policy import Policy, Table
from camix.metrics.scores import average_members

GAIN = 4.0
PRIOR_EXAMPLES = 50  # A class's gap counts for half when it rests on this many examples.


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
