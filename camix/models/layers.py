"""The layers that backbones are written with, plain or rank-1."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from camix.models.ops import BatchNorm, Convolve, Groups, convolve, convolve_for_pool, max_pool

# A factor's initialiser: of a key, its shape `[M, size]`, its name, and if its layer is the first.
FactorStart = Callable[[jax.Array, tuple[int, ...], str, bool], jax.Array]
RANK1 = ("r", "s")  # The names of the rank-1 factors, which weight decay spares.
FROZEN = "frozen"  # The Flax collection of pretrained weights that are neither trained nor saved.
HE_NORMAL = nn.initializers.he_normal()


def normal_around_one(
    key: jax.Array, shape: tuple[int, ...], name: str, is_first: bool
) -> jax.Array:
    """Normal(1, 0.5²) in every factor, which is BatchEnsemble's published initialisation."""
    return 1 + 0.5 * jax.random.normal(key, shape)


def _per_row(vectors: jax.Array, x: jax.Array) -> jax.Array:
    """Repeats each member's vector `[M, C]` for its rows of `x [M·B, ..., C]`."""
    rows = jnp.repeat(vectors, len(x) // len(vectors), axis=0)
    return jnp.expand_dims(rows, range(1, x.ndim - 1))


def _weight(module: nn.Module, name: str, start: Any, shape: tuple, is_frozen: bool) -> jax.Array:
    if is_frozen:
        return module.variable(FROZEN, name, jnp.zeros, shape).value
    return module.param(name, start, shape)


class Embedding(nn.Module):
    """An array of weights that the backbone uses as it likes."""

    shape: tuple[int, ...]
    is_frozen: bool

    @nn.compact
    def __call__(self) -> jax.Array:
        return _weight(self, "embedding", nn.initializers.normal(0.02), self.shape, self.is_frozen)


class Linear(nn.Module):
    """A dense layer or, given a `window`, a convolution, over rows `[M·B, ...]`.

    With `members`, it is a BatchEnsemble layer (Wen et al., 2020). Member i's weight is
    W ∘ (rᵢ sᵢᵀ), computed for all members in one product as ((x ∘ rᵢ) W) ∘ sᵢ. With
    `folds_rank1`, it makes each member's weight instead, so that the gradients of r and s come
    from the weight's and need no pass over the activations.

    A kind varies it by a subclass that replaces a `make_` method. The subclass is called `Linear`
    too, because Flax names a layer by its class, and pretrained weights are found by that name.
    """

    features: int
    members: int | None = None
    window: int | None = None
    stride: int = 1
    use_bias: bool = True
    convolve: Convolve = convolve
    folds_rank1: bool = False
    is_frozen: bool = False
    factor_start: FactorStart = normal_around_one

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # The factors and the bias act in float32. In bfloat16 a factor of 1.003 would be 1, and
        # their gradients would be summed in eight bits.
        kernel = self.make_kernel(x)

        def product(rows: jax.Array, kernel: jax.Array) -> jax.Array:
            return self.product(rows.astype(x.dtype), kernel.astype(x.dtype))

        if not self.members:
            y = product(x, kernel)
        else:
            r = self.make_factor("r", len(x), x.shape[-1])
            s = self.make_factor("s", len(x), self.features)
            if self.folds_rank1 and len(r) == len(s) == self.members:
                kernels = (kernel * jnp.outer(*own) for own in zip(r, s, strict=True))
                y = jnp.concatenate([*map(product, jnp.split(x, self.members), kernels)])
            else:
                y = product(x * _per_row(r, x), kernel)
                y *= _per_row(s, y)
        return (y + _per_row(self.make_bias(x), y) if self.use_bias else y).astype(x.dtype)

    @nn.nowrap
    def product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """The convolution, or the matrix product."""
        return self.convolve(x, kernel, self.stride) if self.window else x @ kernel

    @property
    def is_first(self) -> bool:
        """Whether this layer was the first that its network made."""
        return self.name == "Linear_0"

    def make_kernel(self, x: jax.Array, start: Any = HE_NORMAL) -> jax.Array:
        """W for the inputs `x`: `[C, F]`, or `[k, k, C, F]` for a convolution."""
        window = (self.window,) * 2 if self.window else ()
        shape = (*window, x.shape[-1], self.features)
        return _weight(self, "kernel", start, shape, self.is_frozen)

    def make_factor(self, name: str, rows: int, size: int) -> jax.Array:
        """The factor "r" or "s": `[M, size]`, or `[rows, size]` if each row has its own."""
        return self.param(name, self.factor_start, (self.members, size), name, self.is_first)

    def make_bias(self, x: jax.Array) -> jax.Array:
        """Each member's bias, `[M, F]`."""
        return self.param("bias", nn.initializers.zeros, (self.members or 1, self.features))


@dataclasses.dataclass(frozen=True)
class Layers:
    """What a backbone builds with, so that it is written once for every kind of ensemble.

    Each call makes a new layer and applies it to rows `[R, ...]`, which hold the examples of one
    member after another. `Ensemble` supplies this object, as its kind has varied it.

    Attributes:
        train: whether this is a training step.
        members: the number of rank-1 members, or None for plain layers.
        dropout_rate: the probability with which `dropout` drops a unit.
        axis_name: the mapped axis of the devices that share the batch, if any.
        convolve: the backend's convolution.
        folds_rank1: `(input channels, stride) ->` whether a convolution makes a kernel for each
            member, as `Linear` describes.
        trims_pixels: whether `pooled_conv` computes only the pixels that its pool reads, and
            makes a kernel for each member. An accelerator then moves fewer bytes.
        dense_bias: whether `dense` has a bias.
        norm_group: how many examples share BatchNorm's statistics, or 0 for the whole batch.
        examples: how many examples of each member the rows hold.
        micro_batches: how many of them a step accumulates gradients over. This is one.
        is_frozen: whether kernels, embeddings and BatchNorm's statistics are pretrained and fixed.
        linear: what makes the layers of `dense` and `conv`.
        mark: a backbone passes its rows through this wherever Manifold Mixup may blend them.
        add_loss: adds a scalar, such as a mean over the rows, to what training minimises.
    """

    train: bool = False
    members: int | None = None
    dropout_rate: float = 0.0
    axis_name: str | None = None
    convolve: Convolve = convolve
    _: dataclasses.KW_ONLY
    folds_rank1: Callable[[int, int], bool] = lambda channels, stride: False
    trims_pixels: bool = False
    dense_bias: bool = True
    norm_group: int = 0
    examples: int = 0
    micro_batches: int = 1
    is_frozen: bool = False
    linear: Callable[..., Linear] = Linear
    mark: Callable[[jax.Array], jax.Array] = lambda rows: rows
    add_loss: Callable[[jax.Array], object] = lambda loss: None

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        """A dense layer: `[R, ..., C]` to `[R, ..., features]`."""
        options = {"use_bias": self.dense_bias, "is_frozen": self.is_frozen}
        return self.linear(features, self.members, **options)(x)

    def conv(self, x: jax.Array, features: int, window: int = 3, stride: int = 1) -> jax.Array:
        """A square convolution without a bias, padded by `window // 2` pixels.

        It maps `[R, H, W, C]` to `[R, H / stride, W / stride, features]`, rounding up.
        """
        options = self.convolve, self.folds_rank1(x.shape[-1], stride), self.is_frozen
        return self.linear(features, self.members, window, stride, False, *options)(x)

    def pooled_conv(self, x: jax.Array, features: int) -> jax.Array:
        """A 3×3 `conv` and a 2×2 max-pool: `[R, H, W, C]` to `[R, H // 2, W // 2, features]`."""
        if not self.trims_pixels:
            return max_pool(self.conv(x, features))
        trimmed = dataclasses.replace(self, convolve=convolve_for_pool, folds_rank1=lambda *_: True)
        return max_pool(trimmed.conv(x, features))

    def embedding(self, *shape: int) -> jax.Array:
        """Float32 weights of this shape, shared by the members, such as tokens' positions."""
        return Embedding(shape, self.is_frozen)()

    def norm(self, x: jax.Array, **options: Any) -> jax.Array:
        """BatchNorm (Ioffe and Szegedy, 2015) of `x [R, ..., C]`, shared by the members.

        Its statistics are float32, and cover all devices or else `norm_group` examples. `options`
        go to Flax's layer.
        """
        options = {"momentum": 0.9, "epsilon": 1e-5, "dtype": x.dtype, **options}
        if self.is_frozen or not self.train:
            return nn.BatchNorm(use_running_average=True, **options)(x)
        groups = Groups(axis_name=self.axis_name)
        if self.norm_group:  # No device waits for another, so the step averages their statistics.
            groups = Groups(len(x) // self.examples, self.examples // self.norm_group)
        return BatchNorm(groups=groups, **options)(x)

    def dropout(self, x: jax.Array) -> jax.Array:
        """Dropout of `x [R, ...]` in an MC-Dropout model, at test time too; else nothing."""
        return nn.Dropout(self.dropout_rate, deterministic=False)(x)

    def for_adapters(self) -> "Layers":
        """The layers of `model.finetune=adapters`: rank-1 factors over frozen kernels."""
        return dataclasses.replace(self, is_frozen=True, members=self.members or 1)

    def outside_attention(self) -> "Layers":
        """The layers for a transformer's other parts, which a kind may treat differently."""
        return self


def separate_heads(features: jax.Array, members: int, classes: int, layers: Layers) -> jax.Array:
    """Logits `[M·B, K]` from `features [M·B, F]`, by a plain dense layer for each member."""
    heads = (layers.linear(classes, use_bias=layers.dense_bias) for _ in range(members))
    rows = features.reshape(members, -1, features.shape[-1])
    return jnp.concatenate([head(rows[member]) for member, head in enumerate(heads)])
