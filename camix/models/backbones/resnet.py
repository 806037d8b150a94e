"""ResNet-18 and -50 (He et al., 2016), and the Wide ResNet (Zagoruyko and Komodakis, 2016)."""

from collections.abc import Iterator

import flax.linen as nn
import jax

from camix.errors import InputError
from camix.models.backbones.backbone import average_pool, for_images
from camix.models.layers import Layers

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}  # In each stage, by the number of layers.


@for_images()
def resnet18(x: jax.Array, layers: Layers, width: int = 64) -> jax.Array:
    """ResNet-18: images `[R, H, W, C]` to features `[R, 8 · width]`."""
    x = _stem(x, layers, width)
    for features, stride, is_first in _blocks(18, width):
        x = layers.mark(x) if is_first else x
        y = layers.dropout(nn.relu(layers.norm(layers.conv(x, features, stride=stride))))
        y = layers.norm(layers.conv(y, features), scale_init=nn.initializers.zeros)
        if stride > 1:
            x = layers.norm(layers.conv(x, features, 1, stride))
        x = nn.relu(x + y)
    return average_pool(x)


def _check_depth(depth: int = 0, **_: int) -> None:
    if depth not in (0, 50):
        raise InputError(f"resnet50 has 50 layers, not {depth}. Leave model.depth at 0.")


@for_images(_check_depth)
def resnet50(x: jax.Array, layers: Layers, width: int = 64, depth: int = 0) -> jax.Array:
    """ResNet-50 (https://arxiv.org/abs/1512.03385): `[R, H, W, C]` to features `[R, 32 · width]`.

    It is v1.5, which strides in each bottleneck's 3×3 convolution. A block's last BatchNorm starts
    with a scale of 0, so that the block starts as its shortcut. `depth` is 50, or 0 for that.
    """
    _check_depth(depth)
    x = _stem(x, layers, width)
    for features, stride, is_first in _blocks(50, width):
        x = layers.mark(x) if is_first else x
        y = layers.dropout(nn.relu(layers.norm(layers.conv(x, features, window=1))))
        y = nn.relu(layers.norm(layers.conv(y, features, stride=stride)))
        y = layers.conv(y, 4 * features, window=1)
        y = layers.norm(y, scale_init=nn.initializers.zeros)
        if is_first:
            x = layers.norm(layers.conv(x, 4 * features, 1, stride))
        x = nn.relu(x + y)
    return average_pool(x)


def _stem(x: jax.Array, layers: Layers, width: int) -> jax.Array:
    x = nn.relu(layers.norm(layers.conv(x, width, window=7, stride=2)))
    return nn.max_pool(x, (3, 3), strides=(2, 2), padding=[(1, 1), (1, 1)])


def _blocks(depth: int, width: int) -> Iterator[tuple[int, int, bool]]:
    """Each block's channels and stride, and whether it begins a stage."""
    for stage, blocks in enumerate(BLOCKS[depth]):
        for block in range(blocks):
            yield width * 2**stage, 2 if stage > 0 and block == 0 else 1, block == 0


def _check_wide_depth(depth: int = 28, **_: int) -> None:
    if depth < 10 or depth % 6 != 4:
        raise InputError(
            f"A Wide ResNet's model.depth is 6n + 4 (10, 16, 22, 28, ...), not {depth}."
        )


@for_images(_check_wide_depth)
def wide_resnet(x: jax.Array, layers: Layers, depth: int = 28, width: int = 10) -> jax.Array:
    """The pre-activation WRN-`depth`-`width` (https://arxiv.org/abs/1605.07146).

    It maps images `[R, H, W, C]` to features `[R, 64 · width]`, through three stages of
    (`depth` − 4) / 6 blocks. A shortcut that changes shape is a 1×1 on the block's raw input.
    """
    _check_wide_depth(depth)
    x = layers.conv(x, 16)
    for stage, features in enumerate([16 * width, 32 * width, 64 * width]):
        for block in range((depth - 4) // 6):
            stride = 2 if stage > 0 and block == 0 else 1
            y = layers.conv(nn.relu(layers.norm(x)), features, stride=stride)
            y = layers.conv(nn.relu(layers.norm(layers.dropout(y))), features)
            x = y + (x if x.shape == y.shape else layers.conv(x, features, 1, stride))
        x = layers.mark(x)
    return average_pool(nn.relu(layers.norm(x)))
