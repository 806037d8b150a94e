"""Every member's logits for a set of inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from camix.data import batches
from camix.data.images import Framing
from camix.data.source import EncodedImages
from camix.models import Ensemble
from camix.runtime.devices import Devices, own_key, unreplicate, whole_batch
from camix.training.step import Preprocess


class Predictor:
    """Predicts in batches of one size, so it compiles once, and counts every example once.

    `batch_size` and `seed` are training's. The seed gives MC-Dropout's masks.
    """

    def __init__(
        self,
        model: Ensemble,
        preprocess: Preprocess,
        framing: Framing,
        devices: Devices,
        batch_size: int,
        seed: int,
    ) -> None:
        self.devices, self.framing, self.seed = devices, framing, seed
        self.forward = _forward(model, preprocess, devices)
        # Twice a train step's rows, which fit because no activations are kept for a gradient.
        rows = 2 * batch_size * model.members(train=True)
        self.batch_size = math.ceil(rows / model.members(train=False) / len(devices)) * len(devices)

    def logits(self, variables: Any, inputs: np.ndarray | EncodedImages) -> np.ndarray:
        """Logits `[M, N, K]` on every host, for `inputs [N, ...]` and replicated `variables`."""
        steps = math.ceil(len(inputs) / self.batch_size)
        ids = np.minimum(np.arange(steps * self.batch_size), len(inputs) - 1).reshape(steps, -1)
        own = self.devices.host_share(ids, axis=1)
        parts: list[Any] = []
        for step, batch in enumerate(batches.evaluation_batches(inputs, own, self.framing)):
            place = self.devices.replicate(np.array([self.seed, step], np.int32))
            parts.append(self.forward(variables, self.devices.shard(batch, axis=0), place))
            if step:  # Fetch the previous batch while the devices work on this one.
                parts[-2] = unreplicate(parts[-2])
        parts[-1] = unreplicate(parts[-1])
        return np.concatenate(parts, axis=1)[:, : len(inputs)]


@functools.lru_cache(maxsize=32)
def _forward(model: Ensemble, preprocess: Preprocess, devices: Devices) -> Callable[..., jax.Array]:
    def forward(variables: Any, inputs: jax.Array, place: jax.Array) -> jax.Array:
        seed, step = place
        key = jax.random.fold_in(jax.random.key(~seed), step)  # ~seed: apart from training's keys.
        x = preprocess(inputs)
        x = jnp.broadcast_to(x, (model.members(train=False), *x.shape))
        return whole_batch(jnp.asarray(model.apply(variables, x, rngs={"dropout": own_key(key)})))

    return devices.map(forward)
