"""IVON, the improved variational online Newton method (Shen et al., 2024)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from camix.errors import InputError
from camix.optim.update_rules import UpdateRule

_AUTHORS_STEPS = 200_000  # Of their runs on CIFAR-10, in which β₂ is 1 − 10⁻⁵.
_FEWEST_STEPS = 200  # A shorter run has this one's β₂, since ĥ is too noisy for a lower one.


class IvonState(NamedTuple):
    """With the parameters as its mean, this is a Gaussian posterior."""

    step: Any
    momentum: Any
    curvature: Any
    examples: Any
    decay: Any

    def deviations(self) -> Any:
        """Each parameter's σ = 1 / √(N (h + δ))."""
        return jax.tree.map(lambda h: (self.examples * (h + self.decay)) ** -0.5, self.curvature)


def ivon(
    learning_rate: optax.Schedule,
    first_curvature: float = 0.5,
    beta2: float | None = None,
    examples_factor: float = 1.0,
    momentum: float = 0.9,
    weight_decay: float = 2e-4,
    *,
    rescale_rate: bool = True,
    examples: int,
    total_steps: int = _AUTHORS_STEPS,
    mask: Any = None,
) -> UpdateRule:
    """IVON (https://arxiv.org/abs/2402.17641), which learns a Gaussian over the weights.

    It keeps a mean m, a momentum g and a curvature h in the parameters' shapes. With the decay δ,
    and N = `examples_factor` · `examples`, step t does this:

        ĝ ← the gradient at m + σ ε, where σ² = 1 / (N (h + δ)) and ε is standard normal
        ĥ ← ĝ ε / σ
        g ← β₁ g + (1 − β₁) ĝ
        h ← β₂ h + (1 − β₂) ĥ + ½ (1 − β₂)² (h − ĥ)² / (h + δ)
        m ← m − rate · (h₀ + δ) · (g / (1 − β₁ᵗ) + δ m) / (h + δ)

    h starts at h₀, which is `first_curvature`, so the first step is SGD's. Without `rescale_rate`,
    the factor h₀ + δ is left out. β₁ is `momentum`. By default β₂ is 1 − 2 / `total_steps`, so that
    a run of any length keeps as much of h₀ as the authors' do, which is 14%. The term δ m is left
    out for the parameters that `mask` spares.
    """
    if beta2 is None:
        beta2 = 1 - 2 / max(total_steps, _FEWEST_STEPS)
    numbers = first_curvature, beta2, examples_factor
    if not (all(isinstance(x, int | float) and x > 0 for x in numbers) and beta2 < 1):
        raise InputError(
            "IVON's first_curvature and examples_factor must be above 0, beta2 0 to 1."
        )
    factor = first_curvature + weight_decay if rescale_rate else 1.0
    decay = optax.add_decayed_weights(weight_decay, mask)

    def init(params: Any) -> IvonState:
        curvature = optax.tree.full_like(params, first_curvature)
        constants = jnp.float32(examples_factor * examples), jnp.float32(weight_decay)
        return IvonState(jnp.int32(0), optax.tree.zeros_like(params), curvature, *constants)

    def next_curvature(h: jax.Array, grad: Any, noise: Any, deviation: Any) -> jax.Array:
        move = (1 - beta2) * (grad * noise / deviation - h)
        return h + move + move**2 / (2 * (h + weight_decay))

    def update(gradient: Callable, mean: Any, state: IvonState, key: Any) -> tuple[Any, Any, Any]:
        noise, deviations = optax.tree.random_like(key, mean), state.deviations()
        grads, outputs = gradient(optax.tree.add(mean, optax.tree.mul(deviations, noise)))
        rate, step = factor * learning_rate(state.step), state.step + 1
        average = optax.tree.update_moment(grads, state.momentum, momentum, 1)
        curvature = jax.tree.map(next_curvature, state.curvature, grads, noise, deviations)
        unbiased = optax.tree.bias_correction(average, momentum, step)
        direction, _ = decay.update(unbiased, decay.init(mean), mean)
        updates = jax.tree.map(lambda x, h: -rate * x / (h + weight_decay), direction, curvature)
        return updates, state._replace(step=step, momentum=average, curvature=curvature), outputs

    return UpdateRule(init, update)
