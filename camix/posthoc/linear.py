"""Vector and structured matrix scaling (Berta et al., 2025), and Platt scaling (Platt, 1999)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy

from camix.errors import InputError
from camix.metrics import intervals
from camix.metrics.predictions import Predictions
from camix.metrics.scores import finite_logs
from camix.posthoc.calibrator import Scaling, Temperature, quietly

MOST_MATRIX_CLASSES = 100
_VALUES_PER_CHUNK = 2**17  # A chunk's passes then stay within a core's cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Vector(Scaling):
    """A factor and an offset for each class, on top of a temperature.

    The logits are (1 + d) ∘ u + b (Berta et al., 2025, https://arxiv.org/abs/2511.03685). u is the
    log of the temperature-scaled probabilities, with the mass `smoothing` = 1 / (n + 1) spread
    evenly. The fit minimises NLL + (K / n)(‖b‖² + ‖d‖²), so on few examples it stays near the
    temperature. It can change the predicted class.
    """

    temperature: float = 1.0
    smoothing: float = 0.0
    weights: Any = 0.0  # d [K]
    offsets: Any = 0.0  # b [K]

    def fit(self, predictions: Predictions) -> Self:
        """The weights with the least penalised NLL on `predictions`, by L-BFGS."""
        count, classes = len(predictions), len(predictions.class_names)
        evidence, masses = intervals.equal_units(predictions), _normalised_weights(predictions)
        penalties = np.vstack([self._penalties(classes), np.full(classes, classes)]) / evidence
        with quietly():
            start = type(self)(Temperature().fit(predictions).temperature, 1 / (evidence + 1))
        step = max(_VALUES_PER_CHUNK // classes, 1)
        rows = [slice(first, first + step) for first in range(0, count, step)]
        log_probs, all_labels = predictions.log_probs, predictions.labels
        chunks = [(start._inputs(log_probs[r]), all_labels[r], masses[r]) for r in rows]

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            values = flat.reshape(penalties.shape)
            loss, slope = (penalties * values**2).sum(), 2 * penalties * values
            own = values.astype(chunks[0][0].dtype)
            for u, labels, mass in chunks:
                logits, at_label = u + self._product(u, own[:-1]) + own[-1], (range(len(u)), labels)
                logits -= logits.max(-1, keepdims=True)
                errors = np.exp(logits)
                totals = errors.sum(-1)
                loss += mass @ (np.log(totals) - logits[at_label])
                errors *= (mass / totals).astype(errors.dtype)[:, None]
                errors[at_label] -= mass
                slope += np.vstack([self._slope(u, errors), errors.sum(0)])
            return loss, slope.ravel()

        # A weight moves its logit by u, which is far larger than the 1 by which an offset does.
        sizes = np.ones(penalties.shape)
        sizes[:-1] /= max(math.log(classes) / 2, 1)
        values = _minimise(objective, sizes.ravel() * math.sqrt(classes)).reshape(penalties.shape)
        return dataclasses.replace(start, weights=values[:-1].squeeze(), offsets=values[-1])

    def scale(self, log_probs: Any) -> Any:
        """The calibrated logits `[N, K]` for an ensemble's `log_probs [N, K]`."""
        u = self._inputs(log_probs)
        weights, offsets = (np.asarray(x, u.dtype) for x in (self.weights, self.offsets))
        return u + self._product(u, weights) + offsets

    def _inputs(self, log_probs: Any) -> Any:
        return Temperature(self.temperature, self.smoothing).scale(log_probs)

    def _penalties(self, classes: int) -> np.ndarray:
        return np.full(classes, classes)

    def _product(self, u: Any, weights: np.ndarray) -> Any:
        return u * weights

    def _slope(self, u: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return np.einsum("nk,nk->k", u, errors)


class Matrix(Vector):
    """As `Vector`, with a weight for each pair of classes, of which there may be up to 100.

    The logits are u + u Δ + b, where Δ is `weights [K, K]` (Berta et al., 2025,
    https://arxiv.org/abs/2511.03685). The entries off the diagonal are penalised K − 1 times as
    much as those on it.
    """

    def _penalties(self, classes: int) -> np.ndarray:
        if classes > MOST_MATRIX_CLASSES:
            raise InputError(
                f"Matrix scaling takes up to {MOST_MATRIX_CLASSES} classes, and there are "
                f"{classes:,}. Use vector scaling."
            )
        return np.where(np.eye(classes), classes, classes * (classes - 1))

    def _product(self, u: Any, weights: np.ndarray) -> Any:
        return u @ weights

    def _slope(self, u: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return u.T @ errors


@dataclasses.dataclass(frozen=True)
class Platt(Scaling):
    """For two classes, a logistic regression of the label on the model's log-odds.

    The second class's probability becomes sigmoid(`slope` · log(p₁ / p₀) + `offset`). As in Platt
    (1999), the targets are (n₊ + 1) / (n₊ + 2) and 1 / (n₋ + 2), not 1 and 0, so the fit is finite
    even where every example is right.
    """

    slope: float = 1.0
    offset: float = 0.0

    def fit(self, predictions: Predictions) -> Self:
        """The logistic regression of the labels on the log-odds."""
        if (classes := len(predictions.class_names)) != 2:
            raise InputError(f"Platt scaling is for two classes, not {classes:,}. Use vector.")
        odds, labels = _log_odds(predictions.log_probs.astype(np.float64))[:, 0], predictions.labels
        negatives, positives = np.bincount(labels, minlength=2)
        targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        masses = _normalised_weights(predictions)
        if predictions.weights is not None:  # The pull on each class stays one example's worth.
            mass = np.bincount(labels, masses, 2)
            pull = (mass / np.maximum([negatives, positives], 1))[mass > 0].min()
            targets = np.where(labels, 1 - pull / (mass[1] + 2 * pull), pull / (mass[0] + 2 * pull))

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            logits = values[0] * odds + values[1]
            errors = scipy.special.expit(logits) - targets
            loss = masses @ (np.logaddexp(0, logits) - targets * logits)
            return loss, np.array([masses @ (errors * odds), masses @ errors])

        sizes = np.array([1 / max(np.abs(odds).max(), 1), 1])
        return type(self)(*_minimise(objective, sizes, tolerance=1e-14).tolist())

    def scale(self, log_probs: Any) -> Any:
        """The calibrated logits `[N, 2]` for an ensemble's `log_probs [N, 2]`."""
        return (self.slope * _log_odds(log_probs) + self.offset) * np.array([0, 1], log_probs.dtype)


def _normalised_weights(predictions: Predictions) -> np.ndarray:
    """The examples' weights `[N]`, scaled to sum to 1."""
    return predictions.totals(np.arange(len(predictions))) / len(predictions)


def _log_odds(log_probs: Any) -> Any:
    logs = finite_logs(log_probs)
    return logs[:, 1:] - logs[:, :1]


def _minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    sizes: np.ndarray,
    tolerance: float = 1e-6,
) -> np.ndarray:
    """From zeros. `sizes` is how far each value moves for a like change in the objective."""

    def rescaled(values: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = objective(values * sizes)
        return loss, slope * sizes

    options = {"ftol": tolerance, "gtol": tolerance, "maxiter": 200}
    found = scipy.optimize.minimize(
        rescaled, 0 * sizes, jac=True, method="L-BFGS-B", options=options
    )
    return found.x * sizes
