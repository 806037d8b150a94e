"""BatchEnsemble (Wen, Tran and Ba, 2020) and its initialisations, among them TabM's."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.errors import unknown
from camix.models import layers
from camix.models.kinds.kind import SizedKind
from camix.models.layers import RANK1, Layers, normal_around_one, separate_heads

_MOST_DISTINCT_SIGNS = 10  # With more signs, two members all but never draw the same pattern.
_UNIFORM = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # ±1 / √fan-in


def signs(key: jax.Array, shape: tuple[int, ...], name: str, is_first: bool) -> jax.Array:
    """±1 at random in every factor: `random_sign_init` in the code of Wen et al. (2020)."""
    return jax.random.rademacher(key, shape, jnp.float32)


def few_signs(key: jax.Array, shape: tuple[int, ...], name: str, is_first: bool) -> jax.Array:
    """−1 in a tenth of every factor, and 1 in the rest, which costs a member less capacity."""
    return jnp.where(jax.random.bernoulli(key, 0.1, shape), -1.0, 1.0)


def input_signs(key: jax.Array, shape: tuple[int, ...], name: str, is_first: bool) -> jax.Array:
    """Signs in the first layer's r, and 1 in every other factor, as in TabM.

    That is from Gorishniy et al. (2025). Three colour channels have only eight patterns of signs,
    so here the members draw them without repeats.
    """
    members, size = shape
    if not (is_first and name == "r"):
        return jnp.ones(shape)
    if size > _MOST_DISTINCT_SIGNS:
        return signs(key, shape, name, is_first)
    patterns = jnp.resize(jax.random.permutation(key, 2**size), (members,))
    return 1.0 - 2.0 * ((patterns[:, None] >> jnp.arange(size)) & 1)


STARTS = {"normal": normal_around_one, "signs": signs, "few_signs": few_signs, "ends": input_signs}
DEFAULT_START = "ends"


@dataclasses.dataclass(frozen=True)
class BatchEnsemble(SizedKind):
    """`size` members that share each weight, and scale it by a rank-1 factor of their own.

    Member i's weight is W ∘ (rᵢ sᵢᵀ), so its output is ((x ∘ rᵢ) W) ∘ sᵢ (Wen et al., 2020,
    https://arxiv.org/abs/2002.06715). The members also share BatchNorm and each step's B examples.
    `start` names the initialisation of r and s, which learn at `rank1_learning_rate_factor` times
    the rate. Either one, if it is None, is the config's. The defaults are "ends" and 1.

    From the published start, "normal", the members stay nearly one network (Zamyatin et al.,
    https://arxiv.org/abs/2601.16936). With "ends" they differ at both ends of it: in their inputs'
    signs, and in a head of their own.
    """

    rank1_learning_rate_factor: float | None = None
    start: str | None = dataclasses.field(default=None, kw_only=True)
    title = "BatchEnsemble"

    def __post_init__(self) -> None:
        if self.start not in (None, *STARTS):
            raise unknown("ensemble.options.start", self.start, STARTS)

    def layers(self, plain: Layers) -> Layers:
        """Layers with a pair of rank-1 factors for each member."""
        linear = functools.partial(plain.linear, factor_start=STARTS[self.start or DEFAULT_START])
        return dataclasses.replace(plain, members=self.size, linear=linear)

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[M·B, K]` from `features [M·B, F]`: by a rank-1 layer, or each member's own."""
        if (self.start or DEFAULT_START) == "ends":
            return separate_heads(features, self.size, classes, layers)
        return layers.dense(features, classes)

    def clean_members(self) -> int:
        """The first of several, as in the code of Wen et al. (2021)."""
        return int(self.size > 1)

    def rate_factors(self) -> dict[str, float]:
        """The factor for r and s."""
        factor = self.rank1_learning_rate_factor
        return dict.fromkeys(RANK1, 1.0 if factor is None else factor)


class Linear(layers.Linear):
    """TabM's layer. Its kernel and bias start uniform in ±1 / √fan-in, the same for all members."""

    def make_kernel(self, x: jax.Array, start: Any = _UNIFORM) -> jax.Array:
        """W, with the uniform start."""
        return super().make_kernel(x, start)

    def make_factor(self, name: str, rows: int, size: int) -> jax.Array:
        """`[M, size]`, starting as signs in the first layer's r and as 1 elsewhere."""
        start: Any = (
            jax.random.rademacher if self.is_first and name == "r" else nn.initializers.ones
        )
        return self.param(name, start, (self.members, size), jnp.float32)

    def make_bias(self, x: jax.Array) -> jax.Array:
        """`[M, F]`, starting as copies of one draw."""

        def start(key: jax.Array) -> jax.Array:
            draw = jax.random.uniform(key, (self.features,), minval=-1) / x.shape[-1] ** 0.5
            return jnp.tile(draw, (self.members or 1, 1))

        return self.param("bias", start)


@dataclasses.dataclass(frozen=True)
class TabM(BatchEnsemble):
    """A BatchEnsemble whose members start alike, but for their heads and their inputs' signs.

    In ((x ∘ rᵢ) W) ∘ sᵢ + bᵢ, the first layer's r starts as random signs, and every other r and s
    at 1 (Gorishniy et al., 2025, https://arxiv.org/abs/2410.24210). On images a sign is a whole
    channel's, so grey images have only two starts and RGB images eight.
    """

    title = "TabM"

    def layers(self, plain: Layers) -> Layers:
        """Rank-1 layers with TabM's initialisation."""
        return super().layers(dataclasses.replace(plain, linear=Linear))

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[M·B, K]` from `features [M·B, F]`, by a dense layer for each member."""
        return separate_heads(features, self.size, classes, layers)
