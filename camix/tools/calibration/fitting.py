"""Chooses a calibrator by cross-validated NLL.

Fits a `Calibration`, keeping the examples of its guarantees apart from the calibrator's.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from camix import plugins
from camix.errors import InputError, unknown
from camix.metrics import intervals
from camix.metrics.metric import METRICS
from camix.metrics.predictions import Predictions
from camix.posthoc import CALIBRATORS, Calibrator, Temperature, calibrator_class, find_calibrator
from camix.posthoc.calibrator import Unchanged, right_or_wrong
from camix.posthoc.linear import MOST_MATRIX_CLASSES
from camix.posthoc.temperature import quietly
from camix.tools.calibration import guarantees
from camix.tools.calibration.arrays import are_names, checked_predictions
from camix.tools.calibration.calibration import Calibration, labels_from
from camix.tools.calibration.file_format import marks_of
from camix.tools.calibration.guarantees import Abstention, Sets, TooFewExamples
from camix.tools.calibration.label_check import check_labels
from camix.tools.calibration.rare_classes import SkipRareClasses, sparing_rare_classes
from camix.tools.calibration.shift_test import Reference, sample_of

FOLDS = 5
FEWEST_MISTAKES, FEWEST_FOR_ISOTONIC = 10, 1000
ENOUGH_JUDGED = 10_000  # Once the folds so far hold this many examples, the rest are skipped.


def candidates(predictions: Predictions, is_top_label: bool) -> dict[str, Calibrator]:
    """The methods that these examples can support, from the fewest parameters to the most.

    A calibrator learns from the mistakes. With none, every method would make the model certain,
    and no fold would object. With few, only a smoothed temperature or Platt's fit is safe.
    """
    count, classes = len(predictions), len(predictions.class_names)
    mistakes = np.count_nonzero(predictions.labels == 0 if is_top_label else ~predictions.right)
    has_many = mistakes >= FEWEST_MISTAKES
    suitable = {
        "none": True,
        "temperature": not is_top_label,
        "platt": is_top_label or (classes == 2 and has_many),
        "vector": not is_top_label and has_many,
        "matrix": 2 < classes <= MOST_MATRIX_CLASSES and has_many,
        "isotonic": count >= FEWEST_FOR_ISOTONIC and has_many,
    }
    found = {name: CALIBRATORS[name]() for name, suits in suitable.items() if suits}
    if not (has_many or is_top_label):
        found["temperature"] = Temperature(smoothing=1 / (count + 1))
    has_folds = intervals.units(predictions).max() + 1 >= FOLDS
    return found if mistakes and has_folds else {"none": found["none"]}


def choose(predictions: Predictions, methods: dict[str, Calibrator]) -> str:
    """The first of `methods` whose NLL on unseen folds is within a standard error of the best.

    "none", which comes first, has no such allowance against the second: a model's own confidence
    is seldom right, so it is kept only where it does better.
    """
    names = list(methods)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    judged = []
    with quietly():
        for seen, unseen in folds(predictions):
            judged.append(unseen.top_labels())
            for name in names:
                calibrated = methods[name].fit(seen).apply(unseen)
                parts[name].append(METRICS["nll"].compute(calibrated))
    losses = {name: np.concatenate(each, dtype=np.float64) for name, each in parts.items()}
    examples = Predictions.joined(judged)
    best = min(losses.values(), key=examples.mean)

    def is_near_best(name: str) -> bool:
        excess = losses[name] - best
        return bool(examples.mean(excess) <= np.linalg.norm(intervals.influences(examples, excess)))

    chosen = next(filter(is_near_best, names[1:]), names[0])
    return names[0] if examples.mean(losses[names[0]] - losses[chosen]) <= 0 else chosen


def folds(predictions: Predictions) -> Iterator[tuple[Predictions, Predictions]]:
    """Seeded pairs of examples to fit and to judge, with groups whole. Large sets get fewer."""
    parts = intervals.deal(predictions, FOLDS, seed=0)
    for index in range(min(math.ceil(ENOUGH_JUDGED / len(parts[0])), FOLDS)):
        others = np.concatenate(parts[:index] + parts[index + 1 :])
        yield predictions.take(others), predictions.take(parts[index])


def on_unseen(
    predictions: Predictions, fit_and_apply: Callable[[Predictions, Predictions], Predictions]
) -> tuple[Predictions, Predictions]:
    """Some or all of the examples as they are, and as calibrated by fits that did not see them."""
    with quietly():
        pairs = [(unseen, fit_and_apply(seen, unseen)) for seen, unseen in folds(predictions)]
    before, after = map(Predictions.joined, zip(*pairs, strict=True))
    return before, after


FEWEST_EXAMPLES = 2 * FOLDS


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
        if self.sets not in guarantees.SCORES:
            raise unknown("kind of set", self.sets, guarantees.SCORES)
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
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    trust_labels: bool = False,
) -> Calibration:
    """Fits a calibration to a model's predictions on examples that it did not train on.

    `scores` are probabilities, or with `logits` logits, as `[N, K]` or `[M, N, K]`; `labels [N]`
    count from 0. `method` is "auto", "none", "temperature", "vector", "matrix", "isotonic", "platt"
    or a `Calibrator` class. With a `coverage` it also gives sets of classes, of the kind `sets`
    ("lac", "aps" or "raps") and perhaps `by_class`; with a `risk`, a threshold for abstaining.
    Half of the examples are then kept for those guarantees.

    For two classes `scores` may be `[N]`, the second's. `weights [N]` says how much each example
    counts, and `groups [N]` which examples belong together, such as one patient's. Labels that do
    not seem to belong to the scores are refused, unless `trust_labels`.

    >>> sharp, labels = [[0.99, 0.01]] * 40, [0, 0, 0, 1] * 10
    >>> calibrate(sharp, labels, method="temperature").apply([[0.99, 0.01]]).confidence.round(2)
    array([0.75])
    """
    request = Request(plugins.chosen(method, CALIBRATORS), coverage, risk, sets, by_class)
    predictions = checked_predictions(scores, labels, logits, class_names, weights, groups)
    check_labels(predictions, trust_labels)
    values = _as_given(np.asarray(labels), predictions.class_names, class_names)
    return dataclasses.replace(fit(predictions, request), labels=values)


def _as_given(labels: np.ndarray, names: Sequence[str], class_names: Sequence[Any]) -> list[Any]:
    """Each of the classes of these `names` in the form of the caller's `labels`."""
    if labels.dtype.kind in "OU":
        return list(names)
    values = labels_from(names)
    are_text = len(class_names) and np.asarray(class_names).dtype.kind not in "iub"
    if values.dtype.kind == "U" or (are_text and not are_names(labels, names)):  # They are places.
        values = np.arange(len(names))
    return values.astype(labels.dtype).tolist()


def fit(
    predictions: Predictions,
    request: Request,
    fresh: Predictions | None = None,
    remedy: str = "Half of the examples serve for that, so give at least twice as many.",
) -> Calibration:
    """The calibration of `predictions`. Guarantees come from `fresh`, or else from half of them."""
    if request.coverage is not None and predictions.scores is None:
        raise InputError("Sets need every class's probability, and these are top labels only.")
    marks, sample = [marks_of(x) for x in (predictions, fresh) if x], sample_of(predictions)
    if predictions.groups is not None and len(set(predictions.groups)) < FEWEST_EXAMPLES:
        raise InputError(f"Calibrating needs {FEWEST_EXAMPLES} groups of examples or more.")
    if request.has_guarantee and fresh is None:
        predictions, fresh = halves(predictions)
    try:
        if fresh is not None and not len(fresh):
            raise TooFewExamples("A guarantee needs more than one example.")
        calibration = _fit_calibrator(predictions, request, fewest=1 if fresh else FEWEST_EXAMPLES)
        reference = Reference.of(calibration.calibrated(sample))
        calibration = dataclasses.replace(calibration.fitted_to(*marks), reference=reference)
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
        if not intervals.is_plain(predictions):
            remedy += " Weights and groups leave fewer independent examples than rows."
        raise InputError(f"{error} {remedy}") from None
    return calibration


def halves(predictions: Predictions) -> tuple[Predictions, Predictions]:
    """The calibrator's and the guarantees'. Stratifying them would break the guarantees."""
    first, second = map(predictions.take, intervals.deal(predictions, 2, seed=1))
    return first, second


def before_and_after(
    predictions: Predictions, request: Request, calibration: Calibration
) -> tuple[Predictions, Predictions]:
    """Examples that the calibrator did not see, without and with it; `fit` was given no `fresh`."""
    if request.has_guarantee:
        fresh = halves(predictions)[1]
        return fresh, calibration.calibrated(fresh)
    return on_unseen(
        predictions, lambda seen, unseen: _fit_calibrator(seen, request).calibrated(unseen)
    )


def _fit_calibrator(predictions: Predictions, request: Request, fewest: int = 1) -> Calibration:
    if len(predictions) < fewest:
        raise InputError(
            f"Calibrating needs {fewest} examples or more, and a few hundred to do well; there are "
            f"{len(predictions)}."
        )
    is_top_label = predictions.scores is None
    names = predictions.class_names
    method = request.method
    if is_top_label and method in ("temperature", "vector", "matrix"):
        raise InputError(
            f"The method {method} needs every class's probability, and these are top labels only. "
            "Use platt or isotonic."
        )
    origin = predictions.origin
    predictions = right_or_wrong(predictions) if is_top_label else predictions
    if method == "auto":
        methods = candidates(predictions, is_top_label)
    else:
        methods = {method: find_calibrator(method)}
        if predictions.weights is not None and not methods[method].uses_weights:
            raise InputError(
                f"{plugins.plain_name(method)} does not use the examples' weights. Take a built-in "
                "method, or add --weight-column=none."
            )
    if not is_top_label:
        methods = {name: sparing_rare_classes(x, predictions) for name, x in methods.items()}
    method = choose(predictions, methods) if len(methods) > 1 else next(iter(methods))
    fitted = methods[method].fit(predictions)
    if isinstance(fitted, SkipRareClasses) and isinstance(fitted.inner, Unchanged):
        method = "none"
    return Calibration(
        names,
        method,
        fitted,
        len(predictions),
        false_alarms=request.false_alarms,
        is_top_label=is_top_label,
        origin=origin,
        members=len(np.asarray(predictions.scores)) if plugins.is_reference(method) else 0,
    )
