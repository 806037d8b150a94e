"""Running sums with about twice float32's precision, for devices that have no float64."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

BLOCK = 4096  # 4,096 multiples of 1/4,096, none above 1, fit float32's 24 bits exactly.


class Sum(NamedTuple):
    """A total as a rounded part and what rounding has left out."""

    rounded: jax.Array
    remainder: jax.Array

    @classmethod
    def zeros(cls, size: int) -> "Sum":
        return cls(jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.float32))

    @property
    def value(self) -> jax.Array:
        return self.rounded + self.remainder

    def plus(self, other: "Sum") -> "Sum":
        """Knuth's two-sum, which recovers the rounding error of an addition."""
        total = self.rounded + other.rounded
        added = total - self.rounded
        error = (self.rounded - (total - added)) + (other.rounded - added)
        return Sum(total, self.remainder + other.remainder + error)

    def plus_by_group(self, values: jax.Array, groups: jax.Array) -> "Sum":
        """Adds up to `BLOCK` values in [0, 1] to their groups' totals; drops other groups."""
        coarse = jnp.round(values * BLOCK) / BLOCK
        size = len(self.rounded)
        parts = (jax.ops.segment_sum(part, groups, size) for part in (coarse, values - coarse))
        # Without the barrier, XLA scatters straight into the running total and rounds each time.
        return self.plus(jax.lax.optimization_barrier(Sum(*parts)))
