"""Measures of single classes, which a mean over all examples can hide."""

from typing import Any

import numpy as np

from camix.metrics import intervals
from camix.metrics.predictions import Predictions
from camix.metrics.reliability import bin_means, equal_mass_bins

# The ways to write a negative class and a positive one.
YES_AND_NO = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive")]


def class_measures(
    predictions: Predictions, num_bins: int = 15, positive: str = ""
) -> dict[str, Any]:
    """The entry "classes"; and for two classes "positive", which is the one so named, if any is."""
    found: dict[str, Any] = {"classes": by_class(predictions)}
    if len(names := predictions.class_names) == 2:
        place = names.index(positive) if positive in names else positive_class(predictions)
        found["positive"] = positive_curve(predictions, place, num_bins)
    return found


def by_class(
    predictions: Predictions, is_covered: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """Each class's count, recall and precision, and the share of its examples that `is_covered`.

    A share of nothing is None.
    """
    labels, size = predictions.labels, len(predictions.class_names)

    def shares(classes: np.ndarray, values: np.ndarray) -> list[float | None]:
        means = bin_means(predictions, classes, values, size).tolist()
        counts = np.bincount(classes, minlength=size)
        return [mean if count else None for mean, count in zip(means, counts, strict=True)]

    columns = {
        "class": predictions.class_names,
        "count": np.bincount(labels, minlength=size).tolist(),
        "recall": shares(labels, predictions.right),
        "precision": shares(predictions.predicted, predictions.right),
    }
    if is_covered is not None:
        columns["coverage"] = shares(labels, is_covered)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def positive_class(predictions: Predictions) -> int:
    """Of two classes, the one called 1, true, yes or positive; or else the rarer."""
    names = [name.casefold() for name in predictions.class_names]
    for pair in YES_AND_NO:
        if set(names) == set(pair):
            return names.index(pair[1])
    return int(predictions.mean(predictions.labels) <= 0.5)


def positive_curve(predictions: Predictions, positive: int, num_bins: int) -> dict[str, Any]:
    """How one of two classes' probability compares with its rate, in bins of equal mass.

    Where that class is rare, the top label is nearly always the other one, and says little.
    """
    if predictions.scores is None:
        is_predicted, confidence = predictions.predicted == positive, predictions.confidence
        probability = np.where(is_predicted, confidence, 1 - confidence)
    else:
        probability = predictions.probs[:, positive]
    is_positive = predictions.labels == positive
    edges = equal_mass_bins(probability, num_bins, predictions.weights)
    _, bins, counts = np.unique(edges, return_inverse=True, return_counts=True)
    rate = intervals.share_interval(predictions, is_positive)
    expected = predictions.mean(probability)
    return {
        "class": predictions.class_names[positive],
        "observed": rate.value,
        "expected": expected,
        "observed_over_expected": rate.value / expected if expected else None,
        "observed_over_expected_interval": [x / expected for x in rate[1:]] if expected else None,
        "auroc": _auroc(predictions, probability, is_positive),
        "bin_count": counts.tolist(),
        "bin_observed": bin_means(predictions, bins, is_positive, len(counts)).tolist(),
        "bin_expected": bin_means(predictions, bins, probability, len(counts)).tolist(),
    }


def _auroc(predictions: Predictions, scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """The chance that a positive scores above a negative, by their weights. A tie is half."""
    levels = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (predictions.totals(levels, x) for x in (is_positive, ~is_positive))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None
