"""The networks of airbench (Jordan, 2024, https://arxiv.org/abs/2404.00498)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax.traverse_util import path_aware_map

from camix.errors import InputError
from camix.models.backbones.backbone import Backbone, gelu
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class Airbench(Backbone):
    """`depth` blocks of two 3×3 convolutions, with a max-pool after the first.

    A block has `width` times its entry of `width_factors` channels, and the last entry holds for
    any further blocks. A `residual` block has a third convolution, and a shortcut around its last
    two. `norm_momentum` is the share of BatchNorm's running statistics that a step keeps.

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

        def shrink(path: tuple[Any, ...], weights: Any) -> Any:
            return weights / 6**0.5 if path[-1] == "kernel" else weights

        return variables | {"params": path_aware_map(shrink, variables["params"])}
