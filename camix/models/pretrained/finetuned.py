"""A pretrained network as a backbone that trains: in small parts, or all of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from camix.errors import InputError
from camix.models.backbones import Backbone
from camix.models.layers import RANK1, Layers
from camix.models.pretrained.weights import Pretrained

# Rank-1 factors start this much nearer to 1 than in a new network, or they would undo the weights.
_SPREAD = 0.02


@dataclasses.dataclass(frozen=True)
class FineTuned(Backbone):
    """The `model` on images of `side` pixels. With `adapters`, its kernels are frozen."""

    model: Pretrained
    side: int
    adapters: bool
    needs_images = True

    def __call__(self, x: jax.Array, layers: Layers) -> jax.Array:
        """The model's features `[R, F]` from images `[R, side, side, 3]`."""
        return self.model.layout.backbone(x, layers.for_adapters() if self.adapters else layers)

    def preprocess(self, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        """Standardises `x [..., 3]` as in pretraining, whatever this data's statistics are."""
        own = self.model.layout.preparation
        return (x - jnp.array(own.mean)) / jnp.array(own.std)

    def initialize(self, variables: dict[str, Any], examples: Callable[[int], Any]) -> Any:
        """The model's weights, each member's bias a copy of its bias, and a head near 0."""
        pretrained = {path[1:]: x for path, x in self._arrays().items()}
        layers = {path[0] for path in pretrained}

        def start(path: tuple[str, ...], random: np.ndarray) -> np.ndarray:
            if (array := pretrained.get(path[1:])) is not None:
                if array.shape[-1:] != random.shape[-1:] or array.size > random.size:
                    return array  # The caller says how it does not fit.
                return np.broadcast_to(array, random.shape) if path[-1] == "bias" else array
            if path[-2] in layers and path[-1] in RANK1:
                return 1 + _SPREAD * (random - 1)
            is_head = path[0] == "params" and path[-1] == "kernel"
            return random / 10 if is_head else random

        flat = flatten_dict(variables)
        if missing := pretrained.keys() - {path[1:] for path in flat}:
            raise InputError(
                f"This kind of ensemble has no layer for {self.model.layout.tensors[min(missing)]} "
                "of the pretrained model. Use model.finetune=frozen with it."
            )
        return unflatten_dict({path: start(path, x) for path, x in flat.items()})

    def loaded(self) -> tuple[str, ...]:
        """The parameters that come from the file."""
        paths = self.model.shapes(self.side)
        return tuple("/".join(path[1:]) for path in paths if path[0] == "params")

    def frozen_weights(self) -> dict[str, Any]:
        """With adapters, the kernels and embeddings."""
        arrays = self._arrays() if self.adapters else {}
        large = (path for path in arrays if path[-1] in ("kernel", "embedding"))
        return unflatten_dict({path[1:]: arrays[path] for path in large})

    def _arrays(self) -> dict[Any, np.ndarray]:
        return flatten_dict(self.model.variables(self.side))
