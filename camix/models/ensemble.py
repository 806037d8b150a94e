"""A backbone and a kind, joined into one Flax module; and what tracing that module tells of it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike

from camix.errors import InputError
from camix.models.kinds.batch_ensemble import BatchEnsemble
from camix.models.kinds.kind import Kind
from camix.models.layers import Layers

Variables = dict[str, Any]  # Flax's collections by name, such as "params" and "batch_stats".
# What replaces the rows at a `layers.mark`, given their network's index and the mark's number.
AtMark = Callable[[jax.Array, int, int], jax.Array]
# The collection of a Laplace posterior: a `basis [M, F + 1, F + 1]` and a `table [M, F + 1, K]`.
# For features φ that end in a 1, the logits' variances are (φ · basis)² · table.
VARIANCE = "variance"


class _Network(nn.Module):
    """A backbone and its head, under one name. The head computes in float32."""

    backbone: Callable[[jax.Array, Layers], jax.Array]
    kind: Kind
    num_classes: int
    layers: Layers
    sows_features: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        add_loss = functools.partial(self.sow, "intermediates", "added_losses")
        layers = dataclasses.replace(self.layers, add_loss=add_loss)
        features = self.backbone(x, layers)
        chex.assert_shape(features, (x.shape[0], None))
        if self.sows_features:
            self.sow("intermediates", "features", features)
        if not getattr(self.backbone, "head_has_bias", True):
            layers = dataclasses.replace(layers, dense_bias=False)
        with jax.default_matmul_precision("highest"):  # A GPU would take 11 bits, and a TPU 8.
            return self.kind.head(features.astype(jnp.float32), layers, self.num_classes)


class ModelOutputs(NamedTuple):
    """What one pass through an ensemble gives."""

    logits: jax.Array  # [M, B, K]
    features: Any  # [M, B, F] if they were asked for; [1, B, F] where the members share them.
    collections: Variables  # In training, as the pass has updated them.
    added_loss: Any  # The sum of what `layers.add_loss` was given.


class Ensemble(nn.Module):
    """Maps inputs `[M, B, ...]` to float32 logits `[M, B, K]`, where M is `members(train)`.

    Attributes:
        backbone: a `Backbone`, or a function `(x, layers) -> features` such as `mlp`.
        num_classes: K.
        kind: of ensemble. One that draws noise, as `MCDropout` does, needs a "dropout" key.
        dtype: that the backbone computes in. Weights, statistics and the head stay float32.
        axis_name: the `pmap` axis over which BatchNorm takes its statistics.
        backend_layers: the plain layers, for a backend that has a faster way to convolve.
        norm_group: in training, BatchNorm takes its statistics over this many examples at a time,
            which must divide B; 0 is the whole batch. The caller then averages the running
            statistics over the devices.
        moments: the training set's mean and deviation of each channel, for `preprocess`.
        sows_features: whether each network's features go into the collection "intermediates".
        micro_batches: how many of them a training step accumulates gradients over.

    >>> from camix.models import BatchEnsemble, mlp
    >>> model, x = Ensemble(mlp, num_classes=10, kind=BatchEnsemble(4)), jnp.ones((4, 8, 64))
    >>> model.apply(model.init(jax.random.key(0), x), x).shape
    (4, 8, 10)
    """

    backbone: Any
    num_classes: int
    kind: Kind = dataclasses.field(default_factory=BatchEnsemble)
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None
    backend_layers: Layers = dataclasses.field(default_factory=Layers)
    norm_group: int = 0
    moments: tuple[Any, Any] = (0.0, 1.0)
    sows_features: bool = False
    micro_batches: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.kind, Kind):
            raise InputError(f"Ensemble takes a kind such as BatchEnsemble(4), not {self.kind!r}.")
        super().__post_init__()

    @nn.nowrap
    def members(self, train: bool) -> int:
        """M. It can differ between training and prediction, as it does for MC-Dropout."""
        return self.kind.members(train)

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool = False, at_mark: AtMark | None = None
    ) -> jax.Array:
        """Logits `[M, B, K]` for `x [M, B, ...]`. With `train`, BatchNorm uses the batch."""
        chex.assert_axis_dimension(x, 0, self.members(train))
        plain = dataclasses.replace(
            self.backend_layers,
            train=train,
            axis_name=self.axis_name,
            norm_group=self.norm_group,
            examples=x.shape[1],
            micro_batches=self.micro_batches,
        )

        @functools.cache
        def network(index: int) -> _Network:
            layers, numbers = plain, itertools.count(1)
            if at_mark:
                layers = dataclasses.replace(plain, mark=lambda x: at_mark(x, index, next(numbers)))
            fields = self.backbone, self.kind, self.num_classes, self.kind.layers(layers)
            return _Network(*fields, self.sows_features, name=f"network_{index}")

        logits = self.kind(lambda rows, index=0: network(index)(rows.astype(self.dtype)), x)
        if logits.shape != (wanted := (*x.shape[:2], self.num_classes)):
            raise InputError(
                f"{self.kind} must return logits [M, B, K], {wanted}, not {logits.shape}."
            )
        return logits

    @nn.nowrap
    def preprocess(self, inputs: jax.Array) -> jax.Array:
        """What the model takes, from `inputs [..., C]` in the data's own units."""
        return self.backbone.preprocess(inputs, *map(jnp.array, self.moments))

    @nn.nowrap
    def outputs(
        self,
        variables: Variables,
        x: jax.Array,
        key: jax.Array | None = None,
        *,
        train: bool = False,
        with_features: bool = False,
        at_mark: AtMark | None = None,
    ) -> ModelOutputs:
        """One pass over `x [M, B, ...]`, as a pure function of the Flax `variables`."""
        updated = [name for name in variables if train and name != "params"]
        with_features = with_features or VARIANCE in variables
        collections: Any
        rngs, mutable = {} if key is None else {"dropout": key}, [*updated, "intermediates"]
        model = self.clone(sows_features=with_features)
        logits, collections = model.apply(variables, x, train, at_mark, rngs=rngs, mutable=mutable)
        sown, features = collections.pop("intermediates", {}), None
        if with_features:
            rows = jnp.concatenate([own for each in sown.values() for own in each["features"]])
            features = rows.reshape(-1, x.shape[1], rows.shape[-1]).astype(jnp.float32)
        if VARIANCE in variables:
            logits = _probit_logits(logits, features, **variables[VARIANCE])
        added_loss = sum(loss for each in sown.values() for loss in each.get("added_losses", ()))
        return ModelOutputs(jnp.asarray(logits), features, collections, added_loss)

    @nn.nowrap
    def on_inputs(
        self, variables: Variables, inputs: Any, key: jax.Array, train: bool = False, **options: Any
    ) -> ModelOutputs:
        """`outputs` where every member gets the same `inputs [B, ...]`, in the data's own units."""
        x = self.preprocess(jnp.asarray(inputs, jnp.float32))
        x = jnp.broadcast_to(x, (self.members(train), *x.shape))
        return self.outputs(variables, x, key, train=train, **options)


def _probit_logits(logits: Any, features: Any, basis: jax.Array, table: jax.Array) -> jax.Array:
    """The probit approximation to the mean prediction of Gaussian logits (MacKay, 1992)."""
    features = jnp.broadcast_to(features, (len(basis), *features.shape[1:]))
    with jax.default_matmul_precision("highest"):
        variances = jnp.square(features @ basis[:, :-1] + basis[:, -1:]) @ table
    return logits / jnp.sqrt(1 + jnp.pi / 8 * variances)


def initial_variables(
    model: Ensemble, key: jax.Array, shape: tuple[int, ...], at_mark: AtMark | None = None
) -> Variables:
    """Random parameters for inputs `[M, B, *shape]`, and every collection that is state.

    `sow` appends to a tuple at every call, so what it writes is output, and is left out.
    """
    variables = model.init(key, jnp.zeros((model.members(train=False), 1, *shape)), at_mark=at_mark)
    return {
        name: tree
        for name, tree in variables.items()
        if any(type(leaf) is not tuple for leaf in flatten_dict(tree).values())
    }


class ModelSummary(NamedTuple):
    """What a model is like, found by tracing it. Nothing is compiled or allocated."""

    convolves: bool
    weights: int  # In bytes.
    activations: int  # In bytes: the outputs of its products, for one example of each member.
    marks: int  # How often the backbone calls `layers.mark`.
    shapes: Variables  # Of the variables that a run carries.


@functools.lru_cache(maxsize=32)
def summarize_model(model: Ensemble, shape: tuple[int, ...]) -> ModelSummary:
    """The summary of `model` on inputs `[M, B, *shape]`."""
    marks = [0]

    def note_mark(rows: jax.Array, network: int, number: int) -> jax.Array:
        marks.append(number)
        return rows

    def initialize() -> Variables:
        return initial_variables(model, jax.random.key(0), shape, note_mark)

    jaxpr, variables = jax.make_jaxpr(initialize, return_shape=True)()
    names = ("conv_general_dilated", "dot_general")
    products = [each for each in _equations(jaxpr) if each.primitive.name in names]
    outputs = _bytes([each.outvars[0].aval for each in products])
    return ModelSummary(
        convolves=any(each.primitive.name == names[0] for each in products),
        weights=_bytes(jax.tree.leaves(variables["params"])),
        activations=outputs * model.members(train=True) // model.members(train=False),
        marks=max(marks),
        shapes=variables,
    )


def head_parameters(model: Ensemble, shape: tuple[int, ...]) -> frozenset[tuple[str, ...]]:
    """The paths of the parameters whose shapes depend on the number of classes."""
    ours, other = (
        flatten_dict(summarize_model(each, shape).shapes["params"])
        for each in (model, model.clone(num_classes=model.num_classes + 1))
    )
    return frozenset(path for path in ours if ours[path].shape != other[path].shape)


@functools.lru_cache(maxsize=32)
def draws_noise(model: Ensemble, shape: tuple[int, ...]) -> bool:
    """Whether `model` needs random numbers to predict, which shows when it is given no key."""
    x = jax.ShapeDtypeStruct((model.members(train=False), 1, *shape), jnp.float32)
    try:
        jax.eval_shape(model.apply, summarize_model(model, shape).shapes, x)
    except flax.errors.InvalidRngError:
        return True
    return False


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def _bytes(arrays: list[Any]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)
