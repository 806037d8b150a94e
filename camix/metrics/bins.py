"""Calibration errors of saved predictions, by binning their confidences. NumPy, in float64."""

from typing import NamedTuple

import numpy as np

from camix.metrics.predictions import Predictions

_ROWS_PER_CHUNK = 2**12


def equal_width_bins(values: np.ndarray, num_bins: int) -> np.ndarray:
    """The index m of the bin (m / num_bins, (m + 1) / num_bins] that holds each value."""
    return np.searchsorted((np.arange(1, num_bins) / num_bins).astype(values.dtype), values)


def equal_mass_bins(confidence: np.ndarray, num_bins: int) -> np.ndarray:
    """Bins `[N]` of about equal counts. Equal confidences stay together, in any order."""
    ranks = np.ceil(np.arange(1, num_bins) * len(confidence) / num_bins).astype(int) - 1
    return np.searchsorted(np.sort(confidence)[ranks], confidence)


class Reliability(NamedTuple):
    """Each bin's number of examples, accuracy and mean confidence; 0 where it is empty."""

    bin_count: np.ndarray
    bin_accuracy: np.ndarray
    bin_confidence: np.ndarray


def reliability(predictions: Predictions, num_bins: int = 15) -> Reliability:
    """The reliability diagram, as three arrays `[num_bins]`."""
    bins = equal_width_bins(predictions.confidence, num_bins)
    sizes = np.bincount(bins, minlength=num_bins)
    totals = (np.bincount(bins, x, num_bins) for x in (predictions.right, predictions.confidence))
    return Reliability(sizes, *(total / np.maximum(sizes, 1) for total in totals))


def class_gaps(predictions: Predictions) -> np.ndarray:
    """Mean confidence minus accuracy of each true class, `[K]`; 0 for one with no examples."""
    labels, classes = predictions.labels, len(predictions.class_names)
    sizes = np.bincount(labels, minlength=classes)
    return np.bincount(labels, predictions.gaps, classes) / np.maximum(sizes, 1)


def binned_error(predictions: Predictions, num_bins: int = 15, equal_mass: bool = False) -> float:
    """ECE = Σₘ (nₘ / N) · |accuracyₘ − confidenceₘ|, as a fraction (Naeini et al., 2015)."""
    bins = (equal_mass_bins if equal_mass else equal_width_bins)(predictions.confidence, num_bins)
    return float(np.abs(np.bincount(bins, predictions.gaps)).sum() / len(predictions))


def classwise_error(predictions: Predictions, num_bins: int = 15) -> float:
    """Each class's probability binned against whether it is the label, averaged over classes.

    It is a fraction, like ECE (Kull et al., 2019).
    """
    classes = np.arange(len(predictions.class_names))
    gaps = np.zeros(len(classes) * num_bins)
    for start in range(0, len(predictions), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        probs, is_label = predictions.probs[rows], predictions.labels[rows, None] == classes
        cells = equal_width_bins(probs, num_bins) + num_bins * classes
        gaps += np.bincount(cells.ravel(), (probs - is_label).ravel(), len(gaps))
    return float(np.abs(gaps).sum() / len(classes) / len(predictions))
