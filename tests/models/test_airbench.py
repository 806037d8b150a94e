"""The airbench network, and each of its parts in other configs."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    CONVNET,
    assert_close,
    digits,
    interrupted,
    one_step,
    saved_logits,
    tiny_config,
    trainer_for,
)

import camix
from camix.data.dataset import blank_dataset
from camix.experiments import airbench
from camix.models.backbones.airbench import whitening_filters
from camix.models.ops import max_pool
from camix.runs import assemble, schema
from camix.runs.identity import Config
from camix.runtime.backend import ACCELERATOR
from camix.runtime.devices import Devices

IDS = np.arange(64)[None]
ON_DIGITS = {"data.name": "digits", "model.width": 4, "model.depth": 2, "train.batch_size": 64}


@pytest.mark.slow
def test_the_published_size():
    config = camix.load_config("cifar10_fast", {"ensemble.method": "single"})
    recipe = assemble.model_recipe(schema.flatten(config))
    info = dataclasses.replace(digits("digits").info, shape=(32, 32, 3))
    count = sum(x.size for x in jax.tree.leaves(recipe.summary(info).shapes["params"]))
    assert round(count / 1e6, 2) == 1.97


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 7, 4, 3), (1, 2, 3, 1)])
def test_max_pooling_equals_pytorchs_where_pixels_tie(shape):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).integers(-2, 1, shape).astype("f")
    y, backward = jax.vjp(max_pool, x)
    weights = np.arange(1, y.size + 1, dtype="f").reshape(y.shape)
    tensor = torch.tensor(x, requires_grad=True)
    theirs = torch.nn.functional.max_pool2d(tensor.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    theirs.backward(torch.tensor(weights))
    np.testing.assert_array_equal(y, theirs.detach())
    np.testing.assert_array_equal(backward(weights)[0], tensor.grad)


def test_whitened_patches_are_uncorrelated():
    images = np.random.default_rng(0).normal(size=(50, 6, 7, 3)).cumsum(2).astype("f")
    filters = whitening_filters(images)
    outputs = sum(images[:, i : i + 5, j : j + 6] @ filters[i, j] for i, j in np.ndindex(2, 2))
    rows = outputs.reshape(-1, 24)
    expected = np.kron([[1, -1], [-1, 1]], np.eye(12))
    np.testing.assert_allclose(rows.T @ rows / len(rows), expected, atol=2e-3)


@pytest.mark.slow
def test_any_backbone_can_start_whitened_and_with_identities():
    trainer = trainer_for(
        **CONVNET | {"model__width": 12}, model__whiten=True, model__identity_init=True
    )
    state, train, info = trainer.initial_state(), trainer.dataset.train, trainer.dataset.info
    layers = state.params["network_0"]
    expected = whitening_filters(np.float32((train.inputs - info.mean[0]) / info.std[0]))
    assert_close(np.abs(layers["whitening"]["filters"]), np.abs(expected), 1e-4)
    kernel = layers["Linear_0"]["kernel"]
    np.testing.assert_array_equal(kernel[1, 1, :, :8], np.eye(8))
    assert np.abs(kernel[..., :8]).sum() == 8 and kernel[..., 8:].all()

    for epoch, moving in [(3, {"bias"}), (4, set())]:
        after = one_step(trainer, state, IDS, epoch).params["network_0"]
        own = after["whitening"]
        assert {name for name in own if (own[name] != layers["whitening"][name]).any()} == moving
        assert (after["Linear_0"]["kernel"] != kernel).any()


@pytest.mark.slow
@pytest.mark.parametrize("test_time", ["flip", "flip_and_shift"])
def test_test_time_augmentation_averages_logits(test_time):
    plain, trainer = trainer_for(), digits("digits")
    variables = plain.devices.replicate(plain.initial_state().variables)

    def predictor(**overrides):
        settings = schema.flatten(tiny_config(**overrides))
        recipe = assemble.model_recipe(settings)
        return recipe.predictor(trainer.info, trainer.framing, 0, plain.devices)

    def both_ways(x):
        return sum(predictor().logits(variables, each) for each in (x, x[:, :, ::-1])) / 2

    images = trainer.train.inputs[:5]
    padded, expected = (
        np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"),
        both_ways(images),
    )
    if test_time == "flip_and_shift":
        expected = (
            expected / 2 + both_ways(padded[:, :8, :8]) / 4 + both_ways(padded[:, 2:, 2:]) / 4
        )
    assert_close(predictor(augment__test_time=test_time).logits(variables, images), expected)


@pytest.mark.slow
def test_groups_are_batches_of_their_own():
    whole, halves = (trainer_for(n, **CONVNET, model__norm_group=g) for n, g in [(1, 0), (2, 32)])
    state = whole.initial_state()
    first, second = (one_step(whole, state, ids) for ids in np.split(IDS, 2, axis=1))
    expected = jax.tree.map(lambda a, b: (a + b) / 2, first.variables, second.variables)
    assert_close(one_step(halves, state, IDS).variables, expected)


def test_each_device_gets_whole_groups(monkeypatch):
    assert [len(Devices.for_batch(96, group=g)) for g in (0, 32, 48, 96)] == [4, 3, 2, 1]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(camix.InputError, match=r"4 devices in groups of .*32.* such as 128"):
        Devices.for_batch(96, group=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "policy"),
    [("single", "feedback"), ("batch", "camixup"), ("dropout", "mixup"), ("deep", "forgetting")],
)
def test_the_fast_recipe_learns_with_every_kind(kind, policy, tmp_path):
    methods = {"ensemble.method": kind, "ensemble.size": 2, "mixing.method": policy}
    upright = {"augment.flip": False, "augment.crop": 0, "train.epochs": 3, "model.width": 16}
    config = camix.load_config("cifar10_fast", ON_DIGITS | upright | methods)
    assert camix.train(config, tmp_path)["test"]["accuracy"] > 0.8


@pytest.mark.slow
def test_the_fast_recipe_resumes_exactly_and_loads(tmp_path, monkeypatch, save_every_epoch):
    more = {"ensemble.method": "single", "train.epochs": 5, "augment.test_time": "flip"}
    config = camix.load_config("cifar10_fast", ON_DIGITS | more | {"data.train_limit": 200})
    camix.train(config, tmp_path / "whole")
    interrupted(config, tmp_path / "parts", monkeypatch)
    camix.train(config, tmp_path / "parts")
    logits = saved_logits(tmp_path / "whole")
    np.testing.assert_array_equal(saved_logits(tmp_path / "parts"), logits)
    loaded = camix.load(tmp_path / "whole").logits(digits("digits").held_out["test"].inputs)
    assert_close(loaded, logits)


def test_a_part_counts_in_a_runs_key_only_where_it_acts():
    idle = {"augment__crop_fill": "reflect", "augment__alternate_flips": True}
    idle |= {"train__first_rate_factor": 0.5, "train__last_rate_factor": 0.5}
    assert Config(tiny_config(**idle)).key == Config(tiny_config()).key
    acting = {"augment__crop": 1, "augment__flip": True, "train__schedule": "linear"}
    keys = {Config(tiny_config(**acting, **{k: v})).key for k, v in idle.items()}
    assert len(keys | {Config(tiny_config(**acting)).key}) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.norm_group=5", "model.norm_group=5 must divide train.batch_size"),
        ("data.name=five_clusters model.whiten=true", "--config.model.whiten=false"),
        ("data.name=five_clusters augment.test_time=flip", "--config.augment.test_time=none"),
        ("data.name=five_clusters model.name=airbench model.identity_init=true", "model.name=mlp"),
    ],
)
def test_parts_that_do_not_fit_are_refused(cli, tmp_path, flags, message):
    flags = [f"--config.{flag}" for flag in flags.split()]
    assert message in cli("train", *flags, f"--workdir={tmp_path}/run", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "millions"), [(94, 1.97), (95, 4.6), (96, 9.92)])
def test_each_airbench_network_equals_its_pytorch_twin(recipe, millions):
    """At a sixteenth of its width, by the accelerators' path. The sizes are counted by hand."""
    pytest.importorskip("torch")
    from agreement import compare

    settings = airbench.RECIPES[f"airbench{recipe}"] | {"ensemble.method": "single"}
    full = assemble.model_recipe(schema.flatten(camix.load_config("cifar10_fast", settings)))
    assert round(full.summary(blank_dataset("cifar10").info).weights / 4e6, 2) == millions
    images = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), np.uint8)
    small = {"data.name": (images, np.arange(100) % 2), "model.width": 4, "train.batch_size": 8}
    logits, gradients, *_ = compare("cifar10_fast", settings | small, ACCELERATOR)
    assert logits < 1e-5 and gradients < 1e-4
