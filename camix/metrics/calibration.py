"""Top-label calibration: how often predictions of a given confidence are right."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camix.metrics.sums import Sum


def top_label(probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The confidence and the predicted class (the first, in a tie) of `probs [..., K]`."""
    confidence = probs.max(-1)
    # Two plain reductions: argmax's reduction over pairs is not vectorised on the CPU.
    classes = jnp.arange(probs.shape[-1], dtype=jnp.float32)
    predicted = jnp.where(probs == confidence[..., None], classes, len(classes)).min(-1)
    return confidence, predicted.astype(jnp.int32)


def confidence_bin(confidence: jax.Array, num_bins: int) -> jax.Array:
    """The index m of the bin (m / num_bins, (m + 1) / num_bins] that holds each confidence."""
    edges = (np.arange(1, num_bins) / num_bins).astype(np.float32)
    return jnp.searchsorted(edges, confidence, side="left", method="compare_all")


class Tally(NamedTuple):
    """For each group of examples (a bin, a class): how many, how many right, how confident."""

    size: jax.Array
    right: jax.Array
    confidence: Sum

    @classmethod
    def empty(cls, num_groups: int) -> "Tally":
        size, right = jnp.zeros((2, num_groups), jnp.int32)
        return cls(size, right, Sum.zeros(num_groups))

    def add(
        self, groups: jax.Array, confidence: jax.Array, right: jax.Array, mask: jax.Array
    ) -> "Tally":
        """Counts one block of examples, leaving out those where `mask` is false."""
        groups = jnp.where(mask, groups, len(self.size))
        return Tally(
            self.size.at[groups].add(1, mode="drop"),
            self.right.at[groups].add(right.astype(jnp.int32), mode="drop"),
            self.confidence.plus_by_group(confidence, groups),
        )

    @property
    def excess(self) -> jax.Array:
        """Each group's summed confidence minus its number of right answers."""
        return (self.confidence.rounded - self.right) + self.confidence.remainder

    def mean(self, totals: jax.Array) -> jax.Array:
        """Totals per example of each group; 0 for an empty group."""
        return totals / jnp.maximum(self.size, 1)


def expected_calibration_error(bins: Tally) -> jax.Array:
    """ECE = Σₘ (nₘ / N) · |accuracyₘ − confidenceₘ| (Naeini et al., 2015)."""
    return jnp.abs(bins.excess).sum() / bins.size.sum()
