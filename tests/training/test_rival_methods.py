"""The leaderboard's other kinds, losses and policies learn, resume and agree across devices."""

import jax
import numpy as np
import pytest
from helpers import (
    CONVNET,
    assert_close,
    interrupted,
    one_step,
    saved_logits,
    tiny_config,
    trainer_for,
)

import camix
from camix.augment.policies import POLICIES

RIVALS = {
    name: {"ensemble__method": name}
    for name in ("mimo", "packed", "rank1", "sngp", "tabm", "turned")
} | {
    name: {"ensemble__method": "single", "train__loss": name}
    for name in ("focal", "regmixup", "mit")
}
METHODS = RIVALS | {"steered": {"mixing__method": "steered"}}


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", RIVALS)
def test_it_takes_every_policy_or_says_why_not(name, generator):
    for policy in POLICIES:
        if name == "mit" and policy != "none":
            with pytest.raises(camix.InputError, match=r"own λ.*mixing\.method=none"):
                trainer_for(**RIVALS[name], mixing__method=policy)
            continue
        trainer = trainer_for(**RIVALS[name], mixing__method=policy)
        state, ids = trainer.devices.replicate(trainer.initial_state()), trainer.order(1)[0]
        members, (batch,) = trainer.model.members(train=False), trainer.feed.stream(ids[None], 1)
        logits = generator.normal(size=(members, len(trainer.dataset.held_out["validation"]), 10))
        state = trainer.end_epoch(state, np.float32(logits), epoch=1)
        step = trainer.devices.map(trainer.step(1).__call__)
        shapes = jax.tree.map(np.shape, jax.eval_shape(step, state, batch)[0])
        assert shapes == jax.tree.map(np.shape, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in METHODS if name != "rank1"])
def test_it_agrees_on_1_and_2_devices(name):
    """Rank-1 BNN's samples, like dropout's masks, are each device's own."""
    own = {key: value for key, value in CONVNET.items() if "start" not in key}
    trainers = [trainer_for(devices, **METHODS[name], **own) for devices in (1, 2)]
    state, ids = trainers[0].initial_state(), trainers[0].order(1)[0]
    first, second = (one_step(trainer, state, ids) for trainer in trainers)
    assert_close(first.params, second.params)
    assert_close(first.collections, second.collections, atol=1e-3)  # SNGP's sums reach 60.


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
