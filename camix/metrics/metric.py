"""Measures of `Predictions`, in NumPy: by bin, by class, and as the table of built-in `Metric`s."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from camix import plugins
from camix.errors import InputError
from camix.metrics import intervals
from camix.metrics.evaluator import BLOCK, confidence_bin, expected_calibration_error
from camix.metrics.predictions import Predictions
from camix.metrics.scores import (
    auroc,
    brier_score,
    disagreement,
    mean_divergence,
    negative_log_likelihood,
)

# The ways to write a negative class and a positive one.
YES_AND_NO = [("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive")]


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
    return Reliability(
        np.bincount(bins, minlength=num_bins),
        bin_means(predictions, bins, predictions.right, num_bins),
        bin_means(predictions, bins, predictions.confidence, num_bins),
    )


def bin_means(
    predictions: Predictions, bins: np.ndarray, values: np.ndarray, size: int
) -> np.ndarray:
    """The mean of `values [N]` in each of `size` bins, by the examples' weights; 0 if empty."""
    mass = predictions.totals(bins, size=size)
    return predictions.totals(bins, values, size) / np.where(mass > 0, mass, 1)


def class_gaps(predictions: Predictions) -> np.ndarray:
    """Mean confidence minus accuracy of each true class, `[K]`; 0 for one with no examples."""
    classes = len(predictions.class_names)
    return bin_means(predictions, predictions.labels, predictions.gaps, classes)


def hardest_classes(predictions: Predictions, most: int) -> np.ndarray:
    """The `most` classes with the lowest accuracy, of those that have examples, in their order."""
    present, codes = np.unique(predictions.labels, return_inverse=True)
    accuracy = np.bincount(codes, predictions.right) / np.bincount(codes)
    return np.sort(present[accuracy.argsort(kind="stable")[:most]])


def binned_error(predictions: Predictions, num_bins: int = 15, equal_mass: bool = False) -> float:
    """ECE, as a fraction."""
    if equal_mass:
        bins = equal_mass_bins(predictions.confidence, num_bins, predictions.weights)
    else:
        bins = confidence_bin(predictions.confidence, num_bins)
    excess = predictions.totals(bins, predictions.gaps)
    return float(expected_calibration_error(excess, len(predictions)))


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
    return float(expected_calibration_error(gaps, total) / len(classes))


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
    """Each class's count, recall and precision, and the fraction of it that `is_covered`.

    A rate of no examples is None.
    """
    labels, size = predictions.labels, len(predictions.class_names)

    def rates(classes: np.ndarray, values: np.ndarray) -> list[float | None]:
        means = bin_means(predictions, classes, values, size).tolist()
        counts = np.bincount(classes, minlength=size)
        return [mean if count else None for mean, count in zip(means, counts, strict=True)]

    columns = {
        "class": predictions.class_names,
        "count": np.bincount(labels, minlength=size).tolist(),
        "recall": rates(labels, predictions.right),
        "precision": rates(predictions.predicted, predictions.right),
    }
    if is_covered is not None:
        columns["coverage"] = rates(labels, is_covered)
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
    sides = ~is_positive, is_positive
    scores = [probability[side] for side in sides]
    weights = None if predictions.weights is None else [predictions.weights[side] for side in sides]
    return {
        "class": predictions.class_names[positive],
        "observed": rate.value,
        "expected": expected,
        "observed_over_expected": rate.value / expected if expected else None,
        "observed_over_expected_interval": [x / expected for x in rate[1:]] if expected else None,
        "auroc": auroc(scores[0], scores[1], weights) if all(map(len, scores)) else None,
        "bin_count": counts.tolist(),
        "bin_observed": bin_means(predictions, bins, is_positive, len(counts)).tolist(),
        "bin_expected": bin_means(predictions, bins, probability, len(counts)).tolist(),
    }


class RiskCoverage(NamedTuple):
    """For each distinct confidence, falling: how many reach it, and how many of those are wrong."""

    accepted: np.ndarray
    errors: np.ndarray


def risk_coverage(predictions: Predictions) -> RiskCoverage:
    """The curve of `predictions`. Equal confidences are accepted together, as by a threshold."""
    _, level = np.unique(-predictions.confidence, return_inverse=True)
    accepted, errors = predictions.totals(level), predictions.totals(level, ~predictions.right)
    return RiskCoverage(accepted.cumsum(), errors.cumsum())


def aurc(predictions: Predictions) -> float:
    """The mean over examples of the error rate among those at least as confident.

    It is (1 / N) Σᵢ eᵢ / nᵢ, where nᵢ examples are at least as confident as example i, and eᵢ of
    them are wrong. That is the area under the risk-coverage curve, as a fraction (Geifman et al.,
    2019, https://arxiv.org/abs/1805.08206).
    """
    accepted, errors = risk_coverage(predictions)
    return float(np.diff(accepted, prepend=0) @ (errors / accepted) / len(predictions))


def augrc(predictions: Predictions) -> float:
    """As `aurc`, with the errors as a fraction of all examples.

    It is (1 / N) Σᵢ eᵢ / N (Traub et al., 2024, https://arxiv.org/abs/2407.01032).
    """
    accepted, errors = risk_coverage(predictions)
    return float(np.diff(accepted, prepend=0) @ errors / len(predictions) ** 2)


@dataclasses.dataclass(frozen=True)
class Metric:
    """A measure for tables, sweeps and `camix score`. It needs no model, so it fits old runs too.

    Attributes:
        name: its key in JSON and CSV files, and in `rank_by`.
        compute: from `Predictions` to a number, or to one for each example, `[N]`, to average.
        higher_is_better: the direction in which a sweep ranks.
        heading: of its column; the name if empty.
        percent: whether it is a fraction that tables show in percent.
        signed: whether its size counts and its sign does not, as with the confidence gap.
        uses_weights: whether a `compute` that gives one number heeds `Predictions.weights`.

    >>> error = Metric("error", lambda p: ~p.right, higher_is_better=False, percent=True)
    >>> error(Predictions.from_probs([[0.8, 0.2], [0.2, 0.8]], labels=[1, 1]))
    0.5
    """

    name: str
    compute: Callable[[Predictions], Any]
    higher_is_better: bool
    heading: str = ""
    percent: bool = False
    signed: bool = False
    uses_weights: bool = False

    def __post_init__(self) -> None:
        if not self.name or "." in self.name:
            raise InputError(f"A metric needs a name without dots; it is {self.name!r}.")

    def __call__(self, predictions: Predictions) -> float:
        """The metric of `predictions`."""
        values = np.asarray(self.compute(predictions))
        if values.shape == (len(predictions),):
            return predictions.mean(values)
        if predictions.weights is not None and not self.uses_weights:
            raise InputError(
                f"The metric {self.name} does not use the examples' weights. Let it return a value "
                "for each example, or add --weight-column=none."
            )
        return float(np.mean(values, dtype=np.float64))

    def cost(self, value: float) -> float:
        """A number that is the lower, the better `value` is."""
        size = abs(value) if self.signed else value
        return -size if self.higher_is_better else size


def _member_accuracy(predictions: Predictions) -> np.ndarray:
    return np.mean([member.right for member in predictions.members], axis=0)


_BUILT_IN = [
    Metric("accuracy", lambda p: p.right, True, "Accuracy", percent=True),
    Metric("nll", lambda p: negative_log_likelihood(p.log_probs, p.labels), False, "NLL"),
    Metric("brier", lambda p: brier_score(p.probs, p.labels), False, "Brier"),
    Metric("ece", binned_error, False, "ECE", percent=True, uses_weights=True),
    Metric("confidence_gap", lambda p: p.gaps, False, "Gap", percent=True, signed=True),
    Metric("aurc", aurc, False, "AURC", percent=True, uses_weights=True),
    Metric("augrc", augrc, False, "AUGRC", percent=True, uses_weights=True),
    Metric("member_accuracy", _member_accuracy, True, "Member's accuracy", percent=True),
    Metric("disagreement", lambda p: p.reduce_members(disagreement), True, "Disagreement", True),
    Metric("pairwise_kl", lambda p: p.reduce_members(mean_divergence), True, "Pairwise KL"),
]
METRICS = {metric.name: metric for metric in _BUILT_IN}
HEADLINE = ("accuracy", "nll", "brier", "ece", "confidence_gap")


def find_metric(name: str) -> Metric:
    """A built-in metric, or the one that `FILE.py:NAME` is or returns."""
    metric = plugins.find_made("metric", name, METRICS, Metric)
    if METRICS.get(metric.name, metric) is not metric:
        raise InputError(f"A built-in metric is called {metric.name!r}. Give yours another name.")
    return metric


def measure(predictions: Predictions, metrics: Iterable[Metric] = ()) -> dict[str, float]:
    """The five headline metrics of `predictions` and any further `metrics`, by name."""
    wanted = [*(METRICS[name] for name in HEADLINE), *metrics]
    return {metric.name: metric(predictions) for metric in wanted}
