"""Label shift: estimates new class priors, and corrects predictions for them.

Throughout, `old [K]` are validation's priors π, taken as its mean prediction, and `size` is the
number of its examples.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy

from camix.metrics.predictions import Predictions
from camix.metrics.scores import finite_logs, log_softmax
from camix.posthoc.calibrator import Scaling

_MOST_STEPS, _TOLERANCE, _DRAWS = 1000, 1e-5, 100
_LEVEL_OF_BIAS = 0.01
SMALLEST_PRIOR = 1e-6


def estimate_priors(probs: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The class priors q `[K]` of new inputs, from their calibrated `probs [N, K]`, by EM.

    Each step reweights the predictions by q / π, and takes their mean as q (Saerens et al., 2002).
    A few pseudo-counts in the old proportions keep any class from being ruled out.

    >>> probs = np.array([[0.8, 0.2]] * 7400 + [[0.2, 0.8]] * 2600)
    >>> estimate_priors(probs, np.array([0.5, 0.5])).round(2)
    array([0.9, 0.1])
    """
    likelihoods, priors = probs / old, old
    for _ in range(_MOST_STEPS):
        counts = priors * (1 / (likelihoods @ priors) @ likelihoods)
        priors, before = _smoothed(counts, len(probs), old), priors
        if np.abs(priors - before).max() < _TOLERANCE:
            break
    return priors


def standard_errors(
    probs: np.ndarray, old: np.ndarray, priors: np.ndarray, count: int, size: int
) -> np.ndarray:
    """Those `[K]` of the `priors` that EM found in `probs [N, K]`, under label shift alone.

    They allow for sampling noise in `count` independent inputs, and in validation. An input's
    influence on the estimate is the gradient of its log-likelihood over the Fisher information.
    Within a class, that averages out over its new inputs and over its validation examples.
    """
    scores = probs / old
    scores /= (scores @ priors)[:, None]
    of_smoothing = np.diag(_smoothed(0, count, old) / np.square(priors))
    influences = scores @ np.linalg.inv(scores.T @ scores / len(probs) + of_smoothing)
    of_class = priors / count + np.square(priors) / np.maximum(size * old, 1)
    within = (scores @ of_class) @ np.square(influences) / len(probs) - of_class
    return np.sqrt(within.clip(0) + priors * (1 - priors) / count)


def likelihood_gain(
    probs: np.ndarray, old: np.ndarray, size: int
) -> tuple[np.ndarray, float, float]:
    """EM's priors `[K]`; their gain in mean log-likelihood over the old; and that gain debiased.

    Even without a shift EM gains something, from sampling noise in the inputs and in validation.
    That much is simulated, and subtracted.
    """
    priors, count = estimate_priors(probs, old), max(round(1 / (1 / len(probs) + 1 / size)), 1)
    gain = np.log(probs @ (priors / old)).mean()
    drawn = np.random.default_rng(0).multinomial(count, old / old.sum(), _DRAWS)
    by_chance = (drawn * np.log(_smoothed(drawn, count, old) / old)).sum() / (count * _DRAWS)
    return priors, float(gain), float(gain - by_chance)


def imbalance(probs: np.ndarray, old: np.ndarray, size: int) -> float:
    """The fraction of the mean KL divergence of `probs [N, K]` from π that label shift explains.

    It is near 0 if the priors have not changed, and near 1 for a single class.
    """
    information = scipy.special.rel_entr(probs, old).sum(1).mean()
    return float(likelihood_gain(probs, old, size)[2] / max(information, 1e-12))


def is_biased(examples: Predictions) -> bool:
    """Whether the labelled `examples` are of some classes more often than predicted, by χ²."""
    probs, classes = examples.probs, len(examples.class_names)
    gaps = np.bincount(examples.labels, minlength=classes) - probs.sum(0, dtype=float)
    variances = (probs * (1 - probs)).sum(0, dtype=float) + 1
    distance = (np.square(gaps) / variances).sum() * (classes - 1) / classes
    return bool(scipy.special.chdtrc(classes - 1, distance) <= _LEVEL_OF_BIAS)


def _smoothed(counts: Any, total: int, old: np.ndarray) -> np.ndarray:
    """Priors, with half a pseudo-count for each class, but at most a tenth of the `total`."""
    extra = min(len(old) / 2, total / 10)
    return (counts + extra * old) / (total + extra)


@dataclasses.dataclass(frozen=True, eq=False)
class Correction(Scaling):
    """What `camix adapt` puts after a calibrator: the logits become log p / T + `offsets [K]`.

    For new priors q in place of π, Bayes' rule gives the offsets log(q / π).
    """

    offsets: Any
    temperature: float = 1.0

    def fit(self, predictions: Predictions) -> "Correction":
        """Bias-corrected temperature scaling, with a unit L2 penalty on 1 / T − 1 and the offsets.

        A temperature alone leaves a model with the class priors that it was trained on (Alexandari
        et al., 2020, https://arxiv.org/abs/1901.06852).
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

    def after(self, first: "Correction | None") -> "Correction":
        """The correction that applies any `first` one, and then this."""
        if not first:
            return self
        offsets = first.offsets / self.temperature + self.offsets
        return Correction(offsets, first.temperature * self.temperature)

    def inverse(self) -> "Correction":
        """The correction that undoes this one."""
        return Correction(-self.temperature * self.offsets, 1 / self.temperature)

    def scale(self, log_probs: Any) -> Any:
        """The corrected logits `[N, K]`, for a calibrator's logits or `log_probs [N, K]`."""
        return log_softmax(log_probs) / self.temperature + np.asarray(self.offsets, log_probs.dtype)
