"""An ensemble whose members see the image turned, after Lee, Hwang and Shin (2020)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from camix.errors import InputError
from camix.models.kinds.kind import Network, SizedKind
from camix.models.layers import RANK1, Layers, separate_heads


@dataclasses.dataclass(frozen=True)
class TurnedEnsemble(SizedKind):
    """One network and `size` heads. Member m sees its input turned by m quarter turns.

    The turn follows cropping and blending, in training and in prediction. Every image trains every
    shared weight, and yet the members err differently, since a turned object is another pattern to
    learn. Members 4 to 7 see those turns mirrored. With `factors`, each member also has rank-1
    factors as in a BatchEnsemble, which start at 1 and learn at `rank1_learning_rate_factor` times
    the rate. They let a member adapt the shared kernels to its turn, or it under-fits.

    Lee, Hwang and Shin (2020, https://arxiv.org/abs/1910.05872) train one softmax over every pair
    of class and turn. Here each member has its own, so that any loss and mixing policy applies.
    """

    factors: bool = True
    rank1_learning_rate_factor: float = 1.0
    title = "Turned ensemble"

    def __post_init__(self) -> None:
        if self.size > 8:
            raise ValueError("ensemble.size must be at most 8, as an image has eight orientations.")

    def layers(self, plain: Layers) -> Layers:
        """Plain layers, or rank-1 ones with `factors`."""
        if not self.factors:
            return plain
        linear = functools.partial(plain.linear, factor_start=_ones)
        return dataclasses.replace(plain, members=self.size, linear=linear)

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[M·B, K]` from `features [M·B, F]`, by a dense layer for each member.

        The mean of the members' losses gives a head 1/M of its gradient. Under SGD, features that
        are √M times as large make it learn as fast as it would alone.
        """
        return separate_heads(features * self.size**0.5, self.size, classes, layers)

    def rate_factors(self) -> dict[str, float]:
        """The factor for r and s."""
        return dict.fromkeys(RANK1, self.rank1_learning_rate_factor)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]` from images `x [M, B, H, W, C]`, in one pass over all of them."""
        return super().__call__(network, jnp.stack([turn(x[m], m) for m in range(self.size)]))

    def as_rows(self, examples: jax.Array) -> jax.Array:
        """`examples [n, H, W, C]`, with a part of them in each member's orientation."""
        return jnp.concatenate([turn(examples[m :: self.size], m) for m in range(self.size)])


def turn(images: jax.Array, member: int) -> jax.Array:
    """`images [B, H, W, C]` as this `member` sees them, `[B, S, S, C]`.

    An image that is not square is first padded to one with zeros, which are the data's mean, so
    that all members' images have one shape.

    >>> turn(jnp.array([[1, 2], [3, 4]]).reshape(1, 2, 2, 1), 1)[0, ..., 0].tolist()
    [[2, 4], [1, 3]]
    """
    if images.ndim != 4:
        raise InputError(
            "A turned ensemble needs images, and these inputs are rows of features. Use another "
            "ensemble.method; or, with a pretrained model, set model.finetune to adapters or all."
        )
    for axis in (1, 2):
        if spare := max(images.shape[1:3]) - images.shape[axis]:
            blank = 0 * jax.lax.slice_in_dim(images, 0, 1, axis=axis)  # ONNX export cannot `pad`.
            before, after = [blank] * (spare // 2), [blank] * (spare - spare // 2)
            images = jnp.concatenate([*before, images, *after], axis)
    return jnp.rot90(images[:, :, ::-1] if member >= 4 else images, member, axes=(1, 2))


def _ones(key: jax.Array, shape: tuple[int, ...], name: str, is_first: bool) -> jax.Array:
    return jnp.ones(shape)
