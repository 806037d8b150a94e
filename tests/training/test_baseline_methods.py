"""Each optimiser, posterior and augmentation of the leaderboard trains with each kind."""

import numpy as np
import pytest
from helpers import (
    CONVNET,
    TINY_FLAGS,
    assert_close,
    interrupted,
    saved_logits,
    tiny_config,
    trainer_for,
)

import camix
from camix import InputError
from camix.models.kinds import KINDS
from camix.runs.inspection import count_flops

BASELINES = [
    *({"train.optimizer": name} for name in ("sam", "muon", "ivon")),
    *({"posterior.method": name} for name in ("swa", "swag", "snapshots", "laplace")),
    {"augment.method": "trivial"},
]
TRACED_TOGETHER = [("sam", "swag"), ("muon", "snapshots"), ("ivon", "swa"), ("trivial", "laplace")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_baseline_fits_each_kind_or_says_why_not(kind):
    """The step is traced, under CAMixup. The posteriors' fits are run, on untrained weights."""
    base = {k.replace("__", "."): x for k, x in CONVNET.items() if "start" not in k}
    base |= {"posterior.options.samples": 1, "train.epochs": 4, "data.train_limit": 128}
    base |= {"ensemble.method": kind, "ensemble.size": 2, "mixing.method": "camixup"}
    accepted, refused = {}, {}
    for baseline in BASELINES:
        (name,) = baseline.values()
        try:
            trainer = trainer_for(**base | baseline)
        except InputError as error:
            refused[name] = str(error)
            continue
        accepted[name] = baseline
        if name in ("swa", "laplace"):
            logits = trainer.finish(trainer.initial_state())(trainer.dataset.train.inputs[:3])
            assert np.isfinite(logits).all()
    for names in TRACED_TOGETHER:
        together = {k: x for name in names for k, x in accepted.get(name, {}).items()}
        trainer = trainer_for(**base | together)
        assert count_flops(trainer.recipe, trainer.dataset)["training"]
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
