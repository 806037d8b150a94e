"""The airbench network, and each of its parts in other configs."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import interrupted, saved_logits, tiny_config
from test_step import CONVNET, assert_close, digits, loss_of, one_step, trainer_for, view_of

import camix
from camix.augment import random_crop
from camix.data.dataset import blank_dataset
from camix.experiments import airbench
from camix.models.backbones.initializers import whitening_filters
from camix.models.pooling import max_pool
from camix.runs import assemble, identity, schema
from camix.runs.folder import RunFolder
from camix.runtime.backend import ACCELERATOR
from camix.runtime.devices import Devices
from camix.trainer import Views

pytestmark = pytest.mark.slow

IDS = np.arange(64)[None]
ON_DIGITS = {"data.name": "digits", "model.width": 4, "model.depth": 2, "train.batch_size": 64}


def test_the_published_size():
    config = camix.load_config("cifar10_fast", {"ensemble.method": "single"})
    recipe = assemble.model_recipe(schema.flatten(config))
    info = dataclasses.replace(digits("digits").info, shape=(32, 32, 3))
    count = sum(x.size for x in jax.tree.leaves(recipe.summary(info).shapes["params"]))
    assert round(count / 1e6, 2) == 1.97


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


def test_a_reflected_crop_is_a_window_of_numpys():
    image = np.arange(30, dtype=np.uint8).reshape(5, 6, 1)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], "reflect")
    crops = jax.vmap(lambda key: random_crop(key, image, 2, "reflect"))(
        jax.random.split(jax.random.key(0), 300)
    )
    windows = {padded[i : i + 5, j : j + 6].tobytes() for i, j in np.ndindex(5, 5)}
    assert {np.asarray(crop).tobytes() for crop in crops} == windows


def test_each_example_is_flipped_in_every_other_epoch_wherever_it_comes():
    trainer = trainer_for(
        ensemble__method="single", augment__flip=True, augment__alternate_flips=True
    )
    image = np.arange(4, dtype=np.uint8).reshape(2, 2, 1)

    def flipped(ids, epoch):
        images, step = np.broadcast_to(image, (ids.size, 2, 2, 1)), epoch * trainer.steps_per_epoch
        return view_of(trainer, images, Views.clean, ids=ids, step=step).inputs[0, :, 0, 0, 0] == 1

    first = flipped(jnp.array(IDS), 0)
    assert 20 < first.sum() < 44
    np.testing.assert_array_equal(flipped(jnp.array(IDS[:, ::-1]), 1), ~first[::-1])
    np.testing.assert_array_equal(flipped(jnp.array(IDS), 2), first)


def test_the_step_flips_by_its_epoch():
    trainer = trainer_for(augment__flip=True, augment__alternate_flips=True)
    state, last = trainer.initial_state(), trainer.steps_per_epoch - 1
    start, end, second, third = (
        loss_of(trainer, state._replace(step=np.int32(step)), IDS)
        for step in (0, last, last + 1, 2 * last + 2)
    )
    assert start == end == third != second


def test_lookahead_matches_numpy():
    settings = {**CONVNET, "train__epochs": 1, "train__batch_size": 64}
    plain, trainer = trainer_for(**settings), trainer_for(**settings, train__lookahead=5)
    total, state = trainer.recipe.steps(len(trainer.dataset.train)), trainer.initial_state()
    state = one_step(trainer, state._replace(step=np.int32(total - 2)), IDS)
    assert_close(state.average, trainer.initial_state().variables, 0)  # Not due yet.
    own, mean = (x["params"]["network_0"]["Linear_0"] for x in (state.variables, state.average))
    assert (own["s"] != mean["s"]).any()
    for step in (total - 5, total):
        before, kept = state._replace(step=np.int32(step - 1)), 0.95**5 * (step / total) ** 3
        ahead = one_step(plain, before._replace(average=None), IDS).variables
        expected = jax.tree.map(lambda a, b, k=kept: k * a + (1 - k) * b, state.average, ahead)
        after = one_step(trainer, before, IDS)
        assert_close(after.variables, expected, 1e-6)
        assert_close(after.average, expected, 1e-6)


@dataclasses.dataclass(frozen=True)
class Pruned(camix.models.Single):
    def end_epoch(self, variables, is_last):
        variables["params"]["network_0"]["Linear_0"]["kernel"][0] = 0
        return variables


def test_the_average_follows_what_a_kind_sets(tmp_path):
    camix.train(tiny_config(train__lookahead=5, train__epochs=1), tmp_path, kind=Pruned())
    average = RunFolder(tmp_path).checkpoints._read(1).average
    kernel = average["params"]["network_0"]["Linear_0"]["kernel"]
    assert not kernel[0].any() and kernel[1:].all()


def test_the_recipes_updates_equal_pytorchs():
    """airbench94 sums its losses, and gives its rate and decay for each 1,024 examples."""
    torch = pytest.importorskip("torch")
    published = {"train.batch_size": 1024, "train.learning_rate": 1.5}
    settings = schema.flatten(camix.load_config("cifar10_fast", published))
    rule = assemble.learner(settings).recipe.update_rule(
        {"batch_stats": {"norm": {"var": 1}}}, 10_240
    )
    params = {"conv": {"kernel": np.float32(0.5)}, "norm": {"bias": np.float32(0.5)}}
    moments = rule.init(params)

    @jax.jit
    def update(grads, moments, params):
        return rule.update(lambda _: (grads, None), params, moments, None)[:2]

    tensors = [torch.tensor(0.5, requires_grad=True) for _ in range(2)]
    groups = [
        {"params": [tensor], "lr": 1.5 * scale, "weight_decay": 0.00133 / scale}
        for tensor, scale in zip(tensors, (1, 64), strict=True)
    ]
    sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        sgd, lambda step: np.interp(step, [0, 23, 100], [0.2, 1, 0.07])
    )
    for gradient in np.random.default_rng(0).normal(size=100).astype("f") / 1000:
        updates, moments = update(jax.tree.map(lambda _, g=gradient: g, params), moments, params)
        params = jax.tree.map(np.add, params, updates)
        for tensor in tensors:
            tensor.grad = torch.tensor(gradient)
        sgd.step()
        schedule.step()
    assert jax.tree.leaves(params) == pytest.approx([x.item() for x in tensors], rel=1e-4)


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


@pytest.mark.parametrize(
    ("kind", "policy"),
    [("single", "feedback"), ("batch", "camixup"), ("dropout", "mixup"), ("deep", "forgetting")],
)
def test_the_fast_recipe_learns_with_every_kind(kind, policy, tmp_path):
    methods = {"ensemble.method": kind, "ensemble.size": 2, "mixing.method": policy}
    upright = {"augment.flip": False, "augment.crop": 0, "train.epochs": 3, "model.width": 16}
    config = camix.load_config("cifar10_fast", ON_DIGITS | upright | methods)
    assert camix.train(config, tmp_path)["test"]["accuracy"] > 0.8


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
    assert identity.run_key(tiny_config(**idle)) == identity.run_key(tiny_config())
    acting = {"augment__crop": 1, "augment__flip": True, "train__schedule": "linear"}
    keys = {identity.run_key(tiny_config(**acting, **{k: v})) for k, v in idle.items()}
    assert len(keys | {identity.run_key(tiny_config(**acting))}) == 5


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


@pytest.mark.parametrize(("recipe", "millions"), [(94, 1.97), (95, 4.6), (96, 9.92)])
def test_each_airbench_network_equals_its_pytorch_twin(recipe, millions, monkeypatch):
    """At a sixteenth of its width, by the accelerators' path. The sizes are counted by hand."""
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from agreement import compare

    settings = airbench.RECIPES[f"airbench{recipe}"] | {"ensemble.method": "single"}
    full = assemble.model_recipe(schema.flatten(camix.load_config("cifar10_fast", settings)))
    assert round(full.summary(blank_dataset("cifar10").info).weights / 4e6, 2) == millions
    images = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), np.uint8)
    small = {"data.name": (images, np.arange(100) % 2), "model.width": 4, "train.batch_size": 8}
    logits, gradients, *_ = compare("cifar10_fast", settings | small, ACCELERATOR)
    assert logits < 1e-5 and gradients < 1e-4


def test_cutout_covers_one_whole_square_with_the_datas_mean():
    trainer = trainer_for(
        ensemble__method="single", augment__method="cutout", augment__options__size=3
    )
    views = view_of(trainer, np.full((400, 5, 6, 1), 255, np.uint8)).inputs[0, ..., 0]
    expected = np.full((12, 5, 6), 255, "f")
    for image, (top, left) in zip(expected, np.ndindex(3, 4), strict=True):
        image[top : top + 3, left : left + 3] = trainer.dataset.info.mean[0]
    assert {view.tobytes() for view in views} == {image.tobytes() for image in expected}
    with pytest.raises(camix.InputError, match="hold such a square"):
        view_of(trainer, np.zeros((2, 2, 6, 1), np.uint8))
