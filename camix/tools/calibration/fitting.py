"""Fits a `Calibration`: a calibrator chosen by cross-validation, then guarantees on other data."""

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
from camix.posthoc.calibrator import Unchanged, quietly
from camix.posthoc.linear import MOST_MATRIX_CLASSES
from camix.tools.calibration.calibration import Calibration, prediction_hashes
from camix.tools.calibration.from_arrays import checked_predictions, classes_as_labelled
from camix.tools.calibration.guarantees import (
    SCORES,
    Abstention,
    Sets,
    TooFewExamples,
    right_or_wrong,
)
from camix.tools.calibration.label_check import check_labels
from camix.tools.calibration.rare_classes import skipping_rare_classes, unwrapped
from camix.tools.calibration.shift_test import Reference, sample_of

FOLDS = 5
FEWEST_EXAMPLES, FEWEST_MISTAKES, FEWEST_FOR_ISOTONIC = 2 * FOLDS, 10, 1000
ENOUGH_HELD_OUT = 10_000  # Once the folds so far hold this many examples, the rest are skipped.


@dataclasses.dataclass(frozen=True)
class Request:
    """What to fit. The fields are the flags of `camix calibrate`."""

    method: str = "auto"
    coverage: float | None = None
    risk: float | None = None
    sets: str = "lac"
    by_class: bool = False
    false_alarms: float = 0.05

    def __post_init__(self) -> None:
        for name in ("coverage", "risk", "false_alarms"):
            if (level := getattr(self, name)) is not None and not 0 < level < 1:
                raise InputError(
                    f"The {name} must be a fraction above 0 and below 1; it is {level}."
                )
        if self.sets not in SCORES:
            raise unknown("kind of set", self.sets, SCORES)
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
    or a `Calibrator` class. With a `coverage` it also gives conformal sets, of the kind `sets`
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
    values = classes_as_labelled(np.asarray(labels), predictions.class_names, class_names)
    return dataclasses.replace(fit(predictions, request), labels=values)


def fit(
    predictions: Predictions,
    request: Request,
    holdout: Predictions | None = None,
    remedy: str = "Half of the examples serve for that, so give at least twice as many.",
) -> Calibration:
    """The calibration of `predictions`. Guarantees come from a `holdout`, or else from half.

    The `remedy` ends the message if there are too few examples for a guarantee.
    """
    if request.coverage is not None and predictions.scores is None:
        raise InputError("Sets need every class's probability, and these are top labels only.")
    if predictions.groups is not None and len(set(predictions.groups)) < FEWEST_EXAMPLES:
        raise InputError(f"Calibrating needs {FEWEST_EXAMPLES} groups of examples or more.")
    if not request.has_guarantee and len(predictions) < FEWEST_EXAMPLES:
        raise InputError(
            f"Calibrating needs {FEWEST_EXAMPLES} examples or more, and a few hundred to do well; "
            f"there are {len(predictions)}."
        )
    hashes = [prediction_hashes(each) for each in (predictions, holdout) if each]
    sample = sample_of(predictions)
    if request.has_guarantee and holdout is None:
        predictions, holdout = halves(predictions)
    if request.has_guarantee and not holdout:
        raise InputError(f"A guarantee needs more than one example. {remedy}")
    calibration = _fit_calibrator(predictions, request).fitted_to(*hashes)
    reference = Reference.of(calibration.calibrated(sample))
    calibration = dataclasses.replace(calibration, reference=reference)
    if not holdout:
        return calibration

    tuning, holdout = map(calibration.calibrated, (predictions, holdout))
    sets = abstention = None
    try:
        if request.coverage:
            sets = Sets(request.coverage, request.sets, request.by_class).fit(holdout, tuning)
        if request.risk:
            abstention = Abstention(request.risk).fit(holdout, tuning)
    except TooFewExamples as error:
        if not intervals.is_plain(predictions):
            remedy += " Weights and groups leave fewer independent examples than rows."
        raise InputError(f"{error} {remedy}") from None
    if abstention and abstention.threshold is None:
        warnings.warn(
            f"On {len(holdout):,} examples no threshold proves a risk of {request.risk:g}, so this "
            "always abstains. Allow a higher risk, or give more examples.",
            stacklevel=3,
        )
    return dataclasses.replace(calibration, sets=sets, abstention=abstention)


def before_and_after(
    predictions: Predictions, request: Request, calibration: Calibration
) -> tuple[Predictions, Predictions]:
    """Examples that the calibrator did not see, without and with it, after a `fit` to halves."""
    if request.has_guarantee:
        holdout = halves(predictions)[1]
        return holdout, calibration.calibrated(holdout)
    before, after = [], []
    with quietly():
        for seen, unseen in folds(predictions):
            before.append(unseen)
            after.append(_fit_calibrator(seen, request).calibrated(unseen))
    return Predictions.joined(before), Predictions.joined(after)


def halves(predictions: Predictions) -> tuple[Predictions, Predictions]:
    """The calibrator's half and the guarantees'. Stratifying them would break the guarantees."""
    first, second = map(predictions.take, _deal(predictions, 2, seed=1))
    return first, second


def _fit_calibrator(predictions: Predictions, request: Request) -> Calibration:
    method, is_top_label = request.method, predictions.scores is None
    if is_top_label and method in ("temperature", "vector", "matrix"):
        raise InputError(
            f"The method {method} needs every class's probability, and these are top labels only. "
            "Use platt or isotonic."
        )
    examples = right_or_wrong(predictions) if is_top_label else predictions
    if method == "auto":
        methods = candidates(examples, is_top_label)
    else:
        methods = {method: find_calibrator(method)}
        if examples.weights is not None and not methods[method].uses_weights:
            raise InputError(
                f"{plugins.plain_name(method)} does not use the examples' weights. Take a built-in "
                "method, or add --weight-column=none."
            )
    if not is_top_label:
        methods = {name: skipping_rare_classes(x, examples) for name, x in methods.items()}
    method = choose(examples, methods) if len(methods) > 1 else next(iter(methods))
    calibrator = methods[method].fit(examples)
    if type(unwrapped(calibrator)[0]) is Unchanged:
        method = "none"
    return Calibration(
        predictions.class_names,
        method,
        calibrator,
        len(examples),
        false_alarms=request.false_alarms,
        is_top_label=is_top_label,
        origin=predictions.origin,
        members=len(examples.members) if plugins.is_reference(method) else 0,
    )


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
    """The first of `methods` whose cross-validated NLL is within a standard error of the best.

    "none", which comes first, has no such allowance: a model's own confidence is seldom right, so
    it is kept only where it does better than the method that this rule picks among the others.
    """
    examples, losses = cross_validate(predictions, [method.fit for method in methods.values()])
    best = min(losses, key=examples.mean)
    near_best = (i for i in range(1, len(losses)) if not beats(examples, best, losses[i]))
    chosen = next(near_best, 0)
    return list(methods)[chosen if examples.mean(losses[0] - losses[chosen]) > 0 else 0]


def cross_validate(
    predictions: Predictions, fits: Sequence[Callable[[Predictions], Calibrator]]
) -> tuple[Predictions, np.ndarray]:
    """The n examples of the held-out folds, and their NLL `[F, n]` after each of F `fits`."""
    examples, losses = [], []
    with quietly():
        for seen, unseen in folds(predictions):
            examples.append(unseen.top_labels())
            losses.append([METRICS["nll"].compute(fit(seen).apply(unseen)) for fit in fits])
    return Predictions.joined(examples), np.concatenate(losses, axis=1, dtype=np.float64)


def beats(examples: Predictions, losses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the mean of `losses [N]` is below that of the `others` by over a standard error."""
    gains = others - losses
    return bool(examples.mean(gains) > np.linalg.norm(intervals.influences(examples, gains)))


def folds(predictions: Predictions) -> Iterator[tuple[Predictions, Predictions]]:
    """Seeded pairs of examples to fit and to hold out, with groups whole. Large sets get fewer."""
    parts = _deal(predictions, FOLDS, seed=0)
    for index in range(min(math.ceil(ENOUGH_HELD_OUT / len(parts[0])), FOLDS)):
        others = np.concatenate(parts[:index] + parts[index + 1 :])
        yield predictions.take(others), predictions.take(parts[index])


def _deal(predictions: Predictions, parts: int, seed: int) -> list[np.ndarray]:
    """The rows of so many random `parts`, of as many units each. No group is divided."""
    unit = intervals.units(predictions)
    order = np.random.RandomState(seed).permutation(unit.max() + 1)
    dealt = np.array_split(order, parts)
    if predictions.groups is None:
        return dealt
    return [np.flatnonzero(np.isin(unit, part)) for part in dealt]
