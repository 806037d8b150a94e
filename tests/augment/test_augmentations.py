"""Crops, flips, Cutout and TrivialAugment."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    loss_of,
    slow,
    trainer_for,
    view_of,
)
from PIL import Image, ImageEnhance, ImageOps

import camix
from camix.augment import TrivialAugment, random_crop, trivial
from camix.trainer import Views

IDS = np.arange(64)[None]


@pytest.mark.parametrize("channels", [3, *slow(1)])
def test_trivial_augments_operations_are_pillows(channels):
    pixels = np.random.default_rng(0).integers(20, 230, (24, 40, channels), np.uint8)
    image, apply = Image.fromarray(pixels.squeeze()), jax.jit(trivial.apply_operation)

    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    for level, sign in itertools.product([0, 2, 3, 11, 23, 30], [1, -1]):
        share = sign * level / 30
        expected = {
            "autocontrast": ImageOps.autocontrast(image),
            "equalize": ImageOps.equalize(image),
            "posterize": ImageOps.posterize(image, 8 - round(level / 5)),
            "solarize": ImageOps.solarize(image, np.linspace(255, 0, 31)[level]),
            "rotate": image.rotate(135 * share, Image.BILINEAR),
            "shear_x": affine(1, 0.99 * share, 0, 0, 1, 0),
            "shear_y": affine(1, 0, 0, 0.99 * share, 1, 0),
            "translate_x": affine(1, 0, int(32 * share), 0, 1, 0),
            "translate_y": affine(1, 0, 0, 0, 1, int(24 * share)),
            "identity": image,
        }
        for name in trivial.BLENDS:
            expected[name] = getattr(ImageEnhance, name.title())(image).enhance(1 + 0.99 * share)
        for number, name in enumerate(trivial.OPERATIONS):
            found = np.asarray(apply(pixels, number, level, sign)).squeeze()
            errors = np.abs(found - np.asarray(expected[name]))
            # A pixel whose source is exactly on the border can fall either side of it.
            worst = np.quantile(errors, 0.99) if name in trivial.WARPS else errors.max()
            assert worst <= (name in trivial.WARPS + trivial.BLENDS), (name, level, sign)


def test_trivial_augment_draws_every_operation_strength_and_sign_alike(monkeypatch):
    monkeypatch.setattr(trivial, "apply_operation", lambda image, *choices: jnp.stack(choices))
    keys = jax.random.split(jax.random.key(0), 30_000)
    drawn = jax.vmap(TrivialAugment(), (0, None))(keys, jnp.zeros((2, 2, 3))).T
    for values, wanted in zip(drawn, [range(14), range(31), [-1, 1]], strict=True):
        found, counts = np.unique(values, return_counts=True)
        assert list(found) == list(wanted) and counts.max() < 1.2 * counts.min()


def test_a_reflected_crop_is_a_window_of_numpys():
    image = np.arange(30, dtype=np.uint8).reshape(5, 6, 1)
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], "reflect")
    crops = jax.vmap(lambda key: random_crop(key, image, 2, "reflect"))(
        jax.random.split(jax.random.key(0), 300)
    )
    windows = {padded[i : i + 5, j : j + 6].tobytes() for i, j in np.ndindex(5, 5)}
    assert {np.asarray(crop).tobytes() for crop in crops} == windows


@pytest.mark.slow
def test_each_example_is_flipped_in_every_other_epoch_wherever_it_comes():
    trainer = trainer_for(
        ensemble__method="single", augment__flip=True, augment__alternate_flips=True
    )
    image = np.arange(4, dtype=np.uint8).reshape(2, 2, 1)

    def flipped(ids, epoch):
        images, step = np.broadcast_to(image, (ids.size, 2, 2, 1)), epoch * trainer.steps_per_epoch
        return view_of(trainer, images, Views.clean, ids=ids, step=step).inputs[0, :, 0, 0, 0] == 1

    first = flipped(jnp.array(IDS), 0)
    assert 20 < first.sum() < 44
    np.testing.assert_array_equal(flipped(jnp.array(IDS[:, ::-1]), 1), ~first[::-1])
    np.testing.assert_array_equal(flipped(jnp.array(IDS), 2), first)


@pytest.mark.slow
def test_the_step_flips_by_its_epoch():
    trainer = trainer_for(augment__flip=True, augment__alternate_flips=True)
    state, last = trainer.initial_state(), trainer.steps_per_epoch - 1
    start, end, second, third = (
        loss_of(trainer, state._replace(step=np.int32(step)), IDS)
        for step in (0, last, last + 1, 2 * last + 2)
    )
    assert start == end == third != second


@pytest.mark.slow
def test_cutout_covers_one_whole_square_with_the_datas_mean():
    trainer = trainer_for(
        ensemble__method="single", augment__method="cutout", augment__options__size=3
    )
    views = view_of(trainer, np.full((400, 5, 6, 1), 255, np.uint8)).inputs[0, ..., 0]
    expected = np.full((12, 5, 6), 255, "f")
    for image, (top, left) in zip(expected, np.ndindex(3, 4), strict=True):
        image[top : top + 3, left : left + 3] = trainer.dataset.info.mean[0]
    assert {view.tobytes() for view in views} == {image.tobytes() for image in expected}
    with pytest.raises(camix.InputError, match="hold such a square"):
        view_of(trainer, np.zeros((2, 2, 6, 1), np.uint8))
