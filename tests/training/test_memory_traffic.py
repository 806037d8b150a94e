"""What spares an accelerator bytes and transfers gives the plain path's numbers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CONVNET,
    assert_close,
    step_and_scalars,
    tiny_config,
    trainer_for,
)

import camix
from camix import trained
from camix.models import ops
from camix.models.ops import convolve, convolve_for_pool, max_pool
from camix.runs.journal import Checkpoints
from camix.runtime import devices
from camix.runtime.backend import ACCELERATOR, PLAIN


def value_and_gradients(function, *arguments):
    y, backward = jax.vjp(function, *arguments)
    return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((6, 3, 2, 4), {}), ((5, 4), {"use_scale": False}), ((4, 4, 3), {"axis": 1, "momentum": 0.5})],
)
def test_batch_norm_equals_flaxs_with_automatic_differentiation(shape, options):
    x = np.random.default_rng(0).normal(1, 2, shape).astype("f")
    ours, flaxs = ops.BatchNorm(**options), nn.BatchNorm(False, **options)
    start = jax.tree.map(lambda x: x + np.arange(4, dtype="f"), flaxs.init(jax.random.key(0), x))

    def outputs(layer):
        def apply(params, x):
            return layer.apply(start | {"params": params}, x, mutable=["batch_stats"])

        both = value_and_gradients(lambda *at: apply(*at)[0], start["params"], x)
        return both, apply(start["params"], x)[1]

    assert_close(*(jax.jit(outputs, static_argnums=0)(layer) for layer in (ours, flaxs)))


def test_the_gpus_paired_sums_equal_the_others(monkeypatch):
    first, second = np.random.default_rng(0).normal(size=(2, 12, 3, 2, 5)).astype("f")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cuda, default: cuda(*x))
    found = ops.Groups(members=2, count=3).sums(first, second)
    assert_close(found, np.stack([first, second]).reshape(2, 2, 3, -1, 5).sum((1, 3)))


@pytest.mark.parametrize("sides", [(7, 7), (4, 5), (3, 2), (4, 4)])
def test_a_trimmed_convolution_pools_to_the_whole_ones(sides):
    generator = np.random.default_rng(0)
    x, kernel = (generator.normal(size=size).astype("f") for size in [(2, *sides, 3), (3, 3, 3, 4)])

    def pooled(how):
        return value_and_gradients(lambda *both: max_pool(how(*both, 1)), x, kernel)

    assert_close(*(jax.jit(pooled, static_argnums=0)(x) for x in (convolve_for_pool, convolve)))
    assert convolve_for_pool(x, kernel, 1).shape[1:3] == tuple(side // 2 * 2 for side in sides)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batch", "rank1", "lora", "packed"])
def test_the_accelerators_step_is_the_plain_one(kind):
    settings = CONVNET | {"model__name": "airbench", "model__depth": 2, "model__whiten": True}
    settings |= {"ensemble__method": kind, "ensemble__size": 2}
    plain, lean = (trainer_for(2, choices, **settings) for choices in (PLAIN, ACCELERATOR))
    state, ids = plain.initial_state(), np.arange(64)[None]
    assert_close(step_and_scalars(plain, state, ids), step_and_scalars(lean, state, ids))


@pytest.mark.slow
def test_a_run_fetches_its_state_only_to_save_it(tmp_path, monkeypatch):
    fetched, fetch = [], devices.unreplicate

    def noting(tree):
        fetched.extend([int(fetch(tree.step))] if hasattr(tree, "params") else [])
        return fetch(tree)

    monkeypatch.setattr(devices, "unreplicate", noting)
    due = iter([False, True, False, False])
    monkeypatch.setattr(Checkpoints, "is_due", lambda self: next(due))
    camix.train(tiny_config(train__epochs=5, mixing__method="camixup"), tmp_path)
    steps = trainer_for().steps_per_epoch
    assert fetched == [2 * steps, 5 * steps]


@pytest.mark.slow
def test_an_earlier_epochs_state_can_be_read_later_and_does_not_pile_up_on_the_device():
    trainer = trainer_for(train__epochs=5)
    at_once = [epoch.state for epoch in trainer.epochs()]
    kept = list(trainer.epochs())
    assert [epoch._state._is_on_host for epoch in kept] == [True, True, True, False, False]
    assert_close([epoch.state for epoch in kept], at_once, 0)
    assert all(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(kept[-1].state))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batch", "dropout"])
def test_validation_is_one_dispatch_of_inputs_that_stay_on_the_device(kind, monkeypatch):
    noise = {"ensemble__options__fixed_noise": False} if kind == "dropout" else {}
    trainer = trainer_for(2, train__batch_size=8, ensemble__method=kind, **noise)
    state = trainer.devices.replicate(trainer.initial_state())
    inputs = trainer.dataset.held_out["validation"].inputs
    expected = trainer.predictor.logits(state.variables, inputs)
    trainer.validate(state, 1)
    calls, program = [], trainer.predictor.program()
    monkeypatch.setattr(
        trained.Predictor, "program", lambda *_: lambda *x: calls.append(1) or program(*x)
    )
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        assert_close(trainer.validate(state, 2), expected)
    assert calls == [1] and len(inputs) > 3 * trainer.predictor.size
