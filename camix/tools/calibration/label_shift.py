"""Label shift: predictions for other class priors, or *shares* (Saerens et al., 2002)."""

import dataclasses
from typing import Any

import numpy as np
import scipy

from camix.metrics.predictions import Predictions
from camix.metrics.scores import finite_logs, log_softmax
from camix.posthoc.calibrator import Scaling

_MOST_STEPS, _TOLERANCE, _DRAWS = 1000, 1e-5, 100
_LEVEL_OF_BIAS = 0.01
SMALLEST_SHARE = 1e-6


def estimate_shares(probs: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The classes' shares q `[K]` among new inputs, from their calibrated `probs [N, K]`, by EM.

    `old [K]` is the mean prediction π on validation. Each step weighs the predictions by q / π,
    and takes their mean as q (Alexandari et al., 2020, https://arxiv.org/abs/1901.06852). It counts
    a few further inputs in the old shares, so that no class is ever ruled out.

    >>> probs = np.array([[0.8, 0.2]] * 7400 + [[0.2, 0.8]] * 2600)
    >>> estimate_shares(probs, np.array([0.5, 0.5])).round(2)
    array([0.9, 0.1])
    """
    likelihoods, shares = probs / old, old
    for _ in range(_MOST_STEPS):
        counts = shares * (1 / (likelihoods @ shares) @ likelihoods)
        shares, before = _smoothed(counts, len(probs), old), shares
        if np.abs(shares - before).max() < _TOLERANCE:
            break
    return shares


def standard_errors(
    probs: np.ndarray, old: np.ndarray, shares: np.ndarray, count: int, size: int
) -> np.ndarray:
    """Those `[K]` of the `shares` that EM found in `probs [N, K]`, if only the shares have changed.

    They allow for chance in `count` independent inputs, and in the `size` examples that gave
    `old [K]`. An input moves the estimate by the slope of its log-likelihood over the Fisher
    information. Within a class, that averages out over its inputs here and its examples there.
    """
    scores = probs / old
    scores /= (scores @ shares)[:, None]
    prior = np.diag(_smoothed(0, count, old) / np.square(shares))
    influences = scores @ np.linalg.inv(scores.T @ scores / len(probs) + prior)
    of_class = shares / count + np.square(shares) / np.maximum(size * old, 1)
    within = (scores @ of_class) @ np.square(influences) / len(probs) - of_class
    return np.sqrt(within.clip(0) + shares * (1 - shares) / count)


def gain_beyond_chance(
    probs: np.ndarray, old: np.ndarray, size: int
) -> tuple[np.ndarray, float, float]:
    """The shares `[K]`; the log-likelihood that they gain an input; and that, less chance's gain.

    Chance gains something both on these inputs, and on the `size` examples that gave `old [K]`.
    """
    shares, count = estimate_shares(probs, old), max(round(1 / (1 / len(probs) + 1 / size)), 1)
    gain = np.log(probs @ (shares / old)).mean()
    drawn = np.random.default_rng(0).multinomial(count, old / old.sum(), _DRAWS)
    by_chance = (drawn * np.log(_smoothed(drawn, count, old) / old)).sum() / (count * _DRAWS)
    return shares, float(gain), float(gain - by_chance)


def imbalance(probs: np.ndarray, old: np.ndarray, size: int) -> float:
    """The part of the information in `probs [N, K]` that other shares than `old [K]` explain.

    It is near 0 if the shares have not changed, and near 1 for a single class.
    """
    information = scipy.special.rel_entr(probs, old).sum(1).mean()
    return float(gain_beyond_chance(probs, old, size)[2] / max(information, 1e-12))


def _smoothed(counts: Any, total: int, old: np.ndarray) -> np.ndarray:
    """Half an input more for each class, but no more than a tenth of the `total`."""
    extra = min(len(old) / 2, total / 10)
    return (counts + extra * old) / (total + extra)


def is_biased(examples: Predictions) -> bool:
    """Whether the labelled `examples` are of some classes more often than predicted, by χ²."""
    probs, classes = examples.probs, len(examples.class_names)
    gaps = np.bincount(examples.labels, minlength=classes) - probs.sum(0, dtype=float)
    variances = (probs * (1 - probs)).sum(0, dtype=float) + 1
    distance = (np.square(gaps) / variances).sum() * (classes - 1) / classes
    return bool(scipy.special.chdtrc(classes - 1, distance) <= _LEVEL_OF_BIAS)


@dataclasses.dataclass(frozen=True, eq=False)
class Correction(Scaling):
    """What `camix adapt` puts after a calibrator: the logits become log p / T + `offsets [K]`.

    For new shares q in place of π, Bayes' rule gives the offsets log(q / π).
    """

    offsets: Any
    temperature: float = 1.0

    @classmethod
    def between(cls, old: np.ndarray, new: np.ndarray) -> "Correction":
        """From the `old` shares `[K]` to the `new`."""
        return cls(np.log(np.maximum(new, SMALLEST_SHARE) / old))

    def fit(self, predictions: Predictions) -> "Correction":
        """Bias-corrected temperature scaling (Alexandari et al., 2020), under unit normal priors.

        A temperature alone leaves a model with the class priors that it was trained on.
        """
        logs, rows = finite_logs(predictions.log_probs), np.arange(len(predictions))

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            own = values.astype(logs.dtype)
            scaled = log_softmax(logs * (1 + own[0]) + own[1:])
            errors = np.exp(scaled)
            errors[rows, predictions.labels] -= 1
            slope = np.append((errors * logs).sum(dtype=float), errors.sum(0, dtype=float))
            loss = values @ values / 2 - scaled[rows, predictions.labels].sum(dtype=float)
            return loss, slope + values

        start = np.zeros(1 + logs.shape[1])
        bounds = [(-0.95, 19), *[(None, None)] * logs.shape[1]]
        values = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, tol=1e-6).x
        return Correction(values[1:], float(1 / (1 + values[0])))

    def then(self, other: "Correction") -> "Correction":
        """This one, followed by the `other`."""
        offsets = np.asarray(self.offsets) / other.temperature + other.offsets
        return Correction(offsets, self.temperature * other.temperature)

    def inverse(self) -> "Correction":
        """What takes corrected predictions back."""
        return Correction(-self.temperature * np.asarray(self.offsets), 1 / self.temperature)

    def scale(self, log_probs: Any) -> Any:
        """The corrected logits `[N, K]`, for a calibrator's logits or `log_probs [N, K]`."""
        offsets = np.asarray(self.offsets, log_probs.dtype)
        return log_softmax(log_probs) / self.temperature + offsets
