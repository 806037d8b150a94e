"""What a model is like, found by tracing it. Nothing is compiled or allocated."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from camix.errors import InputError
from camix.models.ensemble import Ensemble


class ModelSummary(NamedTuple):
    """Sizes are in bytes. `activations` are the products' outputs for one example a member."""

    convolves: bool
    weights: int
    activations: int
    shapes: dict[str, Any]  # Of the variables that a run carries.


def initial_variables(model: Ensemble, key: jax.Array, shape: tuple[int, ...]) -> dict[str, Any]:
    """Random parameters for inputs `[M, B, *shape]`, and every collection that is state.

    `sow` appends to a tuple at every call, so what it writes is output, and is left out.
    """
    variables = model.init(key, jnp.zeros((model.members(train=False), 1, *shape)))
    return {
        name: tree
        for name, tree in variables.items()
        if any(type(leaf) is not tuple for leaf in flatten_dict(tree).values())
    }


@functools.lru_cache(maxsize=32)
def summarize_model(model: Ensemble, shape: tuple[int, ...]) -> ModelSummary:
    """The summary of `model` on inputs `[M, B, *shape]`."""
    members = model.members(train=False)

    def initialize() -> Any:
        return initial_variables(model, jax.random.key(0), shape)

    jaxpr, variables = jax.make_jaxpr(initialize, return_shape=True)()
    kinds = ("conv_general_dilated", "dot_general")
    products = [each for each in _equations(jaxpr) if each.primitive.name in kinds]
    outputs = _bytes([each.outvars[0].aval for each in products])
    return ModelSummary(
        convolves=any(each.primitive.name == kinds[0] for each in products),
        weights=_bytes(jax.tree.leaves(variables["params"])),
        activations=outputs * model.members(train=True) // members,
        shapes=variables,
    )


def head_parameters(model: Ensemble, shape: tuple[int, ...]) -> frozenset[tuple[str, ...]]:
    """The paths of the parameters whose shapes depend on the number of classes."""
    ours, other = (
        flatten_dict(summarize_model(each, shape).shapes["params"])
        for each in (model, model.clone(num_classes=model.num_classes + 1))
    )
    return frozenset(path for path in ours if ours[path].shape != other[path].shape)


@functools.lru_cache(maxsize=32)
def draws_noise(model: Ensemble, shape: tuple[int, ...]) -> bool:
    """Whether `model` needs random numbers to predict, which shows when it is given no key."""
    x = jax.ShapeDtypeStruct((model.members(train=False), 1, *shape), jnp.float32)
    try:
        jax.eval_shape(model.apply, summarize_model(model, shape).shapes, x)
    except flax.errors.InvalidRngError:
        return True
    return False


@functools.lru_cache(maxsize=32)
def count_marks(model: Ensemble, shape: tuple[int, ...]) -> int:
    """How many places the backbone marks, at which a blend can act."""
    numbers = [0]

    def note(rows: jax.Array, network: int, number: int) -> jax.Array:
        numbers.append(number)
        return rows

    x = jnp.zeros((model.members(train=False), 1, *shape))
    jax.eval_shape(lambda: model.init(jax.random.key(0), x, at_mark=note))
    if not max(numbers):
        raise InputError(
            "This backbone marks no place at which to blend. Pass its rows through layers.mark "
            "after each stage, or set mixing.blend=mixup."
        )
    return max(numbers)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def _bytes(arrays: list[Any]) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
