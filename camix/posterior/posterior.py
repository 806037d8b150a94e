"""What every posterior has, and the re-estimation of BatchNorm's statistics for its weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from camix.data import batches
from camix.errors import InputError
from camix.models import Ensemble, Kind
from camix.models.ensemble import Variables
from camix.optim import Schedule
from camix.runtime.devices import Devices, Options, mean_over_devices, own_key, unreplicate
from camix.trained import Trained


class Clock(NamedTuple):
    """Where a run stands: `step` of its `steps` are done. `step` is traced, and counts from 1."""

    step: Any
    steps: int
    steps_per_epoch: int


@dataclasses.dataclass(frozen=True)
class Posterior:
    """Watches training, or fits afterwards. Subclass this as a frozen dataclass of its settings.

    As it stands it keeps nothing, and the last step's weights predict.
    """

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """Raises `InputError` if it cannot work in such a run."""

    def rate_at(self, schedule: Schedule, step: Any, steps: int) -> Any:
        """The learning rate at `step`, from 0, of `steps`. By default it is the `schedule`'s."""
        return schedule(step, steps)

    def init(self, variables: Variables) -> Any:
        """A state of arrays, from the first weights. It is checkpointed with the run."""
        return None

    def observe(self, state: Any, variables: Variables, clock: Clock) -> Any:
        """The state, in the same shapes, after an update. It runs in the compiled step."""
        return state

    def members(self, state: Any, trained: Trained) -> Sequence[Variables]:
        """S sets of variables whose S·M members predict, or none for the last step's weights.

        A collection that a set leaves out, such as "batch_stats", is the last step's.
        """
        return ()


def check_other_weights(name: str, kind: Kind, epochs: int, fewest_epochs: int = 1) -> None:
    """For the posterior of this `name`, which watches training and predicts with other weights."""
    if kind.acts_between_epochs:
        raise InputError(
            f"posterior.method={name} predicts with other weights than the last, and "
            f"{type(kind).__name__} fits part of its model to those between epochs. Set "
            "posterior.method=none, or use another kind."
        )
    if epochs < fewest_epochs:
        raise InputError(
            f"posterior.method={name} learns from the run's own steps, so with these options "
            f"train.epochs must be at least {fewest_epochs}."
        )


@dataclasses.dataclass(frozen=True)
class Combined(Posterior):
    """In the config of `camix combine`'s run: so many `runs`, which `differ_in` these settings."""

    runs: int = 2
    differ_in: str = ""

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """Such a run is never trained."""
        raise InputError(
            "A run with posterior.method=combined is not trained. `camix combine RUN RUN... "
            "--workdir=DIR` makes it from finished runs."
        )


def refit_norm(trained: Trained, variables: Variables, examples: int = 2_000) -> Variables:
    """`variables`, completed from `trained`'s, with "batch_stats" re-estimated in its shapes.

    Each statistic is its mean over batches of about so many training `examples`, which are neither
    augmented nor mixed. Those of a frozen pretrained network stay.
    """
    variables = trained.variables | variables
    if not (old := variables.get("batch_stats")):
        return variables
    predictor, inputs = trained.predictor, trained.training_set().inputs
    devices = predictor.devices
    size = -(-predictor.batch_size // len(devices)) * len(devices)
    steps = max(min(examples, len(inputs)) // size, 1)
    ids = np.resize(np.random.RandomState(0).permutation(len(inputs)), (steps, size))
    one_pass = _one_pass(predictor.model.clone(norm_group=0), devices, predictor.options)
    weights = devices.replicate(variables)

    def after(batch: Any, start: float, step: int) -> Any:
        numbers = devices.replicate((np.float32(start), np.int32(step)))
        return unreplicate(one_pass(weights, batch, *numbers))

    # A pass turns a running statistic s into (1 − rate) s + rate · the batch's. Each layer has a
    # rate of its own, which shows in the difference between a pass from s = 1 and one from s = 0.
    moved = []
    own_ids = devices.host_share(ids, axis=1)
    for step, own in enumerate(batches.evaluation_batches(inputs, own_ids, predictor.framing)):
        batch = devices.shard(own, axis=0)
        moved.append(after(batch, 0, step))

    def fitted(was: np.ndarray, from_one: np.ndarray, *from_zero: np.ndarray) -> np.ndarray:
        rate = 1 - np.median(from_one - from_zero[-1])
        return np.mean(from_zero, 0) / rate if rate > 1e-5 else was

    return variables | {"batch_stats": jax.tree.map(fitted, old, after(batch, 1, step), *moved)}


@functools.lru_cache(maxsize=8)
def _one_pass(model: Ensemble, devices: Devices, options: Options) -> Callable[..., Any]:
    def statistics(variables: Variables, inputs: jax.Array, start: Any, step: Any) -> Any:
        started = jax.tree.map(lambda x: jnp.full_like(x, start), variables["batch_stats"])
        key = own_key(jax.random.key(step))
        found = model.on_inputs(variables | {"batch_stats": started}, inputs, key, train=True)
        return mean_over_devices(found.collections["batch_stats"])

    return devices.map(statistics, options=options)
