"""Mixup, CutMix and the policies that choose what to mix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from camix import augment
from camix.augment import Pairs, Table

KEY = jax.random.key(0)


def pairs_of(labels, members=2):
    labels = jnp.tile(jnp.array(labels), (members, 1))
    return Pairs.of(jnp.broadcast_to(jnp.arange(labels.shape[1]), labels.shape), labels)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 4.0, 50.0])
def test_lambda_is_a_folded_beta(alpha):
    lam = np.asarray(augment.sample_lambda(KEY, jnp.full(50_000, alpha)))
    points = np.linspace(0.5, 0.999, 40)
    expected = 2 * scipy.stats.beta(alpha, alpha).cdf(points) - 1
    np.testing.assert_allclose((lam[:, None] <= points).mean(0), expected, atol=0.008)


def test_lambda_stays_in_range_for_extreme_alpha():
    lam = augment.sample_lambda(KEY, jnp.array([[1e-4], [1e4]]) * jnp.ones(50_000))
    assert ((lam >= 0.5) & (lam <= 1)).all()


def test_lambda_differs_by_example_member_and_key():
    policy, pairs = augment.mixup(), pairs_of([0, 1, 2, 0])
    first, again, other = (
        policy.draw(policy.init(2, 3, 4), key, pairs) for key in (KEY, KEY, jax.random.key(1))
    )
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 16


def test_an_examples_own_label_decides():
    table = Table(jnp.array([[1.0, 0.0], [0.0, 1.0]]), jnp.ones((2, 2)))
    lam = augment.camixup().draw(table, KEY, pairs_of([0, 1]))
    np.testing.assert_array_equal(lam < 1, [[True, False], [False, True]])


def test_camixup_decides_for_each_member_and_keeps_absent_classes():
    labels = jnp.array([0, 0, 1, 1])
    sure, unsure = [0.9, 0.1, 0], [0.6, 0.4, 0]
    one = [0.05, 0.95, 0]
    probs = jnp.array([[sure, sure, sure, one], [unsure, one, one, one]])
    start = Table(jnp.array([[1.0, 0, 1], [0, 1, 0]]), jnp.ones((2, 3)))
    assert not augment.camixup().init(2, 3, 9).probability.any()
    np.testing.assert_array_equal(
        augment.camixup().update(start, probs, labels).probability, [[0, 1, 1], [1, 0, 0]]
    )
    together = augment.camixup(decide_by="ensemble").update(start, probs, labels)
    np.testing.assert_array_equal(together.probability, [[1, 0, 1], [1, 0, 0]])


def test_camixup_mixes_when_accuracy_equals_confidence():
    policy = augment.camixup()
    table = policy.update(policy.init(1, 2, 9), jnp.array([[[1.0, 0.0]]]), jnp.array([0]))
    assert table.probability[0, 0] == 1


def test_feedback_follows_the_ensembles_shrunk_gap_by_predicted_class():
    generator = np.random.default_rng(0)
    probs = generator.dirichlet([0.4, 0.3, 0.2, 1e-3], (3, 400))
    probs[..., 3] = 0  # Never predicted, though sometimes the label.
    mean = probs.mean(0)
    labels = np.where(generator.random(400) < 0.45, mean.argmax(-1), generator.integers(0, 4, 400))
    gaps = mean.max(-1) - (mean.argmax(-1) == labels)
    expected = [
        0.5 + 4 * np.append(gaps[mean.argmax(-1) == k], [gaps.mean()] * 50).mean() for k in range(4)
    ]
    assert 0 < min(expected) < max(expected) < 1
    table = augment.feedback().update(Table.full(3, 4, 0.5, 1.0), jnp.array(probs), labels)
    np.testing.assert_allclose(table.probability, [expected] * 3, atol=1e-5)


@pytest.mark.parametrize("accuracy, settled", [(0.5, 1), (0.8, 0.5), (1.0, 0)])
def test_feedback_settles_where_confidence_meets_accuracy(accuracy, settled):
    """The model's confidence falls from 0.9 to 0.7 as it mixes more."""
    policy, labels = augment.feedback(), (np.arange(100) >= 100 * accuracy).astype(int)
    table = policy.init(1, 2, 100)
    assert not table.probability.any()
    for _ in range(12):
        confidence = 0.9 - 0.2 * table.probability[0, 0]
        table = policy.update(
            table, jnp.tile(jnp.array([confidence, 1 - confidence]), (1, 100, 1)), labels
        )
    np.testing.assert_allclose(table.probability, settled, atol=1e-4)


def test_forgetting_counts_right_to_wrong_and_mixes_above_the_median():
    policy, pairs = augment.forgetting(), pairs_of([0] * 6, members=1)
    memory = policy.init(1, 2, 6)
    assert (policy.draw(memory, KEY, pairs) == 1).all()
    for right in ([1, 1, 1, 1, 1, 0], [0, 0, 0, 0, 1, 0], [1, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1]):
        memory = policy.observe(memory, pairs, jax.nn.one_hot(1 - jnp.array([right]), 2))
    memory = policy.update(memory, None, None)
    np.testing.assert_array_equal(memory.forgotten, [[2, 1, 1, 1, 0, 0]])
    np.testing.assert_array_equal(policy.draw(memory, KEY, pairs) < 1, [[1, 1, 0, 0, 0, 0]])


def test_mix_and_smoothing_on_literal_numbers():
    labels = augment.smooth_labels(jnp.array([[0, 1]]), 2, 0.2)
    mixed = augment.mix(jnp.array([[0.75, 1.0]]), labels, augment.partners(labels))
    np.testing.assert_allclose(mixed, [[[0.7, 0.3], [0.1, 0.9]]], atol=1e-6)


def test_cutmix_reports_the_share_that_it_kept():
    own, partner = jnp.ones((12, 20, 3)), jnp.zeros((12, 20, 3))
    lam = jnp.linspace(0.5, 1, 200)
    images, kept = jax.vmap(augment.cutmix, (0, 0, None, None))(
        jax.random.split(KEY, 200), lam, own, partner
    )
    np.testing.assert_allclose(images.mean((1, 2, 3)), kept, atol=1e-5)
    assert kept[-1] == 1
    assert 0.5 < (1 - kept).sum() / (1 - lam).sum() < 1  # The border cuts some boxes.


def test_crop_and_flip_reach_every_placement():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    keys, padded = jax.random.split(KEY, 200), np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = jax.vmap(lambda key: augment.random_crop(key, image, 1))(keys)
    assert {x.tobytes() for x in np.asarray(crops)} == {
        padded[i : i + 4, j : j + 4].tobytes() for i, j in np.ndindex(3, 3)
    }
    flips = jax.vmap(lambda key: augment.random_flip(key, image))(keys)
    assert {x.tobytes() for x in np.asarray(flips)} == {image.tobytes(), image[:, ::-1].tobytes()}
