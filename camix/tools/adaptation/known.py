"""What is known of new inputs beside their values: some labels, class priors, groups, weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.errors import InputError, unknown
from camix.tools.adaptation.adjustments import ESTIMATE
from camix.tools.calibration.from_arrays import check_lengths, checked_weights
from camix.tools.files.columns import canonical, respelt

_NOT_KNOWN = ("", "-1", "nan", "none", "null", "na", "n/a", "<na>", "?")


class Known(NamedTuple):
    """The first five are the arguments of `camix.adapt`.

    Attributes:
        label_groups: those that a file of labels gives. They serve where the inputs have none.
        is_seen: whether the model or its calibration was fitted to each input `[N]`.
        copies: a number `[N]` that equal inputs share, if they are not independent.
    """

    labels: Any = None
    shares: Any = None
    groups: Any = None
    weights: Any = None
    trust_labels: bool = False
    label_groups: Any = None
    is_seen: Any = False
    copies: Any = None

    def checked(self, count: int, names: Sequence[str], indices: Any, old: Any) -> "Known":
        """As arrays, in the order of a calibration's class `names`. An unknown label is −1.

        The user counts the classes at `indices [K]`. `old [K]` are validation's priors.
        """
        groups, priors = self.label_groups if self.groups is None else self.groups, self.shares
        check_lengths(count, groups=groups, weights=self.weights)
        names, labels = [names[index] for index in indices], np.full(count, -1)
        if isinstance(priors, str) and priors == ESTIMATE:
            priors = ESTIMATE
        elif priors is not None:
            priors = checked_priors(priors, names, old[indices])[indices.argsort()]
        if self.labels is not None:
            labels = np.append(indices, -1)[label_indices(self.labels, count, names)]
        return self._replace(
            labels=labels,
            shares=priors,
            groups=None if groups is None else np.asarray(groups).astype(str),
            weights=None if self.weights is None else checked_weights(self.weights),
        )


def label_indices(labels: Any, count: int, class_names: Sequence[str]) -> np.ndarray:
    """Each of `count` inputs' class `[N]` as its index among `class_names`, or −1 if not known.

    `labels` has a value for each input, or maps some inputs' rows to their values. A value is a
    class's name; or, unless the names are numbers, its index; or else None, NaN, −1 or empty.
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
    indices = {name: index for index, name in enumerate(class_names)}
    if not any(canonical(name).lstrip("-").isdigit() for name in class_names):
        indices = {str(index): index for index in indices.values()} | indices

    def index_of(value: str) -> int:
        (name,) = respelt([value], [*indices])
        if name not in indices and canonical(value).casefold() not in _NOT_KNOWN:
            raise unknown("class among the labels:", value, class_names)
        return indices.get(name, -1)

    found = np.array([*map(index_of, values.tolist())])[codes]
    if (found < 0).all():
        raise InputError("None of the inputs has a label. Give some, or leave out the labels.")
    return found


def checked_priors(given: Any, class_names: Sequence[str], old: np.ndarray) -> np.ndarray:
    """The class priors `[K]` from K fractions, or from a mapping of some classes' names to theirs.

    Classes that a mapping leaves out divide the rest in their `old [K]` proportions.
    """
    if not isinstance(given, Mapping):
        if np.shape(given) != (len(class_names),):
            raise InputError(
                f"Give a prior for each of the {len(class_names):,} classes, or name the classes."
            )
        given = dict(zip(class_names, given, strict=True))
    named = dict(zip(respelt([*map(str, given)], class_names), given.values(), strict=True))
    for name in named.keys() - set(class_names):
        raise unknown("class among the priors:", name, class_names)
    priors = np.array([named.get(name, 0) for name in class_names], float)
    others = old * [name not in named for name in class_names]
    if others.any():
        priors += max(1 - priors.sum(), 0) * others / others.sum()
    if not (priors.min() >= 0 and abs(priors.sum() - 1) <= 0.02):
        raise InputError(
            f"Class priors must be fractions that add up to 1; they are {[*named.values()]}."
        )
    return priors / priors.sum()
