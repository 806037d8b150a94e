"""Packed-Ensembles (Laurent et al., 2023)."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.errors import InputError
from camix.models import layers
from camix.models.kinds.kind import Network, SizedKind
from camix.models.layers import Layers

FEWEST_CHANNELS_IN_A_GROUP = 64  # Of a convolution's input, as in torch-uncertainty.


@dataclasses.dataclass(frozen=True)
class PackedEnsemble(SizedKind):
    """`size` narrow networks that together are `alpha` times as wide as the backbone.

    Each hidden layer of a member is cut into `gamma` groups that do not see each other's inputs,
    so the hidden weights number α² / (M γ) of one plain network's. The members share each step's
    examples. They run one after another, which gives the numbers of the grouped layers in
    the paper (https://arxiv.org/abs/2210.09184).
    """

    alpha: float = 2.0
    gamma: int = 2
    title = "Packed-Ensembles"
    keeps_kernels = False

    def __post_init__(self) -> None:
        if not 0 < self.alpha < math.inf or self.gamma < 1:
            raise ValueError("ensemble.options.alpha must be above 0, and gamma at least 1.")

    def layers(self, plain: Layers) -> Layers:
        """Layers with α / M of the features that a backbone asks for."""
        linear = functools.partial(Linear, gamma=self.gamma)
        fields = vars(dataclasses.replace(plain, linear=linear))
        return _NarrowLayers(**fields, width_factor=self.alpha / self.size, gamma=self.gamma)

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """A member's logits `[B, K]`, from all its `features [B, F]`."""
        return layers.linear(classes, use_bias=layers.dense_bias, gamma=1)(features)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]`, each member's from its own network and its row of `x [M, B, ...]`."""
        return jnp.stack([network(rows, member) for member, rows in enumerate(x)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NarrowLayers(Layers):
    width_factor: float
    gamma: int

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return super().dense(x, self._narrowed(features))

    def conv(self, x: jax.Array, features: int, window: int = 3, stride: int = 1) -> jax.Array:
        return super().conv(x, self._narrowed(features), window, stride)

    def outside_attention(self) -> Layers:
        raise InputError("Packed-Ensembles cannot narrow a transformer. Use another kind with it.")

    def _narrowed(self, features: int) -> int:
        return self.gamma * math.ceil(features * self.width_factor / self.gamma)


class Linear(layers.Linear):
    """A member's layer in up to `gamma` groups. The kernel's input axis is that of one group."""

    gamma: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(x, groups := self._groups(x.shape[-1]), axis=-1)
        kernels = jnp.split(self.make_kernel(parts[0]).astype(x.dtype), groups, axis=-1)
        y = jnp.concatenate([*map(self.product, parts, kernels)], axis=-1)
        return y + self.make_bias(x)[0].astype(y.dtype) if self.use_bias else y

    def _groups(self, channels: int) -> int:
        fewest = FEWEST_CHANNELS_IN_A_GROUP if self.window else 1
        most = 1 if self.is_first else min(self.gamma, channels // fewest)
        fitting = (n for n in range(1, most + 1) if channels % n == self.features % n == 0)
        return max(fitting, default=1)
