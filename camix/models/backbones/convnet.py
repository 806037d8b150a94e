"""A small convolutional network, for a CPU."""

import dataclasses

import flax.linen as nn
import jax

from camix.models.backbones.backbone import Backbone, average_pool
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class ConvNet(Backbone):
    """`depth` stride-2 convolutions that double their channels from `width`, then a 1×1."""

    depth: int = 3
    width: int = 32
    needs_images = True

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, width · 2^(depth − 1)]` from images `[R, H, W, C]`."""
        features = x.shape[-1]
        for stage in range(self.depth):
            features = self.width * 2**stage
            x = layers.dropout(nn.relu(layers.norm(layers.conv(x, features, stride=2))))
        x = layers.dropout(nn.relu(layers.norm(layers.conv(x, features, window=1))))
        return average_pool(x)


def convnet(
    x: jax.Array, layers: Layers, depth: int = ConvNet.depth, width: int = ConvNet.width
) -> jax.Array:
    """`depth` stride-2 convolutions that double their channels from `width`, then a 1×1.

    It maps images `[R, H, W, C]` to features `[R, width · 2^(depth − 1)]`. Each convolution is
    followed by BatchNorm and a ReLU.
    """
    return ConvNet(depth, width)(x, layers)
