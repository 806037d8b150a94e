"""The vision transformer (https://arxiv.org/abs/2010.11929), which is also DINOv2's network."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.errors import InputError
from camix.models.backbones.backbone import Backbone, gelu
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class VisionTransformer(Backbone):
    """`depth` pre-norm blocks on tokens of `width` numbers, one for each patch and a class token.

    Attributes:
        heads: of attention; they must divide `width`.
        patch: the side of a patch in pixels. Pixels beyond the last whole patch are left out.
        hidden: the units in each block's MLP; 0 is four times `width`.
        epsilon: LayerNorm's.
        is_dinov2: whether each branch has a learnt scale, and the mean of the patches' tokens
            joins the class token in the features (Oquab et al., 2024).
    """

    depth: int = 12
    width: int = 384
    heads: int = 6
    patch: int = 16
    hidden: int = 0
    epsilon: float = 1e-6
    is_dinov2: bool = False
    needs_images = True

    def __post_init__(self) -> None:
        if min(self.heads, self.patch) < 1 or self.width % self.heads:
            raise InputError(
                f"A vision transformer needs a patch of 1 or more, and a number of heads that "
                f"divides its width, {self.width}. Set model.options.heads and .patch."
            )

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, width]`, or DINOv2's `[R, 2 · width]`, from images `[R, H, W, C]`."""
        others = layers.outside_attention()
        x = others.dense(self._patches(x), self.width)
        token = others.embedding(1, self.width).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(token, (x.shape[0], *token.shape)), x], axis=1)
        x += others.embedding(*x.shape[1:]).astype(x.dtype)
        for _ in range(self.depth):
            x += self._scaled(self._attend(self._norm(x), layers))
            y = gelu(others.dense(self._norm(x), self.hidden or 4 * self.width))
            x = layers.mark(x + self._scaled(others.dense(others.dropout(y), self.width)))
        x = self._norm(x)
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=-1) if self.is_dinov2 else x[:, 0]

    def _patches(self, x: jax.Array) -> jax.Array:
        """`[R, patches, patch · patch · C]`, row by row."""
        (count, height, width, channels), side = x.shape, self.patch
        rows, columns = height // side, width // side
        if not rows * columns:
            raise InputError(
                f"Images of {height}×{width} pixels are smaller than one patch of {side}×{side}. "
                "Raise data.image_size, or lower model.options.patch."
            )
        x = x[:, : rows * side, : columns * side]
        x = x.reshape(count, rows, side, columns, side, channels)
        return x.swapaxes(2, 3).reshape(count, rows * columns, side * side * channels)

    def _attend(self, x: jax.Array, layers: Layers) -> jax.Array:
        size = self.width // self.heads
        query, key, value = (
            layers.dense(x, self.width).reshape(*x.shape[:2], self.heads, size).swapaxes(1, 2)
            for _ in range(3)
        )
        scores = ((query * size**-0.5) @ key.swapaxes(2, 3)).astype(jnp.float32)
        # A softmax, whose division is left until there are fewer numbers to divide.
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = weights.astype(x.dtype) @ value / weights.sum(-1, keepdims=True).astype(x.dtype)
        return layers.dense(mixed.swapaxes(1, 2).reshape(x.shape), self.width)

    def _norm(self, x: jax.Array) -> jax.Array:
        return nn.LayerNorm(self.epsilon, dtype=x.dtype, use_fast_variance=False)(x)

    def _scaled(self, x: jax.Array) -> jax.Array:
        return LayerScale()(x) if self.is_dinov2 else x


class LayerScale(nn.Module):
    """A learnt factor for each channel (Touvron et al., 2021)."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.param("scale", nn.initializers.ones, x.shape[-1:]).astype(x.dtype)
