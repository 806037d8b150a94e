"""Feedback: mix each class as often as it takes to close the ensemble's confidence gap."""

import chex
import jax
import jax.numpy as jnp

from camix.augment.policy import Policy, Table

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
    """The feedback policy. It starts with no mixing, and all members share its probabilities.

    >>> policy = feedback()
    >>> probs, labels = jnp.array([[[0.625, 0.375], [0.375, 0.625]]]), jnp.array([0, 0])
    >>> table = policy.update(policy.init(1, 2, 100), probs, labels)
    >>> [f"{p:.2f}" for p in table.probability[0]]
    ['0.46', '0.54']
    """

    def init(members: int, classes: int, examples: int) -> Table:
        return Table.full(members, classes, probability=0.0, alpha=alpha)

    def update(table: Table, probs: jax.Array, labels: jax.Array) -> Table:
        return table._replace(probability=steer(table.probability, probs.mean(0), labels))

    return Policy(init, update)
