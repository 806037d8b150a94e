"""Gradient accumulation, and the check that chooses the number of micro-batches."""

import re

import jax
import numpy as np
import pytest
from helpers import (
    CONVNET,
    TINY_FLAGS,
    assert_close,
    one_step,
    slow,
    step_and_scalars,
    trainer_for,
)

import camix
from camix.runs import inspection
from camix.runtime import process
from camix.runtime.backend import PLAIN

SGD = {"train__optimizer": "sgd", "model__depth": 1}
IDS = np.arange(64)[None]


@pytest.mark.parametrize(
    ("devices", "overrides"),
    [
        (1, SGD | {"mixing__method": "mixup", "mixing__blend": "manifold"}),
        *slow(
            (2, CONVNET | {"model__norm_group": 4, "mixing__method": "mixup"}),
            (2, SGD | {"mixing__method": "forgetting", "train__loss": "regmixup"}),
            (2, SGD | {"ensemble__method": "sngp"}),
            (1, SGD | {"ensemble__method": "mimo"}),
            (1, SGD | {"ensemble__method": "deep", "ensemble__size": 2}),
        ),
    ],
)
def test_parts_give_the_whole_batchs_state(devices, overrides):
    whole, parts = (trainer_for(devices, **overrides, train__accumulate=n) for n in (1, 4))
    state, ids = whole.initial_state(), whole.order(1)[0]
    for _ in range(2):
        expected, found = (step_and_scalars(each, state, ids) for each in (whole, parts))
        assert_close(found, expected, 1e-4)
        state = expected[0]


@pytest.mark.slow
def test_without_groups_each_part_has_its_own_statistics():
    parts = trainer_for(**CONVNET, train__accumulate=2)
    groups, state = trainer_for(**CONVNET, model__norm_group=32), parts.initial_state()
    assert_close(one_step(parts, state, IDS), one_step(groups, state, IDS))


@pytest.mark.slow
def test_each_part_has_its_own_dropout():
    settings = SGD | {"ensemble__method": "dropout", "ensemble__dropout_rate": 0.5}
    trainer = trainer_for(**settings, train__batch_size=2, train__accumulate=2)
    state = trainer.initial_state()
    after = one_step(trainer, state, [[5, 5]])
    step = jax.tree.map(lambda a, b: a - b * (1 - 0.02 * 1.9 * 0.01), after.params, state.params)
    moved = np.abs(step["network_0"]["Linear_1"]["kernel"]).max(1) > 1e-6
    x = trainer.model.preprocess(trainer.dataset.train.inputs[5]).ravel()
    is_active = x @ state.params["network_0"]["Linear_0"]["kernel"] > 0
    assert moved.sum() / is_active.sum() > 0.6  # One mask keeps a half, and two three quarters.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train.accumulate=5", "train.accumulate=5 must divide train.batch_size=64"),
        ("train.accumulate=4 model.norm_group=32", "in train.accumulate=4 micro-batches"),
        ("train.accumulate=64 mixing.method=mixup mixing.blend=manifold", "an even number"),
    ],
)
def test_parts_that_cut_the_batch_badly_are_refused(cli, tmp_path, flags, message):
    flags = [f"--config.{flag}" for flag in flags.split()]
    assert message in cli("train", *flags, f"--workdir={tmp_path}/run", status=2)


@pytest.mark.slow
def test_a_step_that_is_too_large_names_the_parts_that_fit(cli, tmp_path, monkeypatch):
    settings = {"model.name": "convnet", "model.width": 8, "model.depth": 1}
    settings |= {"train.batch_size": 512, "train.epochs": 1}
    flags = [*TINY_FLAGS, *(f"--config.{key}={x}" for key, x in settings.items())]
    whole = trainer_for(4, **settings)
    room = inspection.step_bytes(whole) * 2 // 3
    monkeypatch.setattr(process, "available_bytes", lambda: 4 * room)
    message = cli("train", *flags, f"--workdir={tmp_path}", status=2)
    parts = int(re.search(r"--config.train.accumulate=(\d+)", message)[1])
    assert "BatchNorm" in message and not any(tmp_path.iterdir())
    fewer, enough = (trainer_for(4, **settings, train__accumulate=n) for n in (parts // 2, parts))
    assert inspection.step_bytes(enough) <= room < inspection.step_bytes(fewer)
    cli("train", *flags, f"--config.train.accumulate={parts}", f"--workdir={tmp_path}")
    assert camix.load(tmp_path).predict(whole.dataset.train.inputs[:3]).probs.shape == (3, 10)


@pytest.mark.slow
def test_a_run_compiles_only_in_its_first_epoch_and_when_it_freezes_more(caplog):
    """With an accelerator's choices, a frozen bias, and 17 steps where 8 a dispatch are wanted."""
    settings = CONVNET | {"model__whiten": True, "train__epochs": 5, "train__batch_size": 58}
    trainer = trainer_for(
        2, PLAIN._replace(steps_per_dispatch=8), **settings, mixing__method="camixup"
    )
    jax.clear_caches()
    compiled, biases = [], []
    with jax.log_compiles():
        inspection.step_bytes(trainer)
        for epoch in trainer.epochs():
            compiled.append(re.findall(r"Finished XLA compilation of jit\((\w+)", caplog.text))
            biases.append(epoch.state.params["network_0"]["whitening"]["bias"].tobytes())
    assert trainer.steps_per_epoch == 17
    assert compiled[0].count("steps") == 1 and compiled[2] == compiled[0]
    assert compiled[4] == compiled[3] == [*compiled[0], "steps"]
    assert [biases.index(each) for each in biases] == [0, 1, 2, 2, 2]
