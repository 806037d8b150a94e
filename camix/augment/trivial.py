"""TrivialAugment (Müller and Hutter, 2021)."""

import dataclasses

import jax
import jax.numpy as jnp

from camix.augment import image_ops
from camix.augment.augmentation import Augmentation
from camix.augment.image_ops import TONES, WARPS

BLENDS = ("brightness", "color", "contrast", "sharpness")
OPERATIONS = (*TONES, *WARPS, *BLENDS, "identity")
LEVELS = 30
MOST_PIXELS = 32


@dataclasses.dataclass(frozen=True)
class TrivialAugment(Augmentation):
    """One of 14 operations at one of 31 strengths, all alike (https://arxiv.org/abs/2103.10158).

    Unlike AugMix's, its operations include brightness, contrast and sharpness, which the test
    corruptions change too. The ranges are those of torchvision's `TrivialAugmentWide`, except that
    warps are bilinear and a translation is at most the image's side.
    """

    needs_pixels = True

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """One view of an `image [H, W, C]` of whole numbers from 0 to 255."""
        choices = jnp.array([len(OPERATIONS), LEVELS + 1, 2])
        operation, level, is_negative = jax.random.randint(key, (3,), 0, choices)
        return apply_operation(image.astype(jnp.uint8), operation, level, 1 - 2 * is_negative)


def apply_operation(
    image: jax.Array, operation: jax.Array, level: jax.Array, sign: jax.Array
) -> jax.Array:
    """`OPERATIONS[operation]` of a uint8 `image [H, W, C]`, at a `level` from 0 to 30.

    At the highest level it turns by 135°, shears by 0.99, moves by 32 pixels or the image's side,
    keeps two bits, inverts every level, or changes a quality by 99%.
    """
    (height, width, _), strength = image.shape, sign * level / LEVELS
    tables = [
        image_ops.autocontrast_table(image),
        image_ops.equalize_table(image),
        image_ops.posterize_table(image, 8 - (level + 2) // 5),
        image_ops.solarize_table(image, 255 * (LEVELS - level) / LEVELS),
    ]
    identity = jnp.eye(2, 3)
    matrices = [
        image_ops.rotation_matrix(image, 135 * strength),
        identity.at[0, 1].set(0.99 * strength),
        identity.at[1, 0].set(0.99 * strength),
        identity.at[0, 2].set(sign * (level * min(width, MOST_PIXELS) // LEVELS)),
        identity.at[1, 2].set(sign * (level * min(height, MOST_PIXELS) // LEVELS)),
    ]
    x = image.astype(jnp.float32)
    grey = _grey(image)
    without = [jnp.float32(0), grey, jnp.floor(grey.mean() + 0.5), _smoothed(x)]

    def among(choices: list[jax.Array], names: tuple[str, ...]) -> jax.Array:
        return jnp.select([operation == OPERATIONS.index(name) for name in names], choices)

    toned = image_ops.look_up(image, among(tables, TONES))
    warped = image_ops.warp(image, among(matrices, WARPS))
    base = among(without, BLENDS)
    blended = jnp.floor(jnp.clip(base + (1 + 0.99 * strength) * (x - base), 0, 255))
    ends = len(TONES), len(TONES + WARPS), len(TONES + WARPS + BLENDS)
    # Without the barrier, XLA makes one loop of all three, which is three times as slow on a CPU.
    views = jax.lax.optimization_barrier([toned, warped, blended])
    return jnp.select([operation < end for end in ends], views, x)


def _grey(image: jax.Array) -> jax.Array:
    """Pillow's luma `[H, W, 1]`; or, of an image that is not RGB, the channels' mean."""
    if image.shape[-1] != 3:
        return image.mean(-1, keepdims=True)
    weighted = (image.astype(jnp.int32) * jnp.array([19595, 38470, 7471])).sum(-1, keepdims=True)
    return ((weighted + 2**15) >> 16).astype(jnp.float32)


def _smoothed(x: jax.Array) -> jax.Array:
    """Pillow's filter SMOOTH, which leaves the border as it is."""
    rows = x[:-2] + x[1:-1] + x[2:]
    around = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return x.at[1:-1, 1:-1].set(jnp.floor((around + 4 * x[1:-1, 1:-1]) / 13 + 0.5))
