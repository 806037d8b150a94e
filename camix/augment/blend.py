"""Ways to blend an example with its partner, and to soften labels."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp

Deal = Callable[[jax.Array], jax.Array]  # From one key to a key for each example, `[M, b]`.


def sample_lambda(key: jax.Array, alpha: jax.Array) -> jax.Array:
    """max(λ, 1 − λ) for λ ~ Beta(α, α), float32 from ½ to 1 in the shape of `alpha`.

    `jax.random.beta` loops until it accepts a draw. This is exact with no loop: for Student's T
    with 2α degrees of freedom, (1 + T / √(2α + T²)) / 2 is Beta(α, α), and by the polar method
    T² / 2α = (U^(−1/α) − 1) cos²(2πV) for uniform U and V.
    """
    u, v = jax.random.uniform(key, (2, *jnp.shape(alpha)), minval=1e-30)
    ratio = jnp.expm1(-jnp.log(u) / alpha) * jnp.cos(2 * jnp.pi * v) ** 2
    return (1 + jax.lax.rsqrt(1 + 1 / ratio)) / 2


def partners(batch: jax.Array) -> jax.Array:
    """Swaps neighbours of `[M, B, ...]`: 0↔1, 2↔3. The last of an odd batch keeps itself.

    The batch is already shuffled, and these pairs are the same on any number of devices.

    >>> partners(jnp.array([[10, 11, 12, 13, 14]]))
    Array([[11, 10, 13, 12, 14]], dtype=int32)
    """
    size = batch.shape[1]
    return batch[:, jnp.minimum(jnp.arange(size) ^ 1, size - 1)]


def mix(lam: jax.Array, own: jax.Array, partner: jax.Array) -> jax.Array:
    """Mixup (Zhang et al., 2018): λ · own + (1 − λ) · partner, for inputs or for labels.

    `own` and `partner` have one shape, such as `[M, B, ...]`, and `lam` has their leading axes,
    such as `[M, B]`.

    >>> mix(jnp.array([0.75]), jnp.array([[1.0, 0.0]]), jnp.array([[0.0, 1.0]]))
    Array([[0.75, 0.25]], dtype=float32)
    """
    chex.assert_equal_shape([own, partner])
    lam = jnp.expand_dims(lam, range(jnp.ndim(lam), own.ndim))
    return lam * own + (1 - lam) * partner


def cutmix(
    key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """CutMix (Yun et al., 2019) of one image `[H, W, C]`: pastes in a box of area 1 − λ.

    That is x̃ = M ∘ x + (1 − M) ∘ x′ for the box's mask M (https://arxiv.org/abs/1905.04899).
    Returns the image and the actual λ: the fraction still its own, after the border cut the box.
    """
    chex.assert_rank(own, 3)
    chex.assert_equal_shape([own, partner])
    size = jnp.array(own.shape[:2])
    centre = jax.random.uniform(key, (2,)) * size
    reach = jnp.sqrt(1 - lam) * size / 2
    rows, columns = (jnp.abs(jnp.arange(own.shape[i]) + 0.5 - centre[i]) < reach[i] for i in (0, 1))
    box = rows[:, None] & columns
    return jnp.where(box[..., None], partner, own), 1 - box.mean()


class Blend(abc.ABC):
    """A way to blend an example with its partner. A plain function like `cutmix` will do instead.

    With `acts_inside`, each step blends either the inputs or the rows at one of the places that the
    backbone marks. There the labels follow λ itself.
    """

    acts_inside: ClassVar[bool] = False
    needs_images: ClassVar[bool] = False  # Whether rows of features are to be refused.

    @abc.abstractmethod
    def __call__(
        self, key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """One blended example, in the shape of `own`; and the actual λ, to mix its label by."""

    def on_batch(
        self, key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array, deal: Deal
    ) -> tuple[jax.Array, jax.Array]:
        """The same for `lam [M, b]` and examples `[M, b, ...]`. `deal(key)` gives each its key."""
        return jax.vmap(jax.vmap(self))(deal(key), lam, own, partner)

    def for_policy(self, own_dominates: bool) -> "Blend":
        """The blend for a policy's λ, which is folded to at least ½."""
        return self

    def places(self, marks: int) -> int:
        """At how many of a backbone's `marks`, from the first, it blends if it `acts_inside`."""
        return marks


@dataclasses.dataclass(frozen=True)
class BlendFunction(Blend):
    """A plain function as a blend."""

    function: Callable[..., tuple[jax.Array, jax.Array]]

    def __call__(self, *arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The function's example and λ."""
        return self.function(*arguments)


@dataclasses.dataclass(frozen=True)
class Mixup(Blend):
    """x̃ = λ x + (1 − λ) x′ (Zhang et al., 2018, https://arxiv.org/abs/1710.09412)."""

    def __call__(
        self, key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`mix` of one example, and λ."""
        return mix(lam, own, partner), lam


@dataclasses.dataclass(frozen=True)
class ManifoldMixup(Mixup):
    """Manifold Mixup: of the inputs or of one stage's outputs (https://arxiv.org/abs/1806.05236).

    As in its authors' code, it never blends after the last of several stages, unless `last_stage`.
    """

    last_stage: bool = False
    acts_inside = True

    def places(self, marks: int) -> int:
        """All the marks but the last."""
        return marks if self.last_stage else max(marks - 1, 1)


@dataclasses.dataclass(frozen=True)
class CutMix(Blend):
    """`cutmix`, whose boxes under a policy have their published size unless `fold_cutmix`.

    A policy folds λ to max(λ, 1 − λ). That changes nothing in Mixup, which is symmetric. In CutMix
    it would halve the boxes, so a coin undoes it. Where the box then covers most of the image and
    `own_dominates`, the two swap roles: the box shows the example itself, on its partner.
    """

    fold_cutmix: bool = False
    own_dominates: bool | None = None  # None takes λ as it is given.
    needs_images = True

    def __call__(
        self, key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """One image `[H, W, C]` with a box pasted in, and the fraction that is still its own."""
        if self.own_dominates is None:
            return cutmix(key, lam, own, partner)
        coin_key, box_key = jax.random.split(key)
        lam = jnp.where((lam < 1) & jax.random.bernoulli(coin_key), 1 - lam, lam)
        image, kept = cutmix(box_key, lam, own, partner)
        if not self.own_dominates:
            return image, kept
        swapped, _ = cutmix(box_key, lam, partner, own)
        return jnp.where(kept < 0.5, swapped, image), jnp.maximum(kept, 1 - kept)

    def for_policy(self, own_dominates: bool) -> Blend:
        """The CutMix that undoes the folding of λ."""
        return self if self.fold_cutmix else dataclasses.replace(self, own_dominates=own_dominates)


class MixupOrCutMix(CutMix):
    """Either one, by a coin for each example."""

    def on_batch(
        self, key: jax.Array, lam: jax.Array, own: jax.Array, partner: jax.Array, deal: Deal
    ) -> tuple[jax.Array, jax.Array]:
        """The blended images `[M, b, H, W, C]`, and their actual λ `[M, b]`."""
        pasted, kept = super().on_batch(key, lam, own, partner, deal)
        is_cut = jax.vmap(jax.vmap(jax.random.bernoulli))(deal(jax.random.fold_in(key, 1)))
        images = jnp.where(is_cut[..., None, None, None], pasted, mix(lam, own, partner))
        return images, jnp.where(is_cut, kept, lam)


BLENDS = {"mixup": Mixup, "cutmix": CutMix, "both": MixupOrCutMix, "manifold": ManifoldMixup}


def smooth_labels(labels: jax.Array, num_classes: int, smoothing: float = 0.0) -> jax.Array:
    """Targets `[..., K]` for `labels [...]`, with the mass `smoothing` spread over all classes.

    That is label smoothing (https://arxiv.org/abs/1512.00567); at 0 they are one-hot.

    >>> smooth_labels(jnp.array([1]), num_classes=4, smoothing=0.5)
    Array([[0.125, 0.625, 0.125, 0.125]], dtype=float32)
    """
    return (1 - smoothing) * jax.nn.one_hot(labels, num_classes) + smoothing / num_classes
