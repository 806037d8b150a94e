"""AugMix's operations and chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from camix.augment import augmix, image_ops, jensen_shannon
from camix.augment.augmix import OPERATIONS, apply_operation, draw_choices
from camix.augment.image_ops import TONES, WARPS

PHOTO = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((40, 32)))
apply = jax.jit(apply_operation)


def with_pillow(pixels, name, level, sign):
    image = Image.fromarray(pixels.squeeze())

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    operations = {
        "autocontrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "posterize": lambda: ImageOps.posterize(image, 4 - int(0.4 * level)),
        "solarize": lambda: ImageOps.solarize(image, 256 - int(25.6 * level)),
        "rotate": lambda: image.rotate(sign * int(3 * level), Image.BILINEAR),
        "shear_x": lambda: affine(1, sign * 0.03 * level, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, sign * 0.03 * level, 1, 0),
        "translate_x": lambda: affine(1, 0, sign * int(level * image.width / 30), 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, sign * int(level * image.height / 30)),
    }
    return np.asarray(operations[name]()).reshape(pixels.shape).astype(int)


def cases(name):
    generator = np.random.default_rng(OPERATIONS.index(name))
    for index in range(30):
        low = generator.integers(0, 200)
        noise = generator.integers(low, generator.integers(low + 1, 257), PHOTO.shape, np.uint8)
        pixels = [PHOTO, PHOTO[..., :1], PHOTO // 3 + 20, noise, noise, np.full_like(PHOTO, 7)][
            index % 6
        ]
        level, sign = generator.uniform(0.1, 9.9), float(generator.choice([-1, 1]))
        ours = apply(pixels, OPERATIONS.index(name), level, sign)
        yield np.asarray(ours, int), with_pillow(pixels, name, level, sign)


@pytest.mark.parametrize("name", TONES)
def test_tone_operations_equal_pillows(name):
    for ours, pillows in cases(name):
        np.testing.assert_array_equal(ours, pillows)


@pytest.mark.parametrize("name", WARPS)
def test_warps_are_within_one_level_of_pillows(name):
    for ours, pillows in cases(name):
        assert np.abs(ours - pillows).max() <= 1


def test_autocontrast_equals_pillows_over_many_ranges():
    bounds = np.sort(np.random.default_rng(0).integers(0, 256, (2000, 2)))
    images = (
        np.arange(256).clip(bounds[:, :1], bounds[:, 1:]).astype(np.uint8).reshape(-1, 16, 16, 1)
    )
    ours = jax.jit(jax.vmap(lambda x: image_ops.look_up(x, image_ops.autocontrast_table(x))))(
        images
    )
    np.testing.assert_array_equal(ours, [with_pillow(x, "autocontrast", 1, 1) for x in images])


@pytest.mark.slow
def test_views_differ_by_key_and_not_by_how_they_are_batched():
    keys = jax.random.split(jax.random.key(0), 24)
    together = np.asarray(jax.jit(jax.vmap(augmix, (0, None)))(keys, PHOTO))
    in_turn = jax.lax.map(lambda key: augmix(key, jnp.asarray(PHOTO)), keys)
    np.testing.assert_allclose(together, in_turn, atol=1.001)
    assert np.abs(together - in_turn).mean() < 0.01
    assert len({view.tobytes() for view in together}) == 24
    assert together.min() >= 0 and together.max() <= 255.001
    assert 2 < np.abs(together - PHOTO).mean() < 30


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0, 5.0])
def test_weights_are_dirichlet_and_m_is_beta(alpha):
    keys = jax.random.split(jax.random.key(0), 20_000)
    drawn = jax.jit(jax.vmap(lambda key: draw_choices(key, 3.0, alpha)))(keys)
    points = np.linspace(0.02, 0.98, 25)
    for values, rest in [(drawn.m, alpha), *((w, 2 * alpha) for w in drawn.weights.T)]:
        below = (np.asarray(values)[:, None] < points).mean(0)
        np.testing.assert_allclose(below, scipy.stats.beta.cdf(points, alpha, rest), atol=0.013)
    np.testing.assert_allclose(drawn.weights.sum(-1), 1, atol=1e-6)


def test_jensen_shannon_matches_scipy():
    logits = np.random.default_rng(0).normal(size=(3, 5, 4))
    probs = scipy.special.softmax(logits, -1)
    expected = scipy.stats.entropy(probs.mean(0), axis=-1) - scipy.stats.entropy(
        probs, axis=-1
    ).mean(0)
    np.testing.assert_allclose(jensen_shannon(logits), expected, atol=1e-6)
