"""Which parameters stand still, in a step that is compiled once for several epochs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, path_aware_map

from camix.training.recipe import in_network


class Freezing(NamedTuple):
    """For each epoch from the first, its frozen parameters. The last entry holds from then on."""

    by_epoch: tuple[tuple[str, ...], ...]

    def held(self, params: Any, before: Any, epoch: jax.Array) -> Any:
        """`params`, with the frozen ones as they were `before` an optimiser's trial step.

        So they have no gradient either. `epoch` counts from 0.
        """
        return self._where_frozen(before, params, epoch)

    def stop_updates(self, updates: Any, epoch: jax.Array) -> Any:
        """`updates`, with zeros for the frozen parameters, which momentum and decay would move."""
        return self._where_frozen(jax.tree.map(jnp.zeros_like, updates), updates, epoch)

    def _where_frozen(self, frozen: Any, others: Any, epoch: jax.Array) -> Any:
        fixed = flatten_dict(frozen)

        def of_leaf(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
            is_frozen = [in_network(path) in names for names in self.by_epoch]
            if len(set(is_frozen)) == 1:  # Then XLA leaves out the gradient's arithmetic.
                return fixed[path] if is_frozen[0] else x
            return jnp.where(jnp.array(is_frozen).at[epoch].get(mode="clip"), fixed[path], x)

        return path_aware_map(of_leaf, others)
