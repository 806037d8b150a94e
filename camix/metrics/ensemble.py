"""An ensemble's prediction, and how much its members differ."""

import chex
import jax
import jax.numpy as jnp


def ensemble_log_probs(logits: jax.Array) -> jax.Array:
    """The log of the members' mean probabilities: `[M, N, K]` to `[N, K]`."""
    chex.assert_rank(logits, 3)
    return jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0) - jnp.log(len(logits))


def disagreement(logits: jax.Array) -> jax.Array:
    """The share of pairs of members that predict different classes: `[M, N, K]` to `[N]`.

    >>> disagreement(jnp.array([[[2.0, 0.0]], [[0.0, 1.0]]]))
    Array([1.], dtype=float32)
    """
    chex.assert_rank(logits, 3)
    predicted = logits.argmax(-1)
    return (predicted[:, None] != predicted).sum((0, 1)) / _ordered_pairs(len(logits))


def pairwise_kl(logits: jax.Array) -> jax.Array:
    """KL(pᵢ ‖ pⱼ), averaged over ordered pairs of members: `[M, N, K]` to `[N]`."""
    chex.assert_rank(logits, 3)
    log_probs = jax.nn.log_softmax(logits)
    # Σᵢⱼ pᵢ (log pᵢ − log pⱼ) = Σᵢ pᵢ (M log pᵢ − Σⱼ log pⱼ), which is linear in M.
    total = jnp.exp(log_probs) * (len(logits) * log_probs - log_probs.sum(0))
    return total.sum((0, 2)) / _ordered_pairs(len(logits))


def _ordered_pairs(members: int) -> int:
    return max(members * (members - 1), 1)
