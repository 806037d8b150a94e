"""The policy `steered`, which softens each class's labels by its calibration gap."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import (
    cross_entropy,
    linear_model,
    loss_of,
    tiny_config,
)

import camix
from camix.augment.policies.feedback import steered
from camix.runs.folder import RunFolder

IDS = np.arange(64)[None]


def test_steered_labels_follow_the_inputs_by_their_classs_softness_or_wholly_if_ambiguous():
    lam = np.tile([[0.7], [0.7], [0.65], [0.65]], (16, 1))
    policy = dataclasses.replace(steered(), draw=lambda *_: jnp.asarray(lam.T))
    trainer, state, z, y = linear_model(mixing__method=policy)
    softness, other = np.linspace(0, 1, 10, dtype=np.float32), IDS[0] ^ 1
    state = state._replace(policy=state.policy._replace(softness=softness))
    partners = np.where(lam == 0.7, 0.3 * (y @ softness)[:, None], 0.35)
    targets = (1 - partners) * y + partners * y[other]
    expected = cross_entropy(lam * z + (1 - lam) * z[other], targets)
    assert loss_of(trainer, state, IDS) == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.slow
def test_steered_mixes_everything_and_hardens_labels_when_under_confident(tmp_path):
    policy, ids = steered(), jnp.zeros((2, 2000), int)
    state = policy.init(2, 2, 100)
    lam = policy.draw(state, jax.random.key(0), camix.augment.Pairs.of(ids, ids))
    assert scipy.stats.kstest(lam.ravel(), "uniform", (0.5, 0.5)).pvalue > 0.01
    members = jnp.array([[[1.0, 0.0]], [[0.9, 0.1]]])
    softness = policy.update(state, members, jnp.array([0])).softness
    np.testing.assert_allclose(softness, 0.5 - 4 * 0.05, atol=1e-6)
    camix.train(tiny_config(mixing__method="steered"), tmp_path)
    first, *_, last = (line["policy"]["softness"] for line in RunFolder(tmp_path).history())
    assert first == [0.5] * 10 and np.mean(last) < 0.25
