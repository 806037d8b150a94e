"""Cutout (DeVries and Taylor, 2017)."""

import dataclasses

import jax
import jax.numpy as jnp

from camix.augment.augmentation import Augmentation
from camix.errors import InputError


@dataclasses.dataclass(frozen=True)
class Cutout(Augmentation):
    """Covers a random square of `size` pixels in every image (https://arxiv.org/abs/1708.04552).

    The square lies wholly inside the image, as in airbench (Jordan, 2024). A `size` of 0 is half of
    the shorter side. `fill` is the square's colour. In a run it is by default the training set's
    mean, which is 0 to the network; outside one, it is the image's own mean.
    """

    size: int = 0
    fill: tuple[float, ...] = ()

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """`image [H, W, C]` with one square covered."""
        if image.ndim != 3 or not 0 <= self.size <= min(image.shape[:2]):
            raise InputError(
                f"Cutout of augment.options.size={self.size} needs images [H, W, C] that hold such "
                f"a square, and these inputs are {list(image.shape)}."
            )
        size = self.size or min(image.shape[:2]) // 2
        sides = image.shape[:2]
        corner = jax.random.randint(key, (2,), 0, jnp.array(sides) - size + 1)
        rows, columns = (jnp.arange(side) - at for side, at in zip(sides, corner, strict=True))
        square = ((rows >= 0) & (rows < size))[:, None] & (columns >= 0) & (columns < size)
        fill = jnp.array(self.fill) if self.fill else image.mean((0, 1))
        return jnp.where(square[..., None], fill, image)

    def for_data(self, mean: tuple[float, ...]) -> "Cutout":
        """With the data's `mean` as its colour, unless it has one."""
        return dataclasses.replace(self, fill=self.fill or mean)
