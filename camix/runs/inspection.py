"""Inspects a run's step without training it: its FLOPs, its memory, its time and its batch."""

import collections
import dataclasses
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.models import Ensemble
from camix.runtime import process
from camix.runtime.backend import PLAIN, BackendChoices
from camix.runtime.devices import AXIS, unreplicate, whole_batch
from camix.trained import views_for
from camix.trainer import Trainer, TrainStep
from camix.training import feed, states
from camix.training.feed import Minibatch
from camix.training.recipe import Recipe

_ROOMY = 32  # With so many times `least_bytes` to spare, a step is not compiled to be measured.
_COLUMNS, _MOST_ROWS, _STEPS_PROFILED = 8, 12, 16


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
        room = process.available_bytes() // len(devices.local)
    elif not (room := (devices.local[0].memory_stats() or {}).get("bytes_limit", 0)):
        return
    if (needed := _bytes_against(trainer, room)) <= room:
        return
    remedy = "Use a smaller model.width, model.depth or ensemble.size."
    if parts := parts_that_fit(trainer, room):
        remedy = f"Add --config.train.accumulate={parts}, to take each batch in {parts} parts."
        if "batch_stats" in recipe.summary(trainer.dataset.info).shapes and not recipe.norm_group:
            remedy += " BatchNorm then takes its statistics over one part at a time."
    process.check_fits("Training this model, on each device,", needed, remedy, room)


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


def picture_of_batch(trainer: Trainer) -> bytes:
    """A PNG of the first few examples as each member sees each view, with their targets."""
    from matplotlib.figure import Figure  # Slow to import.

    info, step = trainer.dataset.info, trainer.step(epoch=1)
    if len(info.shape) != 3:
        raise InputError("This data is rows of features, so there are no images to draw.")
    batch = next(trainer.feed.stream(trainer.order(1)[:1], epoch=1))
    gather = trainer.devices.map(lambda *given: jax.tree.map(whole_batch, step.views(*given)[1]))
    views = unreplicate(gather(trainer.devices.replicate(trainer.initial_state()), batch))
    rows = [*np.ndindex(len(views), len(views[0].inputs))][:_MOST_ROWS]
    columns = min(_COLUMNS, trainer.recipe.rows())
    low, high = (0, 255) if info.dtype == "uint8" else np.percentile(views[0].inputs, [0, 100])
    figure = Figure((1.5 * columns, 1.75 * len(rows)), layout="constrained")
    for (view, member), line in zip(
        rows, figure.subplots(len(rows), columns, squeeze=False), strict=True
    ):
        line[0].set_ylabel(f"view {view}, member {member}", fontsize=8)
        for axes, x, target in zip(
            line, views[view].inputs[member], views[view].targets[member], strict=False
        ):
            pixels = ((x - low) / (high - low or 1)).clip(0, 1)
            axes.imshow(pixels if x.shape[-1] == 3 else pixels[..., 0], "gray", vmin=0, vmax=1)
            named = (k for k in np.argsort(-target)[:2] if target[k] >= 0.005)
            title = "\n".join(f"{info.class_names[k][:16]}: {target[k]:.0%}" for k in named)
            axes.set_title(title.encode(errors="replace").decode(), fontsize=8, parse_math=False)
            axes.set(xticks=[], yticks=[])
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


def profile_steps(trainer: Trainer, directory: Path) -> dict[str, float]:
    """`profile` of a few steps from the initial state, once they are compiled."""
    state, order = trainer.devices.replicate(trainer.initial_state()), trainer.order(1)

    def take_steps() -> None:
        nonlocal state
        dispatches = trainer.feed.dispatches(trainer.step(1), order[:_STEPS_PROFILED], epoch=1)
        state, _ = feed.run(state, dispatches, lambda steps: None)

    take_steps()
    return profile(take_steps, directory)


def profile(work: Callable[[], Any], directory: Path, most: int = 15) -> dict[str, float]:
    """Traces `work` into `directory`. Gives the `most` costly operations' fractions of the time."""
    with jax.profiler.trace(directory, create_perfetto_trace=True):
        work()
    trace = jax.profiler.ProfileData.from_file(str(max(directory.rglob("*.xplane.pb"))))
    seconds: collections.Counter[str] = collections.Counter()
    for event in (e for plane in trace.planes for line in plane.lines for e in line.events):
        # A loop's time is that of the operations in it, which are listed too.
        if "hlo_op" in dict(event.stats) and not event.name.startswith(("while", "end:")):
            seconds[re.sub(r"[._]\d+$", "", event.name)] += event.duration_ns
    if not seconds:
        raise InputError("The trace holds no operation. On a GPU, the profiler needs CUPTI.")
    return {name: time / seconds.total() for name, time in seconds.most_common(most)}
