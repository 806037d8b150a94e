"""An ensemble whose members see the image turned, after Lee, Hwang and Shin (2020)."""

import dataclasses

import jax
import jax.numpy as jnp

from camix.errors import InputError
from camix.models.kinds.kind import Network, SizedKind
from camix.models.layers import Layers


@dataclasses.dataclass(frozen=True)
class TurnedEnsemble(SizedKind):
    """One network and `size` heads. Member m sees its input turned by m quarter turns.

    The turn follows cropping and blending, in training and in prediction. Every image trains every
    shared weight, and yet the members err differently, since a turned object is another pattern to
    learn. Members 4 to 7 see those turns mirrored.

    Lee, Hwang and Shin (2020, https://arxiv.org/abs/1910.05872) train one softmax over every pair
    of turn and class. Its loss is −log p(class | turn) − log p(turn). The first term is a member's
    ordinary cross-entropy, which any loss and mixing policy may replace. The head adds the second,
    unless `joint` is off, as it should be for images that have no upright to recognise.
    """

    joint: bool = True
    title = "Turned ensemble"

    def __post_init__(self) -> None:
        if self.size > 8:
            raise ValueError("ensemble.size must be at most 8, as an image has eight orientations.")

    def head(self, features: jax.Array, layers: Layers, classes: int) -> jax.Array:
        """Logits `[M·B, K]` from `features [M·B, F]`: each row's, for the turn that it was given.

        The mean of the members' losses gives a head 1/M of its gradient. Under SGD, features that
        are √M times as large make it learn as fast as it would alone.
        """
        pairs = layers.dense(features * self.size**0.5, self.size * classes)
        pairs = pairs.reshape(self.size, -1, self.size, classes)  # Member, example, turn, class.
        own = jnp.stack([pairs[m, :, m] for m in range(self.size)])
        if self.joint and layers.train:
            log_p_turn = jax.nn.logsumexp(own, -1) - jax.nn.logsumexp(pairs, (-2, -1))
            layers.add_loss(-log_p_turn.mean())
        return own.reshape(-1, classes)

    def __call__(self, network: Network, x: jax.Array) -> jax.Array:
        """Logits `[M, B, K]` from images `x [M, B, H, W, C]`, in one pass over all of them."""
        return super().__call__(network, jnp.stack([self.turn(x[m], m) for m in range(self.size)]))

    def as_rows(self, examples: jax.Array) -> jax.Array:
        """`examples [n, H, W, C]`, with a part of them in each member's orientation."""
        return jnp.concatenate([self.turn(examples[m :: self.size], m) for m in range(self.size)])

    def turn(self, images: jax.Array, member: int) -> jax.Array:
        """`images [B, H, W, C]` as this `member` sees them, `[B, S, S, C]`.

        An image that is not square is first padded to one with zeros, which are the data's mean,
        so that all members' images have one shape.

        >>> image = jnp.array([[1, 2], [3, 4]]).reshape(1, 2, 2, 1)
        >>> TurnedEnsemble().turn(image, 1)[0, ..., 0].tolist()
        [[2, 4], [1, 3]]
        """
        if images.ndim != 4:
            raise InputError(
                "A turned ensemble needs images, and these inputs are rows of features. Use "
                "another ensemble.method; or, with a pretrained model, set model.finetune to "
                "adapters or all."
            )
        for axis in (1, 2):
            if spare := max(images.shape[1:3]) - images.shape[axis]:
                blank = 0 * jax.lax.slice_in_dim(images, 0, 1, axis=axis)  # Export cannot `pad`.
                before, after = [blank] * (spare // 2), [blank] * (spare - spare // 2)
                images = jnp.concatenate([*before, images, *after], axis)
        return jnp.rot90(images[:, :, ::-1] if member >= 4 else images, member, axes=(1, 2))
