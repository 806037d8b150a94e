"""What a recipe costs in arithmetic, which unlike its time is the same on every machine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.models import Ensemble
from camix.runtime.backend import PLAIN, BackendChoices
from camix.runtime.devices import AXIS
from camix.trained import views_for
from camix.trainer import Step, Trainer
from camix.training import states
from camix.training.feed import Minibatch
from camix.training.recipe import Recipe


def count_flops(
    recipe: Recipe, dataset: Dataset, choices: BackendChoices = PLAIN
) -> dict[str, float]:
    """XLA's count for all "training" steps, and for one "member" to predict one input.

    By default it is of plain convolutions on one device. It leaves out validation and a posterior's
    fit. XLA counts the body of a loop once.
    """
    whole = recipe.norm_group and recipe.batch_size  # Groups, like parts, can be a loop.
    recipe = dataclasses.replace(recipe, accumulate=1, norm_group=whole)
    trainer, info = Trainer(recipe, dataset, choices=choices), dataset.info
    step, ids = trainer.step(recipe.epochs or 1), trainer.order(1)[0]
    state = states.abstract_state(recipe, dataset)
    batch = Minibatch(jax.ShapeDtypeStruct((*ids.shape, *info.shape), info.dtype), ids, ids)
    on_one_device = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), (state, batch)
    )
    model, size = trainer.model, recipe.batch_size
    x = jax.ShapeDtypeStruct((model.members(train=False), size, *info.shape), np.float32)
    views = len(views_for(np.zeros((1, 2, 2, 1)), recipe.test_time)[1])  # type: ignore[arg-type]
    return {
        "training": _flops(_step, step, *on_one_device) * recipe.steps(len(dataset.train)),
        "member": views * _flops(_forward, model, state.variables, x) / (len(x) * size),
    }


def _step(step: Step, *arguments: Any) -> Any:
    return jax.vmap(step, axis_name=AXIS)(*arguments)


def _forward(model: Ensemble, variables: Any, x: jax.Array) -> jax.Array:
    return model.outputs(variables, x, jax.random.key(0)).logits


def _flops(function: Callable[..., Any], *arguments: Any) -> float:
    """JAX keeps the trace by the first argument, so rows that share a step are traced once."""
    lowered = jax.jit(function, static_argnums=0).lower(*arguments)
    # An accelerator's plug-in can count only what it has compiled.
    counts: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    return float(counts["flops"])
