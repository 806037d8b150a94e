"""A head for the features of a frozen pretrained model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import path_aware_map

from camix.models.backbones.backbone import Backbone, gelu
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class Head(Backbone):
    """The features themselves, and beside them a hidden layer of `width` units.

    The features alone give a logistic regression, which is hard to beat on few examples but has
    one optimum for all members. The hidden layer lets the members differ.
    """

    width: int = 128

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """`[R, F + width]` from inputs `[R, ...]` of F numbers each."""
        x = x.reshape(len(x), -1)
        return layers.dropout(jnp.concatenate([x, gelu(layers.dense(x, self.width))], axis=-1))

    def preprocess(self, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        """Centres `x [..., F]` and scales all features alike, so that their angles stay."""
        return (x - mean) / jnp.sqrt(jnp.mean(std**2))

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """The last layer starts at 0. Few examples would leave most of a random start in it."""

        def start(path: tuple[Any, ...], weights: Any) -> Any:
            return 0 * weights if path[0] != "Linear_0" and path[-1] == "kernel" else weights

        return variables | {"params": path_aware_map(start, variables["params"])}
