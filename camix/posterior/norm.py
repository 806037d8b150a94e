"""BatchNorm's statistics for weights or inputs that training never ran with."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camix.data import batches
from camix.models import Ensemble
from camix.runtime.devices import Devices, Options, mean_over_devices, own_key, unreplicate
from camix.trained import Trained, Variables


def refit_norm(trained: Trained, variables: Variables, examples: int = 2_000) -> Variables:
    """`variables`, made whole from `trained`'s, with "batch_stats" taken anew in the same shapes.

    Each statistic is its mean over batches of about so many training `examples`, which are neither
    augmented nor mixed. Those of a frozen pretrained network stay.
    """
    variables = trained.variables | variables
    if not (old := variables.get("batch_stats")):
        return variables
    predictor, inputs = trained.predictor, trained.training_set().inputs
    devices = predictor.devices
    size = -(-predictor.batch_size // len(devices)) * len(devices)
    steps = max(min(examples, len(inputs)) // size, 1)
    ids = np.resize(np.random.RandomState(0).permutation(len(inputs)), (steps, size))
    one_pass = _one_pass(predictor.model.clone(norm_group=0), devices, predictor.options)
    weights = devices.replicate(variables)

    def after(batch: Any, start: float, step: int) -> Any:
        numbers = devices.replicate((np.float32(start), np.int32(step)))
        return unreplicate(one_pass(weights, batch, *numbers))

    # A pass moves a running statistic by its layer's share of the way to the batch's. From 0 it
    # reaches share · batch's, and from 1 it reaches 1 − share more than that.
    moved = []
    own_ids = devices.host_share(ids, axis=1)
    for step, own in enumerate(batches.evaluation_batches(inputs, own_ids, predictor.framing)):
        batch = devices.shard(own, axis=0)
        moved.append(after(batch, 0, step))

    def fitted(was: np.ndarray, from_one: np.ndarray, *from_zero: np.ndarray) -> np.ndarray:
        share = 1 - np.median(from_one - from_zero[-1])
        return np.mean(from_zero, 0) / share if share > 1e-5 else was

    return variables | {"batch_stats": jax.tree.map(fitted, old, after(batch, 1, step), *moved)}


@functools.lru_cache(maxsize=8)
def _one_pass(model: Ensemble, devices: Devices, options: Options) -> Callable[..., Any]:
    def statistics(variables: Variables, inputs: jax.Array, start: Any, step: Any) -> Any:
        started = jax.tree.map(lambda x: jnp.full_like(x, start), variables["batch_stats"])
        x = model.preprocess(inputs.astype(jnp.float32))
        x = jnp.broadcast_to(x, (model.members(train=True), *x.shape))
        key = own_key(jax.random.key(step))
        found = model.outputs(variables | {"batch_stats": started}, x, key, train=True)
        return mean_over_devices(found.collections["batch_stats"])

    return devices.map(statistics, options=options)
