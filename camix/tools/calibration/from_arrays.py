"""`Predictions` from a caller's arrays or data frame, which are checked as a file's rows are."""

import dataclasses
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from camix.errors import InputError
from camix.metrics.evaluator import SUM_TOLERANCE
from camix.metrics.metric import YES_AND_NO
from camix.metrics.predictions import RAW, Origin, Predictions

# Patterns of the words that mark a column as a class's score, as in `prob_cat` or `cat_logit`.
MARKS = ("probabilit(?:y|ies)|proba|probs?|p", "softmax|scores?", "prediction|pred", "logits?")
_FIRST = r"\W*(?:y_?)?(?:pred_)?(?:{0})(?:[\s_.:]+(-[\d.]+)|[\s_.:-]+(.+)|\((.+)\)|\[(.+)\]|(\d+))"
_LAST = r"(.+)[\s_.-](?:{0})"
_of_arrays: dict[int, Origin] = {}  # By an array's id, for as long as it lives.


def marked_classes(columns: Iterable[str], mark: str) -> dict[str, str]:
    """The class of each of the `columns` that has this `mark`, before or after it."""
    pattern = re.compile(f"{_FIRST}|{_LAST}".format(mark), re.IGNORECASE)
    matches = filter(None, map(pattern.fullmatch, columns))
    return {match[0]: match[match.lastindex or 0] for match in matches}


def checked_predictions(
    scores: ArrayLike,
    labels: ArrayLike,
    are_logits: bool,
    class_names: Sequence[Any],
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Predictions:
    """From `scores` and `labels [N]`, which are numbers from 0 or are among `class_names`.

    `scores` is `[N, K]` or `[M, N, K]`; a data frame whose columns name the classes; or, for two
    classes, the second's `[N]`.
    """
    labels, values = np.asarray(labels), np.asarray(scores)
    if values.dtype.kind not in "fiu" or not values.ndim or not values.size:
        raise InputError("The scores must be numbers, with a column for each class.")
    if values.shape[1:] in ((), (1,)):
        values = values.ravel()
        values = np.stack([0 * values if are_logits else 1 - values, values], -1)
        class_names = class_names if len(class_names) else _two_classes(labels)
        negative = str(class_names[0]) if len(class_names) else "0"
        names = [name for name in getattr(scores, "columns", []) if isinstance(name, str)]
        if names and _class_in(names[0]) == negative:  # A frame of the other class's score.
            values = values[:, ::-1]
    elif hasattr(scores, "columns"):
        values, class_names = _by_name(values, list(scores.columns), class_names, labels)
    names = [*map(str, class_names)]
    make = Predictions.from_logits if are_logits else Predictions.from_probs
    predictions = make(values, _indices(labels, class_names), names)
    _check_scores(predictions)
    origin = Origin(calibration=RAW) if are_logits else _origin_of(scores)
    return with_sampling(dataclasses.replace(predictions, origin=origin), weights, groups)


def noted(probs: np.ndarray, origin: Origin) -> np.ndarray:
    """A plain array of `probs` whose origin is known again if a caller hands it back to camix."""
    own = probs if probs.base is None else probs.copy()
    _of_arrays[id(own)] = origin
    weakref.finalize(own, _of_arrays.pop, id(own), None)
    return own


def _origin_of(scores: Any) -> Origin:
    """That of an array which was `noted`, or of a slice of one. A copy's is unknown."""
    owner = scores.base if isinstance(scores, np.ndarray) and scores.base is not None else scores
    return _of_arrays.get(id(owner), Origin())


def with_sampling(
    predictions: Predictions, weights: ArrayLike | None, groups: ArrayLike | None
) -> Predictions:
    """`predictions` with `weights [N]` and `groups [N]`. Examples of weight 0 are left out."""
    check_lengths(len(predictions), weights=weights, groups=groups)
    if groups is not None:
        values = np.asarray(groups)
        codes = np.unique_inverse(values.astype(str) if values.dtype.hasobject else values)[1]
        predictions = dataclasses.replace(predictions, groups=codes)
    if weights is None:
        return predictions
    weights = checked_weights(weights)
    if np.ptp(weights):
        predictions = dataclasses.replace(predictions, weights=weights)
    return predictions if weights.all() else predictions.take(np.flatnonzero(weights))


def check_lengths(rows: int, **columns: ArrayLike | None) -> None:
    """Refuses any of the `columns` that is given, and has not one value for each row."""
    for name, given in columns.items():
        if given is not None and np.shape(given) != (rows,):
            raise InputError(f"{name} must have one value for each of {rows:,} rows.")


def checked_weights(given: ArrayLike) -> np.ndarray:
    """The examples' weights `[N]`, as floats."""
    weights = np.asarray(given, np.float64)
    if not (sound := np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError(
            f"Weights must be finite, at least 0 and not all 0; row {sound.argmin()} has "
            f"{weights[sound.argmin()]:g}."
        )
    return weights


def labels_from(names: Sequence[str]) -> np.ndarray:
    """Classes `[K]` as pandas reads them from a file: whole numbers, truth values, or text."""
    if all(name.removeprefix("-").isdecimal() and len(name) < 19 for name in names):
        return np.array(names).astype(np.int64)
    return np.array(names) == "True" if {*names} == {"False", "True"} else np.array(names)


def classes_as_labelled(labels: np.ndarray, names: Sequence[str], given: Sequence[Any]) -> list:
    """The classes of these `names`, in the form of the `labels` of a caller who has `given` any."""
    if labels.dtype.kind in "OU":
        return list(names)
    values = labels_from(names)
    are_text = len(given) and np.asarray(given).dtype.kind not in "iub"
    if values.dtype.kind == "U" or (are_text and not _are_names(labels, names)):
        values = np.arange(len(names))  # The labels are indices.
    return values.astype(labels.dtype).tolist()


def listed(items: Sequence[str], most: int) -> str:
    """The first of the `items`, for a message."""
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


def _two_classes(labels: np.ndarray) -> Any:
    """The negative and the positive class, in the labels' own spelling."""
    if labels.dtype.kind == "b" or (labels.dtype.kind in "iuf" and labels.min() >= 0):
        return ()
    if labels.dtype.kind in "if":
        return np.array([-1, 1])
    spelt = {str(name).casefold(): str(name) for name in set(labels.flat)}
    for pair in YES_AND_NO:
        if set(spelt) <= set(pair):
            return [spelt.get(name, name) for name in pair]
    raise InputError(
        "With one score a row, give class_names=[negative, positive], to say whose score it is."
    )


def _by_name(
    values: np.ndarray, columns: list[Any], class_names: Sequence[Any], labels: np.ndarray
) -> tuple[np.ndarray, Any]:
    """A data frame's scores in the order of `class_names`; or, without those, its own classes."""
    texts, wanted = [*map(str, columns)], [*map(str, class_names)]
    numbers = [*map(str, range(len(columns)))]
    spellings = [texts, [*map(_class_in, texts)]]
    if not wanted:
        present = {*np.unique(labels.astype(str))}
        own = next((names for names in spellings if present <= {*names}), spellings[-1])
        is_numbered = all(re.fullmatch(r"-?\d+", name) for name in own)
        return values, np.array(own, int) if is_numbered else own
    for names in spellings:
        if sorted(names) == sorted(wanted):
            return values[:, [*map(names.index, wanted)]], class_names
    if numbers in (*spellings, wanted):  # One side has no names to match.
        return values, class_names
    raise InputError(
        f"The columns {listed(texts, 8)} are not the classes {listed(wanted, 8)}. Name them "
        "after the classes, or pass an array in that order."
    )


def _class_in(column: str) -> str:
    """`cat` for `prob_cat` or `P(cat)`, and `3` for `class_3`."""
    for mark in (*MARKS, "class|label"):
        if found := marked_classes([column], mark):
            return found[column]
    return column


def _are_names(labels: np.ndarray, class_names: Sequence[str]) -> bool:
    """Whether whole numbers `[N]` are all among `class_names`, and so are names, as in a file."""
    return {str(int(x)) for x in np.unique(labels)} <= {*class_names}


def _indices(labels: np.ndarray, class_names: Sequence[Any]) -> np.ndarray:
    """The column `[N]` of each label."""
    names = [*map(str, class_names)]
    if len(names) and labels.dtype.kind in "iufb" and not (labels % 1).any():
        if np.asarray(class_names).dtype.kind in "iub":  # As `classes_` may be.
            labels = labels.astype(np.asarray(class_names).dtype).astype(str)
        elif _are_names(labels, names):
            labels = labels.astype(int).astype(str)
    if labels.dtype.kind not in "OU":
        return labels
    if strays := set(labels.astype(str).flat) - set(names):
        raise InputError(f"The label {min(strays)!r} is not in class_names, which names columns.")
    order = np.argsort(names)
    return order[np.searchsorted(names, labels.astype(str), sorter=order)]


def _check_scores(predictions: Predictions) -> None:
    values = np.asarray(predictions.scores)
    if values.shape[-1] < 2:
        raise InputError("The scores need a column for each of two or more classes.")
    sound, wanted = np.isfinite(values.max(-1)), "finite logits"
    if not predictions.are_logits:
        sound &= (values.min(-1) >= 0) & (np.abs(values.sum(-1) - 1) <= SUM_TOLERANCE + 1e-6)
        wanted = "probabilities that sum to 1, or pass logits=True"
    elif (
        len(predictions) > 1
        and values.min() >= 0
        and np.allclose(values.sum(-1), 1, 0, SUM_TOLERANCE)
    ):
        raise InputError(
            "Every row sums to 1, so these are probabilities and not logits. Leave out logits=True."
        )
    if not sound.all():
        raise InputError(f"Row {sound.all(0).argmin()} of the scores must hold {wanted}.")
