"""The networks of airbench (Jordan, 2024, https://arxiv.org/abs/2404.00498).

Its two initialisations, the identity and a whitening layer, can be put on any backbone.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from camix.errors import InputError
from camix.models.backbones.backbone import Backbone, gelu, map_kernels
from camix.models.layers import Layers

WHITENING_IMAGES = 5_000
_MOST_VALUES = WHITENING_IMAGES * 32 * 32 * 3  # Larger images have as many patches in fewer.


@dataclasses.dataclass(frozen=True)
class Airbench(Backbone):
    """`depth` blocks of two 3×3 convolutions, with a max-pool after the first.

    A block has `width` times its entry of `width_factors` channels, and the last entry holds for
    any further blocks. A `residual` block has a third convolution, and a shortcut around its last
    two. `norm_momentum` is the decay of BatchNorm's running statistics.

    The defaults are airbench94's. The published networks also have `Whitened`'s first layer and
    `IdentityStart`'s kernels.
    """

    depth: int = 3
    width: int = 64
    width_factors: tuple = (1, 4)
    residual: bool = False
    norm_momentum: float = 0.6
    needs_images = True
    head_has_bias = False

    def __post_init__(self) -> None:
        factors = self.width_factors
        if not (factors and all(isinstance(x, int | float) and x > 0 for x in factors)):
            raise InputError(f"model.options.width_factors must be above 0; they are {factors}.")
        if not 0 <= self.norm_momentum < 1:
            raise InputError("model.options.norm_momentum must be at least 0 and below 1.")

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """Features `[R, F]` from images `[R, H, W, C]`. F is the last block's channels."""

        def norm(x: jax.Array) -> jax.Array:
            return layers.norm(x, momentum=self.norm_momentum, epsilon=1e-12, use_scale=False)

        for block in range(self.depth):
            features = math.ceil(self.width * self.width_factors[: block + 1][-1])
            first = layers.pooled_conv if min(x.shape[1:3]) > 1 else layers.conv
            pooled = gelu(norm(first(x, features)))
            x = gelu(norm(layers.conv(pooled, features)))
            if self.residual:
                x = gelu(pooled + norm(layers.conv(x, features)))
            x = layers.mark(layers.dropout(x))
        return x.max((1, 2)) / 9

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """Kernels of variance 1 / (3 · fan-in), PyTorch's default, as the recipe assumes."""
        return map_kernels(variables, lambda _, kernel: kernel / 6**0.5)


@dataclasses.dataclass(frozen=True)
class _Wrapper(Backbone):
    """A backbone that is `inner`, but for what a subclass changes."""

    inner: Backbone

    def __post_init__(self) -> None:
        for name in ("needs_images", "head_has_bias"):
            object.__setattr__(self, name, getattr(self.inner, name))

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        return self.inner(x, layers)

    def preprocess(self, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        return self.inner.preprocess(x, mean, std)

    def frozen(self, epoch: int) -> tuple[str, ...]:
        return self.inner.frozen(epoch)


class IdentityStart(_Wrapper):
    """Each convolution's first filters start by copying a channel each of its input."""

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """`inner`'s weights, with min(C, F) filters of each kernel `[k, k, C, F]` replaced."""

        def with_identity(_: str, weights: Any) -> Any:
            if weights.ndim != 4:
                return weights
            kernel, (height, width, channels, features) = np.array(weights), weights.shape
            kernel[..., :channels] = 0
            kernel[height // 2, width // 2] += np.eye(channels, features)
            return kernel

        return map_kernels(self.inner.initialize(variables, examples), with_identity)


class Whitened(_Wrapper):
    """A first layer that whitens 2×2 patches, so that `inner` sees `[R, H − 1, W − 1, 8C]`.

    Its filters come from the data and never train. Its bias trains for three epochs.
    """

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """`inner`'s features from images `[R, H, W, C]`."""
        whiten = _Whitening(name="whitening")
        # With `trims_pixels`, `pooled_conv` takes one member at a time. XLA can then fuse the two.
        parts = jnp.split(x, (layers.trims_pixels and layers.members) or 1)
        return self.inner(jnp.concatenate([*map(whiten, parts)]), layers)

    def frozen(self, epoch: int) -> tuple[str, ...]:
        """The filters, and after the third epoch the bias."""
        own = ("whitening/filters", "whitening/bias") if epoch > 3 else ("whitening/filters",)
        return (*self.inner.frozen(epoch), *own)

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """`inner`'s weights, and `whitening_filters` of some training images."""
        count = min(WHITENING_IMAGES, math.ceil(_MOST_VALUES / examples(1).size))
        own = variables["params"]["whitening"] | {"filters": whitening_filters(examples(count))}
        variables = self.inner.initialize(
            variables, lambda n: _Whitening().apply({"params": own}, examples(n))
        )
        return variables | {"params": variables["params"] | {"whitening": own}}


def whitening_filters(images: jax.Array) -> np.ndarray:
    """±v / √(λ + 0.0005) `[2, 2, C, 8C]`, for the eigenpairs of 2×2 patches' second moment.

    `images` is `[N, H, W, C]`. With both signs, a GELU after it loses nothing.
    """
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(images), (2, 2), axis=(1, 2))
    patches = np.moveaxis(windows, 3, -1).reshape(-1, 4 * images.shape[-1])
    moment = np.einsum("ni,nj->ij", patches, patches, dtype=np.float64) / len(patches)
    values, vectors = np.linalg.eigh(moment)
    filters = (vectors / np.sqrt(values + 5e-4))[:, ::-1]
    both_signs = np.concatenate([filters, -filters], axis=1, dtype=np.float32)
    return both_signs.reshape(2, 2, -1, 2 * len(filters))


class _Whitening(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = 8 * x.shape[-1]
        filters = self.param("filters", nn.initializers.he_normal(), (2, 2, x.shape[-1], size))
        bias = self.param("bias", nn.initializers.zeros, (size,))
        # Written out, as a convolution has no fast way for so few channels.
        x32, (height, width) = jax.lax.optimization_barrier(x.astype(jnp.float32)), x.shape[1:3]
        y = sum(
            x32[:, i : i + height - 1, j : j + width - 1, c, None] * filters[i, j, c]
            for i, j, c in np.ndindex(filters.shape[:3])
        )
        return gelu(y + bias).astype(x.dtype)
