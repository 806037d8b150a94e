"""Lookahead, and the airbench recipe's updates."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import (
    CONVNET,
    assert_close,
    one_step,
    tiny_config,
    trainer_for,
)

import camix
from camix.runs import assemble, schema
from camix.runs.folder import RunFolder

pytestmark = pytest.mark.slow

IDS = np.arange(64)[None]


def test_lookahead_matches_numpy():
    settings = {**CONVNET, "train__epochs": 1, "train__batch_size": 64}
    plain, trainer = trainer_for(**settings), trainer_for(**settings, train__lookahead=5)
    total, state = trainer.recipe.steps(len(trainer.dataset.train)), trainer.initial_state()
    state = one_step(trainer, state._replace(step=np.int32(total - 2)), IDS)
    assert_close(state.average, trainer.initial_state().variables, 0)  # Not due yet.
    own, mean = (x["params"]["network_0"]["Linear_0"] for x in (state.variables, state.average))
    assert (own["s"] != mean["s"]).any()
    for step in (total - 5, total):
        before, kept = state._replace(step=np.int32(step - 1)), 0.95**5 * (step / total) ** 3
        ahead = one_step(plain, before._replace(average=None), IDS).variables
        expected = jax.tree.map(lambda a, b, k=kept: k * a + (1 - k) * b, state.average, ahead)
        after = one_step(trainer, before, IDS)
        assert_close(after.variables, expected, 1e-6)
        assert_close(after.average, expected, 1e-6)


@dataclasses.dataclass(frozen=True)
class Pruned(camix.models.Single):
    def end_epoch(self, variables, is_last):
        variables["params"]["network_0"]["Linear_0"]["kernel"][0] = 0
        return variables


def test_the_average_follows_what_a_kind_sets(tmp_path):
    camix.train(tiny_config(train__lookahead=5, train__epochs=1), tmp_path, kind=Pruned())
    average = RunFolder(tmp_path).checkpoints._read(1).average
    kernel = average["params"]["network_0"]["Linear_0"]["kernel"]
    assert not kernel[0].any() and kernel[1:].all()


def test_the_recipes_updates_equal_pytorchs():
    """airbench94 sums its losses, and gives its rate and decay for each 1,024 examples."""
    torch = pytest.importorskip("torch")
    published = {"train.batch_size": 1024, "train.learning_rate": 1.5}
    settings = schema.flatten(camix.load_config("cifar10_fast", published))
    rule = assemble.learner(settings).recipe.update_rule(
        {"batch_stats": {"norm": {"var": 1}}}, 10_240
    )
    params = {"conv": {"kernel": np.float32(0.5)}, "norm": {"bias": np.float32(0.5)}}
    moments = rule.init(params)

    @jax.jit
    def update(grads, moments, params):
        return rule.update(lambda _: (grads, None), params, moments, None)[:2]

    tensors = [torch.tensor(0.5, requires_grad=True) for _ in range(2)]
    groups = [
        {"params": [tensor], "lr": 1.5 * scale, "weight_decay": 0.00133 / scale}
        for tensor, scale in zip(tensors, (1, 64), strict=True)
    ]
    sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        sgd, lambda step: np.interp(step, [0, 23, 100], [0.2, 1, 0.07])
    )
    for gradient in np.random.default_rng(0).normal(size=100).astype("f") / 1000:
        updates, moments = update(jax.tree.map(lambda _, g=gradient: g, params), moments, params)
        params = jax.tree.map(np.add, params, updates)
        for tensor in tensors:
            tensor.grad = torch.tensor(gradient)
        sgd.step()
        schedule.step()
    assert jax.tree.leaves(params) == pytest.approx([x.item() for x in tensors], rel=1e-4)
