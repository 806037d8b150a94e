"""A model after training: its weights, pure functions of them, and its logits for many inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from camix.data import batches
from camix.data.images import Framing
from camix.data.source import EncodedImages, Split
from camix.errors import InputError, TrainingError
from camix.models import Ensemble, Layers
from camix.models.ensemble import VARIANCE, Variables, draws_noise
from camix.runtime.devices import Devices, Options, own_key, unreplicate, whole_batch

Inputs = np.ndarray | EncodedImages
# For each value of `augment.test_time`: the weight of each diagonal shift, by its pixels down and
# to the right. Each shifted image splits its weight with its mirror.
_SHIFTS = {"flip": {0: 1.0}, "flip_and_shift": {0: 0.5, -1: 0.25, 1: 0.25}}


class Resident(NamedTuple):
    """So many `examples`, as the arguments of each dispatch, on the devices."""

    examples: int
    dispatches: Iterable[tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Predicts in batches of one size, so it compiles once, and counts every example once.

    `batch_size` and `seed` are training's. The seed gives MC-Dropout's masks. With a
    `test_time` augmentation, each member's logits are a mean over views of the image.
    """

    model: Ensemble
    framing: Framing
    devices: Devices
    batch_size: int
    seed: int
    test_time: str
    options: Options

    @property
    def size(self) -> int:
        """A batch's examples: twice a train step's rows, which fit as no activations are kept."""
        rows, devices = 2 * self.batch_size * self.model.members(train=True), len(self.devices)
        return math.ceil(rows / self.model.members(train=False) / devices) * devices

    def resident(self, inputs: Inputs) -> Inputs | Resident:
        """`inputs` on the devices if they are in memory, to be predicted often, in one dispatch.

        Its loop may round otherwise than single batches do, so it is not for a finished model.
        """
        if not isinstance(inputs, np.ndarray):
            return inputs
        return Resident(len(inputs), [self._dispatch(np.stack([*self._batches(inputs)]), first=0)])

    def program(self, with_features: bool = False) -> Any:
        """The compiled function of the variables and of one of `Resident.dispatches`."""
        return _forward(self.model, self.devices, self.test_time, self.options, with_features)

    def logits(self, variables: Variables, inputs: Inputs | Resident) -> np.ndarray:
        """Logits `[M, N, K]` on every host, for `inputs [N, ...]` and replicated `variables`."""
        return self.member_outputs(variables, inputs, with_features=False)[0]

    def outputs(self, variables: Variables, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The logits; and the backbone's features `[N, F]`, the members' side by side."""
        logits, features = self.member_outputs(variables, inputs)
        return logits, np.concatenate(features, axis=1)

    def member_outputs(
        self, variables: Variables, inputs: Inputs | Resident, with_features: bool = True
    ) -> list[np.ndarray]:
        """The logits; and the features `[M, N, F]`, or `[1, N, F]` where the members share them."""
        if not isinstance(inputs, Resident):
            each = (self._dispatch(x[None], step) for step, x in enumerate(self._batches(inputs)))
            inputs = Resident(len(inputs), each)
        forward, parts = self.program(with_features), list[Any]()
        for arguments in inputs.dispatches:
            parts.append(forward(variables, *arguments))
            if len(parts) > 1:  # Fetch the previous one while the devices work on this.
                parts[-2] = unreplicate(parts[-2])
        parts[-1] = unreplicate(parts[-1])
        return [np.concatenate(x, axis=1)[:, : inputs.examples] for x in zip(*parts, strict=True)]

    def _batches(self, inputs: Inputs) -> Iterator[np.ndarray]:
        """This host's slice of each batch. The last batch is padded with the last input."""
        ids = np.arange(math.ceil(len(inputs) / self.size) * self.size).reshape(-1, self.size)
        own = self.devices.host_share(np.minimum(ids, len(inputs) - 1), axis=1)
        return batches.evaluation_batches(inputs, own, self.framing)

    def _dispatch(self, stacked: np.ndarray, first: int) -> tuple[jax.Array, jax.Array]:
        """On the devices: the `stacked` batches, and the seed with the `first` one's number."""
        numbers = np.array([self.seed, first], np.int32)
        return self.devices.shard(stacked, axis=1), self.devices.replicate(numbers)


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """A finished model, to fit anything to. `Trainer.finish` gives one, and so does `camix.load`.

    Attributes:
        predictor: how it is run on many inputs.
        variables: the Flax variables after the last step, as NumPy arrays.
        training_set: a function that gives the `Split` that it was trained on.
        samples: the S sets of variables that a posterior gave, if any, which predict instead.
        optimizer: the optimiser's last state. A run that was loaded has none.
        others: the further models of a combined run, whose members follow this one's.
    """

    predictor: Predictor
    variables: Variables
    training_set: Callable[[], Split]
    samples: Sequence[Variables] = ()
    optimizer: Any = None
    others: Sequence["Trained"] = ()

    @property
    def model(self) -> Ensemble:
        """The Flax module, for one device and in float32."""
        model = self.predictor.model
        return model.clone(dtype=jnp.float32, axis_name=None, backend_layers=Layers())

    def forward(self, variables: Variables, inputs: Any) -> jax.Array:
        """Logits `[M, B, K]` for `inputs [B, ...]` in the data's own units, as a pure function.

        It can be differentiated and compiled. It has no test-time augmentation, and any noise is
        drawn from one fixed key.
        """
        return self.model.on_inputs(variables, inputs, jax.random.key(0)).logits

    def features(self, variables: Variables, inputs: Any) -> jax.Array:
        """What each member's head takes, `[M, B, F]`, as a pure function like `forward`."""
        return self.model.on_inputs(
            variables, inputs, jax.random.key(0), with_features=True
        ).features

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """Logits `[S·M, N, K]` for any number of `inputs [N, ...]`, as the run itself predicts."""
        # The weights go to the devices for each call, so that many models can be open.
        sets = ((trained.predictor, variables) for trained, variables in self.sets())
        return np.concatenate([x.logits(x.devices.replicate(own), inputs) for x, own in sets])

    def sets(self) -> list[tuple["Trained", Variables]]:
        """Each set of variables that predicts, with the model that it is for."""
        own = [(self, variables) for variables in self.samples or [self.variables]]
        return own + [each for other in self.others for each in other.sets()]

    def with_samples(self, samples: Sequence[Variables]) -> "Trained":
        """The model that predicts with these sets of variables, completed from the last step's."""
        what = "The posterior's members"

        def made_whole(own: Variables) -> Variables:
            wanted = self.variables | {name: own[name] for name in own.keys() & {VARIANCE}}
            return fitted_to(wanted, wanted | own, what)

        whole = [*map(made_whole, samples)]
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(whole)):
            raise TrainingError(f"{what} are not finite. Look for a negative variance in it.")
        return dataclasses.replace(self, samples=whole, others=())


def fitted_to(wanted: Variables, found: Variables, what: str) -> Variables:
    """`found` in the types of `wanted`, which the step is compiled for. Shapes must agree."""
    ours, theirs = (
        {path: jax.tree.map(np.shape, leaf) for path, leaf in flatten_dict(each).items()}
        for each in (wanted, found)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise InputError(
                f"{what} do not fit this model: {'/'.join(path)} is {theirs.get(path, 'absent')} "
                f"there and {ours.get(path, 'absent')} here. Use the same model, kind and classes."
            )
    return jax.tree.map(lambda was, now: np.asarray(now, was.dtype), wanted, found)


@functools.lru_cache(maxsize=32)
def _forward(
    model: Ensemble, devices: Devices, test_time: str, options: Options, with_features: bool
) -> Callable[..., list[jax.Array]]:
    """The predict step, compiled: for one dispatch's batches `[count, b, ...]` on each device."""

    def forward(variables: Variables, inputs: jax.Array, numbers: jax.Array) -> list[jax.Array]:
        seed, first = numbers
        if len(inputs) == 1:
            return one_batch(variables, inputs[0], seed, first)
        steps = first + jnp.arange(len(inputs))
        found = jax.lax.map(lambda x: one_batch(variables, x[0], seed, x[1]), (inputs, steps))
        return [jax.lax.collapse(x.swapaxes(0, 1), 1, 3) for x in found]

    def one_batch(variables: Variables, inputs: jax.Array, seed: Any, step: Any) -> list[jax.Array]:
        key = jax.random.key(~seed)  # ~seed: apart from training's keys.

        def of_batch(x: jax.Array, key: jax.Array | None) -> list[jax.Array]:
            """The logits `[M, B, K]`, and any features."""
            copies = jnp.broadcast_to(x, (model.members(train=False), *x.shape))
            found = model.outputs(variables, copies, key, with_features=with_features)
            return [found.logits, found.features] if with_features else [found.logits]

        def apply(x: jax.Array) -> list[jax.Array]:
            if not draws_noise(model, inputs.shape[1:]):
                return of_batch(x, None)
            if not getattr(model.kind, "fixed_noise", True):
                return of_batch(x, own_key(jax.random.fold_in(key, step)))
            # Each input meets the same noise, so its place and its neighbours change nothing.
            each = jax.vmap(lambda one: of_batch(one[None], key), out_axes=1)(x)
            return [found[:, :, 0] for found in each]

        x = model.preprocess(inputs)
        logits, *features = apply(x)
        if test_time != "none":
            views, weights = views_for(x, test_time)
            of_views = jax.lax.map(lambda view: apply(view)[0], views)
            logits = (jnp.array(weights)[:, None, None, None] * of_views).sum(0)
        return [*map(whole_batch, (logits, *features))]

    return devices.map(forward, options=options)


def views_for(images: jax.Array, test_time: str) -> tuple[jax.Array, list[float]]:
    """Each shift of `images [B, H, W, C]` and its mirror, `[V, B, H, W, C]`, and V weights."""
    if test_time == "none":
        return images[None], [1.0]
    shifts = _SHIFTS[test_time]
    padded = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    height, width = images.shape[1:3]
    moved = jnp.stack([padded[:, 1 - by :, 1 - by :][:, :height, :width] for by in shifts])
    return jnp.concatenate([moved, moved[..., ::-1, :]]), [x / 2 for x in shifts.values()] * 2
