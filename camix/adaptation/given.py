"""What a user knows of new inputs: some of their labels, or their classes' shares."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.data.csv_text import canonical, respelt
from camix.errors import InputError, unknown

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
