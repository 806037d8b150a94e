"""Chooses a calibrator by cross-validated NLL."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from camix.metrics.metric import METRICS
from camix.metrics.predictions import Predictions
from camix.posthoc import CALIBRATORS
from camix.posthoc.linear import MOST_MATRIX_CLASSES
from camix.posthoc.temperature import quietly

FOLDS = 5
ENOUGH_JUDGED = 10_000  # Once the folds so far hold this many examples, the rest are skipped.


def candidates(classes: int, is_top_label: bool) -> list[str]:
    """The methods that suit such predictions, from the fewest parameters to the most."""
    if is_top_label:
        return ["none", "platt", "isotonic"]
    linear = ["platt", "vector"] if classes == 2 else ["vector"]
    matrix = ["matrix"] * (2 < classes <= MOST_MATRIX_CLASSES)
    return ["none", "temperature", *linear, *matrix, "isotonic"]


def choose(predictions: Predictions, names: list[str]) -> str:
    """The first of `names` whose NLL on unseen folds is within a standard error of the best.

    "none", which comes first, has no such allowance against the second: a model's own confidence
    is seldom right, so it is kept only where it does better.
    """
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    with quietly():
        for seen, unseen in folds(predictions):
            for name in names:
                calibrated = CALIBRATORS[name]().fit(seen).apply(unseen)
                parts[name].append(METRICS["nll"].compute(calibrated))
    losses = {name: np.concatenate(each, dtype=np.float64) for name, each in parts.items()}
    best = min(losses.values(), key=np.mean)

    def is_near_best(name: str) -> bool:
        excess = losses[name] - best
        return bool(excess.mean() <= excess.std() / math.sqrt(len(excess)))

    chosen = next(filter(is_near_best, names[1:]), names[0])
    return names[0] if losses[names[0]].mean() <= losses[chosen].mean() else chosen


def folds(predictions: Predictions) -> Iterator[tuple[Predictions, Predictions]]:
    """Seeded pairs of examples to fit and examples to judge. Large sets get fewer than `FOLDS`."""
    order = np.random.RandomState(0).permutation(len(predictions))
    parts = np.array_split(order, FOLDS)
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
