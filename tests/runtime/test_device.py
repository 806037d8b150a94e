"""Checks for any device. `pytest -m accelerator` runs them on the host's GPU or TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import interrupted, saved_logits, tiny_config

import camix
from camix.models import BatchEnsemble, Ensemble

pytestmark = pytest.mark.accelerator


def test_the_head_has_float32s_precision():
    model = Ensemble(lambda x, layers: x, 10, camix.models.Single())
    x = np.random.default_rng(0).normal(size=(1, 128, 256)).astype("f")
    variables = model.init(jax.random.key(0), x)
    kernel = np.float64(variables["params"]["network_0"]["Linear_0"]["kernel"])
    np.testing.assert_allclose(jax.jit(model.apply)(variables, x), x @ kernel, atol=2e-5)


def test_rank_1_factors_keep_their_precision_in_bfloat16():
    """A factor of 1.003 rounds to 1 in bfloat16, and a sum there stops growing at 256 terms."""
    model = Ensemble(lambda x, layers: layers.dense(x, 8), 2, BatchEnsemble(1), dtype=jnp.bfloat16)
    x = np.random.default_rng(0).uniform(1, 2, (1, 4096, 8)).astype("f")
    params = jax.tree.map(np.ones_like, model.init(jax.random.key(0), x)["params"])

    def total(s, model=model):
        first = params["network_0"]["Linear_0"] | {"s": jnp.full((1, 8), s, jnp.float32)}
        own = {"network_0": params["network_0"] | {"Linear_0": first}}
        return model.apply({"params": own}, x).mean()

    exact = jax.jit(jax.grad(lambda s: total(s, model.clone(dtype=jnp.float32))))(1.0)
    assert jax.jit(jax.grad(total))(1.0) == pytest.approx(float(exact), rel=3e-4)
    assert jax.jit(lambda: total(1.003) - total(1.0))() > 0.0005 * exact


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_in_parts_learns_resumes_and_loads(dtype, tmp_path, monkeypatch, save_every_epoch):
    methods = {"mixing__method": "camixup", "augment__augmix": True, "train__accumulate": 2}
    sizes = {"model__name": "convnet", "model__depth": 2, "model__width": 16, "train__epochs": 6}
    config = tiny_config(**methods, **sizes, train__dtype=dtype)
    interrupted(config, tmp_path, monkeypatch)
    assert camix.train(config, tmp_path)["test"]["accuracy"] > 0.85
    images = camix.data.dataset.load_dataset(**config.data).held_out["test"].inputs
    np.testing.assert_allclose(
        camix.load(tmp_path).logits(images), saved_logits(tmp_path), atol=0.1
    )
