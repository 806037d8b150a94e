"""SNGP, the spectral-normalised neural Gaussian process (Liu et al., 2020)."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from camix.models import layers
from camix.models.kinds.baselines import Single
from camix.models.layers import HE_NORMAL, Layers
from camix.models.ops import convolve

FREQUENCY = 0.05  # The deviation of the random features' weights.
POSTERIOR = "posterior"  # The Flax collection of the precision and the covariance.


@dataclasses.dataclass(frozen=True)
class SNGP(Single):
    """One distance-preserving network, with a Gaussian process in place of its head.

    No layer stretches its input by more than `bound`. The head is linear in `random_features`
    cosines φ. Each epoch sums the precision P = I + Σ φφᵀ over its examples, and prediction divides
    the logits by √(1 + `mean_field` · φᵀP⁻¹φ) (Liu et al., 2020, https://arxiv.org/abs/2006.10108).
    `mean_field` acts much as a temperature.

    With a `projection`, the features are first projected to that size at random, and normalised.
    uncertainty-baselines dropped that step, since it hides how far an input is from the data.
    """

    bound: float = 6.0
    random_features: int = 1024
    mean_field: float = 20.0
    projection: int = 0
    title = "SNGP"
    keeps_kernels = False
    has_linear_head = False

    def __post_init__(self) -> None:
        if min(self.bound, self.random_features) <= 0 or min(self.mean_field, self.projection) < 0:
            raise ValueError("bound and random_features must be above 0, and the others not below.")

    def layers(self, plain: Layers) -> Layers:
        """Spectrally normalised layers, whose largest singular value is held to `bound`."""
        linear = functools.partial(Linear, bound=self.bound, train=plain.train)
        return dataclasses.replace(plain, linear=linear)

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """The Gaussian process's logits `[B, K]`, from `features [B, F]`."""
        return GaussianProcess(classes, self, layers)(features)

    def end_epoch(self, variables: dict[str, Any], is_last: bool) -> dict[str, Any]:
        """Inverts the epoch's precision for prediction, and starts the next one's at I."""
        flat = flatten_dict(variables[POSTERIOR])
        for *head, name in list(flat):
            if name == "precision":
                precision = np.float64(flat[*head, name])
                flat[*head, "covariance"] = np.linalg.inv(precision)
                flat[*head, name] = np.eye(self.random_features)
        return variables | {POSTERIOR: unflatten_dict(flat)}


class Linear(layers.Linear):
    """A layer whose kernel is divided by max(1, σ / `bound`), with no gradient through σ.

    σ is the largest singular value of the layer as an operator on one whole input. Each training
    step takes one power iteration towards it.
    """

    bound: float = 6.0
    train: bool = False

    def make_kernel(self, x: jax.Array, start: Any = HE_NORMAL) -> jax.Array:
        """W, shrunk if it stretches too much."""
        kernel = super().make_kernel(x, start)
        fixed, shape = jax.lax.stop_gradient(kernel), x.shape[1:] if self.window else x.shape[-1:]

        def operator(v: jax.Array) -> jax.Array:
            return convolve(v, fixed, self.stride) if self.window else v @ fixed

        def random_direction() -> jax.Array:
            return _unit(jax.random.normal(self.make_rng("params"), (1, *shape)))

        direction = self.variable("spectral", "direction", random_direction)
        if self.train:
            image, transposed = jax.vjp(operator, direction.value)
            direction.value = _unit(transposed(image)[0], otherwise=direction.value)
        return kernel / jnp.maximum(1, _length(operator(direction.value)) / self.bound)


class GaussianProcess(nn.Module):
    """Logits from φ = cos(W · features + b), with W and b fixed."""

    classes: int
    kind: SNGP
    layers: Layers

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        count, layers = self.kind.random_features, self.layers

        def fixed(name: str, draw: Any, *shape: int) -> jax.Array:
            return self.variable("random", name, lambda: draw(self.make_rng("params"), shape)).value

        if size := self.kind.projection:
            projection = fixed("projection", jax.random.normal, features.shape[-1], size)
            features = nn.LayerNorm()(features @ projection)
        weights = fixed("weights", _orthogonal_features, features.shape[-1], count)
        phases = fixed("phases", functools.partial(jax.random.uniform, maxval=2 * np.pi), count)
        phi = jnp.cos(features @ weights + phases)
        logits = nn.Dense(self.classes, use_bias=False)(phi)

        precision = self.variable(POSTERIOR, "precision", jnp.eye, count)
        covariance = self.variable(POSTERIOR, "covariance", jnp.zeros, (count, count))
        if layers.train:
            # The step averages each collection over devices and micro-batches. This must be a sum.
            devices = jax.lax.axis_size(layers.axis_name) if layers.axis_name else 1
            precision.value += devices * layers.micro_batches * jax.lax.stop_gradient(phi.T @ phi)
            return logits
        variance = (phi @ covariance.value * phi).sum(-1, keepdims=True)
        return logits / jnp.sqrt(1 + self.kind.mean_field * variance)


def _orthogonal_features(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Columns that are orthogonal within each square block, and as long as Gaussian ones."""
    (size, count), (blocks_key, lengths_key) = shape, jax.random.split(key)
    blocks = jax.random.orthogonal(blocks_key, size, (-(-count // size),))
    lengths = jnp.linalg.norm(jax.random.normal(lengths_key, shape), axis=0)
    return FREQUENCY * lengths * jnp.concatenate(list(blocks), axis=1)[:, :count]


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).sum())


def _unit(x: jax.Array, otherwise: Any = 0.0) -> jax.Array:
    return jnp.where(_length(x) > 0, x / _length(x), otherwise)
