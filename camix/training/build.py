"""From a config to a model, a policy and a recipe. Whatever cannot work is refused here."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from camix import augment, models, plugins
from camix.data.dataset import DataInfo, Dataset
from camix.errors import InputError
from camix.training.devices import AXIS, Devices
from camix.training.optimizer import Optimizer
from camix.training.step import Recipe, TrainState
from camix.training.tuning import Tuning, tuning_for
from camix.training.views import Views

BACKBONES: dict[str, Callable[..., jax.Array]] = {
    "mlp": models.mlp,
    "convnet": models.convnet,
    "wide_resnet": models.wide_resnet,
    "resnet50": models.resnet50,
}
POLICIES: dict[str, Callable[..., augment.Policy]] = {
    "none": augment.no_mixing,
    "mixup": augment.mixup,
    "camixup": augment.camixup,
    "forgetting": augment.forgetting,
    "feedback": augment.feedback,
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A checked run, ready to compile."""

    config: ConfigDict
    dataset: Dataset
    recipe: Recipe
    policy: augment.Policy
    devices: Devices
    tuning: Tuning

    @property
    def steps_per_epoch(self) -> int:
        return len(self.dataset.train) // self.config.train.batch_size

    def initial_state(self) -> TrainState:
        """The state before the first step, on the host."""
        recipe, info = self.recipe, self.dataset.info
        state = _initialize(recipe.model, recipe.optimizer, info.shape, np.int32(self.config.seed))
        sizes = recipe.views.members, len(info.class_names), len(self.dataset.train)
        return jax.device_get(
            state._replace(policy=jax.tree.map(jnp.asarray, self.policy.init(*sizes)))
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _initialize(
    model: models.Ensemble, optimizer: Optimizer, shape: tuple[int, ...], seed: Any
) -> TrainState:
    weights_key, steps_key = jax.random.split(jax.random.key(seed))
    variables = model.init(weights_key, jnp.zeros((model.members(train=False), 1, *shape)))
    return TrainState(
        step=jnp.int32(0),
        key=jax.random.key_data(steps_key),
        params=variables["params"],
        batch_stats=variables.get("batch_stats", {}),
        optimizer=optimizer.build().init(variables["params"]),
        policy=None,
        loss_sum=jnp.float32(0),
    )


def plan_run(config: ConfigDict, dataset: Dataset, tuning: Tuning | None = None) -> Plan:
    """Chooses the devices and assembles the recipe. Compiles nothing."""
    info, train = dataset.info, config.train
    tuning = tuning or tuning_for(config.model.name)
    model, policy = build_model(config, info, tuning), build_policy(config)
    views = Views(
        **config.augment,
        blend=config.mixing.blend,
        members=model.members(train=True),
        batch_size=train.batch_size,
        first_member_clean=model.method == "batch" and model.size > 1,
        one_at_a_time=tuning.augmix_one_at_a_time,
    )
    steps = train.epochs * (len(dataset.train) // train.batch_size)
    optimizer = Optimizer(steps, **_accepted_by(Optimizer, train.to_dict()))
    recipe = Recipe(
        model,
        info.mean,
        info.std,
        views,
        optimizer,
        train.label_smoothing,
        policy.draw,
        policy.observe,
    )
    devices = Devices.for_batch(train.batch_size, tuning.most_cpu_devices)
    return Plan(config, dataset, recipe, policy, devices, tuning)


def build_model(config: ConfigDict, info: DataInfo, tuning: Tuning) -> models.Ensemble:
    backbone = plugins.find("model.name", config.model.name, BACKBONES)
    sizes = {key: config.model[key] for key in ("depth", "width") if config.model[key]}
    return models.Ensemble(
        _with_sizes(backbone, **_accepted_by(backbone, sizes)),
        num_classes=len(info.class_names),
        **config.ensemble,
        dtype=jnp.dtype(config.train.dtype),
        axis_name=AXIS,
        convolve=tuning.convolve,
    )


@functools.cache  # The same object each time, so that equal configs give equal models.
def _with_sizes(backbone: Callable[..., jax.Array], **sizes: int) -> Callable[..., jax.Array]:
    return functools.partial(backbone, **sizes)


def build_policy(config: ConfigDict) -> augment.Policy:
    """Calls the policy's function with the `mixing` keys that it names; a user's, with options."""
    name, mixing = config.mixing.method, config.mixing.to_dict()
    make = plugins.find("mixing.method", name, POLICIES)
    options = mixing.pop("options")
    arguments = _accepted_by(make, mixing) | ({} if name in POLICIES else options)
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise InputError(f"mixing.options do not fit {name}: {error}.") from error
    policy = make(**arguments)
    if not isinstance(policy, augment.Policy):
        raise InputError(f"{name} must return a camix.augment.Policy; it returned {policy!r}.")
    return policy


def _accepted_by(function: Callable[..., Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in inspect.signature(function).parameters if key in settings}


def check_network(config: ConfigDict, dataset: Dataset) -> None:
    """Refuses unknown names, and settings that this data rules out."""
    plugins.find("model.name", config.model.name, BACKBONES)
    build_policy(config)
    info, examples = dataset.info, len(dataset.train)
    if config.train.batch_size > examples:
        raise InputError(
            f"train.batch_size={config.train.batch_size} is larger than the {examples} training "
            f"examples. Lower it to {examples} or less."
        )
    need_images = {
        "model.name=mlp": config.model.name in BACKBONES.keys() - {"mlp"},
        "augment.crop=0": config.augment.crop,
        "augment.flip=false": config.augment.flip,
        "augment.augmix=false": config.augment.augmix,
        "mixing.blend=mixup": config.mixing.blend == "cutmix",
    }
    remedies = [f"--config.{remedy}" for remedy, needed in need_images.items() if needed]
    if len(info.shape) == 1 and remedies:
        raise InputError(f"This data is rows of features, not images. Add {' '.join(remedies)}.")
    if config.augment.augmix and info.dtype != "uint8":
        raise InputError("AugMix needs images stored as whole numbers from 0 to 255, not floats.")
