"""Small networks: an MLP and a convnet for a CPU, and a head for a frozen model's features."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.models.backbones.backbone import Backbone, average_pool, for_images, gelu, map_kernels
from camix.models.layers import Layers


def mlp(x: jax.Array, layers: Layers, depth: int = 2, width: int = 256) -> jax.Array:
    """`depth` hidden ReLU layers of `width` units: inputs `[R, ...]` to features `[R, width]`."""
    x = x.reshape(len(x), -1)
    for _ in range(depth):
        x = layers.mark(layers.dropout(nn.relu(layers.dense(x, width))))
    return x


@for_images()
def convnet(x: jax.Array, layers: Layers, depth: int = 3, width: int = 32) -> jax.Array:
    """`depth` stride-2 convolutions that double their channels from `width`, then a 1×1.

    It maps images `[R, H, W, C]` to features `[R, width · 2^(depth − 1)]`. Each convolution is
    followed by BatchNorm and a ReLU.
    """
    for stage in range(depth):
        x = layers.conv(x, width * 2**stage, stride=2)
        x = layers.mark(layers.dropout(nn.relu(layers.norm(x))))
    x = layers.conv(x, x.shape[-1], window=1)
    return average_pool(layers.dropout(nn.relu(layers.norm(x))))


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
        return map_kernels(variables, lambda layer, x: x if layer == "Linear_0" else 0 * x)
