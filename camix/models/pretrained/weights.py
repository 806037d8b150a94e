"""A pretrained model: what a run records of it, its tensors, and a backbone that fine-tunes it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from camix.errors import InputError
from camix.models.backbones.backbone import Backbone
from camix.models.layers import RANK1, Layers
from camix.models.pretrained import hub
from camix.models.pretrained.layouts import ARCHITECTURES, Architecture, architecture_of

# Rank-1 factors start this much nearer to 1 than in a new network, or they would undo the weights.
_FACTOR_SCALE = 0.02


class Features(nn.Module):
    """A backbone alone, with plain layers: images `[B, H, W, C]` to features `[B, F]`."""

    backbone: Backbone

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.backbone(x, Layers())


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """The entry "pretrained" of `run.json`. The weights are read only when they are needed.

    Attributes:
        name: on Hugging Face, or a folder.
        revision: the commit there; empty for a folder.
        sha256: of `model.safetensors`, or of its shards.
        config: the model's `config.json`.
        preprocessor: its `preprocessor_config.json`, if its library has one.
    """

    name: str
    revision: str
    sha256: str
    config: dict[str, Any] = dataclasses.field(hash=False, repr=False)
    preprocessor: dict[str, Any] = dataclasses.field(hash=False, repr=False)

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """The model `name` as it is now, downloaded if need be, with its tensors checked."""
        path = hub.fetch(name, "config.json")
        config, revision = hub.read_json(path), "" if hub.is_folder(name) else path.parent.name
        if architecture_of(config) not in ARCHITECTURES:
            raise InputError(
                f"camix cannot build the architecture of {name}, {architecture_of(config)!r}. It "
                "has transformers' vit and dinov2, and timm's resnet18 and resnet50. Try "
                "facebook/dinov2-small."
            )
        preprocessor = {}
        if "architecture" not in config:
            preprocessor = hub.read_json(hub.fetch(name, "preprocessor_config.json", revision))
        _layout(name, config, preprocessor)  # Refused before a long download.
        digest = hub.sha256(hub.fetch_weights(name, revision))
        return _checked(cls(name, revision, digest, config, preprocessor))

    @functools.cached_property
    def layout(self) -> Architecture:
        """Its backbone, and how its images are prepared."""
        return _layout(self.name, self.config, self.preprocessor)

    def files(self) -> list[Path]:
        """The files of the weights, unless they are no longer the recorded ones."""
        paths = hub.fetch_weights(self.name, self.revision)
        if hub.sha256(paths) != self.sha256:
            raise InputError(
                f"The weights in {paths[0]} have changed since the run began: their SHA-256 was "
                f"{self.sha256}. Restore that file, or train again with --rerun."
            )
        return paths

    def shapes(self, side: int) -> dict[tuple[str, ...], tuple[int, ...]]:
        """Of each array, by collection, layer and name, for images of `side` pixels."""
        return _shapes(self.layout.backbone, side)

    def variables(self, side: int) -> dict[str, Any]:
        """The float32 variables of `Features`, on the host, for images of `side` pixels."""
        found = {}
        with self.tensors() as (files, prefix):
            for path, shape in self.shapes(side).items():
                name = prefix + self.layout.tensors[path[1], path[2]]
                tensor = np.asarray(files[name].get_tensor(name), np.float32)
                if not np.isfinite(tensor).all():
                    raise InputError(f"{name} in {self.name} holds NaN. Use other weights.")
                found[path] = _as_ours(path[-1], tensor, shape)
        return unflatten_dict(found)

    @contextlib.contextmanager
    def tensors(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Each tensor's open file, and what their names begin with: "vit." in a classifier."""
        files: dict[str, Any] = {}
        prefix = architecture_of(self.config) + "."
        try:
            with contextlib.ExitStack() as stack:
                for path in self.files():
                    file = stack.enter_context(safetensors.safe_open(path, "numpy"))
                    files |= dict.fromkeys(file.keys(), file)
                yield files, prefix * any(name.startswith(prefix) for name in files)
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{path} is no safetensors file ({error}). It may be a renamed pickle, which camix "
                "does not open, or an unfinished download. Fetch it, or save it, again."
            ) from error


def _layout(name: str, config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    try:
        return ARCHITECTURES[architecture_of(config)](config, preprocessor)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"its settings lack {error}" if isinstance(error, KeyError) else error
        raise InputError(f"camix cannot build {name}: {reason}. Use another model.") from error


@functools.lru_cache(maxsize=8)
def _shapes(backbone: Backbone, side: int) -> dict[tuple[str, ...], tuple[int, ...]]:
    def initialize() -> Any:
        return Features(backbone).init(jax.random.key(0), jnp.zeros((1, side, side, 3)))

    return {path: x.shape for path, x in flatten_dict(jax.eval_shape(initialize)).items()}


def _checked(model: Pretrained) -> Pretrained:
    """Refuses a missing or misshapen tensor, from the file's header alone."""
    with model.tensors() as (files, prefix):
        for path, shape in model.shapes(model.layout.trained_side).items():
            name = prefix + model.layout.tensors[path[1], path[2]]
            wanted = _their_shape(name, shape)
            found = files[name].get_slice(name).get_shape() if name in files else None
            if found != wanted:
                raise InputError(
                    f"The tensor {name} of {model.name} is {found or 'missing'}, and its "
                    f"config.json needs it as {wanted}. Take both files from one model."
                )
    return model


def _their_shape(name: str, ours: tuple[int, ...]) -> list[int]:
    if name.endswith("projection.weight"):  # Their convolution is our dense layer over patches.
        return [ours[1], 3, *[math.isqrt(ours[0] // 3)] * 2]
    if name.endswith(("cls_token", "position_embeddings")):
        return [1, *ours]
    if name.endswith("bias"):
        return [ours[-1]]
    return [*ours[:-3:-1], *ours[:-2]]  # Outputs first, then inputs, then any window.


def _as_ours(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if name == "kernel":
        tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
    if name == "embedding" and tensor.shape[1] != shape[0]:  # Positions, on another grid.
        old, new = math.isqrt(tensor.shape[1] - 1), math.isqrt(shape[0] - 1)
        grid = tensor[0, 1:].reshape(old, old, -1)
        resized = jax.image.resize(grid, (new, new, shape[1]), "bicubic-pytorch", antialias=False)
        tensor = np.concatenate([tensor[0, :1], resized.reshape(-1, shape[1])])
    return np.ascontiguousarray(tensor).reshape(shape)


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
                return 1 + _FACTOR_SCALE * (random - 1)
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
