"""The Wide ResNet (Zagoruyko and Komodakis, 2016)."""

import dataclasses

import flax.linen as nn
import jax

from camix.errors import InputError
from camix.models.backbones.backbone import Backbone, average_pool
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class WideResNet(Backbone):
    """The pre-activation WRN-`depth`-`width`, with one dropout in each block."""

    depth: int = 28
    width: int = 10
    needs_images = True

    def __post_init__(self) -> None:
        if self.depth < 10 or self.depth % 6 != 4:
            raise InputError(
                f"A Wide ResNet's model.depth is 6n + 4 (10, 16, 22, 28, ...), not {self.depth}."
            )

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, 64 · width]` from images `[R, H, W, C]`."""
        return wide_resnet(x, layers, self.depth, self.width)


def wide_resnet(
    x: jax.Array, layers: Layers, depth: int = WideResNet.depth, width: int = WideResNet.width
) -> jax.Array:
    """The pre-activation WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016).

    It maps images `[R, H, W, C]` to features `[R, 64 · width]`, through three stages of
    (`depth` − 4) / 6 blocks. A shortcut that changes shape is a 1×1 on the block's raw input.
    """
    x = layers.conv(x, 16)
    for stage, features in enumerate([16 * width, 32 * width, 64 * width]):
        for block in range((depth - 4) // 6):
            stride = 2 if stage > 0 and block == 0 else 1
            y = layers.conv(nn.relu(layers.norm(x)), features, stride=stride)
            y = layers.conv(nn.relu(layers.norm(layers.dropout(y))), features)
            x = y + (x if x.shape == y.shape else layers.conv(x, features, 1, stride))
    return average_pool(nn.relu(layers.norm(x)))
