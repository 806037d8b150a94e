"""CutMix's boxes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    trainer_for,
    view_of,
)

import camix


def own_shares(policy, **overrides):
    """Of 20,000 images under CutMix at α = 1: the share of pixels, and of the label, kept."""
    trainer = trainer_for(
        mixing__method=policy, mixing__blend="cutmix", ensemble__method="single", **overrides
    )
    labels = np.arange(20_000) % 2
    lam = camix.augment.sample_lambda(jax.random.key(1), jnp.ones(len(labels)))
    images = np.broadcast_to(np.uint8(labels)[:, None, None, None], (len(labels), 32, 32, 1))
    view = view_of(trainer, images, labels=labels, lam=lam)
    pixels, label = view.inputs[0, 1::2].mean((1, 2, 3)), view.targets[0, 1::2, 1]
    np.testing.assert_allclose(pixels, label, atol=1e-6)
    return pixels


@pytest.mark.slow
def test_cutmix_under_mixup_has_the_published_boxes():
    """A box of side √(1 − λ), centred anywhere, keeps 1 − side / 4 of each side in the image."""
    side = np.sqrt(np.linspace(0, 1, 10_001))
    expected = np.mean((side * (1 - side / 4)) ** 2)
    assert expected == pytest.approx(0.32, abs=0.005)
    assert 1 - own_shares("mixup").mean() == pytest.approx(expected, abs=0.01)
    assert 1 - own_shares("mixup", mixing__fold_cutmix=True).mean() == pytest.approx(0.18, abs=0.01)


@pytest.mark.slow
def test_cutmix_under_camixup_swaps_roles_so_that_the_own_class_dominates():
    published = own_shares("mixup")
    np.testing.assert_allclose(own_shares("camixup"), np.maximum(published, 1 - published))
