"""Fits a `Calibration`, keeping the examples of its guarantees apart from the calibrator's."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from camix import plugins
from camix.errors import InputError, unknown
from camix.metrics.arrays import checked_predictions
from camix.metrics.predictions import Predictions
from camix.posthoc import CALIBRATORS, calibrator_class, choice, conformal, find_calibrator
from camix.posthoc.abstention import Abstention
from camix.posthoc.calibration import Calibration
from camix.posthoc.calibrator import right_or_wrong
from camix.posthoc.conformal import Sets, TooFewExamples

FEWEST_EXAMPLES = 2 * choice.FOLDS


@dataclasses.dataclass(frozen=True)
class Request:
    """What to fit. The fields are `calibrate`'s arguments."""

    method: str = "auto"
    coverage: float | None = None
    risk: float | None = None
    sets: str = "lac"
    by_class: bool = False
    false_alarms: float = 0.05

    def __post_init__(self) -> None:
        for name in ("coverage", "risk", "false_alarms"):
            if (share := getattr(self, name)) is not None and not 0 < share < 1:
                raise InputError(
                    f"The {name} must be a fraction above 0 and below 1; it is {share}."
                )
        if self.sets not in conformal.SCORES:
            raise unknown("kind of set", self.sets, conformal.SCORES)
        if self.coverage is None and (self.by_class or self.sets != Request.sets):
            raise InputError("Sets need a coverage, such as 0.9.")
        if self.method != "auto":
            calibrator_class(self.method)

    @property
    def has_guarantee(self) -> bool:
        """Whether it needs examples that the calibrator has not seen."""
        return self.coverage is not None or self.risk is not None


def calibrate(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    logits: bool = False,
    class_names: Sequence[str] = (),
    method: Any = "auto",
    coverage: float | None = None,
    risk: float | None = None,
    sets: str = "lac",
    by_class: bool = False,
) -> Calibration:
    """Fits a calibration to a model's predictions on examples that it did not train on.

    `scores` are probabilities, or with `logits` logits, as `[N, K]` or `[M, N, K]`; `labels [N]`
    count from 0. `method` is "auto", "none", "temperature", "vector", "matrix", "isotonic", "platt"
    or a `Calibrator` class. With a `coverage` it also gives sets of classes, of the kind `sets`
    ("lac", "aps" or "raps") and perhaps `by_class`; with a `risk`, a threshold for abstaining.
    Half of the examples are then kept for those guarantees.

    >>> sharp, labels = [[0.99, 0.01]] * 40, [0, 0, 0, 1] * 10
    >>> calibrate(sharp, labels, method="temperature").apply([[0.99, 0.01]]).confidence.round(2)
    array([0.75])
    """
    request = Request(plugins.name_of(method, CALIBRATORS), coverage, risk, sets, by_class)
    return fit(checked_predictions(scores, labels, logits, class_names), request)


def fit(
    predictions: Predictions,
    request: Request,
    fresh: Predictions | None = None,
    remedy: str = "Half of the examples serve for that, so give at least twice as many.",
) -> Calibration:
    """The calibration of `predictions`. Guarantees come from `fresh`, or else from half of them."""
    if request.coverage is not None and predictions.scores is None:
        raise InputError("Sets need every class's probability, and these are top labels only.")
    if request.has_guarantee and fresh is None:
        predictions, fresh = halves(predictions)
    try:
        if fresh is not None and not len(fresh):
            raise TooFewExamples("A guarantee needs more than one example.")
        calibration = _fit_calibrator(predictions, request, fewest=1 if fresh else FEWEST_EXAMPLES)
        if fresh is None or not request.has_guarantee:
            return calibration
        guide, fresh = map(calibration.calibrated, (predictions, fresh))
        if request.coverage is not None:
            sets = Sets(request.coverage, request.sets, request.by_class).tune(guide).fit(fresh)
            calibration = dataclasses.replace(calibration, sets=sets)
        if request.risk is not None:
            abstention = Abstention(request.risk).fit(guide, fresh)
            calibration = dataclasses.replace(calibration, abstention=abstention)
            if abstention.threshold is None:
                warnings.warn(
                    f"On {len(fresh):,} examples no threshold proves a risk of {request.risk:g}, "
                    "so this always abstains. Allow a higher risk, or give more examples.",
                    stacklevel=3,
                )
    except TooFewExamples as error:
        raise InputError(f"{error} {remedy}") from None
    return calibration


def halves(predictions: Predictions) -> tuple[Predictions, Predictions]:
    """The calibrator's and the guarantees'. Stratifying them would break the guarantees."""
    order = np.random.RandomState(1).permutation(len(predictions))
    first, second = (predictions.take(rows) for rows in np.array_split(order, 2))
    return first, second


def before_and_after(
    predictions: Predictions, request: Request, calibration: Calibration
) -> tuple[Predictions, Predictions]:
    """Examples that the calibrator did not see, without and with it; `fit` was given no `fresh`."""
    if request.has_guarantee:
        fresh = halves(predictions)[1]
        return fresh, calibration.calibrated(fresh)
    return choice.on_unseen(
        predictions, lambda seen, unseen: _fit_calibrator(seen, request).calibrated(unseen)
    )


def _fit_calibrator(predictions: Predictions, request: Request, fewest: int = 1) -> Calibration:
    if len(predictions) < fewest:
        raise InputError(
            f"Calibrating needs {fewest} examples or more, and a few hundred to do well; there are "
            f"{len(predictions)}."
        )
    is_top_label, names, method = (
        predictions.scores is None,
        predictions.class_names,
        request.method,
    )
    if is_top_label and method in ("temperature", "vector", "matrix"):
        raise InputError(
            f"The method {method} needs every class's probability, and these are top labels only. "
            "Use platt or isotonic."
        )
    predictions = right_or_wrong(predictions) if is_top_label else predictions
    if method == "auto":
        methods = choice.candidates(predictions, is_top_label)
        method = choice.choose(predictions, methods) if len(methods) > 1 else "none"
        fitted = methods[method].fit(predictions)
    else:
        fitted = find_calibrator(method).fit(predictions)
    return Calibration(
        names,
        method,
        fitted,
        len(predictions),
        false_alarms=request.false_alarms,
        is_top_label=is_top_label,
    )
