"""Two checks of camix's step on this machine's device: is it right, and where does its time go?"""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import ours
from jax.flatten_util import ravel_pytree

from camix.models import Layers
from camix.runs import inspection

BATCH = 4
LOGIT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2  # Rounding flips the odd ReLU, which moves a gradient but not a logit.
# Filters that copy their input make pixels tie in max-pooling, where the gradient is not unique.
WITHOUT_TIES = {"model.identity_init": False}


def against_the_cpu(config: str, overrides: dict[str, Any]) -> dict[str, float]:
    """The relative errors of the device's logits and gradients, from the CPU's plain float32."""
    trainer = ours.trainer_for(config, overrides | WITHOUT_TIES)
    tuned = trainer.model.clone(axis_name=None, norm_group=0, dtype=jnp.float32)
    state, train = trainer.initial_state(), trainer.dataset.train.take(np.arange(BATCH))
    x = np.stack([trainer.model.preprocess(jnp.asarray(train.inputs))] * tuned.members(train=True))
    labels = np.broadcast_to(train.labels, x.shape[:2])

    def outputs(model: Any, device: Any, precision: str | None, **options: str) -> list[np.ndarray]:
        def loss(params: Any) -> tuple[jax.Array, jax.Array]:
            logits = model.apply({"params": params, **state.collections}, x, True, mutable=True)[0]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        with jax.default_matmul_precision(precision):
            gradient = jax.jit(jax.grad(loss, has_aux=True), compiler_options=options)
            grads, logits = gradient(jax.device_put(state.params, device))
        return [np.asarray(logits), np.asarray(ravel_pytree(grads)[0])]

    plain, errors = tuned.clone(backend_layers=Layers()), {}
    expected = outputs(plain, jax.devices("cpu")[0], "highest")
    # Only the first must agree closely. The others are what a run computes.
    ways = {"float32": ("float32", "highest"), "default float32": ("float32", None)}
    for way, (dtype, precision) in (ways | {"bfloat16": ("bfloat16", None)}).items():
        options = dict(trainer.feed.choices.compiler_options)
        found = outputs(tuned.clone(dtype=jnp.dtype(dtype)), jax.devices()[0], precision, **options)
        for name, a, b in zip(("logits", "gradients"), found, expected, strict=True):
            errors[f"{way} {name}"] = float(np.linalg.norm(a - b) / np.linalg.norm(b))
    logits, gradients = errors["float32 logits"], errors["float32 gradients"]
    if not (logits < LOGIT_TOLERANCE and gradients < GRADIENT_TOLERANCE):
        raise AssertionError(f"The device and the CPU differ: {errors}.")
    return errors


def profile(config: str, overrides: dict[str, Any], most: int = 15) -> dict[str, float]:
    """The share of the operations' time that each of the `most` costly kinds takes in an epoch."""
    work = ours.epoch(config, overrides)
    work()
    with tempfile.TemporaryDirectory() as folder:
        return inspection.profile(work, Path(folder), most)
