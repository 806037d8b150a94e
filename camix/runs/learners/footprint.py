"""Whether a run's step fits in a device's memory, and in how many parts it would."""

import dataclasses
from typing import Any

import jax
import numpy as np

from camix.errors import InputError
from camix.runtime import memory
from camix.trainer import Trainer
from camix.training import states

_ROOMY = 32  # With so many times `least_bytes` to spare, a step is not compiled to be measured.


def check_fits(trainer: Trainer) -> None:
    """Refuses a step that is too large, and names a `train.accumulate` with which it is not."""
    devices, recipe = trainer.devices, trainer.recipe
    if jax.default_backend() == "cpu":
        room = memory.available_bytes() // len(devices.local)
    elif not (room := (devices.local[0].memory_stats() or {}).get("bytes_limit", 0)):
        return
    if (needed := _bytes_against(trainer, room)) <= room:
        return
    remedy = "Use a smaller model.width, model.depth or ensemble.size."
    if parts := parts_that_fit(trainer, room):
        remedy = f"Add --config.train.accumulate={parts}, to take each batch in {parts} parts."
        if "batch_stats" in recipe.summary(trainer.dataset.info).shapes and not recipe.norm_group:
            remedy += " BatchNorm then takes its statistics over one part at a time."
    memory.check_fits("Training this model, on each device,", needed, remedy, room)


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
