"""Backbones and ensembles, against calculations of their own."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

from camix import models
from camix.models import Ensemble
from camix.models.kinds import KINDS
from camix.models.layers import Linear
from camix.models.ops import convolve
from camix.runtime import backend
from camix.runtime.backend import choices_for
from camix.runtime.cpu_convolution import convolve_on_cpu, convolve_with_amx

KEY = jax.random.key(0)
SMALL = functools.partial(models.convnet, depth=1, width=4)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("batch", [1, 3, 7])
@pytest.mark.parametrize(("window", "folds"), [(None, False), (3, False), (3, True)])
def test_a_member_is_a_plain_layer_with_rank_1_weights(batch, window, folds):
    x = normal(4, batch, *[6, 6] * bool(window), 4)
    layer, rows = (
        Linear(2, members=4, window=window, folds_rank1=folds),
        x.reshape(-1, *x.shape[2:]),
    )
    shapes = jax.eval_shape(layer.init, KEY, rows)["params"]
    params = {name: normal(*leaf.shape) + len(name) for name, leaf in shapes.items()}
    outputs = np.split(jax.jit(layer.apply)({"params": params}, rows), 4)
    for i in range(4):
        weight = params["kernel"] * np.outer(params["r"][i], params["s"][i])
        if window:
            padded = np.pad(x[i], [(0, 0), (1, 1), (1, 1), (0, 0)])
            expected = np.concatenate(
                [scipy.signal.correlate(padded, weight[None, ..., f], "valid") for f in range(2)],
                -1,
            )
        else:
            expected = x[i] @ weight
        np.testing.assert_allclose(outputs[i], expected + params["bias"][i], rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "classes", "method", "millions"),
    [
        (models.wide_resnet, 10, "single", 36.5),
        (models.wide_resnet, 10, "batch", 36.6),
        (models.resnet50, 1000, "single", 25.6),
        (models.resnet50, 1000, "batch", 25.8),
    ],
)
def test_published_parameter_counts(backbone, classes, method, millions):
    published = {"start": "normal"} if method == "batch" else {}
    model = Ensemble(backbone, classes, KINDS[method](**published))
    shapes = jax.eval_shape(model.init, KEY, jnp.zeros((model.members(False), 1, 32, 32, 3)))
    assert round(sum(x.size for x in jax.tree.leaves(shapes["params"])) / 1e6, 1) == millions


@pytest.mark.slow
def test_resnet_50_matches_numpy():
    """He et al.'s table 1 with v1.5's strides, on random weights and statistics."""
    x, model = (
        normal(1, 2, 35, 33, 3),
        Ensemble(functools.partial(models.resnet50, width=2), 5, models.Single()),
    )
    generator = np.random.default_rng(0)

    def random(path, leaf):
        if path[-1].key in ("var", "scale"):
            return generator.uniform(0.5, 1, leaf.shape).astype("f")
        return (generator.normal(size=leaf.shape) / np.prod(leaf.shape[:-1]) ** 0.5).astype("f")

    variables = jax.tree.map_with_path(random, jax.eval_shape(model.init, KEY, x))
    params, stats = (variables[name]["network_0"] for name in ("params", "batch_stats"))
    layers = itertools.count()

    def windows(x, size, stride, fill=0.0):
        padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[
            :, ::stride, ::stride
        ]

    def unit(x, size, features, stride=1):
        i = next(layers)
        kernel, norm = (
            params[f"Linear_{i}"]["kernel"],
            params[f"BatchNorm_{i}"] | stats[f"BatchNorm_{i}"],
        )
        assert kernel.shape == (size, size, x.shape[-1], features)
        y = np.einsum("nhwcij,ijcf->nhwf", windows(x, size, stride), kernel)
        return (y - norm["mean"]) / np.sqrt(norm["var"] + 1e-5) * norm["scale"] + norm["bias"]

    y = windows(unit(np.float64(x[0]), 7, 2, 2).clip(0), 3, 2, -np.inf).max((-2, -1))
    for width, blocks, stride in [(2, 3, 1), (4, 4, 2), (8, 6, 2), (16, 3, 2)]:
        for step in [stride] + [0] * (blocks - 1):
            branch = unit(
                unit(unit(y, 1, width).clip(0), 3, width, step or 1).clip(0), 1, 4 * width
            )
            y = (branch + (unit(y, 1, 4 * width, step) if step else y)).clip(0)
    expected = y.mean((1, 2)) @ params["Linear_53"]["kernel"] + params["Linear_53"]["bias"]
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose(jax.jit(model.apply)(variables, x)[0], expected, atol=1e-4)


def test_rank_1_factors_start_around_one():
    params = jax.jit(Linear(4000, members=4).init)(KEY, jnp.zeros((4, 3)))["params"]
    assert (params["s"].mean(), params["s"].std()) == pytest.approx((1, 0.5), abs=0.02)


def test_mc_dropout_samples_with_running_statistics():
    x = np.repeat(normal(1, 5, 6, 6, 3), 3, axis=0)
    model = Ensemble(SMALL, 4, models.MCDropout(3, dropout_rate=0.3))
    variables = jax.jit(model.init)(KEY, x)
    predict = jax.jit(
        lambda m, x: m.apply(variables, x, rngs={"dropout": KEY}, mutable=True), static_argnums=0
    )
    logits, after = predict(model, x)
    assert not np.allclose(logits[0], logits[1])
    jax.tree.map(np.testing.assert_array_equal, after["batch_stats"], variables["batch_stats"])
    others_changed = np.concatenate([x[:, :1], 9 * x[:, 1:]], axis=1)
    np.testing.assert_array_equal(predict(model, others_changed)[0][:, 0], logits[:, 0])
    without = predict(model.clone(kind=models.MCDropout(3, dropout_rate=0.0)), x)[0]
    np.testing.assert_allclose(without[0], without[1], atol=1e-6)


@pytest.mark.slow
def test_bfloat16_keeps_weights_statistics_and_logits_in_float32():
    x, model = normal(4, 5, 6, 6, 3), Ensemble(SMALL, 4)
    variables = jax.jit(model.init)(KEY, x)
    exact, rough = (
        jax.jit(lambda x, m=m: m.apply(variables, x, True, mutable=True))(x)
        for m in (model, model.clone(dtype=jnp.bfloat16))
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(rough)} == {np.dtype("float32")}
    assert 1e-5 < np.abs(exact[0] - rough[0]).max() < 0.1


@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [
        ((2, 7, 9, 3), 3, 1),
        ((2, 7, 8, 1), 3, 2),
        ((2, 7, 8, 6), 1, 2),
        ((16, 8, 12, 32), 3, 1),
        ((32, 4, 4, 24), 3, 1),
        ((32, 31, 15, 16), 3, 1),  # Padded tiles of 4 and 5, in several chunks.
        ((61, 3, 3, 16), 3, 1),
        ((128, 1, 6, 16), 3, 1),
        ((5, 8, 7, 6), 3, 2),  # These four are XLA's own, with our transposition for the gradient.
        ((5, 6, 7, 6), 3, 1),
        ((3, 12, 9, 3), 7, 2),
        ((3, 9, 10, 5), 2, 3),
    ],
)
def test_the_cpus_convolutions_equal_the_plain_one(shape, window, stride):
    x, kernel = normal(*shape), normal(window, window, shape[-1], 24)

    def value_and_gradients(function):
        y, backward = jax.vjp(lambda x, kernel: function(x, kernel, stride), x, kernel)
        return y, *backward(normal(*y.shape))

    ours, xlas = (jax.make_jaxpr(f, 2)(x, kernel, stride) for f in (convolve_on_cpu, convolve))
    assert str(ours) != str(xlas)
    options = dict(choices_for(convolves=True).compiler_options)
    tuned, plain = (
        jax.jit(value_and_gradients, static_argnums=0, compiler_options=options)(f)
        for f in (convolve_on_cpu, convolve)
    )
    for ours, expected in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5 * np.abs(expected).max())


def test_winograd_over_seven_pixels_rounds_as_its_docstring_says():
    x, kernel = normal(16, 7, 7, 64), normal(3, 3, 64, 16)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
    )
    expected = np.einsum("nhwcij,ijcf->nhwf", windows, kernel)
    options = dict(choices_for(convolves=True).compiler_options)
    found = jax.jit(convolve_on_cpu, static_argnums=2, compiler_options=options)(x, kernel, 1)
    assert np.linalg.norm(found - expected) < 2e-5 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "features"),
    [((6, 31, 31, 24), 32), ((22, 7, 7, 128), 16), ((13, 5, 8, 17), 19), ((512, 1, 1, 16), 16)],
)
def test_amx_convolves_rounded_inputs_and_sums_in_float32(shape, features):
    x, kernel = normal(*shape), normal(3, 3, shape[-1], features)
    gradient = normal(*shape[:3], features)[::-1]

    def value_and_gradients(function, x, kernel, gradient):
        y, backward = jax.vjp(lambda x, kernel: function(x, kernel, 1), x, kernel)
        return y, *backward(gradient)

    options = dict(choices_for(convolves=True).compiler_options)
    compiled = jax.jit(value_and_gradients, static_argnums=0, compiler_options=options)
    rounded = (each.astype(jnp.bfloat16).astype(np.float32) for each in (x, kernel, gradient))
    found = compiled(convolve_with_amx, x, kernel, gradient)
    for ours, expected in zip(found, value_and_gradients(convolve, *rounded), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("has_it", [True, False])
def test_a_cpu_keeps_float32_activations_and_needs_amx_to_use_bfloat16(monkeypatch, has_it):
    monkeypatch.setattr(backend, "cpu_has", lambda name: has_it or name != "amx_bf16")
    choices = choices_for(convolves=True, dtype="bfloat16")
    assert choices.dtype == "float32" and (choices.layers.convolve is convolve_with_amx) == has_it
    assert (choices == choices_for(convolves=True)) != has_it


def test_an_xla_without_our_options_gets_the_plain_convolution(monkeypatch):
    assert choices_for(convolves=True).layers.convolve is convolve_on_cpu
    for options in [(("xla_no_such_option", "1"),), (("xla_disable_hlo_passes", "renamed"),)]:
        monkeypatch.setattr(backend, "_FOR_CPU_CONVOLUTIONS", options)
        monkeypatch.setattr(backend, "_options_work", backend._options_work.__wrapped__)
        choices = choices_for(convolves=True)
        assert (choices.layers.convolve, choices.compiler_options) == (convolve, ())
        monkeypatch.undo()


FAST = {"model.name": "airbench", "model.whiten": True, "model.depth": 2, "model.width": 16}
WRN = {"model.name": "wide_resnet", "model.depth": 10, "model.width": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.name": "convnet", "model.width": 4},
        WRN,
        WRN | {"model.norm_group": 2},
        FAST,
        FAST | {"ensemble.method": "single"},
    ],
    ids=["mlp", "convnet", "wrn", "groups", "airbench", "single airbench"],
)
def test_logits_and_gradients_equal_pytorchs(overrides):
    pytest.importorskip("torch")
    from agreement import compare

    logits, gradients, *_ = compare("digits", {"ensemble.options.start": "normal"} | overrides)
    assert logits < 1e-5 and gradients < 1e-4
