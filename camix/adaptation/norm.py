"""BatchNorm's statistics from new inputs, less what the shares of their classes explain.

The *moments* of some inputs are the mean and the mean square, `[2, C]`, of what enters BatchNorm.
C counts the channels of every such layer in every member, in the order in which they are called.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from camix.data import batches
from camix.data.images import Framing
from camix.data.source import Split
from camix.models import Ensemble
from camix.runtime.devices import Options
from camix.trained import Inputs, Trained, Variables


class Layer(NamedTuple):
    """A BatchNorm layer: its path among the variables, and its place among the channels."""

    path: tuple[str, ...]
    epsilon: float
    channels: slice


def correction(found: Any, wanted: Any, strength: Any, epsilon: float) -> tuple[Any, Any]:
    """The factor and offset `[C]` that take values with the moments `found` to those `wanted`.

    With a `strength [C]` below 1, the mean and the log of the variance go that share of the way.
    """
    ours, theirs = ((x[1] - x[0] ** 2).clip(0) + epsilon for x in (found, wanted))
    factor = (theirs / ours) ** (strength / 2)
    return factor, wanted[0] - factor * (wanted[0] + strength * (found[0] - wanted[0]))


class Norms:
    """The BatchNorm layers of a `trained` model.

    Attributes:
        depths: for each of the C channels, the share of its network's layers that come before it.
    """

    def __init__(self, trained: Trained) -> None:
        self._predictor = trained.predictor
        self._sets = [(part, own, _layers_of(part, own)) for part, own in trained.sets()]
        depths = [_depths(layers) for _, _, layers in self._sets]
        self._ends = np.cumsum([*map(len, depths)])[:-1]
        self.depths = np.concatenate(depths)

    def class_moments(self, split: Split, framing: Framing) -> np.ndarray:
        """The moments `[K, 2, C]` of each class. One without examples gets those of all."""
        labels, classes = split.labels, self._predictor.model.num_classes
        sums, idle = np.zeros((classes, 2, len(self.depths))), np.ones((2, len(self.depths)))
        for rows, _, own in self._batches(split.inputs, framing, idle, 0 * self.depths):
            np.add.at(sums, labels[rows], own)
        counts = np.bincount(labels, minlength=classes)[:, None, None]
        means = np.where(counts, sums / np.maximum(counts, 1), sums.sum(0) / len(labels))
        return means.astype(np.float32)

    def renewed(
        self, inputs: Inputs, wanted: np.ndarray, strength: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Logits `[M, N, K]` while each layer corrects the inputs to the moments `wanted [2, C]`.

        It also gives the statistics that do the same, for `Trained.with_statistics`. This takes one
        pass: each batch is corrected by the moments so far, so `inputs` must be in random order.
        """
        logits, total = [], np.zeros(wanted.shape)
        for _, own_logits, own in self._batches(inputs, self._predictor.framing, wanted, strength):
            logits.append(own_logits)
            total += own.sum(0)
        leaves = []
        for (_, variables, layers), found, target, share in zip(
            self._sets, *map(self._by_set, (total / len(inputs), wanted, strength)), strict=True
        ):
            stored = flatten_dict(variables.get("batch_stats", {}))
            new = dict(stored)
            for path, epsilon, at in layers:
                factor, offset = correction(found[:, at], target[:, at], share[at], epsilon)
                mean, variance = (*path, "mean"), (*path, "var")
                new[mean] = (stored[mean] - offset) / factor
                new[variance] = ((stored[variance] + epsilon) / factor**2 - epsilon).clip(0)
            leaves += jax.tree.leaves(unflatten_dict(new))
        return np.concatenate(logits, axis=1), np.concatenate(leaves, None, dtype=np.float32)

    def _by_set(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values.astype(np.float32), self._ends, axis=-1)

    def _batches(
        self, inputs: Inputs, framing: Framing, wanted: np.ndarray, strength: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each batch's rows `[B]`, its logits `[M, B, K]` and its examples' moments `[B, 2, C]`."""
        size, total = self._predictor.batch_size, np.zeros(wanted.shape)
        places = np.arange(-(-len(inputs) // size) * size).reshape(-1, size)
        ids = np.minimum(places, len(inputs) - 1)
        weights = [jax.device_put(variables) for _, variables, _ in self._sets]
        for step, batch in enumerate(batches.evaluation_batches(inputs, ids, framing)):
            is_real = places[step] < len(inputs)
            given = zip(*map(self._by_set, (total, wanted, strength)), strict=True)
            found = [
                _compiled(part.predictor.model, part.predictor.options)(
                    variables, batch, is_real, step, *own
                )
                for (part, _, _), variables, own in zip(self._sets, weights, given, strict=True)
            ]
            logits, moments = zip(*found, strict=True)
            own_moments = np.concatenate(moments, axis=-1)[is_real]
            total += own_moments.sum(0)
            yield ids[step, is_real], np.concatenate(logits)[:, is_real], own_moments


def _intercepted(
    model: Ensemble, variables: Variables, inputs: Any, step: Any, before_norm: Callable[..., Any]
) -> jax.Array:
    """The logits when `before_norm(layer, x)` gives what enters each BatchNorm layer."""
    first = 0

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal first
        module = context.module
        is_norm = isinstance(module, nn.BatchNorm) and context.method_name == "__call__"
        if not (is_norm and module.axis == -1 and args and len(args[0]) % len(inputs) == 0):
            return call(*args, **kwargs)
        x, *rest = args
        layer = Layer(module.path, module.epsilon, slice(first, first + x.shape[-1]))
        first += x.shape[-1]
        return call(before_norm(layer, x), *rest, **kwargs)

    x = model.preprocess(inputs.astype(jnp.float32))
    x = jnp.broadcast_to(x, (model.members(train=False), *x.shape))
    with nn.intercept_methods(intercept):
        return model.clone(axis_name=None).outputs(variables, x, jax.random.key(step)).logits


def _layers_of(trained: Trained, variables: Variables) -> list[Layer]:
    predictor, layers = trained.predictor, []

    def note(layer: Layer, x: jax.Array) -> jax.Array:
        layers.append(layer)
        return x

    if variables.get("batch_stats"):
        run = functools.partial(_intercepted, predictor.model, step=0, before_norm=note)
        shape = predictor.batch_size, *predictor.framing.shape
        jax.eval_shape(run, variables, jax.ShapeDtypeStruct(shape, jnp.float32))
    return layers


def _depths(layers: list[Layer]) -> np.ndarray:
    networks = [layer.path[0] for layer in layers]
    shares = [networks[:i].count(name) / networks.count(name) for i, name in enumerate(networks)]
    return np.repeat(shares, [x.channels.stop - x.channels.start for x in layers]).astype(float)


@functools.lru_cache(maxsize=8)
def _compiled(model: Ensemble, options: Options) -> Callable[..., Any]:
    def run(
        variables: Variables,
        inputs: jax.Array,
        is_real: jax.Array,
        step: jax.Array,
        total: jax.Array,
        wanted: jax.Array,
        strength: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        size = len(inputs)
        moments = [jnp.zeros((size, 2, 0))]

        def corrected(layer: Layer, x: jax.Array) -> jax.Array:
            at = layer.channels
            rows = x.astype(jnp.float32).reshape(len(x), -1, x.shape[-1])
            own = jnp.stack([rows.mean(1), jnp.square(rows).mean(1)], axis=1)
            moments.append(own.reshape(-1, size, *own.shape[1:]).mean(0))
            added = jnp.where(is_real[:, None, None], moments[-1], 0).sum(0)
            so_far = (total[:, at] + added) / (step * size + is_real.sum())
            factor, offset = correction(so_far, wanted[:, at], strength[at], layer.epsilon)
            return (x * factor + offset).astype(x.dtype)

        logits = _intercepted(model, variables, inputs, step, corrected)
        return logits, jnp.concatenate(moments, axis=-1)

    return jax.jit(run, compiler_options=dict(options))
