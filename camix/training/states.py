"""All that changes in a run, how it begins, and the checks that keep it sound."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camix.data import images
from camix.data.dataset import Dataset
from camix.errors import InputError, TrainingError
from camix.models import Backbone, Ensemble
from camix.models.ensemble import Variables, initial_variables
from camix.models.layers import FROZEN
from camix.optim.update_rules import averaged_part
from camix.runtime.devices import mean_over_devices
from camix.trained import fitted_to
from camix.training.recipe import Recipe


class TrainState(NamedTuple):
    """All that changes in a run, and so all that a checkpoint holds."""

    step: Any
    key: Any  # The seed's key as raw integers. Each step folds its number into it.
    params: Any
    collections: Any  # The model's other Flax collections by name, such as "batch_stats".
    optimizer: Any
    policy: Any
    average: Any = None  # Lookahead's.
    posterior: Any = None

    @property
    def variables(self) -> Variables:
        """The model's collections with its parameters, as Flax's `apply` takes them."""
        return {"params": self.params, **self.collections}

    def with_variables(self, variables: Variables) -> "TrainState":
        """The inverse of `variables`."""
        others = {name: value for name, value in variables.items() if name != "params"}
        return self._replace(params=variables["params"], collections=others)


def initial_state(
    recipe: Recipe, dataset: Dataset, seed: int, weights: Variables | None
) -> TrainState:
    """The state at step 0, on the host, with another run's `weights` or else the backbone's."""
    model = recipe.model(dataset.info)
    key, variables = jax.device_get(_random_weights(model, dataset.info.shape, np.int32(seed)))
    variables = with_frozen(variables, recipe.backbone)
    if weights:
        found = with_frozen(weights, recipe.backbone)
        found = fitted_to(variables, found, "train.init_from's weights")
        return jax.device_get(_state_at(recipe, dataset, key, found))

    def examples(count: int) -> jax.Array:
        ids = np.random.RandomState(seed).permutation(len(dataset.train))[:count]
        inputs = images.to_array(dataset.train.take(ids).inputs, dataset.framing)
        return recipe.kind.as_rows(model.preprocess(jnp.asarray(inputs, jnp.float32)))

    for network in variables["params"]:
        own = {name: tree[network] for name, tree in variables.items() if network in tree}
        started = recipe.backbone.initialize(jax.tree.map(np.array, own), examples)
        for name, tree in fitted_to(own, started, "The backbone's initial weights").items():
            variables[name][network] = tree
    return jax.device_get(_state_at(recipe, dataset, key, variables))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _random_weights(
    model: Ensemble, shape: tuple[int, ...], seed: Any
) -> tuple[jax.Array, Variables]:
    weights_key, steps_key = jax.random.split(jax.random.key(seed))
    return jax.random.key_data(steps_key), initial_variables(model, weights_key, shape)


def abstract_state(recipe: Recipe, dataset: Dataset) -> TrainState:
    """The shapes and types of a run's state. Nothing is compiled or allocated."""
    begin = functools.partial(_state_at, recipe, dataset)
    return jax.eval_shape(begin, np.zeros(2, np.uint32), recipe.summary(dataset.info).shapes)


def _state_at(recipe: Recipe, dataset: Dataset, key: Any, variables: Variables) -> TrainState:
    sizes = recipe.kind.members(train=True), len(dataset.info.class_names), len(dataset.train)
    policy = jax.tree.map(jnp.asarray, recipe.policy.init(*sizes))
    heads, own = recipe.heads(dataset.info), without_frozen(variables)
    optimizer, *others = _method_states(recipe.for_step(), sizes[2], heads, own)
    state = TrainState(np.int32(0), key, None, None, optimizer, policy, *others)
    return state.with_variables(variables)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _method_states(
    recipe: Recipe, examples: int, heads: Any, variables: Variables
) -> tuple[Any, ...]:
    """The optimiser's, Lookahead's and the posterior's states, for these first weights."""
    optimizer = recipe.update_rule(variables, examples, heads).init(variables["params"])
    average = averaged_part(variables) if recipe.lookahead else None
    return optimizer, average, recipe.posterior.init(variables)


def without_frozen(variables: Variables) -> Variables:
    """`variables` without the frozen pretrained weights."""
    return {name: tree for name, tree in variables.items() if name != FROZEN}


def with_frozen(variables: Variables, backbone: Backbone) -> Variables:
    """`variables` with the backbone's frozen weights, if it has any, in each network."""
    frozen = backbone.frozen_weights()
    return variables | ({FROZEN: dict.fromkeys(variables["params"], frozen)} if frozen else {})


def shaped_like(old: Any, new: Any) -> Any:
    """The policy's new state in its old types, which the step was compiled for."""
    before, after = (jax.tree.map(np.shape, tree) for tree in (old, new))
    if before != after:
        raise InputError(
            f"The policy's update must keep its state's shapes: {before} became {after}."
        )
    return jax.tree.map(lambda was, now: np.asarray(now, was.dtype), old, new)


def same_on_all_devices(collections: Variables, norm_group: int) -> Variables:
    """Averages over the devices each collection that can differ, since a checkpoint holds one."""

    def agree(x: jax.Array) -> jax.Array:
        return mean_over_devices(x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    same = [FROZEN] if norm_group else [FROZEN, "batch_stats"]
    return {k: tree if k in same else jax.tree.map(agree, tree) for k, tree in collections.items()}


def check_finite(arrays: Any, what: str, epoch: int) -> None:
    """Stops a run in which these `arrays` hold NaN or an infinity."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)):
        raise TrainingError(
            f"{what} became non-finite in epoch {epoch}. Try a lower train.learning_rate."
        )
