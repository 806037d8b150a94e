"""SWAG, weight averaging, snapshots and Laplace, each against a calculation of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import (
    TINY_FLAGS,
    assert_close,
    finished,
    inputs_of,
    layer_of,
    saved_logits,
    slow,
    trainer_for,
)

import camix
from camix.posterior import SWA, SWAG, Clock, Laplace, Snapshots, refit_norm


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


@pytest.mark.parametrize("devices", [1, *slow(4)])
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


@pytest.mark.parametrize("kind", ["single", *slow("batch", "mimo")])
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
