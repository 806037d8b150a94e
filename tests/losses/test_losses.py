"""Losses, each against a calculation of its own."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import (
    assert_close,
    cross_entropy,
    linear_model,
    loss_of,
)

from camix.losses import LOSSES, Distillation, View

IDS = np.arange(64)[None]


def test_the_distillation_loss_is_the_kl_divergence_at_its_temperature():
    generator = np.random.default_rng(0)
    own, inputs = generator.normal(size=(2, 2, 5, 3))
    found = Distillation(2.0, lambda x: 3 * x)(
        [jnp.array(own)], [View(jnp.array(inputs), None, None)]
    )
    wanted, probs = (scipy.special.softmax(x / 2, -1) for x in (3 * inputs, own))
    assert_close(found, 4 * scipy.special.rel_entr(wanted, probs).sum(-1))


def test_focal_loss_is_flsd_53_and_its_gradient_flows_through_the_weight():
    def loss(probs, targets, **options):
        view = View(None, jnp.array(targets), None)
        return LOSSES["focal"](**options)([jnp.log(jnp.array(probs))], [view])

    easy, hard = -(0.1**3) * np.log(0.9), -(0.9**5) * np.log(0.1)
    found = loss([[0.9, 0.1]] * 3, [[1, 0], [0, 1], [0.75, 0.25]])
    np.testing.assert_allclose(found, [easy, hard, 0.75 * easy + 0.25 * hard], rtol=1e-5)
    slope = jax.grad(lambda p: loss([p, 1 - p], [1, 0]))(0.6)
    assert slope == pytest.approx(3 * 0.4**2 * np.log(0.6) - 0.4**3 / 0.6, rel=1e-5)
    assert np.isfinite(jax.grad(lambda p: loss([p, 1e-30], [1, 0], gamma=0.5))(1.0))


def test_regmixup_is_the_mean_of_the_clean_and_the_mixed_loss():
    trainer, state, z, y = linear_model(train__loss="regmixup", train__loss_options__alpha=1e6)
    other = IDS[0] ^ 1
    expected = cross_entropy(z, y) + cross_entropy((z + z[other]) / 2, (y + y[other]) / 2)
    assert loss_of(trainer, state, IDS) == pytest.approx(expected.mean() / 2, rel=1e-3)


@pytest.mark.slow
def test_mit_unmixes_a_linear_model_to_its_clean_loss():
    trainer, state, z, y = linear_model(train__loss="mit")
    expected = cross_entropy(z, y).mean()
    assert loss_of(trainer, state, IDS) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_mits_lambdas_are_beta_draws_redrawn_until_they_have_the_margin(generator):
    batch, keys = types.SimpleNamespace(blend=lambda lam: lam), jax.random.key(0)
    high, low = jax.vmap(lambda key: LOSSES["mit"]().views(key, batch))(jax.random.split(keys, 500))
    folded = 0.5 + np.abs(generator.beta(0.5, 0.5, (2, 20_000)) - 0.5)
    gaps = folded[0] - (1 - folded[1])
    assert (low <= 0.5).all() and (high >= 0.5).all() and (high - low >= 0.5).all()
    assert scipy.stats.ks_2samp(high - low, gaps[gaps >= 0.5]).pvalue > 0.01
