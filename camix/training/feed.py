"""Runs the steps of one epoch, on data that stays on the devices or streams to them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from camix.data import batches
from camix.data.dataset import Dataset
from camix.data.source import EncodedImages
from camix.errors import TrainingError
from camix.runtime import process
from camix.runtime.backend import BackendChoices
from camix.runtime.devices import Devices, Options, own_share, unreplicate

_IN_FLIGHT = 2  # Dispatches ahead of the devices: enough to hide the host's work.


class Minibatch(NamedTuple):
    """One step's data. All members share one stream, or each has its own."""

    inputs: Any  # [streams, b, ...]: this device's slice.
    labels: Any  # [streams, B]: the global batch's.
    ids: Any  # [streams, B]


class ResidentData(NamedTuple):
    """The whole training set, on each device, and an epoch's `order [steps, streams, B]`."""

    inputs: Any
    labels: Any
    order: Any

    def batch(self, step: jax.Array) -> Minibatch:
        """The data of the run's `step`."""
        ids = self.order[step % len(self.order)]
        return Minibatch(self.inputs[own_share(ids)], self.labels[ids], ids)


Scalars = dict[str, Any]
Update = Callable[[Any, Minibatch], tuple[Any, Scalars]]  # From a state to the next. Hashable.
Dispatch = tuple[Callable[..., Any], Any]  # A compiled function of the state and this data.


class Feed:
    """Holds a run's training data, and feeds it to the compiled step."""

    def __init__(self, dataset: Dataset, devices: Devices, choices: BackendChoices, seed: int):
        self.dataset, self.devices, self.choices, self.seed = dataset, devices, choices, seed

    def dispatches(self, step: Update, order: np.ndarray, epoch: int) -> Iterator[Dispatch]:
        """What takes a `step` for each entry of `order [steps, streams, B]`.

        Resident data needs one transfer, of that order, and it is made by this call.
        """
        if jax.config.values["jax_debug_nans"]:
            compile_steps.cache_clear()  # A notebook may have compiled them without that.
        program, count = self._program(step, len(order))
        if self._streams:
            return ((program, batch) for batch in self.stream(order, epoch))
        inputs, labels = self._resident
        data = ResidentData(inputs, labels, self.devices.replicate(order))
        return itertools.repeat((program, data), len(order) // count)

    def abstract_dispatch(self, step: Update, order: np.ndarray) -> tuple[Any, Any]:
        """The first of `dispatches`, with shapes in place of its data."""
        train, (program, _) = self.dataset.train, self._program(step, len(order))
        data: Any = ResidentData(train.inputs, train.labels, order)
        if self._streams:
            streams, size = order[0].shape
            shape = streams, size // len(self.devices), *self.dataset.framing.shape
            data = Minibatch(np.broadcast_to(np.uint8(0), shape), train.labels[order[0]], order[0])
        return program, self.devices.shapes(data)

    def stream(self, order: np.ndarray, epoch: int) -> Iterator[Minibatch]:
        """Each step's examples, on the devices."""
        devices, train = self.devices, self.dataset.train
        own = devices.host_share(order, axis=2)
        if isinstance(train.inputs, EncodedImages):
            framing = self.dataset.framing
            decoded = batches.training_batches(train.inputs, own, framing, self.seed, epoch)
        else:
            decoded = map(train.inputs.__getitem__, own)
        for ids, inputs in zip(order, decoded, strict=True):
            labels_and_ids = devices.replicate((train.labels[ids], ids))
            yield Minibatch(devices.shard(inputs, axis=1), *labels_and_ids)

    def _program(self, step: Update, steps: int) -> tuple[Callable[..., Any], int]:
        """The one program of an epoch of so many `steps`, and how many of them a call takes."""
        # A NaN is traced to its line by running its step again, so each is then a dispatch.
        is_single = self._streams or jax.config.values["jax_debug_nans"]
        wanted = 1 if is_single else self.choices.steps_per_dispatch
        divisors = (count for count in range(1, steps + 1) if steps % count == 0)
        count = min(divisors, key=lambda count: max(count / wanted, wanted / count))
        return compile_steps(step, self.devices, self.choices.compiler_options, count), count

    @property
    def _streams(self) -> bool:
        return isinstance(self.dataset.train.inputs, EncodedImages)

    @functools.cached_property
    def _resident(self) -> Any:
        return self.devices.replicate((self.dataset.train.inputs, self.dataset.train.labels))


def run(
    state: Any, dispatches: Iterator[Dispatch], advance: Callable[[int], object]
) -> tuple[Any, list[Scalars]]:
    """The state after `dispatches`, and their scalars, all still on the devices.

    It calls `advance(steps)` as they finish.
    """
    found: list[Scalars] = []

    def wait_for(dispatched: list[Scalars]) -> None:
        for scalars in dispatched:
            advance(scalars["loss"].block_until_ready().shape[1])
            process.release_if_grown()

    for call, data in dispatches:
        state, scalars = call(state, data)
        found.append(scalars)
        process.release_if_grown()
        wait_for(found[-_IN_FLIGHT - 1 : -_IN_FLIGHT])
    wait_for(found[-_IN_FLIGHT:])
    return state, found


def fetch(found: list[Scalars], epoch: int, loss: str) -> dict[str, np.ndarray]:
    """Each scalar's values `[steps]` on the host. A `loss` that is not finite stops the run."""
    scalars = jax.tree.map(lambda *parts: np.concatenate(parts), *unreplicate(found))
    finite = np.isfinite(scalars["loss"])
    if finite.all():
        return scalars
    step = (finite & np.isfinite(scalars["gradient_norm"])).argmin()
    what = "The gradient of the loss" if finite[step] else "The loss"
    advice = "" if (epoch, step) == (1, 0) else "Try a lower train.learning_rate. "
    raise TrainingError(
        f"{what} {loss} became non-finite in epoch {epoch}, at step {step + 1} of {len(finite)}. "
        f"{advice}To see which line makes a NaN, repeat the command with JAX_DEBUG_NANS=1."
    )


@functools.lru_cache(maxsize=32)
def compile_steps(step: Update, devices: Devices, options: Options, count: int = 1) -> Any:
    """`count` steps as one program, of the state and a `Minibatch` or else `ResidentData`.

    The count is static, or a GPU would wait for the host at each step.
    """

    def steps(state: Any, data: Minibatch | ResidentData) -> tuple[Any, Scalars]:
        def next_step(state: Any, _: None) -> tuple[Any, Scalars]:
            return step(state, data if isinstance(data, Minibatch) else data.batch(state.step))

        if count > 1:
            return jax.lax.scan(next_step, state, length=count)
        state, scalars = next_step(state, None)
        return state, {name: value[None] for name, value in scalars.items()}

    return devices.map(steps, donate_first=True, options=options)
