"""The four kinds of ensemble, as ways to build and call one backbone."""

from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from camix.errors import unknown
from camix.models.layers import Convolve, Layers, convolve

METHODS = ("single", "batch", "dropout", "deep")
Backbone = Callable[[jax.Array, Layers], jax.Array]


class Network(nn.Module):
    """A backbone and its head: rows `[R, ...]` to float32 logits `[R, K]`."""

    backbone: Backbone
    num_classes: int
    layers: Layers

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        features = self.backbone(x, self.layers)
        chex.assert_shape(features, (len(x), None))
        return self.layers.dense(features.astype(jnp.float32), self.num_classes)


class Ensemble(nn.Module):
    """Maps inputs `[M, B, ...]` to logits `[M, B, K]`, where M is `members(train)`.

    Attributes:
        backbone: `(x, layers) -> features`, such as `mlp`.
        method: "single", "batch" (BatchEnsemble), "dropout" (MC-Dropout, which needs a
            "dropout" key at test time too) or "deep" (independent networks).
        size: the number of members, or of MC-Dropout's samples.
        dtype: of the backbone's arithmetic. Weights, statistics and the head stay float32.
        axis_name: the `pmap` axis over which BatchNorm takes its statistics.
        convolve: the convolution to use, for a backend that has a faster one.

    >>> from camix.models import mlp
    >>> model, x = Ensemble(mlp, num_classes=10, method="batch", size=4), jnp.ones((4, 8, 64))
    >>> model.apply(model.init(jax.random.key(0), x), x).shape
    (4, 8, 10)
    """

    backbone: Backbone
    num_classes: int
    method: str = "batch"
    size: int = 4
    dropout_rate: float = 0.1
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    convolve: Convolve = convolve

    @nn.nowrap
    def members(self, train: bool) -> int:
        """M. MC-Dropout trains one network and predicts with `size` samples of it."""
        if self.method not in METHODS:
            raise unknown("ensemble method", self.method, METHODS)
        return 1 if self.method == "single" or (train and self.method == "dropout") else self.size

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        chex.assert_axis_dimension(x, 0, self.members(train))
        layers = Layers(
            train=train,
            members=self.size if self.method == "batch" else None,
            dropout_rate=self.dropout_rate if self.method == "dropout" else 0.0,
            axis_name=self.axis_name,
            convolve=self.convolve,
        )

        def network(index: int, rows: jax.Array) -> jax.Array:
            module = Network(self.backbone, self.num_classes, layers, name=f"network_{index}")
            return module(rows.astype(self.dtype))

        if self.method == "deep":
            # Unrolled: `vmap` over weights would turn into slow grouped convolutions.
            return jnp.stack([network(index, rows) for index, rows in enumerate(x)])
        return network(0, x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)
