"""Two looks into a run's step, which leave the run as it is: its batch, and its time."""

import collections
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from camix.errors import InputError
from camix.runs.network import NeuralNetwork
from camix.runs.run import RunJob
from camix.runtime.devices import unreplicate, whole_batch
from camix.trainer import Trainer
from camix.training import feed

_COLUMNS, _MOST_ROWS, _STEPS_PROFILED = 8, 12, 16


def trainer_of(job: RunJob) -> Trainer:
    """The trainer that `job` would use."""
    if not isinstance(job.learner, NeuralNetwork):
        raise InputError("This model is no neural network, so it has no steps to look into.")
    return Trainer(job.learner.recipe, job.dataset, job.config.seed)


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
    """Traces `work` into `directory`. Gives the `most` costly operations' shares of the time."""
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
