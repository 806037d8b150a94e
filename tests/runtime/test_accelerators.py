"""What can be checked of the accelerators' path by lowering it. test_h100.py compiles it."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import step_and_scalars, write_model

import camix
from camix.data.dataset import DataInfo, Dataset, blank_dataset
from camix.data.encoder import Encoder
from camix.data.source import Split
from camix.models import layers
from camix.models.backbones import resnet
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, schema
from camix.runtime.backend import ACCELERATOR, PLAIN
from camix.training import states

CLASSES = {"cifar100": 100, "imagenet": 1000}


def trainer_on(config, inputs, choices):
    classes, shape = CLASSES.get(config.data.name, 10), inputs.shape[1:]
    names = tuple(map(str, range(classes)))
    info = DataInfo(names, shape, "uint8", (128.0,) * shape[-1], (64.0,) * shape[-1], "")
    dataset = Dataset(Split(inputs, np.arange(len(inputs), dtype=np.int32) % classes), {}, info)
    return camix.Trainer(assemble.learner(schema.flatten(config)).recipe, dataset, 0, choices)


def traced_steps(name, overrides):
    """A trainer on four devices with an accelerator's choices; and its train and predict steps."""
    config = camix.load_config(name, {"train.dtype": "bfloat16"} | overrides)
    recipe, dataset = assemble.learner(schema.flatten(config)).recipe, blank_dataset(**config.data)
    trainer = camix.Trainer(recipe, dataset, 0, ACCELERATOR)
    state = trainer.devices.shapes(states.abstract_state(recipe, dataset))
    step, data = trainer.feed.abstract_dispatch(trainer.step(1), trainer.order(1))
    inputs = np.zeros((2, 8, *dataset.info.shape), np.uint8), np.zeros(2, np.int32)
    forward = trainer.predictor.program().trace(state.variables, *trainer.devices.shapes(inputs))
    return trainer, step.trace(state, data), forward, len(jax.tree.leaves(state))


def faults(traced, platform, trainer=None, donated=0):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    arguments = re.search(r"@main\((.*?)\) ->", text, re.DOTALL)[1]
    found = {
        "float64": re.search(r"[<x]f64>", text),
        "undonated": len(re.findall(r"buffer_donor|aliasing_output", arguments)) < donated,
    }
    if trainer:
        info, members = trainer.dataset.info, trainer.model.members(train=True)
        heads = re.findall(rf"stablehlo.dot_general .*[<x]{len(info.class_names)}x\D.*", text)
        found["no head"] = not heads
        found["coarse head"] = any("bf16" in x or "[HIGHEST, HIGHEST]" not in x for x in heads)
        found["coarse factor"] = members > 1 and re.search(rf"<{members}x\d+xbf16>", text)
    return [name for name, is_there in found.items() if is_there]


EVERYTHING = {"augment.augmix": True, "mixing.method": "forgetting", "mixing.blend": "cutmix"}
EVERYTHING |= {"augment.test_time": "flip_and_shift", "model.norm_group": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((x, {"mixing.method": "camixup"}) for x in ("cifar100", "cifar10_fast", "imagenet")),
        ("cifar10_fast", EVERYTHING | {"ensemble.method": "dropout"}),
        *(("fashion_mnist", {"ensemble.method": x}) for x in ("rank1", "sngp", "tabm", "lora")),
    ],
)
def test_a_step_lowers_for_tpus_with_its_state_donated_and_its_precision_kept(name, overrides):
    trainer, step, forward, arrays = traced_steps(name, overrides)
    assert faults(step, "tpu", trainer, arrays) == faults(forward, "tpu", trainer) == []


def test_a_pretrained_model_lowers_for_gpus_and_tpus(tmp_path):
    model = Pretrained.find(str(write_model(tmp_path)))
    images = np.zeros((2, 12, 12, 3), np.uint8)
    features = jax.jit(Encoder(model).network()).trace(model.variables(12), images)
    assert faults(features, "cuda") == faults(features, "tpu") == []


@dataclasses.dataclass(frozen=True)
class Careless(camix.models.BatchEnsemble):
    def head(self, features, layers, classes):
        return layers.dense(features.astype(jnp.bfloat16), classes).astype(jnp.float32)


@pytest.mark.slow
def test_that_check_finds_each_fault(monkeypatch):
    repeat = layers._per_row
    monkeypatch.setattr(layers, "_per_row", lambda each, x: repeat(each.astype("bfloat16"), x))
    careless = {"ensemble.method": Careless(), "model.width": 12}
    trainer, step, forward, _ = traced_steps("fashion_mnist", careless)
    assert faults(step, "tpu", trainer) == ["coarse head", "coarse factor"]
    assert faults(forward, "tpu", donated=1) == ["undonated"]
    with jax.enable_x64():
        assert faults(jax.jit(lambda x: x + 1).trace(np.ones(2)), "tpu") == ["float64"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [("cifar10", {"model.depth": 10, "model.width": 2}), ("imagenet", {"model.width": 8})],
)
def test_a_real_step_of_the_papers_recipes_lowers_the_loss(name, size, monkeypatch):
    """The Wide ResNet and ResNet-50, with about one block a stage, since each compiles slowly."""
    monkeypatch.setitem(resnet.BLOCKS, 50, (2, 1, 1, 1))
    few = size | {"ensemble.size": 2, "train.batch_size": 3, "train.dtype": "float32"}
    still = {"augment.crop": 0, "augment.flip": False, "train.learning_rate": 1e-4}
    images = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    images = images.repeat(8, 1).repeat(8, 2) if name == "imagenet" else images
    trainer = trainer_on(
        camix.load_config(name, few | still), images, PLAIN._replace(most_cpu_devices=1)
    )
    first, before = step_and_scalars(trainer, trainer.initial_state(), [[0, 1, 2]])
    _, after = step_and_scalars(trainer, first, [[0, 1, 2]])
    assert 0 < after["loss"] < before["loss"]
