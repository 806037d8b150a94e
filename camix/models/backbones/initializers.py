"""Two ways to start any backbone nearer its goal, both from airbench (Jordan, 2024)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map

from camix.models.backbones.backbone import Backbone, gelu
from camix.models.layers import Layers

WHITENING_IMAGES = 5_000
_MOST_VALUES = WHITENING_IMAGES * 32 * 32 * 3  # Larger images have as many patches in fewer.


@dataclasses.dataclass(frozen=True)
class _Around(Backbone):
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


class IdentityStart(_Around):
    """Each convolution's first filters start by copying a channel each of its input."""

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """`inner`'s weights, with min(C, F) filters of each kernel `[k, k, C, F]` replaced."""

        def start(path: tuple[Any, ...], weights: Any) -> Any:
            if path[-1] != "kernel" or weights.ndim != 4:
                return weights
            kernel, (height, width, channels, features) = np.array(weights), weights.shape
            kernel[..., :channels] = 0
            kernel[height // 2, width // 2] += np.eye(channels, features)
            return kernel

        variables = self.inner.initialize(variables, examples)
        return variables | {"params": path_aware_map(start, variables["params"])}


class Whitened(_Around):
    """A first layer that whitens 2×2 patches, so that `inner` sees `[R, H − 1, W − 1, 8C]`.

    Its filters come from the data and never train. Its bias trains for three epochs.
    """

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """`inner`'s features from images `[R, H, W, C]`."""
        whiten = _Whitening(name="whitening")
        # Where the next layer takes one member at a time, each is whitened in that layer's pass.
        parts = jnp.split(x, (layers.trims_pixels and layers.members) or 1)
        return self.inner(jnp.concatenate([*map(whiten, parts)]), layers)

    def frozen(self, epoch: int) -> tuple[str, ...]:
        """The filters, and after the third epoch the bias."""
        return (
            *self.inner.frozen(epoch),
            "whitening/filters",
            *(["whitening/bias"] if epoch > 3 else []),
        )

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
    return np.concatenate([filters, -filters], axis=1, dtype=np.float32).reshape(
        2, 2, -1, 2 * len(filters)
    )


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
