"""What a recipe costs in arithmetic, which unlike its time is the same on every machine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.runtime.backend import PLAIN
from camix.runtime.devices import AXIS
from camix.trained import views_for
from camix.trainer import Trainer
from camix.training import states
from camix.training.feed import Minibatch
from camix.training.recipe import Recipe


def count_flops(recipe: Recipe, dataset: Dataset) -> dict[str, float]:
    """XLA's count for all "training" steps, and for one "member" to predict one input.

    It is of plain convolutions on one device, and leaves out validation and a posterior's fit. XLA
    counts the body of a loop once.
    """
    recipe = dataclasses.replace(recipe, accumulate=1)
    trainer, info = Trainer(recipe, dataset, choices=PLAIN), dataset.info
    model, ids = trainer.model, trainer.order(1)[0]
    state = states.abstract_state(recipe, dataset)
    batch = Minibatch(jax.ShapeDtypeStruct((*ids.shape, *info.shape), info.dtype), ids, ids)
    on_one_device = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), (state, batch)
    )
    step = _flops(jax.vmap(trainer.step(recipe.epochs or 1), axis_name=AXIS), *on_one_device)

    members, size = model.members(train=False), recipe.batch_size
    x = jax.ShapeDtypeStruct((members, size, *info.shape), np.float32)
    forward = _flops(lambda own, x: model.outputs(own, x, jax.random.key(0))[0], state.variables, x)
    views = len(views_for(np.zeros((1, 2, 2, 1)), recipe.test_time)[1])  # type: ignore[arg-type]
    return {
        "training": step * recipe.steps(len(dataset.train)),
        "member": views * forward / (members * size),
    }


def _flops(function: Callable[..., Any], *arguments: Any) -> float:
    lowered = jax.jit(function).lower(*arguments)
    # An accelerator's plug-in can count only what it has compiled.
    counts: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    return float(counts["flops"])
