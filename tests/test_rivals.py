"""Later kinds and losses, and steered labels, each against a calculation of its own."""

import dataclasses
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from conftest import interrupted, saved_logits, tiny_config
from test_step import CONVNET, assert_close, loss_of, one_step, trainer_for, updates_for
from tiny_models import write_model

import camix
from camix.augment.policies import POLICIES
from camix.augment.policies.steered import steered
from camix.losses import LOSSES, View
from camix.models import Ensemble, mlp
from camix.models.ensemble import initial_variables
from camix.models.kinds import KINDS, rank1
from camix.runs.folder import RunFolder

pytestmark = pytest.mark.slow

RIVALS = {name: {"ensemble__method": name} for name in ("mimo", "packed", "rank1", "sngp", "tabm")}
RIVALS |= {
    name: {"ensemble__method": "single", "train__loss": name}
    for name in ("focal", "regmixup", "mit")
}
METHODS = RIVALS | {"steered": {"mixing__method": "steered"}}
GENERATOR = np.random.default_rng(0)
FIRST = np.arange(64)[None]


def started(backbone, kind, shape, classes=3):
    model = Ensemble(backbone, classes, kind)
    return model, jax.tree.map(np.array, initial_variables(model, jax.random.key(0), shape))


def one_layer(x, layers):
    return jax.nn.relu(layers.dense(x, 8))


def cross_entropy(logits, targets):
    return -(targets * scipy.special.log_softmax(logits, -1)).sum(-1)


@pytest.mark.parametrize("name", METHODS)
def test_it_learns_the_digits_resumes_and_loads(name, tmp_path, monkeypatch, save_every_epoch):
    config = tiny_config(**METHODS[name], model__width=96, train__epochs=6)
    result = camix.train(config, tmp_path / "whole")
    assert result["test"]["accuracy"] > 0.8
    interrupted(config, tmp_path / "broken", monkeypatch)
    camix.train(config, tmp_path / "broken")
    np.testing.assert_array_equal(*(saved_logits(tmp_path / x) for x in ("broken", "whole")))
    inputs = trainer_for().dataset.held_out["test"].inputs
    loaded = camix.load(tmp_path / "whole").logits(inputs)
    np.testing.assert_array_equal(loaded, saved_logits(tmp_path / "whole"))


@pytest.mark.parametrize("name", RIVALS)
def test_it_takes_every_policy_or_says_why_not(name):
    for policy in POLICIES:
        if name == "mit" and policy != "none":
            with pytest.raises(camix.InputError, match=r"own λ.*mixing\.method=none"):
                trainer_for(**RIVALS[name], mixing__method=policy)
            continue
        trainer = trainer_for(**RIVALS[name], mixing__method=policy)
        state, ids = trainer.devices.replicate(trainer.initial_state()), trainer.order(1)[0]
        members, (batch,) = trainer.model.members(train=False), trainer.feed.stream(ids[None], 1)
        logits = GENERATOR.normal(size=(members, len(trainer.dataset.held_out["validation"]), 10))
        state = trainer.end_epoch(state, np.float32(logits), epoch=1)
        step = trainer.devices.map(trainer.step(1).__call__)
        shapes = jax.tree.map(np.shape, jax.eval_shape(step, state, batch)[0])
        assert shapes == jax.tree.map(np.shape, state)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "rank1"])
def test_it_agrees_on_1_and_2_devices(name):
    """Rank-1 BNN's samples, like dropout's masks, are each device's own."""
    own = {key: value for key, value in CONVNET.items() if "start" not in key}
    trainers = [trainer_for(devices, **METHODS[name], **own) for devices in (1, 2)]
    state, ids = trainers[0].initial_state(), trainers[0].order(1)[0]
    first, second = (one_step(trainer, state, ids) for trainer in trainers)
    assert_close(first.params, second.params)
    assert_close(first.collections, second.collections, atol=1e-3)  # SNGP's sums reach 60.


@pytest.mark.parametrize("name", [name for name in RIVALS if name in KINDS])
def test_a_kind_fits_the_fast_network(name):
    fast = {"model__name": "airbench", "model__width": 4, "model__depth": 1}
    trainer = trainer_for(**RIVALS[name], **fast, model__whiten=True, model__identity_init=True)
    filters = trainer.initial_state().params["network_0"]["whitening"]["filters"]
    assert filters.shape[2] == (4 if name == "mimo" else 1) and np.isfinite(filters).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train.loss=mit mixing.blend=cutmix", "mixing.blend=mixup"),
        ("train.loss=mit train.loss_options.margin=1", "margin from 0 to 1"),
        ("train.loss=focal train.loss_options.gamma=-1", "at least 0"),
        ("ensemble.method=packed model.name=vit model.options.patch=4", "a transformer"),
        ("ensemble.method=rank1 ensemble.options.prior_deviation=0", "above 0"),
        ("ensemble.method=mimo ensemble.options.input_repetition=2", "from 0 to 1"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(flags, message, cli, tmp_path):
    words = [f"--config.{flag}" for flag in flags.split()]
    assert message in cli("train", *words, f"--workdir={tmp_path}/run", status=2)
    assert not (tmp_path / "run").exists()


def test_mimo_is_one_network_over_stacked_inputs():
    kind = KINDS["mimo"](size=3, batch_repetitions=2, input_repetition=0.25)
    model, variables = started(one_layer, kind, (5,))
    x, layers = GENERATOR.normal(size=(3, 7, 5)), variables["params"]["network_0"]
    hidden = np.maximum(np.hstack(x) @ layers["Linear_0"]["kernel"], 0)
    expected = (hidden @ layers["Linear_1"]["kernel"]).reshape(7, 3, 3).swapaxes(0, 1)
    np.testing.assert_allclose(model.apply(variables, x), expected, atol=1e-5)

    ids = kind.arrange(GENERATOR, FIRST)
    assert (np.sort(ids) == np.repeat(FIRST, 2)).all() and (ids[:, :32] == ids[0, :32]).all()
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


def test_packed_equals_torch_uncertaintys_layers(their_packed):
    import torch

    def backbone(x, layers):
        for features in (16, 256, 32):  # Only the last has inputs enough for two groups.
            x = jax.nn.relu(layers.conv(x, features))
        return jax.nn.relu(layers.dense(x.mean((1, 2)), 24))

    model, variables = started(backbone, KINDS["packed"](size=4, alpha=2, gamma=2), (4, 4, 3))
    variables = jax.tree.map(lambda x: x + GENERATOR.normal(0, 0.02, x.shape), variables)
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

    images = GENERATOR.normal(size=(5, 4, 4, 3))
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


def test_rank1s_penalty_is_the_annealed_kl_divergence():
    kind = KINDS["rank1"](size=2, prior_deviation=0.2)
    params = started(lambda x, layers: x, kind, (2,))[1]["params"]
    layer = params["network_0"]["Linear_0"]
    np.testing.assert_allclose(rank1.deviation(layer["r_spread"]["r"]), 0.03, rtol=1e-5)
    layer["s_spread"]["s"] += GENERATOR.normal(size=layer["s_spread"]["s"].shape)

    def divergence(mean, spread):
        posterior = scipy.stats.norm(float(mean), float(rank1.deviation(spread)))
        x = np.linspace(*posterior.interval(1 - 1e-12), 2001)
        ratio = posterior.logpdf(x) - scipy.stats.norm.logpdf(x, 1, 0.2)
        return np.trapezoid(posterior.pdf(x) * ratio, x)

    total = sum(sum(map(divergence, layer[x].flat, layer[f"{x}_spread"][x].flat)) for x in "rs")
    for progress, share in [(0.0, 0), (0.4, 0.5), (0.9, 1)]:
        assert kind.penalty(params, progress, 50) == pytest.approx(share * total / 50, rel=1e-4)


def test_rank1s_means_start_as_signs():
    layers = started(mlp, KINDS["rank1"](), (40,))[1]["params"]["network_0"].values()
    means = np.concatenate([layer[name].ravel() for layer in layers for name in "rs"])
    assert set(means) == {-1, 1} and abs(means.mean()) < 0.05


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


def test_tabm_starts_with_signs_in_its_first_factor_alone():
    model, variables = started(mlp, KINDS["tabm"](size=3), (40,))
    first, second, *heads = variables["params"]["network_0"].values()
    assert set(first["r"].flat) == {-1, 1} and len(np.unique(first["r"], axis=0)) == 3
    assert all((x == 1).all() for x in (first["s"], second["r"], second["s"]))
    for layer, fan_in in [(first, 40), (second, 256)]:
        assert (layer["bias"] == layer["bias"][0]).all()
        for x in (layer["kernel"].ravel(), layer["bias"][0]):
            assert scipy.stats.kstest(x * fan_in**0.5, "uniform", (-1, 2)).pvalue > 0.001

    x = GENERATOR.normal(size=(3, 4, 40))
    for member, found in enumerate(model.apply(variables, x)):
        y = x[member] * first["r"][member]
        for layer in (first, second):
            y = np.maximum(y @ layer["kernel"] + layer["bias"][member], 0)
        expected = y @ heads[member]["kernel"] + heads[member]["bias"]
        np.testing.assert_allclose(found, expected, atol=1e-5)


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


@pytest.mark.parametrize("options", [{}, {"projection": 128, "mean_field": 25}])
def test_sngps_head_is_the_laplace_approximation(options):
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
        seen = GENERATOR.normal(size=(2, 1, 30, 128))
        for batch in seen:
            variables |= model.apply(variables, batch, train=True, mutable="posterior")[1]
        variables = kind.end_epoch(variables, is_last=False)
    rows, x = phi(seen.reshape(60, 128)), GENERATOR.normal(size=(5, 128))
    variance = np.diag(phi(x) @ np.linalg.solve(np.eye(200) + rows.T @ rows, phi(x).T))
    factor = 25 if options else 20
    expected = phi(x) @ own["Dense_0"]["kernel"] / np.sqrt(1 + factor * variance[:, None])
    np.testing.assert_allclose(model.apply(variables, x[None])[0], expected, atol=1e-4)


def test_focal_loss_is_flsd_53_and_its_gradient_flows_through_the_weight():
    def loss(probs, targets, **options):
        view = View(None, jnp.array(targets), None)
        return LOSSES["focal"](**options)([jnp.log(jnp.array(probs))], [view])

    easy, hard = -(0.1**3) * np.log(0.9), -(0.9**5) * np.log(0.1)
    found = loss([[0.9, 0.1]] * 3, [[1, 0], [0, 1], [0.75, 0.25]])
    np.testing.assert_allclose(found, [easy, hard, 0.75 * easy + 0.25 * hard], rtol=1e-5)
    slope = jax.grad(lambda p: loss([p, 1 - p], [1, 0]))(0.6)
    assert slope == pytest.approx(3 * 0.4**2 * np.log(0.6) - 0.4**3 / 0.6, rel=1e-5)
    assert np.isfinite(jax.grad(lambda p: loss([p, 1e-30], [1, 0], gamma=0.5))(1.0))


def linear_model(**settings):
    """A trainer whose logits are linear in the inputs; its state; and 64 logits and targets."""
    flat = {"model__name": lambda x, layers: x.reshape(len(x), -1), "ensemble__method": "single"}
    trainer = trainer_for(**flat, **settings)
    state, train, info = trainer.initial_state(), trainer.dataset.train, trainer.dataset.info
    x = (np.float64(train.inputs[:64]).reshape(64, -1) - info.mean[0]) / info.std[0]
    logits = x @ state.params["network_0"]["Linear_0"]["kernel"]
    return trainer, state, logits, np.eye(10)[train.labels[:64]]


def test_regmixup_is_the_mean_of_the_clean_and_the_mixed_loss():
    trainer, state, z, y = linear_model(train__loss="regmixup", train__loss_options__alpha=1e6)
    other = FIRST[0] ^ 1
    expected = cross_entropy(z, y) + cross_entropy((z + z[other]) / 2, (y + y[other]) / 2)
    assert loss_of(trainer, state, FIRST) == pytest.approx(expected.mean() / 2, rel=1e-3)


def test_mit_unmixes_a_linear_model_to_its_clean_loss():
    trainer, state, z, y = linear_model(train__loss="mit")
    expected = cross_entropy(z, y).mean()
    assert loss_of(trainer, state, FIRST) == pytest.approx(expected, rel=1e-4)


def test_mits_lambdas_are_beta_draws_redrawn_until_they_have_the_margin():
    batch, keys = types.SimpleNamespace(blend=lambda lam: lam), jax.random.key(0)
    high, low = jax.vmap(lambda key: LOSSES["mit"]().views(key, batch))(jax.random.split(keys, 500))
    folded = 0.5 + np.abs(GENERATOR.beta(0.5, 0.5, (2, 20_000)) - 0.5)
    gaps = folded[0] - (1 - folded[1])
    assert (low <= 0.5).all() and (high >= 0.5).all() and (high - low >= 0.5).all()
    assert scipy.stats.ks_2samp(high - low, gaps[gaps >= 0.5]).pvalue > 0.01


def test_steered_labels_follow_the_inputs_by_their_classs_softness_or_wholly_if_ambiguous():
    lam = np.tile([[0.7], [0.7], [0.65], [0.65]], (16, 1))
    policy = dataclasses.replace(steered(), draw=lambda *_: jnp.asarray(lam.T))
    trainer, state, z, y = linear_model(mixing__method=policy)
    softness, other = np.linspace(0, 1, 10, dtype=np.float32), FIRST[0] ^ 1
    state = state._replace(policy=state.policy._replace(softness=softness))
    partners = np.where(lam == 0.7, 0.3 * (y @ softness)[:, None], 0.35)
    targets = (1 - partners) * y + partners * y[other]
    expected = cross_entropy(lam * z + (1 - lam) * z[other], targets)
    assert loss_of(trainer, state, FIRST) == pytest.approx(expected.mean(), rel=1e-4)


def test_steered_mixes_everything_and_hardens_labels_when_under_confident(tmp_path):
    policy, ids = steered(), jnp.zeros((2, 2000), int)
    state = policy.init(2, 2, 100)
    lam = policy.draw(state, jax.random.key(0), camix.augment.Pairs.of(ids, ids))
    assert scipy.stats.kstest(lam.ravel(), "uniform", (0.5, 0.5)).pvalue > 0.01
    members = jnp.array([[[1.0, 0.0]], [[0.9, 0.1]]])
    softness = policy.update(state, members, jnp.array([0])).softness
    np.testing.assert_allclose(softness, 0.5 - 4 * 0.05, atol=1e-6)
    camix.train(tiny_config(mixing__method="steered"), tmp_path)
    first, *_, last = (line["policy"]["softness"] for line in RunFolder(tmp_path).history())
    assert first == [0.5] * 10 and np.mean(last) < 0.25
