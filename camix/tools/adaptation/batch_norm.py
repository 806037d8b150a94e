"""Re-estimates BatchNorm's statistics on new inputs, less what their class priors explain.

Plain re-estimation (Schneider et al., 2020) normalises new inputs by their own statistics. Here
they are mapped to the statistics that validation would have with the same class priors.

C counts the channels of all BatchNorm layers, in the order of their use, and once for each member
that shares a layer. The *moments* `[2, C]` are the mean and the mean square of what enters them.
The result, a `renewal [2, C]`, is a factor and an offset for that.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from camix.data import batches
from camix.data.dataset import Dataset
from camix.data.images import Framing
from camix.data.source import Split
from camix.data.splits import MOST_INPUTS, some_rows
from camix.errors import InputError
from camix.metrics import Predictions
from camix.models import Ensemble
from camix.models.ensemble import Variables
from camix.posthoc import Temperature
from camix.runs.exposure import dataset_of
from camix.runs.folder import IMAGE_STATISTICS, MOMENTS, RunFolder
from camix.runtime.devices import Options
from camix.tools.calibration.label_shift import SMALLEST_PRIOR, imbalance
from camix.trained import Inputs, Predictor, Trained

# The candidates for a shallow re-estimation, from the most thorough: the fraction of the layers
# that it reaches, its strength, and how much of a single class's imbalance must outlast it. Where
# the first layers know the classes, a mistake costs more, so more must outlast it.
_SHALLOW = [(2 / 3, 1.0, 0.4), (1 / 2, 1.0, 0.4), *((1 / 2, x, 0.6) for x in (0.7, 0.5, 0.35, 0.2))]
_CLASSES_TRIED, _OF_A_CLASS = 10, 64
RENEWAL = "renewal"  # The Flax collection of the result: a `factor [C]` and an `offset [C]`.


class NormLayer(NamedTuple):
    """A BatchNorm layer: the network that it is in, and its slice of the C channels."""

    network: str
    epsilon: float
    channels: slice


def _before_norms(
    examples: int, renewal_of: Callable[[NormLayer, jax.Array], tuple[Any, Any]]
) -> contextlib.AbstractContextManager[None]:
    """A context in which each BatchNorm gets x · factor + offset, in a pass over B `examples`.

    `renewal_of` gives the two for a layer's channels, from its inputs `[G, B, pixels, channels]`.
    G is the number of members that share the layer.
    """
    first = 0

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal first
        module = context.module
        is_norm = isinstance(module, nn.BatchNorm) and context.method_name == "__call__"
        if not (is_norm and module.axis == -1 and args and len(args[0]) % examples == 0):
            return call(*args, **kwargs)
        x, *rest = args
        rows = x.astype(jnp.float32).reshape(len(x) // examples, examples, -1, x.shape[-1])
        channels = slice(first, first := first + len(rows) * x.shape[-1])
        found = renewal_of(NormLayer(module.path[0], module.epsilon, channels), rows)
        factor, offset = (each.reshape(len(rows), 1, 1, -1) for each in found)
        return call((rows * factor + offset).reshape(x.shape).astype(x.dtype), *rest, **kwargs)

    return nn.intercept_methods(intercept)


class ReestimatedEnsemble(Ensemble):
    """An ensemble that applies the collection `RENEWAL` of its variables."""

    @nn.nowrap
    def outputs(self, variables: Variables, x: jax.Array, *arguments: Any, **options: Any) -> Any:
        """As `Ensemble.outputs`, with the re-estimated statistics."""
        factor, offset = variables[RENEWAL]["factor"], variables[RENEWAL]["offset"]
        with _before_norms(x.shape[1], lambda at, _: (factor[at.channels], offset[at.channels])):
            return super().outputs(variables, x, *arguments, **options)


def _reestimated(predictor: Predictor) -> Predictor:
    model = predictor.model
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return dataclasses.replace(predictor, model=ReestimatedEnsemble(**fields))


class Target(NamedTuple):
    """Where re-estimation takes each channel's mean and the log of its variance.

    Attributes:
        centre: those two `[2, C]` on validation, with its classes reweighted to the new priors.
        spread: the distance `[2, C]` from the centre to the furthest single class.
        strength: the fraction `[C]` that is closed of the gap between new inputs and the centre.
            More is closed of a gap that is wider than the spread, since no class explains that.
        weight: a further factor `[C]` from 0 to 1, which is lower for few inputs.
    """

    centre: Any
    spread: Any
    strength: Any
    weight: Any

    def renewal(self, moments: Any, epsilon: Any) -> tuple[Any, Any]:
        """The factor and the offset `[C]` for values with these `moments [2, C]`."""
        xp, gap = moments.__array_namespace__(), _centre(moments, epsilon) - self.centre
        explained = xp.square(self.spread / xp.maximum(xp.abs(gap), self.spread + 1e-12))
        closed = gap * self.weight * (1 - (1 - self.strength) * explained)
        factor = xp.exp(-closed[1] / 2)
        return factor, self.centre[0] - factor * (self.centre[0] + closed[0])


def _centre(moments: Any, epsilon: Any) -> Any:
    """The mean and the log of the variance, from `moments [..., 2, C]` and in that shape."""
    xp, mean = moments.__array_namespace__(), moments[..., 0, :]
    return xp.stack([mean, xp.log((moments[..., 1, :] - mean**2).clip(0) + epsilon)], axis=-2)


class Norms:
    """The BatchNorm layers of a `trained` model.

    Attributes:
        depths: for each of the C channels, the fraction of its network's layers before it.
    """

    def __init__(self, trained: Trained) -> None:
        self._predictor, self._sets = trained.predictor, trained.sets()
        of_sets = [_layers_of(*each) for each in self._sets]
        layers = [layer for own in of_sets for layer in own]
        widths = [layer.channels.stop - layer.channels.start for layer in layers]
        self.depths = np.repeat([depth for own in of_sets for depth in _depths(own)], widths)
        self._epsilons = np.repeat([layer.epsilon for layer in layers], widths)
        self._ends = np.cumsum([own[-1].channels.stop if own else 0 for own in of_sets])[:-1]

    def class_moments(self, split: Split, framing: Framing) -> np.ndarray:
        """The moments `[K, 2, C]` of each class. One without examples gets those of all."""
        labels, classes = split.labels, self._predictor.model.num_classes
        sums, zeros = np.zeros((classes, 2, len(self.depths))), np.zeros((2, len(self.depths)))
        idle = Target(zeros, zeros, *zeros)
        for rows, _, own in self._batches(split.inputs, framing, idle):
            np.add.at(sums, labels[rows], own)
        counts = np.bincount(labels, minlength=classes)[:, None, None]
        means = np.where(counts, sums / np.maximum(counts, 1), sums.sum(0) / len(labels))
        return means.astype(np.float32)

    def target(
        self, moments: np.ndarray, priors: np.ndarray, strength: Any = 1.0, weight: float = 1.0
    ) -> Target:
        """For classes with these `moments [K, 2, C]`, and these `priors [K]`."""
        centre = _centre(np.tensordot(priors, moments, 1), self._epsilons)
        spread = np.abs(_centre(moments, self._epsilons) - centre).max(0)
        return Target(centre, spread, *(np.full(len(self.depths), x) for x in (strength, weight)))

    def reestimate(
        self, inputs: Inputs, framing: Framing, target: Target
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `inputs`' logits `[M, N, K]` with statistics moved to the `target`; and the renewal.

        It takes one pass: each batch uses the running moments so far, so the order must be random.
        """
        logits, total = [], np.zeros(target.centre.shape)
        for _, own_logits, own in self._batches(inputs, framing, target):
            logits.append(own_logits)
            total += own.sum(0)
        found = target.renewal(total / len(inputs), self._epsilons)
        return np.concatenate(logits, axis=1), np.array(found, np.float32)

    def applied(self, renewal: np.ndarray) -> Trained:
        """The model with a fixed `renewal [2, C]`, so that no prediction depends on its batch."""
        if renewal.shape != (2, len(self.depths)):
            raise InputError("This calibration is for another model's BatchNorm. Adapt it anew.")
        first, *others = (
            Trained(
                _reestimated(part.predictor),
                own | {RENEWAL: {"factor": x[0], "offset": x[1]}},
                part.training_set,
            )
            for (part, own), x in zip(self._sets, self._by_set(renewal), strict=True)
        )
        return Trained(first.predictor, first.variables, first.training_set, others=others)

    def _by_set(self, values: np.ndarray) -> list[np.ndarray]:
        """`values [..., C]`, split among the model's sets of weights."""
        return np.split(values.astype(np.float32), self._ends, axis=-1)

    def _batches(
        self, inputs: Inputs, framing: Framing, target: Target
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each batch's rows `[B]`, its logits `[M, B, K]` and its examples' moments `[B, 2, C]`."""
        size, total = self._predictor.batch_size, np.zeros(target.centre.shape)
        padded = np.arange(-(-len(inputs) // size) * size).reshape(-1, size)
        ids = np.minimum(padded, len(inputs) - 1)
        runs = [_compiled(part.predictor.model, part.predictor.options) for part, _ in self._sets]
        weights, targets = (own for _, own in self._sets), map(Target, *map(self._by_set, target))
        given = jax.device_put([*zip(weights, targets, strict=True)])
        for step, batch in enumerate(batches.evaluation_batches(inputs, ids, framing)):
            is_real = padded[step] < len(inputs)
            found = [
                run(*own, so_far, batch, is_real, step)
                for run, own, so_far in zip(runs, given, self._by_set(total), strict=True)
            ]
            logits, moments = zip(*found, strict=True)
            own_moments = np.concatenate(moments, axis=-1)[is_real]
            total += own_moments.sum(0)
            yield ids[step, is_real], np.concatenate(logits)[:, is_real], own_moments


class Baseline(NamedTuple):
    """What a run keeps of validation, to re-estimate against.

    Attributes:
        moments: of each class, `[K, 2, C]`.
        probe: the strength `[C]` of a shallow re-estimation.
    """

    moments: np.ndarray
    probe: np.ndarray

    @classmethod
    def of(cls, norms: Norms, dataset: Dataset, temperature: float) -> "Baseline":
        """Chooses how many layers can be re-estimated without mistaking imbalance for corruption.

        It takes the most thorough candidate after which sets of one class still look imbalanced.
        Where classes differ in colour or texture, the first layers already tell them apart.
        """
        split, classes = dataset.held_out["validation"], len(dataset.info.class_names)
        split = split.take(some_rows(len(split), max(MOST_INPUTS, 20 * classes)))
        moments = norms.class_moments(split, dataset.framing)
        sizes = np.bincount(split.labels, minlength=classes)
        old = np.maximum(sizes / len(split), SMALLEST_PRIOR)
        largest = np.argsort(-sizes, kind="stable")[: min(_CLASSES_TRIED, np.count_nonzero(sizes))]
        sets = [split.take(np.flatnonzero(split.labels == k)[:_OF_A_CLASS]) for k in largest]

        def mean_imbalance(strength: Any, weight: float = 1.0) -> float:
            found, target = [], norms.target(moments, old, strength, weight)
            for own in sets:
                logits, _ = norms.reestimate(own.inputs, dataset.framing, target)
                scaled = Temperature(temperature).apply(Predictions.from_logits(logits, own.labels))
                found.append(imbalance(scaled.probs, old, len(split)))
            return float(np.mean(found))

        untouched = mean_imbalance(0, weight=0)
        for reach, strength, needed in _SHALLOW:
            if mean_imbalance(shallow := strength * (norms.depths < reach)) >= needed * untouched:
                break
        return cls(moments, shallow)


def batch_norm_baseline(trained: Trained, dataset: Dataset, temperature: float) -> dict[str, Any]:
    """The arrays of the `Baseline` that a run saves when it ends; none without BatchNorm."""
    norms = Norms(trained)
    return Baseline.of(norms, dataset, temperature)._asdict() if len(norms.depths) else {}


def baseline_in(folder: RunFolder, norms: Norms, overrides: dict | None = None) -> Baseline:
    """What the run saved, or the runs that it combines; or else from its data, and then saved."""
    if folder.has(MOMENTS):
        return Baseline(**folder.predictions("moments", *Baseline._fields))
    saved = (
        run.predictions("looks", "mean")
        for run in folder.trained_runs()
        if run.has(IMAGE_STATISTICS)
    )
    kept = [arrays for arrays in saved if "probe" in arrays]
    if sum(len(arrays["probe"]) for arrays in kept) == len(norms.depths):
        return Baseline(*(np.concatenate([x[k] for x in kept], -1) for k in Baseline._fields))
    temperature = folder.read("result.json")["temperature"]
    found = Baseline.of(norms, dataset_of(folder, overrides), temperature)
    folder.cache("moments", found._asdict())
    return found


def _logits(model: Ensemble, variables: Variables, inputs: jax.Array, step: Any = 0) -> jax.Array:
    return model.clone(axis_name=None).on_inputs(variables, inputs, jax.random.key(step)).logits


def _layers_of(trained: Trained, variables: Variables) -> list[NormLayer]:
    predictor, layers = trained.predictor, []

    def note(layer: NormLayer, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        layers.append(layer)
        return rows[:, 0, 0], rows[:, 0, 0]

    if variables.get("batch_stats"):
        inputs = jax.ShapeDtypeStruct((predictor.batch_size, *predictor.framing.shape), jnp.float32)
        with _before_norms(predictor.batch_size, note):
            jax.eval_shape(functools.partial(_logits, predictor.model), variables, inputs)
    return layers


def _depths(layers: list[NormLayer]) -> list[float]:
    networks = [layer.network for layer in layers]
    return [networks[:i].count(name) / networks.count(name) for i, name in enumerate(networks)]


@functools.lru_cache(maxsize=8)
def _compiled(model: Ensemble, options: Options) -> Callable[..., Any]:
    """One batch's logits and moments, given the `total` of the earlier batches' moments."""

    def run(
        variables: Variables,
        target: Target,
        total: jax.Array,
        inputs: jax.Array,
        is_real: jax.Array,
        step: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        size = len(inputs)
        moments = [jnp.zeros((size, 2, 0))]

        def renewal_so_far(layer: NormLayer, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            at, own = layer.channels, jnp.stack([rows.mean(2), jnp.square(rows).mean(2)])
            moments.append(own.transpose(2, 0, 1, 3).reshape(size, 2, -1))
            added = jnp.where(is_real[:, None, None], moments[-1], 0).sum(0)
            so_far = (total[:, at] + added) / (step * size + is_real.sum())
            return Target(*(x[..., at] for x in target)).renewal(so_far, layer.epsilon)

        with _before_norms(size, renewal_so_far):
            logits = _logits(model, variables, inputs, step)
        return logits, jnp.concatenate(moments, axis=-1)

    return jax.jit(run, compiler_options=dict(options))
