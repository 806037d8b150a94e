"""The measures of `camix score`, for the predictions of any model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from camix.errors import InputError
from camix.metrics import Metric, Predictions, intervals, reliability
from camix.metrics.metric import METRICS
from camix.metrics.predictions import checked_labels
from camix.metrics.reliability import class_measures
from camix.runtime.progress import say
from camix.tools.calibration.arrays import checked_predictions
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_check import check_labels


def score(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    logits: bool = False,
    class_names: Sequence[str] = (),
    num_bins: int = 15,
    calibration: Calibration | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    trust_labels: bool = False,
) -> dict[str, Any]:
    """The measures of `camix score --json`, from arrays. Shares are fractions.

    `scores` are probabilities, or with `logits` logits, as `[N, K]` or `[M, N, K]`; `labels [N]`
    count from 0, or are among `class_names`. With a `calibration`, the measures are of the
    calibrated predictions, "before" has the others, and "n_fitted" counts the rows that are left
    out because it was fitted to them. `weights` and `groups`, and `scores [N]`
    for two classes, are as for `calibrate`, and so is `trust_labels`.

    >>> card = score([[0.8, 0.2], [0.4, 0.6]], [0, 0])
    >>> card["accuracy"], round(card["ece"], 3), card["aurc"]
    (0.5, 0.4, 0.25)
    """
    columns = (2,) if np.ndim(scores) == 1 else np.shape(scores)[-1:]
    if not len(class_names) and calibration and columns == (len(calibration.class_names),):
        names, own = calibration.class_names, np.array(calibration.labels or ())
        class_names = own if tuple(own.astype(str)) == names else names  # type: ignore[assignment]
        if class_names is names and own.dtype.kind == np.asarray(labels).dtype.kind == "i":
            labels = np.array(names)[checked_labels(np.asarray(labels), len(names))]  # As it had.
    if num_bins < 1:
        raise InputError(f"num_bins must be at least 1; it is {num_bins}.")
    predictions = checked_predictions(scores, labels, logits, class_names, weights, groups)
    check_labels(predictions, trust_labels)
    positive = predictions.class_names[1] if np.ndim(scores) == 1 else ""
    return judged(predictions, num_bins, (), calibration, positive, trust_labels)[0]


def judged(
    predictions: Predictions,
    num_bins: int,
    metrics: Sequence[Metric],
    calibration: Calibration | None,
    positive: str = "",
    trust_labels: bool = False,
) -> tuple[dict[str, Any], Predictions]:
    """The scorecard, after any `calibration`, and the top labels that it describes.

    Of two classes, `positive` names the one whose curve is shown, if the file has said.
    """
    if not calibration:
        return scorecard(predictions, num_bins, metrics, positive), predictions.top_labels()
    calibrated = calibration.calibrated(predictions)
    rows = unfitted_rows(calibration.was_fitted_to(predictions), trust_labels)
    if left_out := len(predictions) - len(rows):
        predictions, calibrated = predictions.take(rows), calibrated.take(rows)
    before, after = (scorecard(x, num_bins, metrics, positive) for x in (predictions, calibrated))
    after |= decision_measures(calibration, calibrated)
    return after | {"before": before, "n_fitted": left_out}, calibrated.top_labels()


def unfitted_rows(is_fitted: np.ndarray, trust_labels: bool) -> np.ndarray:
    """The rows that can judge a calibration. If none can, `trust_labels` takes them all."""
    if is_fitted.all() and trust_labels:
        say("The calibration was fitted to all of these examples, so the figures flatter it.")
        return np.arange(len(is_fitted))
    if is_fitted.all():
        raise InputError(
            f"The calibration was fitted to all {len(is_fitted):,} of these examples, which would "
            "flatter it, so all are left out. Give it others. To see the flattered figures, add "
            "--trust-labels; in Python, trust_labels=True."
        )
    if is_fitted.any():
        say(f"Left out {is_fitted.sum():,} examples that the calibration was fitted to.")
    return np.flatnonzero(~is_fitted)


def decision_measures(calibration: Calibration, calibrated: Predictions) -> dict[str, Any]:
    """How its sets and abstentions do on `calibrated` predictions; None for what it has not."""
    found: dict[str, Any] = dict.fromkeys(["coverage", "set_size", "accepted", "risk"])
    if calibration.sets:
        sets = calibration.sets.apply(calibrated.probs)
        is_covered = sets[np.arange(len(sets)), calibrated.labels]
        found["coverage"], found["set_size"] = map(calibrated.mean, (is_covered, sets.sum(1)))
        found["classes"] = reliability.by_class(calibrated, is_covered)
    if calibration.abstention:
        accepted = ~calibration.abstention.apply(calibrated.confidence)
        found["accepted"] = calibrated.mean(accepted)
        found["risk"] = calibrated.mean(accepted & ~calibrated.right) / (found["accepted"] or 1)
    return found


def scorecard(
    predictions: Predictions, num_bins: int = 15, metrics: Sequence[Metric] = (), positive: str = ""
) -> dict[str, Any]:
    """Every measure that `predictions` allow, and any further `metrics`. Shares are fractions."""
    card: dict[str, Any] = {"n": len(predictions), "accuracy": METRICS["accuracy"](predictions)}
    card["accuracy_interval"] = intervals.share_interval(predictions, predictions.right)[1:]
    if predictions.scores is not None:
        card |= {name: METRICS[name](predictions) for name in ("nll", "brier")}
        card["ece_classwise"] = reliability.classwise_error(predictions, num_bins)
    diagram = reliability.reliability(predictions, num_bins)
    ece, gap = intervals.ece_interval([predictions], num_bins), intervals.gap_interval(predictions)
    floor = intervals.noise_floor(predictions, num_bins)
    card |= {
        **{name: METRICS[name](predictions) for name in ("aurc", "augrc")},
        "ece": ece.value,
        "ece_interval": [ece.low, ece.high],
        "ece_noise_floor": floor.value,
        "ece_noise_floor_range": [floor.low, floor.high],
        "ece_equal_mass": reliability.binned_error(predictions, num_bins, equal_mass=True),
        "mce": float(np.abs(diagram.bin_confidence - diagram.bin_accuracy).max()),
        "confidence_gap": gap.value,
        "confidence_gap_interval": [gap.low, gap.high],
        **{key: array.tolist() for key, array in diagram._asdict().items()},
        **{metric.name: metric(predictions) for metric in metrics if metric.name != "ece"},
    }
    card |= class_measures(predictions, num_bins, positive)
    return card | {"verdict": f"The model {verdict(card)}"}


def verdict(card: dict[str, Any]) -> str:
    """Completes the sentence "The model ..."."""
    own = card.get("positive", {})
    low, high = own.get("observed_over_expected_interval") or (0, np.inf)
    if low > 1 or high < 1:
        side = "under" if low > 1 else "over"
        return (
            f"{side}estimates the class {own['class']}: it says {own['expected']:.2%} on average, "
            f"where the rate is {own['observed']:.2%}."
        )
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
    for name in ("weights", "groups"):
        ours, theirs = getattr(first, name), getattr(second, name)
        if (ours is None) != (theirs is None) or not np.array_equal(ours, theirs):
            raise InputError(f"{both}; their {name} differ. Add --{name[:-1]}-column=none.")
