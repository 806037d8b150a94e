"""`Metric`, a measure of predictions that knows which way is better; and the built-in ones."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from camix import plugins
from camix.errors import InputError
from camix.metrics.predictions import Predictions
from camix.metrics.reliability import binned_error
from camix.metrics.scores import brier_score, disagreement, mean_divergence, negative_log_likelihood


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
