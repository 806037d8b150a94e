"""What a user knows of new inputs: some of their labels, or their classes' shares.

The test that the labelled inputs are a random sample of all, as every use of them assumes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from camix.data.splits import MOST_INPUTS, one_of_each
from camix.errors import InputError, unknown
from camix.metrics import Predictions
from camix.tools.calibration.shift_test import combined
from camix.tools.files.columns import canonical, respelt

ESTIMATE = "estimate"  # In place of the shares: those that EM finds.
_NOT_KNOWN = ("", "-1", "nan", "none", "null", "na", "n/a", "<na>", "?")


class Known(NamedTuple):
    """The arguments of `camix.adapt` of these names.

    `label_groups` are those that a file of labels gives. They serve where the inputs have none.
    """

    labels: Any = None
    shares: Any = None
    groups: Any = None
    weights: Any = None
    trust_labels: bool = False
    label_groups: Any = None


def places_of(labels: Any, count: int, class_names: Sequence[str]) -> np.ndarray:
    """Each of `count` inputs' class `[N]` as its place among `class_names`, or −1 if not known.

    `labels` has a value for each input, or maps some inputs' rows to their values. A value is a
    class's name; or, unless the names are numbers, its place; or else None, NaN, −1 or empty.
    """
    if isinstance(labels, Mapping):
        if strays := [row for row in labels if row not in range(count)]:
            raise InputError(f"There is a label for row {strays[0]!r}, of {count:,} inputs.")
        labels = [labels.get(row) for row in range(count)]
    if np.shape(labels) != (count,):
        raise InputError(
            f"There are {count:,} inputs, and labels shaped {list(np.shape(labels))}. Give one for "
            "each input, with −1 where it is not known; or say which input each is for."
        )
    values, codes = np.unique(np.asarray(labels).astype(str), return_inverse=True)
    places = {name: place for place, name in enumerate(class_names)}
    if not any(canonical(name).lstrip("-").isdigit() for name in class_names):
        places = {str(place): place for place in places.values()} | places

    def place_of(value: str) -> int:
        (name,) = respelt([value], [*places])
        if name not in places and canonical(value).casefold() not in _NOT_KNOWN:
            raise unknown("class among the labels:", value, class_names)
        return places.get(name, -1)

    found = np.array([*map(place_of, values.tolist())])[codes]
    if (found < 0).all():
        raise InputError("None of the inputs has a label. Give some, or leave out the labels.")
    return found


def shares_of(given: Any, class_names: Sequence[str], old: np.ndarray) -> Any:
    """The shares `[K]` from K fractions, or from a mapping of some classes' names to theirs.

    Classes that a mapping leaves out divide the rest in their `old [K]` proportions. `ESTIMATE`
    stays as it is.
    """
    if isinstance(given, str) and given == ESTIMATE:
        return ESTIMATE
    if not isinstance(given, Mapping):
        if np.shape(given) != (len(class_names),):
            raise InputError(
                f"Give a share for each of the {len(class_names):,} classes, or name the classes."
            )
        given = dict(zip(class_names, given, strict=True))
    named = dict(zip(respelt([*map(str, given)], class_names), given.values(), strict=True))
    for name in named.keys() - set(class_names):
        raise unknown("class among the shares:", name, class_names)
    shares = np.array([named.get(name, 0) for name in class_names], float)
    others = old * [name not in named for name in class_names]
    if others.any():
        shares += max(1 - shares.sum(), 0) * others / others.sum()
    if not (shares.min() >= 0 and abs(shares.sum() - 1) <= 0.02):
        raise InputError(
            f"Shares must be fractions that add up to 1; they are {[*named.values()]}."
        )
    return shares / shares.sum()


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
