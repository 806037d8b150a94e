"""SAM, Muon, IVON, the posteriors and TrivialAugment, each against a calculation of its own."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from conftest import TINY_FLAGS, interrupted, saved_logits, tiny_config
from PIL import Image, ImageEnhance, ImageOps
from test_step import CONVNET, assert_close, one_step, trainer_for

import camix
from camix import InputError
from camix.augment import TrivialAugment, trivial
from camix.models.kinds import KINDS
from camix.posterior import SWA, SWAG, Clock, Laplace, Snapshots, refit_norm
from camix.runs import identity
from camix.runs.cost import count_flops

IDS = np.arange(64)
LINEAR = {"model__name": lambda x, layers: x.reshape(len(x), -1), "ensemble__method": "single"}
BASELINES = [
    *({"train.optimizer": name} for name in ("sam", "muon", "ivon")),
    *({"posterior.method": name} for name in ("swa", "swag", "snapshots", "laplace")),
    {"augment.method": "trivial"},
]


def inputs_of(trainer, ids=IDS):
    train, info = trainer.dataset.train, trainer.dataset.info
    x = (np.float64(train.inputs[ids]).reshape(len(ids), -1) - info.mean[0]) / info.std[0]
    return np.c_[x, np.ones(len(ids))], np.eye(10)[train.labels[ids]]


def layer_of(params, network="network_0", name="Linear_0"):
    return np.vstack([params[network][name]["kernel"], params[network][name]["bias"]]).astype(float)


def gradient(weights, x, targets):
    return x.T @ (scipy.special.softmax(x @ weights, -1) - targets) / len(x)


def finished(trainer):
    *_, last = trainer.epochs()
    return trainer.finish(last.state)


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


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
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


@pytest.mark.parametrize("kind", ["batch", pytest.param("mimo", marks=pytest.mark.slow)])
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
    found, *_ = rule.update(lambda _: (grads, None), state.params, state.optimizer, None)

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
    assert identity.run_key(stored) == key != identity.run_key(config)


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
    assert identity.run_key(camix.load_config(ivon)) == identity.run_key(ivon)


def watched(posterior, path, per_epoch):
    """The state after weights that take this `path [steps, ...]`."""
    state = posterior.init({"params": {"network_0": path[0] + 7}})
    observe = jax.jit(
        lambda state, x, step: posterior.observe(
            state, {"params": {"network_0": x}}, Clock(step, len(path), per_epoch)
        )
    )
    for step, x in enumerate(path, 1):
        state = observe(state, x, step)
    return jax.device_get(state)


def test_swag_keeps_the_last_epochs_moments_and_samples_their_gaussian():
    path = np.float32(100 + np.random.default_rng(0).normal(size=(40, 3)) * [0.01, 0.02, 0.05])
    swag = SWAG(start=0.5, rank=4, samples=1)
    state, ends = watched(swag, path, per_epoch=2), np.float64(path[21::2])
    assert_close(state["mean"]["network_0"], ends.mean(0), 2e-5)
    assert_close(watched(SWA(0.5), path, 2)["mean"], state["mean"], 0)
    apart = (ends - ends.cumsum(0) / np.arange(1, 11)[:, None])[-4:]
    covariance = (np.diag(ends.var(0)) + apart.T @ apart / 3) / 2
    generator = np.random.RandomState(0)
    draws = np.float64([swag._draw(state, "network_0", generator) for _ in range(8000)])
    scale = np.sqrt(np.outer(*[np.diag(covariance)] * 2))
    assert_close(np.cov(draws.T) / scale, covariance / scale, 0.05)


def test_averaging_holds_the_rate_and_snapshots_repeat_the_cosine():
    schedule, steps = camix.optim.Cosine(1.0), np.arange(100)
    cosine = (1 + np.cos(np.pi * steps / 50)) / 2
    held = np.where(steps < 50, np.maximum(cosine, 0.1), 0.1)
    assert_close(SWA(start=0.5).rate_at(schedule, steps, 100), held, 1e-6)
    cycles = np.r_[1, np.tile((1 + np.cos(np.pi * np.arange(33) / 33)) / 2, 3)]
    assert_close(Snapshots(3).rate_at(schedule, steps, 100), cycles, 1e-6)
    path = np.float32(np.arange(1, 101))
    members = Snapshots(3).members(watched(Snapshots(3), path, 10), None)
    assert [x["params"]["network_0"] for x in members] == [34, 67, 100]


def own_norm(x, layers):
    return layers.norm(layers.dense(x.reshape(len(x), -1), 5), momentum=0.6)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_statistics_are_taken_anew_whatever_a_layers_momentum(devices):
    small = {"data__train_limit": 512, "ensemble__method": "single"}
    trainer = trainer_for(devices, model__name=own_norm, **small)
    state = trainer.initial_state()
    found = refit_norm(trainer.finish(state), {"params": state.params})
    ids = np.random.RandomState(0).permutation(512)
    hidden = (inputs_of(trainer, ids)[0] @ layer_of(state.params)).reshape(8, 64, 5)
    expected = {"mean": hidden.mean((0, 1)), "var": hidden.var(1).mean(0)}
    assert_close(found["batch_stats"]["network_0"]["BatchNorm_0"], expected, 1e-4)


def six_features(x, layers):
    return jnp.tanh(layers.dense(x.reshape(len(x), -1), 6))


@pytest.mark.parametrize(
    "kind", ["single", *(pytest.param(x, marks=pytest.mark.slow) for x in ("batch", "mimo"))]
)
def test_laplace_is_the_dense_kronecker_posterior_at_the_best_prior(kind):
    small = {"model__name": six_features, "data__train_limit": 256}
    start = {"ensemble__options__start": "normal"} if kind == "batch" else {}
    trainer = trainer_for(**small, **start, ensemble__method=kind, ensemble__size=2)
    plain = finished(trainer)
    fitted = plain.with_samples(Laplace().members(None, plain))
    train, new = trainer.dataset.train.inputs, trainer.dataset.held_out["test"].inputs[:20]

    def features(x):
        found = np.float64(plain.features(plain.variables, x))[-1]
        return np.c_[found, np.ones(len(x))]

    phi, logits = features(train), np.float64(plain(train))[-1]
    probs = scipy.special.softmax(logits, -1)
    hessian = np.kron(phi.T @ phi, np.mean([np.diag(p) - np.outer(p, p) for p in probs], 0))
    square = np.square(np.linalg.lstsq(phi, logits, rcond=1e-5)[0]).sum()
    if kind == "single":
        assert square == pytest.approx(
            np.square(layer_of(plain.variables["params"], name="Linear_1")).sum(), 1e-3
        )

    def evidence(prior):
        precision = hessian + prior * np.eye(70)
        return (70 * np.log(prior) - prior * square - np.linalg.slogdet(precision)[1]) / 2

    prior = max(np.geomspace(1e-2, 1e2, 2000), key=evidence)
    covariance = np.linalg.inv(hessian + prior * np.eye(70))
    jacobians = [np.kron(x, np.eye(10)) for x in features(new)]
    variances = np.array([np.diag(each @ covariance @ each.T) for each in jacobians])
    expected = plain(new)[-1] / np.sqrt(1 + np.pi * variances / 8)
    np.testing.assert_allclose(fitted(new)[-1], expected, rtol=2e-3, atol=1e-5)
    assert np.abs(expected - plain(new)[-1]).max() > 0.05


@pytest.mark.parametrize("channels", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_trivial_augments_operations_are_pillows(channels):
    pixels = np.random.default_rng(0).integers(20, 230, (24, 40, channels), np.uint8)
    image, apply = Image.fromarray(pixels.squeeze()), jax.jit(trivial.apply_operation)

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    for level, sign in itertools.product([0, 2, 3, 11, 23, 30], [1, -1]):
        share = sign * level / 30
        expected = {
            "autocontrast": ImageOps.autocontrast(image),
            "equalize": ImageOps.equalize(image),
            "posterize": ImageOps.posterize(image, 8 - round(level / 5)),
            "solarize": ImageOps.solarize(image, np.linspace(255, 0, 31)[level]),
            "rotate": image.rotate(135 * share, Image.BILINEAR),
            "shear_x": affine(1, 0.99 * share, 0, 0, 1, 0),
            "shear_y": affine(1, 0, 0, 0.99 * share, 1, 0),
            "translate_x": affine(1, 0, int(32 * share), 0, 1, 0),
            "translate_y": affine(1, 0, 0, 0, 1, int(24 * share)),
            "identity": image,
        }
        for name in trivial.BLENDS:
            expected[name] = getattr(ImageEnhance, name.title())(image).enhance(1 + 0.99 * share)
        for number, name in enumerate(trivial.OPERATIONS):
            found = np.asarray(apply(pixels, number, level, sign)).squeeze()
            errors = np.abs(found - np.asarray(expected[name]))
            # A pixel whose source is exactly on the border can fall either side of it.
            worst = np.quantile(errors, 0.99) if name in trivial.WARPS else errors.max()
            assert worst <= (name in trivial.WARPS + trivial.BLENDS), (name, level, sign)


def test_trivial_augment_draws_every_operation_strength_and_sign_alike(monkeypatch):
    monkeypatch.setattr(trivial, "apply_operation", lambda image, *choices: jnp.stack(choices))
    keys = jax.random.split(jax.random.key(0), 30_000)
    drawn = jax.vmap(TrivialAugment(), (0, None))(keys, jnp.zeros((2, 2, 3))).T
    for values, wanted in zip(drawn, [range(14), range(31), [-1, 1]], strict=True):
        found, counts = np.unique(values, return_counts=True)
        assert list(found) == list(wanted) and counts.max() < 1.2 * counts.min()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_baseline_fits_each_kind_or_says_why_not(kind):
    """The step is traced, under CAMixup. The posteriors' fits are run, on untrained weights."""
    few = {"posterior.options.samples": 1, "train.epochs": 4, "data.train_limit": 128}
    refused = {}
    for baseline in BASELINES:
        settings = CONVNET | baseline | few | {"ensemble.method": kind, "ensemble.size": 2}
        settings = {k.replace("__", "."): x for k, x in settings.items() if "start" not in k}
        try:
            trainer = trainer_for(**settings, mixing__method="camixup")
        except InputError as error:
            refused[next(iter(baseline.values()))] = str(error)
            continue
        assert count_flops(trainer.recipe, trainer.dataset)["training"]
        if baseline.get("posterior.method") in ("swa", "laplace"):
            logits = trainer.finish(trainer.initial_state())(trainer.dataset.train.inputs[:3])
            assert np.isfinite(logits).all()
    expected = {"sngp": {"ivon", "swa", "swag", "snapshots", "laplace"}, "rank1": {"laplace"}}
    assert refused.keys() == expected.get(kind, set())
    assert all("another kind" in message for message in refused.values())


@pytest.mark.slow
@pytest.mark.parametrize("baseline", BASELINES, ids=lambda x: next(iter(x.values())))
def test_a_baseline_learns_resumes_and_loads(baseline, tmp_path, monkeypatch, save_every_epoch):
    baseline = baseline | ({"train.learning_rate": 0.2} if "ivon" in baseline.values() else {})
    config = tiny_config(**baseline, train__epochs=8, mixing__method="mixup", ensemble__size=2)
    result = camix.train(config, tmp_path / "whole")
    assert result["test"]["accuracy"] > 0.85
    sets = {"ivon": 30, "swag": 30, "snapshots": 4}.get(next(iter(baseline.values())), 1)
    assert len(result["test"]["members"]) == 2 * sets
    interrupted(config, tmp_path / "resumed", monkeypatch, after=6)
    camix.train(config, tmp_path / "resumed")
    np.testing.assert_array_equal(
        saved_logits(tmp_path / "resumed"), saved_logits(tmp_path / "whole")
    )
    test = trainer_for().dataset.held_out["test"].inputs
    assert_close(camix.load(tmp_path / "whole").logits(test), saved_logits(tmp_path / "whole"))


@pytest.mark.slow
def test_laplace_is_fitted_to_a_finished_run_and_exported(tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("train", *TINY_FLAGS, f"--workdir={tmp_path}/plain")
    start = [f"--config.train.init_from={tmp_path}/plain", "--config.train.epochs=0"]
    words = ["train", f"--config={tmp_path}/plain/config.json", *start]
    assert "at least 3" in cli(
        *words, "--config.posterior.method=swag", f"--workdir={tmp_path}/no", status=2
    )
    cli(*words, "--config.posterior.method=laplace", f"--workdir={tmp_path}/fitted")
    shrunk = saved_logits(tmp_path / "fitted") / saved_logits(tmp_path / "plain")
    assert shrunk.min() > 0 and shrunk.max() < 1
    cli("export", tmp_path / "fitted", f"--out={tmp_path}/model.onnx")
    test = trainer_for().dataset.held_out["test"].inputs
    (probs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": test})
    assert_close(probs, np.asarray(camix.load(tmp_path / "fitted").predict(test).probs), 1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train.optimizer=sam train.optimizer_options.rho=0", "rho must be above 0"),
        ("train.optimizer=sam train.optimizer_options.base=muon", "adamw or sgd"),
        ("train.optimizer=muon train.optimizer_options.beta=1", "below 1"),
        ("train.optimizer=ivon train.optimizer_options.beta2=x", "beta2"),
        ("posterior.method=ivon", "train.optimizer=ivon"),
        ("posterior.method=swag posterior.options.rank=1", "rank must be at least 2"),
        ("posterior.method=snapshots", "at least 4"),
        ("posterior.method=combined", "camix combine"),
        ("augment.method=trivial data.name=five_clusters", "augment.method=none"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_training(flags, message, tmp_path, cli):
    words = [f"--config.{flag}" for flag in flags.split()]
    assert message in cli("train", *TINY_FLAGS, *words, f"--workdir={tmp_path}/run", status=2)
    assert not (tmp_path / "run").exists()
