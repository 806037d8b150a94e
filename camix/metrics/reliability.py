"""Calibration errors of saved predictions: the evaluator's `Tally`, in float64 and on the CPU.

The temperature that minimises NLL (Guo et al., 2017).
"""

import contextlib
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from camix.errors import InputError
from camix.metrics.evaluator import BLOCK, Tally, confidence_bin, expected_calibration_error
from camix.metrics.predictions import Predictions, checked_labels

_add = jax.jit(lambda size, *rows: Tally.empty(size, np.float64).add(*rows), static_argnums=0)


def tally(predictions: Predictions, groups: np.ndarray, size: int) -> Tally:
    """The examples of each of `size` `groups [N]`, by their weights, as NumPy arrays."""
    weights = np.ones(len(groups)) if predictions.weights is None else predictions.weights
    # Padded to a power of two, with weights of 0, so that few lengths are ever compiled.
    padding = 0, max(BLOCK, 1 << (len(groups) - 1).bit_length()) - len(groups)
    columns = groups, predictions.confidence, predictions.right, weights
    with jax.enable_x64(), contextlib.ExitStack() as stack:
        if "cpu" in (jax.config.values["jax_platforms"] or "cpu"):  # A TPU has no float64.
            stack.enter_context(jax.default_device("cpu"))
        groups, *values = (np.pad(x, padding) for x in columns)
        return jax.device_get(_add(size, np.int32(groups), *map(np.float64, values)))


def equal_mass_bins(
    confidence: np.ndarray, num_bins: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Bins `[N]` of about equal counts, or `weights`. Equal confidences stay together."""
    if weights is not None:
        levels = np.arange(1, num_bins) / num_bins
        edges = np.quantile(confidence, levels, method="inverted_cdf", weights=weights)
        return np.searchsorted(edges, confidence)
    ranks = np.ceil(np.arange(1, num_bins) * len(confidence) / num_bins).astype(int) - 1
    return np.searchsorted(np.sort(confidence)[ranks], confidence)


class Reliability(NamedTuple):
    """Each bin's number of examples, accuracy and mean confidence; 0 where it is empty."""

    bin_count: np.ndarray
    bin_accuracy: np.ndarray
    bin_confidence: np.ndarray


def reliability(predictions: Predictions, num_bins: int = 15) -> Reliability:
    """The reliability diagram, as three arrays `[num_bins]`."""
    bins = confidence_bin(predictions.confidence, num_bins)
    found = tally(predictions, bins, num_bins)
    means = found.mean(found.right), found.mean(found.confidence.value)
    return Reliability(np.bincount(bins, minlength=num_bins), *map(np.asarray, means))


def bin_means(
    predictions: Predictions, bins: np.ndarray, values: np.ndarray, size: int
) -> np.ndarray:
    """The mean of `values [N]` in each of `size` bins, by the examples' weights; 0 if empty."""
    mass = predictions.totals(bins, size=size)
    return predictions.totals(bins, values, size) / np.where(mass > 0, mass, 1)


def class_gaps(predictions: Predictions) -> np.ndarray:
    """Mean confidence minus accuracy of each true class, `[K]`; 0 for one with no examples."""
    classes = tally(predictions, predictions.labels, len(predictions.class_names))
    return np.asarray(classes.mean(classes.excess))


def binned_error(predictions: Predictions, num_bins: int = 15, equal_mass: bool = False) -> float:
    """ECE, as a fraction."""
    if equal_mass:
        bins = equal_mass_bins(predictions.confidence, num_bins, predictions.weights)
    else:
        bins = confidence_bin(predictions.confidence, num_bins)
    return float(expected_calibration_error(tally(predictions, bins, num_bins)))


def classwise_error(predictions: Predictions, num_bins: int = 15) -> float:
    """Each class's probability binned against whether it is the label, averaged over classes.

    It is a fraction, like ECE (Kull et al., 2019).
    """
    classes = np.arange(len(predictions.class_names))
    gaps, weights = np.zeros(len(classes) * num_bins), predictions.weights
    for start in range(0, len(predictions), BLOCK):
        rows = slice(start, start + BLOCK)
        probs, is_label = predictions.probs[rows], predictions.labels[rows, None] == classes
        cells = confidence_bin(probs, num_bins) + num_bins * classes
        errors = probs - is_label if weights is None else (probs - is_label) * weights[rows, None]
        gaps += np.bincount(cells.ravel(), errors.ravel(), len(gaps))
    total = len(predictions) if weights is None else weights.sum()
    return float(np.abs(gaps).sum() / len(classes) / total)


# Without bounds, a validation set with no mistakes would drive the temperature to 0.
LOWEST, HIGHEST = 0.05, 20.0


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

    sound = (labels >= 0) & (labels < logits.shape[1]) & (labels % 1 == 0)
    sound &= jnp.isfinite(logits.max(-1))
    temperature = jax.lax.fori_loop(0, 26, halve, jnp.array([LOWEST, HIGHEST])).mean()
    return jnp.where(sound.all(), temperature, jnp.nan)
