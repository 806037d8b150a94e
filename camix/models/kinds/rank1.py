"""Rank-1 Bayesian neural networks (Dusenberry et al., 2020)."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from camix.models import layers
from camix.models.kinds.batch_ensemble import BatchEnsemble
from camix.models.layers import Layers

FIRST_DEVIATION = 0.03  # Of each factor's posterior; our choice, not the paper's.


@dataclasses.dataclass(frozen=True)
class Rank1BNN(BatchEnsemble):
    """A BatchEnsemble whose factors r and s have Gaussian posteriors, and are sampled for each row.

    On N training examples it minimises loss + β · KL(posterior ‖ prior) / N (Dusenberry et al.,
    2020, https://arxiv.org/abs/2005.07186). The prior is Normal(1, `prior_deviation`²), and β grows
    from 0 to 1 over the fraction `annealing` of the run. The means start as signs, as in
    uncertainty-baselines. Prediction takes one sample of each member, and with `fixed_noise` a run
    gives every input the same one.
    """

    prior_deviation: float = 0.1
    annealing: float = 0.8
    start: str = dataclasses.field(default="signs", kw_only=True)
    fixed_noise: bool = True
    title = "Rank-1 BNN"
    has_linear_head = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.prior_deviation > 0 and self.annealing > 0):
            raise ValueError("ensemble.options.prior_deviation and annealing must be above 0.")

    def layers(self, plain: Layers) -> Layers:
        """Layers that sample their factors."""
        return super().layers(dataclasses.replace(plain, linear=Linear))

    def penalty(self, params: Any, progress: jax.Array, examples: int) -> Any:
        """The annealed KL(posterior ‖ prior) of all factors, in nats for each example."""
        flat, divergence = flatten_dict(params), jnp.zeros(())
        for (*layer, part, name), spread in flat.items():
            if part == f"{name}_spread":
                mean = flat[*layer, name]
                shift, ratio = (x / self.prior_deviation for x in (mean - 1, deviation(spread)))
                divergence += ((shift**2 + ratio**2 - 1) / 2 - jnp.log(ratio)).sum()
        return jnp.minimum(progress / self.annealing, 1) * divergence / examples


def deviation(spread: jax.Array) -> jax.Array:
    """A posterior's deviation: a softplus, placed so that a `spread` of 0 gives the first one."""
    return jax.nn.softplus(spread + math.log(math.expm1(FIRST_DEVIATION)))


class Linear(layers.Linear):
    """A BatchEnsemble layer whose parameters "r" and "s" are the posteriors' means."""

    def make_factor(self, name: str, rows: int, size: int) -> jax.Array:
        """A sample `[rows, size]`, each row's from its member's posterior."""
        shape = (self.members or 1, 1, size)
        mean = self.param(name, self._start_of_means, shape, name)
        spread = _Spread(name=f"{name}_spread")(name, shape)
        noise = jax.random.normal(self.make_rng("dropout"), (shape[0], rows // shape[0], size))
        return (mean + deviation(spread) * noise).reshape(rows, size)

    @nn.nowrap
    def _start_of_means(self, key: jax.Array, shape: tuple[int, ...], name: str) -> jax.Array:
        return self.factor_start(key, (shape[0], shape[-1]), name, self.is_first).reshape(shape)


class _Spread(nn.Module):
    """It has its factor's name, so that it has the factor's rate and is spared weight decay."""

    @nn.compact
    def __call__(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.param(name, nn.initializers.zeros, shape)
