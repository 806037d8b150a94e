"""The compiled step, on four CPU devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import (
    CONVNET,
    assert_close,
    digits,
    loss_of,
    one_step,
    step_and_scalars,
    trainer_for,
    updates_for,
    view_of,
)

import camix
from camix.data.batches import epoch_order
from camix.losses import Consistency
from camix.runs import assemble, schema
from camix.runtime.backend import PLAIN
from camix.runtime.devices import Devices, unreplicate
from camix.training import feed


def one_epoch(trainer, state=None):
    """The state, and each step's scalars."""
    state = trainer.devices.replicate(state or trainer.initial_state())
    state, scalars = trainer.train_epoch(state, 1)
    return unreplicate(state), scalars


def test_one_update_matches_numpy():
    """A single MLP, label smoothing and Nesterov SGD with L2, differentiated by hand."""
    trainer = trainer_for(
        ensemble__method="single",
        model__depth=1,
        train__optimizer="sgd",
        train__label_smoothing=0.1,
    )
    state, info, ids = trainer.initial_state(), trainer.dataset.info, np.arange(64)
    first, head = (state.params["network_0"][f"Linear_{i}"] for i in (0, 1))
    x = (trainer.dataset.train.inputs[ids].reshape(64, -1) - info.mean[0]) / info.std[0]
    hidden = np.maximum(x @ first["kernel"], 0)
    targets = 0.9 * np.eye(10)[trainer.dataset.train.labels[ids]] + 0.01
    log_probs = scipy.special.log_softmax(hidden @ head["kernel"], -1)
    gradient = x.T @ (((np.exp(log_probs) - targets) / 64 @ head["kernel"].T) * (hidden > 0))
    after, scalars = step_and_scalars(trainer, state, ids[None])
    expected = first["kernel"] - 0.02 * 1.9 * (gradient + 0.01 * first["kernel"])
    assert_close(after.params["network_0"]["Linear_0"]["kernel"], expected, 1e-6)
    assert scalars["loss"] == pytest.approx(-(targets * log_probs).sum(-1).mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"mixing__method": "mixup", "augment__crop": 1, "augment__flip": True},
        {"mixing__method": "forgetting", "mixing__blend": "cutmix"},
        {"mixing__method": "mixup", "mixing__blend": "both"},
        {"model__norm_group": 3, "augment__flip": True, "augment__alternate_flips": True},
    ],
)
def test_the_same_update_on_1_2_and_4_devices(overrides):
    """With 12 examples on four devices, pairs straddle devices."""
    trainers = [trainer_for(n, train__batch_size=12, **CONVNET, **overrides) for n in (1, 2, 4)]
    assert [len(trainer.devices) for trainer in trainers] == [1, 2, 4]
    state = trainers[0].initial_state()
    if overrides.get("mixing__method") == "forgetting":
        state = state._replace(
            policy=state.policy._replace(
                forgotten=state.policy.forgotten + 1, was_right=~state.policy.was_right
            )
        )
    one, two, four = (step_and_scalars(trainer, state, np.arange(12)[None]) for trainer in trainers)
    assert_close(one, two)
    assert_close(one, four)
    assert (
        np.abs(one[0].collections["batch_stats"]["network_0"]["BatchNorm_0"]["mean"]).max() > 1e-3
    )


def test_both_blends_share_the_examples_and_each_label_follows_its_image():
    trainer = trainer_for(ensemble__method="single", mixing__method="mixup", mixing__blend="both")
    labels = np.arange(400) % 2
    images = np.broadcast_to(np.uint8(labels)[:, None, None, None], (400, 8, 8, 1))
    view = view_of(trainer, images, lambda batch: batch.blend(0.6), labels)
    pixels = view.inputs.reshape(400, -1)
    is_cut = np.isin(pixels, (0, 1)).all(1)
    assert 160 < is_cut.sum() < 240
    np.testing.assert_allclose(view.lam[0, ~is_cut], 0.6)
    np.testing.assert_allclose(view.targets[0, :, 1], pixels.mean(1), atol=1e-6)


@pytest.mark.slow
def test_a_deep_ensembles_member_trains_as_it_would_alone():
    deep = trainer_for(ensemble__method="deep", ensemble__size=2, **CONVNET)
    single = trainer_for(ensemble__method="single", **CONVNET)
    state, ids = deep.initial_state(), np.arange(128).reshape(2, 64)
    together = one_step(deep, state, ids)
    kernels = [state.params[f"network_{i}"]["Linear_0"]["kernel"] for i in (0, 1)]
    assert not np.allclose(*kernels)
    for i in (0, 1):
        start = single.initial_state()._replace(params={"network_0": state.params[f"network_{i}"]})
        alone = one_step(single, start, ids[i : i + 1])
        assert_close(alone.params["network_0"], together.params[f"network_{i}"])
        assert_close(
            alone.collections["batch_stats"]["network_0"],
            together.collections["batch_stats"][f"network_{i}"],
        )


def test_each_stream_and_epoch_has_its_own_order():
    first, second = (epoch_order(0, epoch, 103, 2, 10) for epoch in (1, 2))
    assert first.shape == (10, 2, 10)
    assert len(np.unique(first[:, 0])) == len(np.unique(first[:, 1])) == 100
    assert (first[:, 0] != first[:, 1]).any() and (first != second).any()


@pytest.mark.parametrize(("switch", "method"), [(1, "mixup"), (0, "none")])
def test_camixup_all_on_is_mixup_and_all_off_is_no_mixing(switch, method):
    trainer = trainer_for(mixing__method="camixup")
    state = trainer.initial_state()
    table = state.policy._replace(probability=state.policy.probability + switch)
    assert_close(
        one_epoch(trainer, state._replace(policy=table)),
        one_epoch(trainer_for(mixing__method=method)),
        0,
    )


def test_another_step_draws_another_lambda():
    trainer, ids = trainer_for(mixing__method="mixup"), np.arange(64)[None]
    state = trainer.initial_state()
    losses = [loss_of(trainer, state._replace(step=np.int32(step)), ids) for step in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.slow
def test_an_odd_batch_runs():
    trainer = trainer_for(train__batch_size=251, mixing__method="mixup")
    state, scalars = one_epoch(trainer)
    assert state.step == 4 and np.isfinite(scalars["loss"]).all()


@pytest.mark.slow
def test_the_tuned_path_gives_the_plain_paths_numbers():
    """The plain path is the accelerators': one dispatch loops over many steps."""
    overrides = {**CONVNET, "mixing__method": "mixup", "train__batch_size": 200}
    tuned = one_epoch(trainer_for(4, **overrides))
    assert_close(
        tuned, one_epoch(trainer_for(1, PLAIN._replace(steps_per_dispatch=3), **overrides))
    )
    assert tuned[0].step == 5


@pytest.mark.slow
def test_augmix_over_a_whole_batch_equals_the_cpus_loop():
    method, images = camix.augment.AugMix(), digits("digits").train.inputs[:16]
    keys = jax.random.split(jax.random.key(0), 16)
    looped, batched = (jax.jit(x)(keys, images) for x in (method.on_batch, jax.vmap(method)))
    np.testing.assert_allclose(looped, batched, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, CONVNET], ids=["many steps a dispatch", "one"])
def test_an_epoch_transfers_nothing_and_donates_its_state(overrides):
    trainer = trainer_for(2, **overrides)
    first = trainer.devices.replicate(trainer.initial_state())
    state, _ = trainer.train_epoch(first, 1)
    dispatches = trainer.feed.dispatches(trainer.step(2), trainer.order(2), 2)
    with jax.transfer_guard("disallow_explicit"):
        state, _ = feed.run(state, dispatches, lambda steps: None)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            trainer.feed.dispatches(trainer.step(3), trainer.order(3), 3)
    assert unreplicate(state.step) == 2 * trainer.steps_per_epoch
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first.params))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "size", "clean"),
    [
        ("single", 1, [False]),
        ("dropout", 4, [False]),
        ("deep", 2, [False, False]),
        ("batch", 1, [False]),
        ("batch", 2, [True, False]),
    ],
)
def test_only_a_batch_ensembles_first_member_skips_augmix(method, size, clean):
    trainer = trainer_for(ensemble__method=method, ensemble__size=size, augment__augmix=True)
    images = trainer.dataset.train.inputs[:64]
    views = view_of(trainer, images).inputs
    changed = (np.abs(views - images).max((2, 3, 4)) > 0).mean(1)
    assert [share == 0 for share in changed] == clean
    assert all(share > 0.9 for share in changed if share)
    assert len({view.tobytes() for view in views}) == len(clean)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [12, 0.5])
def test_the_jensen_shannon_loss_matches_numpy(weight):
    """The step's own three views go through the network by hand."""
    trainer = trainer_for(
        ensemble__method="single",
        model__depth=1,
        augment__augmix=True,
        augment__jensen_shannon=weight,
    )
    seen = []

    class Watched(Consistency):
        def views(self, key, batch):
            views = super().views(key, batch)
            jax.debug.callback(seen.append, jnp.concatenate([view.inputs for view in views]))
            return views

    assert trainer.recipe.loss == Consistency(weight)
    trainer.recipe = dataclasses.replace(trainer.recipe, loss=Watched(weight))
    state, train, info = trainer.initial_state(), trainer.dataset.train, trainer.dataset.info
    loss = loss_of(trainer, state, np.arange(64)[None])
    views = np.float64(seen[0])
    np.testing.assert_array_equal(views[0], train.inputs[:64])
    assert not np.allclose(views[1], views[0]) and not np.allclose(views[1], views[2])
    first, head = (state.params["network_0"][f"Linear_{i}"]["kernel"] for i in (0, 1))
    hidden = np.maximum((views.reshape(3, 64, -1) - info.mean[0]) / info.std[0] @ first, 0)
    probs = scipy.special.softmax(hidden @ head, -1)
    divergence = scipy.special.rel_entr(probs, probs.mean(0)).sum(-1).mean()
    clean = -np.log(probs[0, np.arange(64), train.labels[:64]]).mean()
    assert weight * divergence > 1e-3 and loss == pytest.approx(
        clean + weight * divergence, rel=1e-5
    )


def test_labels_can_be_mixed_by_another_lambda_than_inputs():
    """With hard labels and inputs that are wholly the partners', the loss is of swapped images."""
    mixup = camix.augment.mixup()
    policy = dataclasses.replace(
        mixup,
        draw=lambda state, key, pairs: jnp.zeros(pairs.ids.shape),
        label_lambda=lambda state, pairs, lam: lam + 1,
    )
    trainer = trainer_for(2, ensemble__method="single", model__depth=1, mixing__method=policy)
    state, train, info = trainer.initial_state(), trainer.dataset.train, trainer.dataset.info
    first, head = (state.params["network_0"][f"Linear_{i}"]["kernel"] for i in (0, 1))
    x = (train.inputs[np.arange(64) ^ 1].reshape(64, -1) - info.mean[0]) / info.std[0]
    log_probs = scipy.special.log_softmax(np.maximum(x @ first, 0) @ head, -1)
    expected = -log_probs[np.arange(64), train.labels[:64]].mean()
    assert loss_of(trainer, state, np.arange(64)[None]) == pytest.approx(expected, rel=1e-5)


def test_weight_decay_spares_rank_1_factors_which_can_learn_slower():
    trainer = trainer_for(
        **CONVNET, train__rank1_learning_rate_factor=0.25, train__decay_batch_norm=False
    )
    state = trainer.initial_state()
    params = jax.tree.map(np.ones_like, state.params)
    updates = updates_for(trainer, state, params, params)
    sizes = {
        f"{layer}.{name}": -x.mean() / (0.02 * 1.9)
        for layer, own in updates.items()
        for name, x in own.items()
    }
    expected = {
        "Linear_0.kernel": 1.01,
        "Linear_2.bias": 1.01,
        "Linear_0.r": 0.25,
        "Linear_0.s": 0.25,
        "BatchNorm_0.scale": 1,
    }
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_published_schedule():
    schedule = assemble.learner(schema.flatten(camix.load_config("cifar10"))).recipe.schedule
    epochs = np.array([0, 1, 99, 100, 199, 200, 225])
    np.testing.assert_allclose(
        schedule(9 * epochs, 250 * 9), [0.01, 0.1, 0.1, 0.02, 0.02, 0.004, 0.0008], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("cores", "batch", "expected"), [(3, 64, 2), (6, 128, 4), (10, 64, 8), (4, 7, 1)]
)
def test_a_cpus_device_count_always_fits_the_batch(monkeypatch, cores, batch, expected):
    monkeypatch.setattr(jax, "local_devices", lambda host: list(range(cores)))
    assert len(Devices.for_batch(batch)) == expected


def test_accelerators_that_do_not_divide_the_batch(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(camix.InputError, match=r"train.batch_size=63 .* 4 devices.* 64"):
        Devices.for_batch(63)
    assert len(Devices.for_prediction(63)) == 4
