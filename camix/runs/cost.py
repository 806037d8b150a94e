"""What a run costs before it is trained: its FLOPs, and whether its step fits in memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.models import Ensemble
from camix.runtime import resources
from camix.runtime.backend import PLAIN, BackendChoices
from camix.runtime.devices import AXIS
from camix.trained import views_for
from camix.trainer import Trainer, TrainStep
from camix.training import states
from camix.training.feed import Minibatch
from camix.training.recipe import Recipe

_ROOMY = 32  # With so many times `least_bytes` to spare, a step is not compiled to be measured.


def count_flops(
    recipe: Recipe, dataset: Dataset, choices: BackendChoices = PLAIN
) -> dict[str, float]:
    """XLA's count for all "training" steps, and for one "member" to predict one input.

    By default it is of plain convolutions on one device. It leaves out validation and a posterior's
    fit. XLA counts the body of a loop once.
    """
    whole = recipe.norm_group and recipe.batch_size  # Groups, like parts, can be a loop.
    steps, epochs = recipe.steps(len(dataset.train)), recipe.epochs or 1  # Or it has no step.
    recipe = dataclasses.replace(recipe, accumulate=1, norm_group=whole, epochs=epochs)
    trainer, info = Trainer(recipe, dataset, choices=choices), dataset.info
    step, ids = trainer.step(epochs), trainer.order(1)[0]
    state = states.abstract_state(recipe, dataset)
    batch = Minibatch(jax.ShapeDtypeStruct((*ids.shape, *info.shape), info.dtype), ids, ids)
    on_one_device = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), (state, batch)
    )
    model, size = trainer.model, recipe.batch_size
    x = jax.ShapeDtypeStruct((model.members(train=False), size, *info.shape), np.float32)
    views = len(views_for(np.zeros((1, 2, 2, 1)), recipe.test_time)[1])  # type: ignore[arg-type]
    return {
        "training": _flops(_step, step, *on_one_device) * steps,
        "member": views * _flops(_forward, model, state.variables, x) / (len(x) * size),
    }


def _step(step: TrainStep, *arguments: Any) -> Any:
    return jax.vmap(step, axis_name=AXIS)(*arguments)


def _forward(model: Ensemble, variables: Any, x: jax.Array) -> jax.Array:
    return model.outputs(variables, x, jax.random.key(0)).logits


def _flops(function: Callable[..., Any], *arguments: Any) -> float:
    """JAX keeps the trace by the first argument, so rows that share a step are traced once."""
    lowered = jax.jit(function, static_argnums=0).lower(*arguments)
    # An accelerator's plug-in can count only what it has compiled.
    counts: Any = lowered.cost_analysis() or lowered.compile().cost_analysis()
    return float(counts["flops"])


def check_fits(trainer: Trainer) -> None:
    """Refuses a step that is too large, and names a `train.accumulate` with which it is not."""
    devices, recipe = trainer.devices, trainer.recipe
    if jax.default_backend() == "cpu":
        room = resources.available_bytes() // len(devices.local)
    elif not (room := (devices.local[0].memory_stats() or {}).get("bytes_limit", 0)):
        return
    if (needed := _bytes_against(trainer, room)) <= room:
        return
    remedy = "Use a smaller model.width, model.depth or ensemble.size."
    if parts := parts_that_fit(trainer, room):
        remedy = f"Add --config.train.accumulate={parts}, to take each batch in {parts} parts."
        if "batch_stats" in recipe.summary(trainer.dataset.info).shapes and not recipe.norm_group:
            remedy += " BatchNorm then takes its statistics over one part at a time."
    resources.check_fits("Training this model, on each device,", needed, remedy, room)


def parts_that_fit(trainer: Trainer, room: int) -> int | None:
    """The fewest parts, beyond the trainer's own, in which a step takes `room` bytes at most."""
    recipe, choices = trainer.recipe, trainer.feed.choices
    for parts in range(recipe.accumulate + 1, recipe.batch_size + 1):
        try:
            in_parts = dataclasses.replace(recipe, accumulate=parts)
            other = Trainer(in_parts, trainer.dataset, trainer.seed, choices)
        except InputError:  # The batch cannot be divided so.
            continue
        if len(other.devices) == len(trainer.devices) and _bytes_against(other, room) <= room:
            return parts
    return None


def step_bytes(trainer: Trainer) -> int:
    """What the first epoch's step takes of each device, with its data, by XLA's own analysis.

    Nothing is allocated, and training goes on to use the program that is compiled here.
    """
    state = trainer.devices.shapes(states.abstract_state(trainer.recipe, trainer.dataset))
    program, data = trainer.feed.abstract_dispatch(trainer.step(1), trainer.order(1))
    return bytes_of(program.lower(state, data).compile())


def bytes_of(compiled: Any) -> int:
    """The memory of a compiled program: its arguments, its results and its scratch."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def least_bytes(trainer: Trainer) -> int:
    """The state, the gradients, any resident data, and each product's output for one part."""
    recipe, inputs = trainer.recipe, trainer.dataset.train.inputs
    sizes = recipe.summary(trainer.dataset.info)
    arrays: list[Any] = jax.tree.leaves(states.abstract_state(recipe, trainer.dataset))
    arrays += [inputs] if isinstance(inputs, np.ndarray) else []
    rows = recipe.rows() // (len(trainer.devices) * recipe.accumulate)
    return sum(x.size * x.dtype.itemsize for x in arrays) + sizes.weights + sizes.activations * rows


def _bytes_against(trainer: Trainer, room: int) -> int:
    """`step_bytes`, unless `least_bytes` already tells whether the step fits in `room`."""
    least = least_bytes(trainer)
    is_settled = least > room or _ROOMY * least < room or jax.config.values["jax_debug_nans"]
    return least if is_settled else step_bytes(trainer)
