"""LoRA-Ensemble (Halbheer et al., 2024)."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.models.kinds.kind import SizedKind
from camix.models.layers import Layers, separate_heads


@dataclasses.dataclass(frozen=True)
class LoRAEnsemble(SizedKind):
    """`size` members that share each weight, and add to it an update of a low `rank`.

    Member i's weight is W + AᵢBᵢ (Halbheer et al., 2024, https://arxiv.org/abs/2405.14438). Each
    member has a head of its own. In a transformer only attention's four projections are adapted, as
    in the paper; in other backbones every layer is. A and B learn at `rate_factor` times the rate,
    since A starts large.
    """

    rank: int = 8
    rate_factor: float = 0.05
    title = "LoRA-Ensemble"

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise ValueError("ensemble.options.rank must be at least 1.")

    def layers(self, plain: Layers) -> Layers:
        """Layers that add each member's update to their output."""
        return _LowRankLayers(**vars(plain), size=self.size, rank=self.rank)

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[M·B, K]` from `features [M·B, F]`, by a dense layer for each member."""
        return separate_heads(features, self.size, classes, layers)

    def rate_factors(self) -> dict[str, float]:
        """The factor for A and B."""
        return dict.fromkeys(("lora_a", "lora_b"), self.rate_factor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LowRankLayers(Layers):
    size: int
    rank: int

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return super().dense(x, features) + LowRank(self.size, self.rank, features)(x, jnp.matmul)

    def conv(self, x: jax.Array, features: int, window: int = 3, stride: int = 1) -> jax.Array:
        update = LowRank(self.size, self.rank, features, (window, window))
        shared = super().conv(x, features, window, stride)
        return shared + update(x, lambda x, kernel: self.convolve(x, kernel, stride))

    def for_adapters(self) -> Layers:
        return dataclasses.replace(self, is_frozen=True)

    def outside_attention(self) -> Layers:
        return Layers(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(Layers)}
        )


class LowRank(nn.Module):
    """x Aᵢ Bᵢ for each member's rows. A starts Xavier-uniform with a gain of 10, and B at 0."""

    members: int
    rank: int
    features: int
    window: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, x: jax.Array, product: Callable[..., jax.Array]) -> jax.Array:
        start = nn.initializers.variance_scaling(100, "fan_avg", "uniform", batch_axis=0)
        a = self.param("lora_a", start, (self.members, *self.window, x.shape[-1], self.rank))
        b = self.param("lora_b", nn.initializers.zeros, (self.members, self.rank, self.features))
        rows, a, b = x.reshape(self.members, -1, *x.shape[1:]), a.astype(x.dtype), b.astype(x.dtype)
        return jnp.concatenate([product(rows[i], a[i]) @ b[i] for i in range(self.members)])
