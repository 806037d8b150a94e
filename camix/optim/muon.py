"""Muon (Jordan et al., 2024), for a network's hidden kernels."""

import math
from typing import Any

import jax
import optax
from flax.traverse_util import flatten_dict, path_aware_map

from camix.errors import InputError

ADAMS_SIZE = 0.2  # The root mean square of a typical update of Adam's.


def muon(
    learning_rate: optax.ScalarOrSchedule,
    beta: float = 0.95,
    iterations: int = 5,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    norm_bias_rate_factor: float = 1.0,
    *,
    first_layer: bool = False,
    hidden_kernels: Any,
    mask: Any = None,
    norm_biases: Any = False,
) -> optax.GradientTransformation:
    """Muon (https://kellerjordan.github.io/posts/muon) for `hidden_kernels`; AdamW for the rest.

    A kernel `[..., F]` counts as a matrix of F columns. Its Nesterov momentum, which decays by
    `beta`, has its singular values brought near 1 by so many Newton-Schulz `iterations`. That is
    scaled by 0.2 √max(rows, columns), so that AdamW's rate and decay suit it (Liu et al., 2025,
    https://arxiv.org/abs/2502.16982). `hidden_kernels` maps the parameters to a mask in their
    shape. As its author advises, a network's first layer gets AdamW too, unless `first_layer` is
    set or Muon would be left with nothing. The other arguments are `adamw`'s.
    """
    if not (isinstance(beta, int | float) and 0 <= beta < 1 and iterations in range(1, 101)):
        raise InputError("Muon's beta must be at least 0 and below 1, and its iterations 1 to 100.")

    def as_matrix(kernel: jax.Array) -> Any:
        return optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), kernel.ndim - 1)

    def as_large_as_adams(update: jax.Array, _: Any) -> jax.Array:
        *rows, columns = update.shape
        return ADAMS_SIZE * math.sqrt(max(math.prod(rows), columns)) * update

    def labels(params: Any) -> Any:
        hidden = {path for path, x in flatten_dict(hidden_kernels(params)).items() if x}
        later = {path for path in hidden if first_layer or path[1] != "Linear_0"} or hidden
        return path_aware_map(lambda path, _: "muon" if path in later else "adam", params)

    orthogonal = optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=iterations,
            beta=beta,
            weight_dimension_numbers=lambda kernels: jax.tree.map(as_matrix, kernels),
        ),
        optax.stateless_with_tree_map(as_large_as_adams),
    )
    return optax.chain(
        optax.partition({"muon": orthogonal, "adam": optax.scale_by_adam(momentum)}, labels),
        optax.masked(optax.scale(norm_bias_rate_factor), norm_biases),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )
