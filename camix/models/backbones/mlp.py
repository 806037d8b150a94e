"""A multilayer perceptron."""

import dataclasses

import flax.linen as nn
import jax

from camix.models.backbones.backbone import Backbone
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class MLP(Backbone):
    """`depth` hidden layers of `width` units, each with a ReLU and then MC-Dropout's dropout."""

    depth: int = 2
    width: int = 256

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, width]` from inputs `[R, ...]`, which are flattened."""
        x = x.reshape(len(x), -1)
        for _ in range(self.depth):
            x = layers.dropout(nn.relu(layers.dense(x, self.width)))
        return x


def mlp(x: jax.Array, layers: Layers, depth: int = MLP.depth, width: int = MLP.width) -> jax.Array:
    """`depth` hidden ReLU layers of `width` units: inputs `[R, ...]` to features `[R, width]`."""
    return MLP(depth, width)(x, layers)
