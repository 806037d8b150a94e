"""The measures of `camix score`, for the predictions of any model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from camix.errors import InputError
from camix.metrics import Metric, Predictions, bins, intervals
from camix.metrics.arrays import checked_predictions
from camix.metrics.metric import METRICS
from camix.posthoc.calibration import Calibration


def score(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    logits: bool = False,
    class_names: Sequence[str] = (),
    num_bins: int = 15,
    calibration: Calibration | None = None,
) -> dict[str, Any]:
    """The measures of `camix score --json`, from arrays. Shares are fractions.

    `scores` are probabilities, or with `logits` logits, as `[N, K]` or `[M, N, K]`; `labels [N]`
    count from 0, or are among `class_names`. With a `calibration`, the measures are of the
    calibrated predictions, and "before" has the others.

    >>> card = score([[0.8, 0.2], [0.4, 0.6]], [0, 0])
    >>> card["accuracy"], round(card["ece"], 3), card["aurc"]
    (0.5, 0.4, 0.25)
    """
    if (
        not len(class_names)
        and calibration
        and np.shape(scores)[-1:] == (len(calibration.class_names),)
    ):
        class_names = calibration.class_names
    if num_bins < 1:
        raise InputError(f"num_bins must be at least 1; it is {num_bins}.")
    predictions = checked_predictions(scores, labels, logits, class_names)
    return judged(predictions, num_bins, (), calibration)[0]


def judged(
    predictions: Predictions,
    num_bins: int,
    metrics: Sequence[Metric],
    calibration: Calibration | None,
) -> tuple[dict[str, Any], Predictions]:
    """The scorecard, after any `calibration`, and the top labels that it describes."""
    card = scorecard(predictions, num_bins, metrics)
    if calibration:
        predictions = calibration.calibrated(predictions)
        decided = decision_measures(calibration, predictions)
        card = scorecard(predictions, num_bins, metrics) | decided | {"before": card}
    return card, predictions.top_labels()


def decision_measures(calibration: Calibration, calibrated: Predictions) -> dict[str, Any]:
    """How its sets and abstentions do on `calibrated` predictions; None for what it has not."""
    found: dict[str, Any] = dict.fromkeys(["coverage", "set_size", "accepted", "risk"])
    if calibration.sets:
        sets = calibration.sets.apply(calibrated.probs)
        found["coverage"] = float(sets[np.arange(len(sets)), calibrated.labels].mean())
        found["set_size"] = float(sets.sum(1).mean())
    if calibration.abstention:
        accepted = ~calibration.abstention.apply(calibrated.confidence)
        found["accepted"] = float(accepted.mean())
        found["risk"] = float((accepted & ~calibrated.right).sum() / max(accepted.sum(), 1))
    return found


def scorecard(
    predictions: Predictions, num_bins: int = 15, metrics: Sequence[Metric] = ()
) -> dict[str, Any]:
    """Every measure that `predictions` allow, and any further `metrics`. Shares are fractions."""
    card: dict[str, Any] = {"n": len(predictions), "accuracy": METRICS["accuracy"](predictions)}
    card["accuracy_interval"] = intervals.accuracy_interval(card["accuracy"], card["n"])[1:]
    if predictions.scores is not None:
        card |= {name: METRICS[name](predictions) for name in ("nll", "brier")}
        card["ece_classwise"] = bins.classwise_error(predictions, num_bins)
    diagram = bins.reliability(predictions, num_bins)
    ece, gap = intervals.ece_interval([predictions], num_bins), intervals.gap_interval(predictions)
    floor = intervals.noise_floor(predictions.confidence, num_bins)
    card |= {
        **{name: METRICS[name](predictions) for name in ("aurc", "augrc")},
        "ece": ece.value,
        "ece_interval": [ece.low, ece.high],
        "ece_noise_floor": floor.value,
        "ece_noise_floor_range": [floor.low, floor.high],
        "ece_equal_mass": bins.binned_error(predictions, num_bins, equal_mass=True),
        "mce": float(np.abs(diagram.bin_confidence - diagram.bin_accuracy).max()),
        "confidence_gap": gap.value,
        "confidence_gap_interval": [gap.low, gap.high],
        **{key: array.tolist() for key, array in diagram._asdict().items()},
        **{metric.name: metric(predictions) for metric in metrics if metric.name != "ece"},
    }
    return card | {"verdict": f"The model {verdict(card)}"}


def verdict(card: dict[str, Any]) -> str:
    """Completes the sentence "The model ..."."""
    (low, high), gap = card["confidence_gap_interval"], card["confidence_gap"]
    if low > 0 or high < 0:
        side, direction = ("over", "above") if gap > 0 else ("under", "below")
        size = f"{100 * abs(gap):.2f} points"
        return f"is {side}-confident: its confidence is {size} {direction} its accuracy."
    if card["ece"] > card["ece_noise_floor_range"][1]:
        return "is miscalibrated in some bins, though its mean confidence matches its accuracy."
    return "cannot be told from a calibrated model on this many examples."


def check_same_examples(names: Sequence[str], first: Predictions, second: Predictions) -> None:
    """Labels must agree row by row, though one file may number what the other names."""
    both = f"{names[0]} and {names[1]} must hold the same examples in the same order"
    if len(first) != len(second):
        raise InputError(f"{both}; they have {len(first):,} and {len(second):,} rows.")
    differs = pd.factorize(first.labels)[0] != pd.factorize(second.labels)[0]
    if differs.any():
        raise InputError(f"{both}; their labels differ at row {differs.argmax()} (from 0).")
