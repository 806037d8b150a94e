"""What can be checked of the accelerators' path without one."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_step import step_and_scalars
from tiny_models import write_model

import camix
from camix import plugins, trained
from camix.data.dataset import DataInfo, Dataset
from camix.data.encoder import Encoder
from camix.data.image_files import ImageFiles
from camix.data.source import Split
from camix.losses import CrossEntropy
from camix.models import layers
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, schema
from camix.runs.learners import footprint
from camix.runtime.backend import PLAIN
from camix.training import states

pytestmark = pytest.mark.slow

SHAPES = {"digits": (8, 8, 1), "fashion_mnist": (28, 28, 1), "imagenet": (224, 224, 3)}
EXAMPLES = 4099
CLASSES = {"cifar100": 100, "imagenet": 1000}


def trainer_on(config, inputs, choices=None, shape=None):
    classes, shape = CLASSES.get(config.data.name, 10), shape or inputs.shape[1:]
    names = tuple(map(str, range(classes)))
    info = DataInfo(names, shape, "uint8", (128.0,) * shape[-1], (64.0,) * shape[-1], "")
    dataset = Dataset(Split(inputs, np.arange(len(inputs), dtype=np.int32) % classes), {}, info)
    return camix.Trainer(assemble.learner(schema.flatten(config)).recipe, dataset, 0, choices)


def at_full_size(name, overrides, devices=4, examples=EXAMPLES):
    """A trainer with the accelerators' choices, on data that takes no memory."""
    config = camix.load_config(name, overrides)
    shape = SHAPES.get(config.data.name, (32, 32, 3))
    inputs = np.broadcast_to(np.uint8(0), (examples, *shape))
    if config.data.stream:
        inputs = ImageFiles(None, ["none"] * examples)
    return trainer_on(config, inputs, PLAIN._replace(most_cpu_devices=devices), shape)


def traced_steps(trainer):
    """The train and predict steps, and the state's count of arrays."""
    recipe, devices = trainer.recipe, trainer.devices
    state = devices.shapes(states.abstract_state(recipe, trainer.dataset))
    step, data = trainer.feed.abstract_dispatch(trainer.step(1), trainer.order(1))
    forward = trained._forward(trainer.model, devices, recipe.test_time, ())
    share = np.zeros((recipe.batch_size // len(devices), *trainer.dataset.info.shape), np.uint8)
    inputs = devices.shapes((share, np.zeros(2, np.int32)))
    traced = step.trace(state, data), forward.trace(state.variables, *inputs)
    return *traced, len(jax.tree.leaves(state))


# A loop that compares its counter with a constant. For any other, a GPU waits for the host.
COUNTED = (
    r"cond {\s+(%\w+) = stablehlo.constant .*\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, \1,"
)


def faults(traced, platform, trainer=None, donated=0):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    arguments = re.search(r"@main\((.*?)\) ->", text, re.DOTALL)[1]
    found = {
        "callback": re.search(r"callback|is_host_transfer = true", text),
        "float64": re.search(r"[<x]f64>", text),
        "undonated": len(re.findall(r"buffer_donor|aliasing_output", arguments)) < donated,
        "traced bound": text.count("stablehlo.while") > len(re.findall(COUNTED, text)),
    }
    if trainer:
        info, members = trainer.dataset.info, trainer.model.members(train=True)
        heads = re.findall(rf"stablehlo.dot_general .*[<x]{len(info.class_names)}x\D.*", text)
        found["no head"] = not heads
        found["coarse head"] = any("bf16" in x or "[HIGHEST, HIGHEST]" not in x for x in heads)
        found["coarse factor"] = members > 1 and re.search(rf"<{members}x\d+xbf16>", text)
        found["huge array"] = largest_array(text) > 2 * max(largest_needed(trainer), 2**21)
    return [name for name, is_there in found.items() if is_there]


def largest_array(text):
    """In values, leaving out the training set."""
    shapes = {x for x in re.findall(r"tensor<((?:\d+x)+)", text) if f"{EXAMPLES}x" not in x}
    return max(math.prod(map(int, shape[:-1].split("x"))) for shape in shapes)


def largest_needed(trainer):
    """In values: a weight on all the devices, or one device's inputs or a product's output."""
    recipe, info, count = trainer.recipe, trainer.dataset.info, len(trainer.devices)
    sizes = recipe.summary(info)
    rows = recipe.rows() * max(map(recipe.kind.members, (True, False))) // count
    one = jnp.zeros((recipe.kind.members(train=False), 1, *info.shape))
    traced = jax.jit(trainer.model.init).trace(jax.random.key(0), one).jaxpr
    products = (
        x for x in traced.eqns if x.primitive.name in ("conv_general_dilated", "dot_general")
    )
    widest = max(x.outvars[0].aval.size // x.outvars[0].aval.shape[0] for x in products)
    held = [x.size for x in jax.tree.leaves(sizes.shapes)]
    return max(count * max(held), rows * widest, rows * math.prod(info.shape))


EVERYTHING = {"augment.augmix": True, "mixing.method": "forgetting", "mixing.blend": "cutmix"}
EVERYTHING |= {"augment.test_time": "flip_and_shift", "model.norm_group": 32}
HALF = {"train.dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((x, HALF | {"mixing.method": "camixup"}) for x in plugins.shipped("camix.configs")),
        ("cifar10_fast", EVERYTHING | HALF | {"ensemble.method": "dropout"}),
        ("cifar10_small", {"augment.augmix": True, "train.accumulate": 2}),
        ("cifar10_small", {"ensemble.method": "deep", "mixing.method": "feedback"}),
        *(("digits", {"train.loss": loss}) for loss in ("focal", "regmixup", "mit")),
        *(("digits", {"train.optimizer": x}) for x in ("sam", "muon", "ivon")),
        ("cifar10_small", {"augment.method": "trivial"}),
        ("digits", {"posterior.method": "swag", "posterior.options.rank": 2}),
        ("digits", {"posterior.method": "snapshots"}),
        *(("digits", HALF | {"ensemble.method": x}) for x in ("rank1", "sngp", "tabm", "lora")),
    ],
)
def test_every_config_lowers_cleanly_for_gpus_and_tpus(name, overrides):
    trainer = at_full_size(name, overrides)
    step, forward, arrays = traced_steps(trainer)
    for platform in ("cuda", "tpu"):
        assert faults(step, platform, trainer, arrays) == faults(forward, platform, trainer) == []
    steps = {trainer.step(epoch) for epoch in range(1, trainer.recipe.epochs + 1)}
    assert len(steps) == 1


def test_a_pretrained_model_lowers_for_gpus_and_tpus(tmp_path):
    model = Pretrained.find(str(write_model(tmp_path)))
    images = np.zeros((2, 12, 12, 3), np.uint8)
    features = jax.jit(Encoder(model).network()).trace(model.variables(12), images)
    assert faults(features, "cuda") == faults(features, "tpu") == []


@dataclasses.dataclass(frozen=True)
class Printing(CrossEntropy):
    def views(self, key, batch):
        jax.debug.print("{}", batch.clean().lam)
        return super().views(key, batch)


@dataclasses.dataclass(frozen=True)
class Careless(camix.models.BatchEnsemble):
    def head(self, features, layers, classes):
        return layers.dense(features.astype(jnp.bfloat16), classes).astype(jnp.float32)


def rejection_sampling(key, image):
    return image * jax.random.beta(key, 2.0, 2.0)


def table_in_a_switch(key, image):
    table = jnp.ones(2**20)
    return jax.lax.cond(jax.random.bernoulli(key), lambda: image * table[0], lambda: image)


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        ("traced bound", {"augment.method": rejection_sampling}),
        ("huge array", {"augment.method": table_in_a_switch}),
        ("coarse head", {"ensemble.method": Careless()}),
    ],
)
def test_that_check_finds_a_fault_in_a_method(fault, overrides):
    trainer = at_full_size("digits", overrides)
    assert faults(traced_steps(trainer)[0], "cuda", trainer) == [fault]


def test_that_check_finds_each_other_fault(monkeypatch):
    repeat = layers._per_row
    monkeypatch.setattr(layers, "_per_row", lambda each, x: repeat(each.astype("bfloat16"), x))
    trainer = at_full_size("digits", HALF | {"train.loss": Printing(), "model.width": 12})
    step, forward, _ = traced_steps(trainer)
    assert faults(step, "cpu", trainer) == ["callback", "coarse factor"]
    with pytest.raises(ValueError, match="lowering platform cuda"):  # It needs the real backend.
        faults(step, "cuda")
    assert faults(forward, "tpu", donated=1) == ["undonated"]
    with jax.enable_x64():
        assert faults(jax.jit(lambda x: x + 1).trace(np.ones(2)), "tpu") == ["float64"]


@pytest.mark.parametrize(
    ("name", "kind", "parts", "gigabytes"),
    [("imagenet", "batch", 32, 80), ("cifar10", "batch", 4, 16), ("cifar10", "deep", 8, 16)],
)
def test_the_published_recipes_fit_one_card_in_parts(name, kind, parts, gigabytes):
    """By the analysis of XLA's CPU compiler. JAX takes three quarters of a card's memory."""
    settings = {"ensemble.method": kind, "mixing.method": "camixup", "train.accumulate": parts}
    trainer = at_full_size(name, settings, devices=1, examples=47_500)
    assert footprint.least_bytes(trainer) < footprint.step_bytes(trainer) < 0.75e9 * gigabytes


@pytest.mark.parametrize("name", ["cifar10", "imagenet"], ids=["WRN-28-10", "ResNet-50"])
def test_a_real_step_of_the_papers_networks_lowers_the_loss(name):
    few = {"ensemble.size": 2, "train.batch_size": 3, "train.dtype": "float32"}
    still = {"augment.crop": 0, "augment.flip": False, "train.learning_rate": 1e-4}
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    images = images.repeat(8, 1).repeat(8, 2) if name == "imagenet" else images
    trainer = trainer_on(
        camix.load_config(name, few | still), images, PLAIN._replace(most_cpu_devices=1)
    )
    first, before = step_and_scalars(trainer, trainer.initial_state(), [[0, 1, 2]])
    _, after = step_and_scalars(trainer, first, [[0, 1, 2]])
    assert sum(x.size for x in jax.tree.leaves(first.params)) > 25e6
    assert 0 < after["loss"] < before["loss"]
