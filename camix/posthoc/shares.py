"""Predictions for data whose classes have other shares than validation's (Saerens et al., 2002)."""

import dataclasses
from typing import Any

import numpy as np

from camix.metrics.scores import log_softmax
from camix.posthoc.calibrator import Scaling

_MOST_STEPS, _TOLERANCE = 1000, 1e-5
SMALLEST_SHARE = 1e-6


def estimate_shares(probs: np.ndarray, old: np.ndarray, pull: float = 0.5) -> np.ndarray:
    """The classes' shares q `[K]` among new inputs, from their calibrated `probs [N, K]`, by EM.

    `old [K]` is the mean prediction π on validation. Each step weighs the predictions by q / π,
    and takes their mean as q (Alexandari et al., 2020, https://arxiv.org/abs/1901.06852). It counts
    `pull` further inputs for each class, in the old shares, so that no class is ever ruled out.

    >>> probs = np.array([[0.8, 0.2]] * 74 + [[0.2, 0.8]] * 26)
    >>> estimate_shares(probs, np.array([0.5, 0.5]), pull=0).round(2)
    array([0.9, 0.1])
    """
    likelihoods, shares, extra = probs / old, old, pull * len(old)
    for _ in range(_MOST_STEPS):
        counts = shares * (1 / (likelihoods @ shares) @ likelihoods)
        shares, before = (counts + extra * old) / (len(probs) + extra), shares
        if np.abs(shares - before).max() < _TOLERANCE:
            break
    return shares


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

    def fit(self, predictions: Any) -> "Correction":
        """Itself. `camix.adaptation` chooses its values."""
        return self

    def scale(self, log_probs: Any) -> Any:
        """The corrected logits `[N, K]`, for a calibrator's logits or `log_probs [N, K]`."""
        offsets = np.asarray(self.offsets, log_probs.dtype)
        return log_softmax(log_probs) / self.temperature + offsets
