"""What runs under `jit`: the streaming `Evaluator`, ECE, and the fit of a temperature."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from camix.errors import InputError
from camix.metrics.predictions import checked_labels
from camix.metrics.scores import brier_score, negative_log_likelihood

BLOCK = 4096  # 4,096 multiples of 1/4,096, none above 1, fit float32's 24 bits exactly.
SUM_TOLERANCE = 0.01  # How far from 1 a row of rounded probabilities may sum.
# Without bounds, a validation set with no mistakes would drive the temperature to 0.
LOWEST, HIGHEST = 0.05, 20.0
_ROWS_PER_CALL = 8 * BLOCK

State = TypeVar("State")


class Sum(NamedTuple):
    """A total as a rounded part and what rounding has left out."""

    rounded: jax.Array
    remainder: jax.Array

    @classmethod
    def zeros(cls, size: int) -> "Sum":
        return cls(jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.float32))

    @property
    def value(self) -> jax.Array:
        return self.rounded + self.remainder

    def plus(self, other: "Sum") -> "Sum":
        """Knuth's two-sum, which recovers the rounding error of an addition."""
        total = self.rounded + other.rounded
        added = total - self.rounded
        error = (self.rounded - (total - added)) + (other.rounded - added)
        return Sum(total, self.remainder + other.remainder + error)

    def plus_by_group(self, values: jax.Array, groups: jax.Array) -> "Sum":
        """Adds up to `BLOCK` values in [0, 1] to their groups' totals; drops other groups."""
        coarse = jnp.round(values * BLOCK) / BLOCK
        size = len(self.rounded)
        parts = (jax.ops.segment_sum(part, groups, size) for part in (coarse, values - coarse))
        # Without the barrier, XLA scatters straight into the running total and rounds each time.
        return self.plus(jax.lax.optimization_barrier(Sum(*parts)))


def top_label(probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The confidence and the predicted class (the first, in a tie) of `probs [..., K]`."""
    confidence = probs.max(-1)
    # Two plain reductions: argmax's reduction over pairs is not vectorised on the CPU.
    classes = jnp.arange(probs.shape[-1], dtype=jnp.float32)
    predicted = jnp.where(probs == confidence[..., None], classes, len(classes)).min(-1)
    return confidence, predicted.astype(jnp.int32)


def confidence_bin(confidence: Any, num_bins: int) -> Any:
    """The index m of the bin (m / num_bins, (m + 1) / num_bins] that holds each confidence."""
    edges = (np.arange(1, num_bins) / num_bins).astype(confidence.dtype)
    if isinstance(confidence, np.ndarray):
        return np.searchsorted(edges, confidence)
    return jnp.searchsorted(edges, confidence, method="compare_all")


class Tally(NamedTuple):
    """For each group of examples (a bin, a class): how many, how many right, how confident."""

    size: jax.Array
    right: jax.Array
    confidence: Sum

    @classmethod
    def empty(cls, num_groups: int) -> "Tally":
        size, right = jnp.zeros((2, num_groups), jnp.int32)
        return cls(size, right, Sum.zeros(num_groups))

    def add(
        self, groups: jax.Array, confidence: jax.Array, right: jax.Array, mask: jax.Array
    ) -> "Tally":
        """Counts one block of examples, but for those where `mask` is false."""
        groups = jnp.where(mask, groups, len(self.size))
        return Tally(
            self.size.at[groups].add(1, mode="drop"),
            self.right.at[groups].add(right.astype(jnp.int32), mode="drop"),
            self.confidence.plus_by_group(confidence, groups),
        )

    @property
    def excess(self) -> jax.Array:
        """Each group's summed confidence minus its number of right answers."""
        return (self.confidence.rounded - self.right) + self.confidence.remainder

    def mean(self, totals: jax.Array) -> jax.Array:
        """Totals per example of each group; 0 for an empty group."""
        return totals / (self.size + (self.size == 0))


def expected_calibration_error(excess: Any, count: Any) -> Any:
    """ECE = Σₘ (nₘ / N) · |accuracyₘ − confidenceₘ| (https://arxiv.org/abs/1706.04599).

    Bin m's `excess` is nₘ · (confidenceₘ − accuracyₘ), and `count` is N. NumPy or JAX arrays.
    """
    return abs(excess).sum() / count


class Evaluator(NamedTuple):
    """Accuracy, NLL, Brier score and calibration of up to 2³¹ predictions.

    A pytree of arrays with pure methods, so it works under `jit`, `vmap` and `pmap`.

    >>> evaluator = Evaluator.empty(num_classes=2)
    >>> evaluator = evaluator.update(jnp.array([[0.8, 0.2], [0.2, 0.8]]), jnp.array([1, 1]))
    >>> print(f"{evaluator.compute()['ece']:.2f}")
    0.30
    """

    bins: Tally
    classes: Tally
    scores: Sum  # NLL and Brier score.

    @classmethod
    def empty(cls, num_classes: int, num_bins: int = 15) -> "Evaluator":
        """The evaluator of no examples yet, for K = `num_classes` and ECE in `num_bins` bins."""
        return cls(Tally.empty(num_bins), Tally.empty(num_classes), Sum.zeros(2))

    def update(
        self, probs: ArrayLike, labels: ArrayLike, mask: ArrayLike | None = None
    ) -> "Evaluator":
        """Adds `probs [B, K]` and `labels [B]`, but for the rows where `mask [B]` is false."""
        probs = jnp.asarray(probs, jnp.float32)
        return self._add(probs, jnp.log(probs), labels, mask)

    def update_from_logits(
        self, logits: ArrayLike, labels: ArrayLike, mask: ArrayLike | None = None
    ) -> "Evaluator":
        """As `update`, from `logits [B, K]`. NLL stays exact for tiny probabilities."""
        log_probs = jax.nn.log_softmax(jnp.asarray(logits, jnp.float32))
        return self._add(jnp.exp(log_probs), log_probs, labels, mask)

    def all_reduce(self, axis_name: str) -> "Evaluator":
        """The evaluator of all devices' examples together, inside `pmap`."""
        return jax.lax.psum(self, axis_name)

    def compute(self) -> dict[str, jax.Array]:
        """The metrics so far, by name. NLL is in nats, and all but it and the counts are fractions.

        `n`, `accuracy`, `nll`, `brier`, `ece` and `confidence_gap` are scalars. `bin_count`,
        `bin_accuracy` and `bin_confidence` are `[num_bins]`, and `class_count` and `class_gap` are
        `[K]`, by true class. A gap is confidence minus accuracy.
        """
        bins, classes = self.bins, self.classes
        count = bins.size.sum()
        nll, brier = self.scores.value / count
        return {
            "n": count,
            "accuracy": bins.right.sum() / count,
            "nll": nll,
            "brier": brier,
            "ece": expected_calibration_error(bins.excess, count),
            "confidence_gap": bins.excess.sum() / count,
            "bin_count": bins.size,
            "bin_accuracy": bins.mean(bins.right),
            "bin_confidence": bins.mean(bins.confidence.value),
            "class_count": classes.size,
            "class_gap": classes.mean(classes.excess),
        }

    def _add(
        self, probs: jax.Array, log_probs: jax.Array, labels: ArrayLike, mask: ArrayLike | None
    ) -> "Evaluator":
        labels = jnp.asarray(labels)
        chex.assert_rank(labels, 1)
        chex.assert_shape(probs, (len(labels), len(self.classes.size)))
        confidence, predicted = top_label(probs)
        nll, brier = negative_log_likelihood(log_probs, labels), brier_score(probs, labels)

        def add_block(self: Evaluator, mask: jax.Array, *block: jax.Array) -> Evaluator:
            labels, confidence, right, scores = block
            bins = confidence_bin(confidence, len(self.bins.size))
            scores = jnp.where(mask[:, None], scores, 0).sum(0)
            return Evaluator(
                self.bins.add(bins, confidence, right, mask),
                self.classes.add(labels, confidence, right, mask),
                self.scores.plus(Sum(scores, jnp.zeros(2, jnp.float32))),
            )

        mask = jnp.ones(len(labels), bool) if mask is None else jnp.asarray(mask, bool)
        scores = jnp.stack([nll, brier], axis=-1)
        return _fold_blocks(add_block, self, mask, labels, confidence, predicted == labels, scores)


def _fold_blocks(add: Callable[..., State], state: State, *rows: jax.Array) -> State:
    """Applies `add` to blocks short enough to sum exactly. Padding is zero: a false mask."""
    if len(rows[0]) <= BLOCK:
        return add(state, *rows)

    def in_blocks(x: jax.Array) -> jax.Array:
        padding = [(0, -len(x) % BLOCK)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, BLOCK, *x.shape[1:])

    return jax.lax.scan(lambda s, block: (add(s, *block), None), state, [*map(in_blocks, rows)])[0]


@jax.jit
def _add_to_bins(bins: Tally, probs: jax.Array, labels: jax.Array) -> tuple[Tally, jax.Array]:
    """The new bins, and which rows are valid."""
    probs = probs.astype(jnp.float32)
    confidence, predicted = top_label(probs)
    is_valid = (jnp.abs(probs.sum(-1) - 1) <= SUM_TOLERANCE) & (probs.min(-1) >= 0)
    is_valid &= _is_label(labels, probs.shape[-1])
    rows = confidence_bin(confidence, len(bins.size)), confidence, predicted == labels
    return _fold_blocks(Tally.add, bins, *rows, jnp.ones(len(labels), bool)), is_valid


def ece(probs: ArrayLike, labels: ArrayLike, num_bins: int = 15) -> jax.Array:
    """Expected calibration error of `probs [N, K]` against `labels [N]`, as a fraction.

    Examples are binned by their top probability, and ECE = Σₘ (nₘ / N) · |accuracyₘ − confidenceₘ|
    (Naeini et al., 2015). Bin m is ((m − 1) / num_bins, m / num_bins]. It takes constant memory.
    Rows that are not probabilities are refused; under `jit` they make the result NaN.

    >>> print(f"{ece(np.array([[0.95, 0.05], [1.0, 0.0]]), np.array([0, 1])):.3f}")
    0.475
    """
    rows, targets = (x if isinstance(x, jax.Array) else np.asarray(x) for x in (probs, labels))
    if rows.ndim != 2 or targets.shape != rows.shape[:1] or not rows.size or num_bins < 1:
        raise InputError(
            "ece needs probs [N, K], labels [N] and at least one bin; "
            f"it got {rows.shape}, {targets.shape} and {num_bins}."
        )
    bins = Tally.empty(num_bins)
    if any(isinstance(x, jax.core.Tracer) for x in (rows, targets, bins.size)):
        bins, is_valid = _add_to_bins(bins, rows, targets)
        return jnp.where(
            is_valid.all(), expected_calibration_error(bins.excess, len(rows)), jnp.nan
        )
    for start in range(0, len(rows), _ROWS_PER_CALL):
        chunk = slice(start, start + _ROWS_PER_CALL)
        bins, is_valid = _add_to_bins(bins, rows[chunk], targets[chunk])
        if len(invalid := np.flatnonzero(~np.asarray(is_valid))):
            raise InputError(
                f"Row {start + invalid[0]} must hold probabilities that sum to 1 (apply softmax "
                f"to logits) and have a label from 0 to {rows.shape[1] - 1}."
            )
    return expected_calibration_error(bins.excess, len(rows))


def fit_temperature(
    logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
) -> jax.Array:
    """The T in [0.05, 20] at which softmax(`logits [N, K]` / T) has the least NLL on `labels [N]`.

    A T above 1 lowers confidence (Guo et al., 2017). For an ensemble, pass `ensemble_log_probs`.
    A logit may be −∞; a row that gives its own label a probability of 0 is left out, since no T
    changes that. A fit that ends on a bound warns. Labels outside 0 to K − 1 are refused; under
    `jit` they make the result NaN. `weights [N]` says how much each row counts.

    >>> logits = jnp.array([[2.0, 0.0]] * 4)
    >>> print(f"{fit_temperature(logits, jnp.array([0, 0, 0, 1])):.4f}")
    1.8205
    """
    rows, targets = jnp.asarray(logits, jnp.float32), jnp.asarray(labels)
    if rows.ndim != 2 or targets.shape != rows.shape[:1] or not rows.size:
        raise InputError(
            "fit_temperature needs logits [N, K] and labels [N]; "
            f"it got {rows.shape} and {targets.shape}."
        )
    temperature = _bisect(rows, targets, jnp.ones(len(rows)) if weights is None else weights)
    if not isinstance(temperature, jax.core.Tracer):
        checked_labels(np.asarray(targets), rows.shape[1])
        if np.isnan(value := float(temperature)):
            raise InputError("The logits hold NaN or +∞, or a row with no finite value.")
        if is_on_a_bound(value):
            warnings.warn(
                f"The temperature ended on its bound, {value:.3g}, so it is no real optimum. The "
                "examples are nearly all right or nearly all wrong; fit it on more of them.",
                stacklevel=2,
            )
    return temperature


def is_on_a_bound(temperature: float) -> bool:
    """Whether a fitted temperature is at an end of its range."""
    return not 1.001 * LOWEST < temperature < 0.999 * HIGHEST


@jax.jit
def _bisect(logits: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """NLL is convex in 1/T, so the sign of its slope says on which side the optimum lies."""
    own = jnp.take_along_axis(logits, labels.astype(jnp.int32)[:, None], axis=-1)
    margins = jnp.where(jnp.isneginf(logits) | jnp.isneginf(own), 0, logits - own)
    margins *= jnp.asarray(weights, jnp.float32)[:, None]
    shifted = logits - logits.max(-1, keepdims=True)

    def halve(_: int, bounds: jax.Array) -> jax.Array:
        middle = jnp.sqrt(bounds.prod())
        too_sharp = (jax.nn.softmax(shifted / middle) * margins).sum() > 0  # dNLL / d(1/T) > 0
        return bounds.at[jnp.where(too_sharp, 0, 1)].set(middle)

    is_valid = _is_label(labels, logits.shape[1]) & jnp.isfinite(logits.max(-1))
    temperature = jax.lax.fori_loop(0, 26, halve, jnp.array([LOWEST, HIGHEST])).mean()
    return jnp.where(is_valid.all(), temperature, jnp.nan)


def _is_label(labels: jax.Array, classes: int) -> jax.Array:
    return (labels >= 0) & (labels < classes) & (labels % 1 == 0)
