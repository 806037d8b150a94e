"""The trainer used directly, on arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    CONVNET,
    LINEAR,
    assert_close,
    digits,
    loss_of,
    saved_logits,
    tiny_config,
    trainer_for,
)

import camix
from camix import InputError
from camix.losses import CrossEntropy

IDS = np.arange(64)[None]


def test_the_trainer_runs_on_arrays_and_goes_on_from_any_epoch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = (x[:, 0] > 0) + 2 * (x[:, 1] > 0)
    recipe = camix.Recipe(
        functools.partial(camix.models.mlp, width=32),
        policy=camix.augment.camixup(),
        schedule=camix.optim.Cosine(0.02),
        epochs=3,
        batch_size=50,
    )
    trainer = camix.Trainer.on_arrays(recipe, (x[:500], y[:500]), (x[500:], y[500:]))
    first, second, last = trainer.epochs()
    assert [each.number for each in trainer.epochs(first.state)] == [2, 3]
    (again,) = trainer.epochs(second.state)
    assert_close(again.state, last.state, 0)
    assert last.scalars["loss"].shape == (10,) and not first.policy.probability.any()
    logits = trainer.finish(last.state)(x[500:])
    assert_close(logits, last.logits, 0)
    assert (logits.mean(0).argmax(-1) == y[500:]).mean() > 0.9
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="counting from 0"):
        camix.Trainer.on_arrays(recipe, (x, np.where(y, "a", "b")), (x, np.where(y, "a", "b")))


@pytest.mark.slow
def test_losses_that_hold_different_arrays_never_share_a_compiled_step():
    @dataclasses.dataclass(frozen=True, eq=False)
    class Taught(CrossEntropy):
        teacher: np.ndarray

        def __call__(self, logits, views):
            return 0 * super().__call__(logits, views) + jnp.asarray(self.teacher)[views[0].ids]

    for scale in (1, 2):
        trainer = trainer_for(**LINEAR, train__loss=Taught(scale * np.arange(1006.0)))
        assert loss_of(trainer, trainer.initial_state(), IDS) == scale * 31.5


@pytest.mark.slow
def test_a_finished_run_gives_its_weights_its_data_and_pure_functions(tmp_path):
    camix.train(tiny_config(**CONVNET, ensemble__method="single", train__epochs=1), tmp_path)
    trained, test = camix.load(tmp_path).trained, digits("digits").held_out["test"].inputs[:9]
    variables, head = trained.variables, trained.variables["params"]["network_0"]["Linear_2"]
    assert_close(jax.jit(trained.forward)(variables, test), saved_logits(tmp_path)[:, :9])
    features = jax.jit(trained.features)(variables, test)
    assert_close(features @ head["kernel"] + head["bias"], saved_logits(tmp_path)[:, :9])
    grads = jax.jit(jax.jacfwd(lambda own: trained.forward(own, test)[0, 0, 3]))(variables)
    assert_close(grads["params"]["network_0"]["Linear_2"]["kernel"][:, 3], features[0, 0])
    np.testing.assert_array_equal(trained.training_set().inputs, trainer_for().dataset.train.inputs)
