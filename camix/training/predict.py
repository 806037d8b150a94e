"""Every member's logits for a set of inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from camix.data import batches, images
from camix.data.dataset import DataInfo
from camix.data.source import EncodedImages
from camix.models import Ensemble
from camix.training.devices import Devices, own_key, unreplicate, whole_batch
from camix.training.step import normalize


class Predictor:
    """Predicts in batches of one size, so it compiles once, and counts every example once."""

    def __init__(self, config: ConfigDict, model: Ensemble, info: DataInfo, devices: Devices):
        self.devices, self.shape, self.seed = devices, info.shape, config.seed
        self.share = images.CENTRAL_SHARE if config.data.stream else 1.0
        self.forward = _forward(model, info.mean, info.std, devices)
        # Twice a train step's rows, which fit because no activations are kept for a gradient.
        rows = 2 * config.train.batch_size * model.members(train=True)
        self.batch_size = math.ceil(rows / model.members(train=False) / len(devices)) * len(devices)

    def logits(self, variables: Any, inputs: np.ndarray | EncodedImages) -> np.ndarray:
        """`[M, N, K]` on every host, from replicated `variables`."""
        steps = math.ceil(len(inputs) / self.batch_size)
        ids = np.minimum(np.arange(steps * self.batch_size), len(inputs) - 1).reshape(steps, -1)
        own = self.devices.host_share(ids, axis=1)
        parts: list[Any] = []
        for step, batch in enumerate(
            batches.evaluation_batches(inputs, own, self.shape, self.share)
        ):
            place = self.devices.replicate(np.array([self.seed, step], np.int32))
            parts.append(self.forward(variables, self.devices.shard(batch, axis=0), place))
            if step:  # Fetch the previous batch while the devices work on this one.
                parts[-2] = unreplicate(parts[-2])
        parts[-1] = unreplicate(parts[-1])
        return np.concatenate(parts, axis=1)[:, : len(inputs)]


@functools.lru_cache(maxsize=32)
def _forward(
    model: Ensemble, mean: tuple[float, ...], std: tuple[float, ...], devices: Devices
) -> Callable[..., jax.Array]:
    def forward(variables: Any, inputs: jax.Array, place: jax.Array) -> jax.Array:
        seed, step = place
        key = jax.random.fold_in(jax.random.key(~seed), step)  # ~seed: apart from training's keys.
        x = jnp.broadcast_to(normalize(inputs, mean, std), (model.members(False), *inputs.shape))
        return whole_batch(jnp.asarray(model.apply(variables, x, rngs={"dropout": own_key(key)})))

    return devices.map(forward)
