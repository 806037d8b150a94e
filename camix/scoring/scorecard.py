"""The measures of `camix score`, for the predictions of any model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from camix.errors import InputError
from camix.metrics import Metric, Predictions, bins, intervals
from camix.metrics.metric import METRICS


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
    return card | {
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


def check_same_examples(names: Sequence[str], first: Predictions, second: Predictions) -> None:
    """Labels must agree row by row, though one file may number what the other names."""
    both = f"{names[0]} and {names[1]} must hold the same examples in the same order"
    if len(first) != len(second):
        raise InputError(f"{both}; they have {len(first):,} and {len(second):,} rows.")
    differs = pd.factorize(first.labels)[0] != pd.factorize(second.labels)[0]
    if differs.any():
        raise InputError(f"{both}; their labels differ at row {differs.argmax()} (from 0).")
