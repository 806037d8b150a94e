"""A user's own optimiser, augmentation, blend, posterior and loss."""

import dataclasses
import functools
import runpy
import shutil
import signal
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from helpers import (
    COMMAND,
    CONVNET,
    EXAMPLES,
    LINEAR,
    TINY_FLAGS,
    assert_close,
    digits,
    interrupted,
    loss_of,
    one_step,
    saved_logits,
    step_and_scalars,
    tiny_config,
    trainer_for,
    updates_for,
    view_of,
)

import camix
from camix import InputError
from camix.augment.policies import POLICIES
from camix.losses import CrossEntropy
from camix.posterior import Posterior
from camix.runs.folder import RunFolder
from camix.runs.identity import Config

OWN = {
    "optimiser": {"train.optimizer": f"{EXAMPLES}/extragradient.py:extragradient"},
    "augmentation": {"augment.method": f"{EXAMPLES}/cutout.py:cutout"},
    "repulsion": {"train.loss": f"{EXAMPLES}/repulsion.py:Repulsion"},
    "posterior": {"posterior.method": f"{EXAMPLES}/moving_average.py:MovingAverage"},
}
ALL_AT_ONCE = {key: name for setting in OWN.values() for key, name in setting.items()}
IDS = np.arange(64)[None]


def standardised(trainer):
    train, info = trainer.dataset.train, trainer.dataset.info
    x = (np.float64(train.inputs[:64]).reshape(64, -1) - info.mean[0]) / info.std[0]
    return x, np.eye(10)[train.labels[:64]]


@pytest.mark.slow
def test_the_examples_resume_after_a_kill(tmp_path, cli):
    flags = ["train", *TINY_FLAGS, *(f"--config.{k}={x}" for k, x in ALL_AT_ONCE.items())]
    flags += ["--config.train.epochs=40"]
    folder = RunFolder(tmp_path / "killed")
    with subprocess.Popen([*COMMAND, *flags, f"--workdir={folder.path}"]) as process:
        while process.poll() is None and not folder.checkpoints.epochs():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not folder.finished
    before = folder.history()[: folder.checkpoints.epochs()[-1]]
    for workdir in ("killed", "whole"):
        cli(*flags, f"--workdir={tmp_path / workdir}")
    assert folder.history()[: len(before)] == before  # Times and all, so it did resume.
    assert_close(saved_logits(folder.path), saved_logits(tmp_path / "whole"), 0)
    assert folder.read("result.json")["test"]["accuracy"] > 0.9


@pytest.mark.slow
def test_the_examples_agree_on_1_and_2_devices():
    """Adam magnifies rounding in a gradient near 0, so its moments are the closer check."""
    trainers = [trainer_for(devices, **ALL_AT_ONCE, mixing__method="mixup") for devices in (1, 2)]
    assert [len(trainer.devices) for trainer in trainers] == [1, 2]
    state = trainers[0].initial_state()
    one, two = (one_step(trainer, state, IDS) for trainer in trainers)
    assert_close(one.optimizer, two.optimizer, 1e-7)
    assert np.abs(one.optimizer[0].mu["network_0"]["Linear_0"]["kernel"]).max() > 1e-4
    assert_close(one, two, 1e-3)


@pytest.mark.slow
def test_the_repulsion_raises_disagreement_and_logs_its_own_scalar(tmp_path):
    repulsion = runpy.run_path(str(EXAMPLES / "repulsion.py"))["Repulsion"]
    plain, apart = (
        camix.train(tiny_config(train__epochs=10), tmp_path / str(weight), loss=repulsion(weight))
        for weight in (0.0, 1.0)
    )
    assert apart["test"]["disagreement"] > 2 * plain["test"]["disagreement"]
    assert apart["test"]["accuracy"] > 0.93
    without, logged = (RunFolder(tmp_path / x).history()[-1]["scalars"] for x in ("0.0", "1.0"))
    assert logged["agreement"] < without["agreement"] / 2
    events = next((tmp_path / "1.0/tensorboard").iterdir()).read_bytes()
    assert b"train/agreement" in events and b"train/gradient_norm" in events


def sam(learning_rate, rho=0.05):
    inner = optax.sgd(learning_rate)

    def update(gradient, params, state, key):
        grads, outputs = gradient(params)
        uphill = optax.tree.add_scale(params, rho / optax.tree.norm(grads), grads)
        return *inner.update(gradient(uphill)[0], state), outputs.logging(rho=jnp.float32(rho))

    return camix.optim.UpdateRule(inner.init, update)


def test_an_update_rule_takes_two_gradients_as_numpy_does():
    trainer = trainer_for(2, **LINEAR, train__optimizer=functools.partial(sam, rho=0.5))
    state, (x, y) = trainer.initial_state(), standardised(trainer)
    x, head = np.column_stack([x, np.ones(64)]), state.params["network_0"]["Linear_0"]
    weights = np.vstack([head["kernel"], head["bias"]])

    def gradient(weights):
        return x.T @ (scipy.special.softmax(x @ weights, -1) - y) / 64

    norm = np.linalg.norm(gradient(weights))
    expected = weights - 0.02 * gradient(weights + 0.5 * gradient(weights) / norm)
    after, scalars = step_and_scalars(trainer, state, IDS)
    assert_close(after.params["network_0"]["Linear_0"]["kernel"], expected[:-1], 1e-6)
    assert scalars["gradient_norm"] == pytest.approx(norm, rel=1e-5) and scalars["rho"] == 0.5


def test_an_optax_function_gets_the_schedule_the_decay_and_the_kinds_factors():
    keys = {"train__weight_decay": 0.5, "train__rank1_learning_rate_factor": 0.25}
    trainer = trainer_for(train__optimizer=optax.lion, **keys)
    state = trainer.initial_state()
    ones = jax.tree.map(np.ones_like, state.params)
    layer = updates_for(trainer, state, ones, ones)["Linear_0"]
    assert_close((layer["kernel"], layer["r"]), (-0.02 * 1.5, -0.02 * 0.25), 1e-7)


def test_an_augmentation_comes_before_the_blend_and_spares_the_first_member():
    def brighter(key, image, by=1.0):
        return image + by

    images, keys = np.uint8([10, 250]).reshape(2, 1, 1, 1), {"augment__options__by": 30}
    trainer = trainer_for(
        augment__method=brighter, **keys, ensemble__size=2, mixing__method="mixup"
    )
    assert_close(
        view_of(trainer, images, lam=0.75).inputs.reshape(2, 2), np.array([[70, 190], [100, 220]])
    )


def test_a_blend_of_ones_own_sets_the_labels_share():
    def stripes(key, lam, own, partner, rows=1):
        return own.at[:rows].set(partner[:rows]), 1 - rows / len(own)

    keys = {"mixing__method": "mixup", "mixing__blend_options__rows": 2}
    images = np.broadcast_to(np.uint8([0, 1])[:, None, None, None], (2, 8, 8, 1))
    view = view_of(trainer_for(mixing__blend=stripes, **keys), images, labels=np.arange(2))
    assert_close(view.inputs[0].mean((1, 2, 3)), np.array([0.25, 0.75]))
    assert_close(view.targets[0, :, 1], np.array([0.25, 0.75]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "devices", "last_stage"), [("single", 1, False), ("deep", 4, True)]
)
def test_manifold_mixup_blends_at_the_input_or_at_a_mark_as_numpy_does(kind, devices, last_stage):
    lam, other = np.linspace(0.5, 1, 12, dtype=np.float32)[:, None], np.arange(12) ^ 1
    policy = dataclasses.replace(camix.augment.mixup(), draw=lambda *_: jnp.asarray(lam.T))
    keys = {"ensemble__method": kind, "ensemble__size": 2, "train__batch_size": 12}
    keys |= {"mixing__blend_options__last_stage": True} if last_stage else {}
    trainer = trainer_for(devices, **keys, mixing__method=policy, mixing__blend="manifold")
    state, (x, y) = trainer.initial_state(), (each[:12] for each in standardised(trainer))

    def loss(layers, place):
        rows = x
        for index in range(3):
            rows = lam * rows + (1 - lam) * rows[other] if index == place else rows
            rows = rows @ layers[f"Linear_{index}"]["kernel"]
            rows = np.maximum(rows, 0) if index < 2 else scipy.special.log_softmax(rows, -1)
        return -((lam * y + (1 - lam) * y[other]) * rows).sum(-1).mean()

    expected = np.array([np.mean([loss(x, i) for x in state.params.values()]) for i in range(3)])
    ids = np.tile(np.arange(12), (len(state.params), 1))
    found = np.array([loss_of(trainer, state._replace(step=np.int32(i)), ids) for i in range(15)])
    errors = np.abs(found[:, None] - expected)
    assert errors.min(1).max() < 1e-5 and set(errors.argmin(1)) == {*range(2 + last_stage)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deep", "batch"])
def test_a_loss_sees_the_examples_ids_and_the_members_features(kind):
    class Reading(CrossEntropy):
        needs_features = True

        def __call__(self, logits, views):
            (view,) = views
            scalars = {"id": view.ids[:, 0], "partner": view.partner_ids[:, 0]}
            return super().__call__(logits, views), scalars | {"second": view.features[1]}

    trainer = trainer_for(ensemble__method=kind, ensemble__size=2, train__loss=Reading)
    state, ids = trainer.initial_state(), np.tile(IDS + 7, (trainer.recipe.kind.streams(), 1))
    _, scalars = step_and_scalars(trainer, state, ids)
    features = trainer.finish(state).features(state.variables, trainer.dataset.train.inputs[7:71])
    assert (scalars["id"], scalars["partner"], features.shape) == (7, 8, (2, 64, 32))
    assert scalars["second"] == pytest.approx(features[1].mean().item(), rel=1e-5)


@dataclasses.dataclass(frozen=True)
class FirstEpochs(Posterior):
    """The weights after the first two epochs."""

    def init(self, variables):
        return [variables["params"]] * 2

    def observe(self, state, variables, clock):
        return [
            optax.tree.where(clock.step == epoch * clock.steps_per_epoch, variables["params"], kept)
            for epoch, kept in enumerate(state, 1)
        ]

    def members(self, state, trained):
        return [{"params": params} for params in state]


@pytest.mark.slow
def test_a_posteriors_members_are_saved_resumed_loaded_and_mended(
    tmp_path, monkeypatch, save_every_epoch
):
    config = tiny_config(posterior__method=FirstEpochs(), ensemble__size=2)
    interrupted(config, tmp_path, monkeypatch, after=1)
    assert len(camix.train(config, tmp_path)["test"]["members"]) == 4
    trainer, test = trainer_for(ensemble__size=2), digits("digits").held_out["test"].inputs
    expected = np.concatenate([trainer.finish(x.state)(test) for x in trainer.epochs()][:2])
    assert_close(saved_logits(tmp_path), expected)
    assert_close(camix.load(tmp_path).logits(test), expected)
    (tmp_path / "predictions/posterior.npz").unlink()
    with pytest.raises(InputError, match=r"posterior\.npz.*To repair"):
        camix.load(tmp_path)
    camix.train(config, tmp_path)
    assert_close(camix.load(tmp_path).logits(test), expected)


@dataclasses.dataclass(frozen=True)
class ScaledHead(Posterior):
    factor: float = 2.0

    def members(self, state, trained):
        assert trained.optimizer is not None
        params = jax.tree.map(np.array, trained.variables["params"])
        for array in params["network_0"]["Linear_2"].values():
            array *= self.factor
        return [{"params": params}]


@pytest.mark.slow
def test_a_posterior_is_fitted_to_a_finished_run_without_training(tmp_path, cli):
    config = tiny_config(**CONVNET, ensemble__method="single", train__epochs=1)
    camix.train(config, tmp_path / "first")
    with pytest.raises(InputError, match=r"To fit a posterior to it, add .*epochs=0"):
        camix.train(config, tmp_path / "first", posterior=ScaledHead())
    again = camix.load_config(config, {"train.init_from": tmp_path / "first", "train.epochs": 0})
    with pytest.raises(camix.TrainingError, match="posterior's members are not finite"):
        camix.train(again, tmp_path / "faulty", posterior=ScaledHead(np.nan))
    shutil.rmtree(tmp_path / "faulty")
    camix.train(again, tmp_path / "fitted", posterior=ScaledHead())
    expected, test = 2 * saved_logits(tmp_path / "first"), digits("digits").held_out["test"]
    assert_close(saved_logits(tmp_path / "fitted"), expected)
    assert_close(camix.load(tmp_path / "fitted").logits(test.inputs), expected)
    assert "posterior ScaledHead" in cli("report", tmp_path)
    assert "at least 1" in cli(
        "train", "--config.train.epochs=0", f"--workdir={tmp_path}/x", status=2
    )


@pytest.mark.slow
def test_a_posteriors_members_are_exported(tmp_path, cli):
    runtime = pytest.importorskip("onnxruntime")
    camix.train(tiny_config(**OWN["posterior"]), tmp_path / "run")
    cli("export", tmp_path / "run", f"--out={tmp_path}/model.onnx")
    session, x = (
        runtime.InferenceSession(tmp_path / "model.onnx"),
        digits("digits").train.inputs[:9],
    )
    found = session.run(None, {session.get_inputs()[0].name: x})[0]
    assert_close(found, camix.load(tmp_path / "run").predict(x).probs)


def test_each_seams_method_and_options_are_part_of_a_runs_identity():
    more = [{"train.optimizer_options.reach": 0.1}, {"augment.options.share": 0.1}]
    more += [{"train.loss_options.weight": 2}, {"posterior.options.rate": 0.5}]
    rows = [{}, *OWN.values(), *map(dict.__or__, OWN.values(), more)]
    assert len({Config(tiny_config(**row)).key for row in rows}) == len(rows)
    assert {Config(tiny_config(**row)).key for row in more} == {Config(tiny_config()).key}


def test_what_a_partial_has_set_is_kept():
    trainer = trainer_for(mixing__method=functools.partial(camix.augment.mixup, alpha=0.25))
    assert trainer.recipe.policy.init(1, 1, 1).alpha == 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__optimizer": optax.adam(0.1)}, "a function of `learning_rate`"),
        ({"train__optimizer": lambda learning_rate: 3}, "must return an optax transformation"),
        ({"train__optimizer": lambda rate: optax.sgd(rate)}, "parameter `learning_rate`"),
        ({"train__optimizer": sam, "train__optimizer_options__ro": 1}, "keyword argument 'ro'"),
        ({"augment__method": lambda key, x: x[1:]}, "must keep an example's shape"),
        ({"augment__method": lambda key, x: x, "augment__augmix": True}, "both follow the crop"),
        ({"posterior__method": CrossEntropy}, "must return a camix.posterior.Posterior"),
        ({"mixing__blend": "manifold", "ensemble__method": "mimo"}, "share their rows"),
        ({"mixing__blend": "manifold", **LINEAR}, "marks no place"),
    ],
)
def test_a_method_that_does_not_fit_its_seam_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        trainer = trainer_for(**settings, mixing__method="mixup")
        one_step(trainer, trainer.initial_state(), trainer.order(1)[0])


def test_a_built_in_policy_needs_no_alpha_to_get_its_blend(monkeypatch):
    monkeypatch.setitem(POLICIES, "fixed", lambda: camix.augment.mixup(1.0))
    settings = {"mixing__method": "fixed", "mixing__blend": "cutmix"}
    assert isinstance(trainer_for(**settings).recipe.blend, camix.augment.CutMix)
    assert Config(tiny_config(**settings)).key != Config(tiny_config(mixing__method="fixed")).key
