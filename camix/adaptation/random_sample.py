"""The test that the labelled inputs are a random sample of all, as every use of them assumes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from camix.errors import InputError
from camix.metrics import Predictions
from camix.posthoc.reference import MOST_INPUTS, combined, one_of_each

LEVEL = 0.01
_SHUFFLES = 999
_LEAST_REST = 0.02  # Fewer unlabelled inputs than this, for each labelled one, can bias little.


def check_is_random(
    predict: Callable[[np.ndarray], Predictions],
    labelled: np.ndarray,
    rest: np.ndarray,
    groups: np.ndarray | None = None,
) -> None:
    """Refuses `labelled` rows whose predictions differ from the `rest`. Both are in random order.

    With `groups [N]`, numbered from 0, rows are compared within their groups, and one row of a
    group with one of each other of a like size. A larger group is likelier to get a label, and may
    differ in other ways too. So random rows, whole groups and a row of some groups all pass.
    """
    if len(rest) < _LEAST_REST * len(labelled):
        return
    designs = [(labelled, rest, np.zeros(max(labelled.max(), rest.max()) + 1))]
    if groups is not None:
        sizes = (2 * np.log2(np.bincount(groups)[groups])).astype(int)
        designs = [(one_of_each(labelled, groups), one_of_each(rest, groups), sizes)]
        if len(beside := rest[np.isin(groups[rest], groups[labelled])]):
            designs.append((labelled, beside, groups))
    for ours, theirs, strata in designs:
        rows = np.append(ours[:MOST_INPUTS], theirs[:MOST_INPUTS])
        both, is_labelled = predict(rows), np.isin(rows, ours)
        if chance_of_sample(both, is_labelled, strata[rows]) <= LEVEL / len(designs):
            raise _refusal(*(both.take(np.flatnonzero(x)) for x in (is_labelled, ~is_labelled)))


def chance_of_sample(both: Predictions, is_labelled: np.ndarray, strata: np.ndarray) -> float:
    """The p-value that the inputs that are labelled `[N]` are random within their `strata [N]`.

    A permutation test compares them with the others, by the counts of the predicted classes and by
    the mean and the spread of their confidence's rank. It reads no label.
    """
    generator, order = np.random.default_rng(0), strata.argsort(kind="stable")
    draws = np.tile(is_labelled[order], (1 + _SHUFFLES, 1))
    for part in np.split(draws[1:], np.flatnonzero(np.diff(strata[order])) + 1, axis=1):
        generator.permuted(part, axis=1, out=part)

    def chance(features: Any) -> float:
        sums = draws @ features[order]
        distances = np.square(sums - sums.mean(0)) @ (1 / (sums.var(0) + 1e-6))
        return float(np.mean(distances >= distances[0] * (1 - 1e-6)))

    _, places, ties = np.unique(both.confidence, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[places] / len(both) - 0.5
    classes = np.ones(len(both)), (np.arange(len(both)), both.predicted)
    features = classes, np.column_stack([ranks, np.abs(ranks)])
    return combined([chance(scipy.sparse.csr_array(x)) for x in features])


def _refusal(labelled: Predictions, rest: Predictions) -> InputError:
    names = labelled.class_names
    ours, theirs = (np.bincount(x.predicted, None, len(names)) / len(x) for x in (labelled, rest))
    most = (ours - theirs).argmax()
    return InputError(
        "The labelled inputs are no random sample of all, so they would mislead. Their mean "
        f"confidence is {labelled.confidence.mean():.1%} and the others' "
        f"{rest.confidence.mean():.1%}; {ours[most]:.0%} of them are predicted as {names[most]}, "
        f"and {theirs[most]:.0%} of the others. Label inputs that are drawn at random. If these "
        "were, add --trust-labels; in Python, trust_labels=True."
    )
