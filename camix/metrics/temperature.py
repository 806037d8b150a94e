"""Temperature scaling (Guo et al., 2017)."""

import chex
import jax
import jax.numpy as jnp

# Without bounds, a validation set with no mistakes would drive the temperature to 0.
LOWEST, HIGHEST = 0.05, 20.0


def fit_temperature(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The T in [0.05, 20] at which softmax(`logits [N, K]` / T) has the least NLL.

    For an ensemble, pass `ensemble_log_probs`. NLL is convex in 1/T, so bisection finds it.

    >>> logits = jnp.array([[2.0, 0.0]] * 4)
    >>> print(f"{fit_temperature(logits, jnp.array([0, 0, 0, 1])):.4f}")
    1.8205
    """
    chex.assert_shape(logits, (len(labels), None))
    logits = jnp.asarray(logits, jnp.float32)
    margins = logits - jnp.take_along_axis(logits, labels[:, None], axis=-1)

    def halve(_: int, bounds: jax.Array) -> jax.Array:
        middle = jnp.sqrt(bounds.prod())
        too_sharp = (jax.nn.softmax(margins / middle) * margins).sum() > 0  # dNLL / d(1/T) > 0
        return bounds.at[jnp.where(too_sharp, 0, 1)].set(middle)

    return jax.lax.fori_loop(0, 26, halve, jnp.array([LOWEST, HIGHEST])).mean()
