"""The kinds of ensemble that came after the paper, each against a calculation of its own."""

import dataclasses
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import (
    LINEAR,
    inputs_of,
    layer_of,
    slow,
    step_and_scalars,
    tiny_config,
    trainer_for,
    updates_for,
    write_model,
)

import camix
from camix.models import Ensemble, mlp
from camix.models.ensemble import initial_variables
from camix.models.kinds import KINDS, rank1

IDS = np.arange(64)[None]


def started(backbone, kind, shape, classes=3):
    model = Ensemble(backbone, classes, kind)
    return model, jax.tree.map(np.array, initial_variables(model, jax.random.key(0), shape))


def one_layer(x, layers):
    return jax.nn.relu(layers.dense(x, 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mimo", "packed", "rank1", "sngp", "tabm", "turned"])
def test_a_kind_fits_the_fast_network(name):
    fast = {"model__name": "airbench", "model__width": 4, "model__depth": 1}
    trainer = trainer_for(
        ensemble__method=name, **fast, model__whiten=True, model__identity_init=True
    )
    filters = trainer.initial_state().params["network_0"]["whitening"]["filters"]
    assert filters.shape[2] == (4 if name == "mimo" else 1) and np.isfinite(filters).all()


def test_mimo_is_one_network_over_stacked_inputs(generator):
    kind = KINDS["mimo"](size=3, batch_repetitions=2, input_repetition=0.25)
    model, variables = started(one_layer, kind, (5,))
    x, layers = generator.normal(size=(3, 7, 5)), variables["params"]["network_0"]
    hidden = np.maximum(np.hstack(x) @ layers["Linear_0"]["kernel"], 0)
    expected = (hidden @ layers["Linear_1"]["kernel"]).reshape(7, 3, 3).swapaxes(0, 1)
    np.testing.assert_allclose(model.apply(variables, x), expected, atol=1e-5)

    ids = kind.arrange(generator, IDS)
    assert (np.sort(ids) == np.repeat(IDS, 2)).all() and (ids[:, :32] == ids[0, :32]).all()
    assert (ids[0, 32:] == ids[1, 32:]).mean() < 0.1


@pytest.fixture
def their_packed(monkeypatch):
    """torch-uncertainty's layers alone. Importing the whole package would need Lightning."""
    if not (spec := importlib.util.find_spec("torch_uncertainty")):
        pytest.skip("needs the benchmark extra")
    package = types.ModuleType("their_layers")
    package.__path__ = [str(Path(spec.origin).parent / "layers")]
    monkeypatch.setitem(sys.modules, "their_layers", package)
    return importlib.import_module("their_layers.packed")


@pytest.mark.slow
def test_packed_equals_torch_uncertaintys_layers(their_packed, generator):
    import torch

    def backbone(x, layers):
        for features in (16, 256, 32):  # Only the last has inputs enough for two groups.
            x = jax.nn.relu(layers.conv(x, features))
        return jax.nn.relu(layers.dense(x.mean((1, 2)), 24))

    model, variables = started(backbone, KINDS["packed"](size=4, alpha=2, gamma=2), (4, 4, 3))
    variables = jax.tree.map(lambda x: x + generator.normal(0, 0.02, x.shape), variables)
    shared, conv = {"alpha": 2, "num_estimators": 4, "gamma": 2}, {"padding": 1, "bias": False}
    theirs = [
        their_packed.PackedConv2d(3, 16, 3, first=True, **shared, **conv),
        their_packed.PackedConv2d(16, 256, 3, **shared, **conv),
        their_packed.PackedConv2d(256, 32, 3, **shared, **conv),
        their_packed.PackedLinear(32, 24, **shared),
        their_packed.PackedLinear(24, 3, alpha=2, num_estimators=4, last=True),
    ]
    count = sum(x.numel() for layer in theirs for x in layer.parameters())
    assert count == sum(x.size for x in jax.tree.leaves(variables))

    images = generator.normal(size=(5, 4, 4, 3))
    y = torch.tensor(images.transpose(0, 3, 1, 2), dtype=torch.float32)
    for index, layer in enumerate(theirs):
        ours = [member[f"Linear_{index}"] for member in variables["params"].values()]
        kernel = np.concatenate([each["kernel"] for each in ours], axis=-1)
        kernel = kernel.transpose(3, 2, 0, 1) if index < 3 else kernel.T
        layer.weight.data = torch.tensor(kernel).float().reshape(layer.weight.shape)
        if index >= 3:
            layer.bias.data = torch.tensor(np.hstack([each["bias"][0] for each in ours])).float()
        y = layer(y.mean((2, 3)) if index == 3 else y)
        y = y.relu() if index < 4 else y
    found = model.apply(variables, np.stack([images] * 4))
    np.testing.assert_allclose(found, y.detach().reshape(4, 5, 3), atol=1e-4)


@pytest.mark.slow
def test_rank1s_penalty_is_the_annealed_kl_divergence(generator):
    kind = KINDS["rank1"](size=2, prior_deviation=0.2)
    params = started(lambda x, layers: x, kind, (2,))[1]["params"]
    layer = params["network_0"]["Linear_0"]
    np.testing.assert_allclose(rank1.deviation(layer["r_spread"]["r"]), 0.03, rtol=1e-5)
    layer["s_spread"]["s"] += generator.normal(size=layer["s_spread"]["s"].shape)

    def divergence(mean, spread):
        posterior = scipy.stats.norm(float(mean), float(rank1.deviation(spread)))
        x = np.linspace(*posterior.interval(1 - 1e-12), 2001)
        ratio = posterior.logpdf(x) - scipy.stats.norm.logpdf(x, 1, 0.2)
        return np.trapezoid(posterior.pdf(x) * ratio, x)

    total = sum(sum(map(divergence, layer[x].flat, layer[f"{x}_spread"][x].flat)) for x in "rs")
    for progress, share in [(0.0, 0), (0.4, 0.5), (0.9, 1)]:
        assert kind.penalty(params, progress, 50) == pytest.approx(share * total / 50, rel=1e-4)


@pytest.mark.slow
def test_rank1s_means_start_as_signs():
    layers = started(mlp, KINDS["rank1"](), (40,))[1]["params"]["network_0"].values()
    means = np.concatenate([layer[name].ravel() for layer in layers for name in "rs"])
    assert set(means) == {-1, 1} and abs(means.mean()) < 0.05


@pytest.mark.slow
def test_rank1_samples_each_row_from_its_members_posterior():
    model, variables = started(lambda x, layers: x, KINDS["rank1"](size=2), (1,), classes=1)
    layer = variables["params"]["network_0"]["Linear_0"]
    layer["r_spread"]["r"][0] += 2
    logits = model.apply(variables, np.ones((2, 20_000, 1)), rngs={"dropout": jax.random.key(1)})
    (r, s), weight = (layer[name].ravel() for name in "rs"), layer["kernel"].item()
    of_r, of_s = (np.ravel(rank1.deviation(layer[f"{name}_spread"][name])) for name in "rs")
    variance = (r**2 + of_r**2) * (s**2 + of_s**2) - (r * s) ** 2
    np.testing.assert_allclose(logits.mean((1, 2)), weight * r * s, rtol=0.01)
    np.testing.assert_allclose(logits.var((1, 2)), weight**2 * variance, rtol=0.05)


@pytest.mark.slow
def test_rank1s_posteriors_are_spared_weight_decay():
    trainer = trainer_for(ensemble__method="rank1", train__optimizer="sgd")
    state = trainer.initial_state()
    ones, zeros = (jax.tree.map(make, state.params) for make in (np.ones_like, np.zeros_like))
    layer = updates_for(trainer, state, zeros, ones)
    first = layer["Linear_0"]
    assert first["kernel"].all() and not (first["r"].any() or first["r_spread"]["r"].any())


@pytest.mark.parametrize("kind", ["mimo", "packed", "sngp"])
def test_a_kind_that_changes_kernels_refuses_to_fine_tune(kind, cli, tmp_path, own_cache):
    flags = [f"--config.model.pretrained={write_model(tmp_path / 'model')}"]
    flags += ["--config.model.finetune=adapters", f"--config.ensemble.method={kind}"]
    assert "model.finetune=frozen" in cli("train", *flags, f"--workdir={tmp_path}/run", status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_tabm_starts_with_signs_in_its_first_factor_alone(generator):
    model, variables = started(mlp, KINDS["tabm"](size=3), (40,))
    first, second, *heads = variables["params"]["network_0"].values()
    assert set(first["r"].flat) == {-1, 1} and len(np.unique(first["r"], axis=0)) == 3
    assert all((x == 1).all() for x in (first["s"], second["r"], second["s"]))
    for layer, fan_in in [(first, 40), (second, 256)]:
        assert (layer["bias"] == layer["bias"][0]).all()
        for x in (layer["kernel"].ravel(), layer["bias"][0]):
            assert scipy.stats.kstest(x * fan_in**0.5, "uniform", (-1, 2)).pvalue > 0.001

    x = generator.normal(size=(3, 4, 40))
    for member, found in enumerate(model.apply(variables, x)):
        y = x[member] * first["r"][member]
        for layer in (first, second):
            y = np.maximum(y @ layer["kernel"] + layer["bias"][member], 0)
        expected = y @ heads[member]["kernel"] + heads[member]["bias"]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("bound", [0.5, 100])
def test_sngp_bounds_a_convolution_as_an_operator(bound):
    def backbone(x, layers):
        return layers.conv(x, 3, stride=2).reshape(len(x), -1)

    model, variables = started(backbone, KINDS["sngp"](bound, random_features=8), (4, 4, 2))
    basis = np.eye(32).reshape(1, 32, 4, 4, 2)
    step = jax.jit(
        lambda x: x | model.apply(x, basis, train=True, mutable=["spectral", "posterior"])[1]
    )
    for _ in range(300):
        variables = step(variables)

    def largest_singular_value(kind):
        sowing = model.clone(sows_features=True, kind=kind)
        sown = sowing.apply(variables, basis, mutable="intermediates")[1]
        return np.linalg.norm(jax.tree.leaves(sown)[0], 2)

    free = largest_singular_value(dataclasses.replace(model.kind, bound=1e9))
    assert 1 < free < 100
    assert largest_singular_value(model.kind) == pytest.approx(min(bound, free), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"projection": 128, "mean_field": 25}])
def test_sngps_head_is_the_laplace_approximation(options, generator):
    """By default it is uncertainty-baselines': no projection, no LayerNorm, and a factor of 20."""
    kind = KINDS["sngp"](random_features=200, **options)
    model, variables = started(lambda x, layers: x, kind, (128,))
    fixed, own = (variables[x]["network_0"]["GaussianProcess_0"] for x in ("random", "params"))
    block = fixed["weights"][:, :128]
    assert np.abs(np.triu(block.T @ block, 1)).max() < 1e-5
    assert fixed["weights"].std() == pytest.approx(0.05, rel=0.02)

    def phi(x):
        x = scipy.stats.zscore(x @ fixed["projection"], -1) if options else x
        return np.cos(x @ fixed["weights"] + fixed["phases"])

    for _ in range(2):  # The second epoch forgets the first.
        seen = generator.normal(size=(2, 1, 30, 128))
        for batch in seen:
            variables |= model.apply(variables, batch, train=True, mutable="posterior")[1]
        variables = kind.end_epoch(variables, is_last=False)
    rows, x = phi(seen.reshape(60, 128)), generator.normal(size=(5, 128))
    variance = np.diag(phi(x) @ np.linalg.solve(np.eye(200) + rows.T @ rows, phi(x).T))
    factor = 25 if options else 20
    expected = phi(x) @ own["Dense_0"]["kernel"] / np.sqrt(1 + factor * variance[:, None])
    np.testing.assert_allclose(model.apply(variables, x[None])[0], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dropout", "rank1"])
def test_a_random_models_answer_depends_on_the_input_alone(kind, tmp_path):
    camix.train(tiny_config(ensemble__method=kind), tmp_path)
    classifier, inputs = camix.load(tmp_path), trainer_for().dataset.held_out["test"].inputs
    logits = classifier.logits(inputs)
    assert np.abs(logits[0] - logits[1]).max() > 0.1
    np.testing.assert_allclose(classifier.logits(inputs[::-1])[:, ::-1], logits, atol=1e-5)
    np.testing.assert_allclose(classifier.logits(inputs[77])[:, 0], logits[:, 77], atol=1e-5)


def test_a_turned_member_is_its_own_head_on_the_turned_and_padded_image(generator):
    def backbone(x, layers):
        return layers.dense(x.reshape(len(x), -1), 8)

    model, variables = started(backbone, KINDS["turned"](8), (2, 5, 1))
    x, layers = generator.normal(size=(8, 3, 2, 5, 1)), variables["params"]["network_0"]
    heads = np.split(layers["Linear_1"]["kernel"], 8, axis=1)
    for member, logits in enumerate(model.apply(variables, x)):
        square = np.zeros((3, 5, 5))
        square[:, 1:3] = x[member, ..., 0]
        seen = [np.rot90(np.fliplr(each) if member > 3 else each, member) for each in square]
        features = np.reshape(seen, (3, 25)) @ layers["Linear_0"]["kernel"]
        np.testing.assert_allclose(logits, np.sqrt(8) * features @ heads[member], atol=1e-5)


@pytest.mark.parametrize(("joint", "devices"), [(True, 1), *slow((True, 2), (False, 1))])
def test_a_turned_ensemble_descends_one_softmax_over_turn_and_class(joint, devices):
    plain = {"train__optimizer": "sgd", "train__momentum": 0.0, "train__weight_decay": 0.0}
    turned = LINEAR | {"ensemble__method": "turned", "ensemble__size": 3, "mixing__method": "none"}
    turned["ensemble__options__joint"] = joint
    trainer = trainer_for(devices, **turned, **plain, train__accumulate=devices)
    state, (x, labels) = trainer.initial_state(), inputs_of(trainer)
    images, gradient = np.sqrt(3) * x[:, :-1].reshape(64, 8, 8), 0
    for member in range(3):
        seen = np.c_[np.rot90(images, member, (1, 2)).reshape(64, 64), np.ones(64)]
        competes = joint | (np.arange(30) // 10 == member)
        probs = scipy.special.softmax(np.where(competes, seen @ layer_of(state.params), -np.inf), 1)
        gradient += seen.T @ (probs - np.kron(np.eye(3)[member], labels)) / (3 * 64)
    after, scalars = step_and_scalars(trainer, state, IDS)
    assert scalars["gradient_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
    step = layer_of(state.params) - layer_of(after.params)
    np.testing.assert_allclose(*(a / np.linalg.norm(a) for a in (step, gradient)), atol=1e-4)


def test_every_networks_added_losses_are_summed(generator):
    def backbone(x, layers):
        layers.add_loss(x.mean())
        layers.add_loss(x.max())
        return x

    model, variables = started(backbone, KINDS["deep"](2), (5,))
    x = generator.normal(size=(2, 3, 5))
    found = model.outputs(variables, x, train=True)
    assert found.added_loss == pytest.approx(sum(own.mean() + own.max() for own in x))
    assert variables.keys() == {"params"} and not found.collections


def test_a_turned_ensemble_refuses_rows_of_features_and_a_ninth_member(tmp_path):
    for settings, message in [
        ({"data__name": "five_clusters"}, "needs images"),
        ({"ensemble__size": 9}, "at most 8"),
    ]:
        with pytest.raises(camix.InputError, match=message):
            camix.train(tiny_config(ensemble__method="turned", **settings), tmp_path)
