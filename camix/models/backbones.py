"""Backbones: functions from inputs `[M·B, ...]` to features `[M·B, F]`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.models.layers import Layers


def mlp(x: jax.Array, layers: Layers, depth: int = 2, width: int = 256) -> jax.Array:
    """`depth` hidden layers of `width` units."""
    x = x.reshape(len(x), -1)
    for _ in range(depth):
        x = layers.dropout(nn.relu(layers.dense(x, width)))
    return x


def convnet(x: jax.Array, layers: Layers, depth: int = 3, width: int = 32) -> jax.Array:
    """`depth` stride-2 convolutions that double their channels from `width`, then a 1×1."""
    for stage in range(depth):
        x = layers.dropout(nn.relu(layers.norm(layers.conv(x, width * 2**stage, stride=2))))
    x = layers.dropout(nn.relu(layers.norm(layers.conv(x, x.shape[-1], window=1))))
    return _average_pool(x)


def wide_resnet(x: jax.Array, layers: Layers, depth: int = 28, width: int = 10) -> jax.Array:
    """The pre-activation WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016)."""
    x = layers.conv(x, 16)
    for stage, features in enumerate([16 * width, 32 * width, 64 * width]):
        for block in range((depth - 4) // 6):
            stride = 2 if stage > 0 and block == 0 else 1
            y = layers.conv(nn.relu(layers.norm(x)), features, stride=stride)
            y = layers.conv(nn.relu(layers.norm(layers.dropout(y))), features)
            x = y + (x if x.shape == y.shape else layers.conv(x, features, 1, stride))
    return _average_pool(nn.relu(layers.norm(x)))


def resnet50(x: jax.Array, layers: Layers, width: int = 64) -> jax.Array:
    """ResNet-50 v1.5 (He et al., 2016), which strides in the 3×3 convolution."""
    x = nn.relu(layers.norm(layers.conv(x, width, window=7, stride=2)))
    x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=[(1, 1), (1, 1)])
    for stage, blocks in enumerate([3, 4, 6, 3]):
        features = width * 2**stage
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            y = layers.dropout(nn.relu(layers.norm(layers.conv(x, features, window=1))))
            y = nn.relu(layers.norm(layers.conv(y, features, stride=stride)))
            y = layers.conv(y, 4 * features, window=1)
            y = layers.norm(y, scale_init=nn.initializers.zeros)
            if block == 0:
                x = layers.norm(layers.conv(x, 4 * features, 1, stride))
            x = nn.relu(x + y)
    return _average_pool(x)


def _average_pool(x: jax.Array) -> jax.Array:
    return x.mean((1, 2), dtype=jnp.float32).astype(x.dtype)
