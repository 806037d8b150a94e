"""SAM, Muon and IVON, each against a calculation of its own."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import (
    CONVNET,
    LINEAR,
    assert_close,
    finished,
    inputs_of,
    layer_of,
    one_step,
    slow,
    trainer_for,
)

import camix
from camix import InputError
from camix.runs.identity import Config

IDS = np.arange(64)


def gradient(weights, x, targets):
    return x.T @ (scipy.special.softmax(x @ weights, -1) - targets) / len(x)


def test_sam_climbs_by_each_members_own_norm():
    options = {"train__optimizer_options__base": "sgd", "train__optimizer_options__rho": 0.5}
    deep = LINEAR | {"ensemble__method": "deep", "ensemble__size": 2}
    trainer = trainer_for(**deep, train__optimizer="sam", **options)
    state, ids = trainer.initial_state(), np.stack([IDS, IDS + 64])
    after = one_step(trainer, state, ids)
    for member, own in enumerate(ids):
        weights, data = layer_of(state.params, f"network_{member}"), inputs_of(trainer, own)
        first = gradient(weights, *data)
        second = gradient(weights + 0.5 * first / np.linalg.norm(first), *data)
        expected = weights - 0.02 * 1.9 * (second + 0.01 * weights)
        assert_close(layer_of(after.params, f"network_{member}"), expected, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_sam_can_climb_in_each_group_on_any_number_of_devices(devices):
    options = {"base": "sgd", "rho": 0.5, "per_group": True}
    sam = {f"train__optimizer_options__{k}": x for k, x in options.items()} | LINEAR
    trainer = trainer_for(devices, **sam, train__optimizer="sam", model__norm_group=16)
    state = trainer.initial_state()
    weights, seconds = layer_of(state.params), []
    for data in (inputs_of(trainer, ids) for ids in np.split(IDS, 4)):
        first = gradient(weights, *data)
        seconds.append(gradient(weights + 0.5 * first / np.linalg.norm(first), *data))
    expected = weights - 0.02 * 1.9 * (np.mean(seconds, 0) + 0.01 * weights)
    assert_close(layer_of(one_step(trainer, state, IDS[None]).params), expected, 2e-6)
    with pytest.raises(InputError, match=r"Set model\.norm_group"):
        one_step(trainer_for(**sam, train__optimizer="sam"), state, IDS[None])


@pytest.mark.slow
def test_only_sams_first_pass_updates_batch_norm():
    sam = CONVNET | {"train__optimizer": "sam", "train__optimizer_options__rho": 5.0}
    plain, sharp = (trainer_for(**each) for each in (CONVNET, sam))
    ours, theirs = (one_step(x, x.initial_state(), IDS[None]) for x in (sharp, plain))
    assert_close(ours.collections, theirs.collections, 1e-6)


@pytest.mark.parametrize("kind", ["batch", *slow("mimo")])
def test_muon_takes_later_convolutions_and_leaves_the_rest_to_adamw(kind):
    model = {
        "model__name": "convnet",
        "model__depth": 2,
        "model__width": 4,
        "ensemble__method": kind,
    }
    trainer = trainer_for(**model, train__optimizer="muon")
    state, generator = trainer.initial_state(), np.random.default_rng(0)
    grads = jax.tree.map(lambda x: generator.normal(size=x.shape).astype("f4"), state.params)
    rule = trainer.recipe.update_rule(state.collections, 1000, trainer.step(1).heads)
    update = jax.jit(lambda grads, *rest: rule.update(lambda _: (grads, None), *rest, None))
    found, *_ = update(grads, state.params, state.optimizer)

    def orthogonal(grad):
        matrix = np.float64(grad).reshape(-1, grad.shape[-1])
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        return (0.2 * max(matrix.shape) ** 0.5 * left * values @ right).reshape(grad.shape)

    for layer, own in state.params["network_0"].items():
        for name, weights in own.items():
            grad = grads["network_0"][layer][name]
            is_hidden = weights.ndim == 4 and layer != "Linear_0"
            direction = orthogonal(grad) if is_hidden else np.sign(grad)
            expected = -0.02 * (direction + 0.01 * weights * (name not in "rs"))
            assert_close(found["network_0"][layer][name], expected, 1e-5)


def test_ivon_takes_the_papers_steps():
    rule = camix.optim.ivon(lambda step: 0.2, beta2=0.9, weight_decay=0.01, examples=50)
    bowl, seen = np.array([1.0, 3.0, 0.2]), []

    def gradient_at(theta):
        seen.append(np.float64(theta))
        return bowl * theta, None

    ours = jnp.array([1.0, -2.0, 0.5])
    state, mean, momentum, h = rule.init(ours), np.float64(ours), 0, 0.5
    for t in range(1, 6):
        updates, state, _ = rule.update(gradient_at, ours, state, jax.random.key(t))
        ours, grad = ours + updates, bowl * seen[-1]
        estimate = grad * (seen[-1] - mean) * 50 * (h + 0.01)
        momentum = 0.9 * momentum + 0.1 * grad
        h = 0.9 * h + 0.1 * estimate + 0.5 * 0.1**2 * (h - estimate) ** 2 / (h + 0.01)
        mean = mean - 0.2 * 0.51 * (momentum / (1 - 0.9**t) + 0.01 * mean) / (h + 0.01)
        np.testing.assert_allclose(ours, mean, rtol=1e-3)
    np.testing.assert_allclose(state.deviations(), (50 * (h + 0.01)) ** -0.5, rtol=1e-3)


@pytest.mark.parametrize("batch_size", [2, 32])
def test_ivon_forgets_as_much_of_its_first_curvature_as_the_authors_runs_do(batch_size):
    trainer = trainer_for(train__optimizer="ivon", train__epochs=10, train__batch_size=batch_size)
    rule, zero = trainer.recipe.update_rule({}, 1000), {"network_0": {"w": jnp.zeros(1)}}

    def step(_, state):
        return rule.update(lambda _: (zero, None), zero, state, jax.random.key(0))[1]

    state = jax.lax.fori_loop(0, trainer.recipe.steps(1000), step, rule.init(zero))
    assert state.curvature["network_0"]["w"][0] / 0.5 == pytest.approx(0.99999**200_000, 0.01)


@pytest.mark.parametrize(
    ("name", "key", "options"),
    [
        ("ivon", "f3f259c38f", {"rescale_rate": False, "beta2": 0.99999}),
        ("muon", "0a9adda732", {"first_layer": True}),
    ],
)
def test_a_stored_run_keeps_its_optimisers_former_defaults(name, key, options, tmp_path):
    """The keys are those that release 0.2.0 gave."""
    config = camix.load_config("digits", {"train.optimizer": name})
    (tmp_path / "config.json").write_text(json.dumps({"format": 2} | config.to_dict()))
    stored = camix.load_config(tmp_path / "config.json")
    assert stored.train.optimizer_options.to_dict() == options
    assert Config(stored).key == key != Config(config).key


def test_ivon_finds_a_gaussians_true_posterior():
    rule = camix.optim.ivon(lambda step: 0.08, beta2=0.999, weight_decay=0.1, examples=100)
    bowl = jnp.array([0.2, 1.0, 4.0])

    def step(carry, key):
        updates, state, _ = rule.update(lambda x: (bowl * (x - 1), None), *carry, key)
        return (carry[0] + updates, state), carry[0]

    start = jnp.zeros(3)
    keys = jax.random.split(jax.random.key(0), 10_000)
    (_, state), means = jax.lax.scan(step, (start, rule.init(start)), keys)
    np.testing.assert_allclose(means[5000:].mean(0), bowl / (bowl + 0.1), atol=0.02)
    np.testing.assert_allclose(state.deviations(), (100 * (bowl + 0.1)) ** -0.5, rtol=0.06)


@pytest.mark.slow
def test_ivons_samples_have_its_deviation_and_frozen_weights_get_no_noise():
    whitened = CONVNET | {"model__whiten": True, "train__optimizer": "ivon", "train__epochs": 1}
    trainer = trainer_for(**whitened, posterior__options__samples=200)
    trained, frozen = finished(trainer), trainer.recipe.backbone.frozen(1)
    spread = jax.tree.map(lambda *x: np.std(x, 0), *(x["params"] for x in trained.samples))
    for layer, own in trained.optimizer.deviations()["network_0"].items():
        for name, deviation in own.items():
            expected = 0 if f"{layer}/{name}" in frozen else deviation.mean()
            assert spread["network_0"][layer][name].mean() == pytest.approx(expected, 0.15, 1e-4)
    assert frozen


def test_an_optimiser_brings_what_the_configs_settings_would_break():
    def train(config, name, **more):
        return camix.load_config(config, {"train.optimizer": name, **more})

    published = camix.load_config("cifar10").train
    sam, muon, ivon = (train("cifar10", name) for name in ("sam", "muon", "ivon"))
    assert (sam.train.optimizer_options.base, sam.train.learning_rate) == (
        "sgd",
        published.learning_rate,
    )
    assert (muon.train.learning_rate, ivon.train.learning_rate) == (2e-3, 0.2)
    assert (ivon.posterior.method, ivon.train.weight_decay) == ("ivon", 2e-4)
    assert train("digits", "ivon", **{"train.learning_rate": 0.1}).train.learning_rate == 0.1
    assert train("cifar10_6k", "muon").train.learning_rate == 6e-3
    assert Config(camix.load_config(ivon)).key == Config(ivon).key
