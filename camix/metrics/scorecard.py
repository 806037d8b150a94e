"""The measures of `camix score`, for saved predictions of any model. NumPy, on the host."""

import dataclasses
from typing import Any

import numpy as np
import scipy.special

from camix.metrics import intervals
from camix.metrics.evaluator import PROBABILITY_FLOOR
from camix.metrics.intervals import Outcomes, equal_width_bins

_VALUES_PER_CHUNK = 2**20


@dataclasses.dataclass(frozen=True)
class Judged:
    """Predictions reduced to what the measures need. `scores` needs every class's probability."""

    outcomes: Outcomes
    scores: dict[str, float] = dataclasses.field(default_factory=dict)


def judge(values: np.ndarray, labels: np.ndarray, are_logits: bool, num_bins: int = 15) -> Judged:
    """Reduces members' probabilities or logits `[M, N, K]`, a few rows at a time."""
    members, count, classes = values.shape
    dtype = np.promote_types(values.dtype, np.float32)
    confidence, right = np.empty(count, dtype), np.empty(count, bool)
    nll, brier, class_gaps = 0.0, 0.0, np.zeros(classes * num_bins)
    step = max(_VALUES_PER_CHUNK // (members * classes), 1)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        chunk, own = values[:, rows].astype(dtype), (np.arange(len(labels[rows])), labels[rows])
        if are_logits:
            log_probs = scipy.special.log_softmax(chunk, axis=-1)
            probs = np.exp(log_probs).mean(0)
            likelihood = scipy.special.logsumexp(log_probs[:, *own], axis=0) - np.log(members)
            likelihood[np.isneginf(likelihood)] = np.log(PROBABILITY_FLOOR)
        else:
            probs = chunk.mean(0)
            likelihood = np.log(np.maximum(probs[own], PROBABILITY_FLOOR))
        confidence[rows], right[rows] = probs.max(-1), probs.argmax(-1) == labels[rows]
        cells = equal_width_bins(probs, num_bins) + num_bins * np.arange(classes)
        probs[own] -= 1  # Now each probability's distance from the one-hot label.
        nll -= likelihood.sum(dtype=np.float64)
        brier += np.square(probs).sum(dtype=np.float64)
        class_gaps += np.bincount(cells.ravel(), probs.ravel(), len(class_gaps))
    totals = {"nll": nll, "brier": brier, "ece_classwise": np.abs(class_gaps).sum() / classes}
    return Judged(Outcomes(confidence, right), {k: float(v / count) for k, v in totals.items()})


def equal_mass_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Bins of about equal counts. Equal confidences stay together, so order does not matter."""
    ranks = np.ceil(np.arange(1, num_bins) * len(confidence) / num_bins).astype(int) - 1
    return np.searchsorted(np.sort(confidence)[ranks], confidence)


def scorecard(judged: Judged, num_bins: int = 15) -> dict[str, Any]:
    """Every measure that the predictions allow, as fractions."""
    outcomes = judged.outcomes
    confidence, right = outcomes
    bins = equal_width_bins(confidence, num_bins)
    sizes = np.bincount(bins, minlength=num_bins)
    accuracy, mean_confidence = (
        np.bincount(bins, x, num_bins) / np.maximum(sizes, 1) for x in (right, confidence)
    )
    equal_mass = np.abs(np.bincount(equal_mass_bins(confidence, num_bins), outcomes.gaps)).sum()
    ece, gap = intervals.ece_interval([outcomes], num_bins), intervals.gap_interval(outcomes)
    floor = intervals.noise_floor(confidence, num_bins)
    return {
        "n": len(right),
        "accuracy": float(right.mean()),
        **judged.scores,
        "ece": ece.value,
        "ece_interval": [ece.low, ece.high],
        "ece_noise_floor": floor.value,
        "ece_noise_floor_range": [floor.low, floor.high],
        "ece_equal_mass": float(equal_mass / len(right)),
        "mce": float(np.abs(mean_confidence - accuracy).max()),
        "confidence_gap": gap.value,
        "confidence_gap_interval": [gap.low, gap.high],
        "bin_count": sizes.tolist(),
        "bin_accuracy": accuracy.tolist(),
        "bin_confidence": mean_confidence.tolist(),
    }
