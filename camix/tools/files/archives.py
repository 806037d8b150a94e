"""Predictions and labels in `.npz` and `.npy` files. Arrays have the same roles as columns."""

import warnings

import numpy as np
import pandas as pd

from camix.csv_text import is_number
from camix.data import arrays
from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.files import array_files, extras, score_columns, scores
from camix.tools.files.columns import canonical, role_of
from camix.tools.files.reading import Ids, Labels, Reading, ids_in, shortened

_SCORE_ROLES = ("probability", "logit", "prediction")
Arrays = dict[str, np.ndarray]


def read_labels(reading: Reading) -> Labels:
    """The file's only array, or the one that is named as the true labels."""
    found = _read(reading)
    if len(found) == 1:
        return _as_labels(reading, *found.popitem())
    truth, labels = _truth(reading, found)
    _take_extras(reading, {name: x for name, x in found.items() if name != truth}, labels)
    return labels


def read_predictions(reading: Reading, labels: Labels | None) -> Predictions:
    """From scores `[N, K]` or `[M, N, K]`; or from arrays `[N]`, as from a table's columns."""
    found = _read(reading)
    if {"predictions", "label_ids"} <= found.keys():
        _understand_trainers(reading, found)
    classes = [found.pop(name).astype(str).tolist() for name in [*found] if _is_classes(name)]
    if reading.calibration:
        found = {name: x for name, x in found.items() if name not in reading.ignored_truths([name])}
        largest = np.atleast_1d(max(found.values(), key=np.size, default=np.empty(0)))
        labels = reading.stand_ins(largest.shape[largest.ndim == 3])
    if labels is None:
        truth, labels = _truth(reading, found)
        reading.notes.append(f"{truth} as the true labels")
        del found[truth]
    _take_extras(reading, found, labels)
    wide = [name for name, array in found.items() if array.shape[1:] not in ((), (1,))]
    roles = [*["logit"] * reading.logits, *_SCORE_ROLES, None]
    if not (candidates := [name for role in roles for name in wide if role_of(name) == role]):
        for array in found.values():
            reading.check_length(array.size, labels)
        frame = pd.DataFrame({name: array.ravel() for name, array in found.items()})
        return score_columns.interpret(reading, frame, labels)
    if not role_of(name := candidates[0]) and len(candidates) > 1:
        raise InputError(
            f"{shortened(candidates)} in {reading.path} could each be the scores. Call one of them "
            "probs, or logits."
        )
    return _from_scores(reading, name, found[name], classes[0] if classes else [], labels)


def _understand_trainers(reading: Reading, found: Arrays) -> None:
    """What transformers' `Trainer.predict` gives are logits, unless the user has changed them."""
    values, labels = found["predictions"], found["label_ids"]
    if values.ndim == 3 and labels.shape == values.shape[:2]:
        raise InputError(
            f"{reading.path} has predictions {list(values.shape)} for each token of each text, and "
            "camix takes one row for each example. To judge the tokens, leave out the padding: "
            "keep = label_ids != -100; then save predictions[keep] and label_ids[keep]."
        )
    if values.ndim == 2 and values.dtype.kind == "f" and not scores.common_total(values[None]):
        reading.logits = reading.logits or values.shape[1] > 1


def _take_extras(reading: Reading, found: Arrays, labels: Labels) -> None:
    """Removes them from `found`. `made_by` has one value for all rows."""
    count, own = len(labels.codes), {}
    for name in [name for name in found if extras.could_be_extra(reading, name)]:
        if found[name].size == count:
            own[name] = found.pop(name).ravel()
        elif role_of(name) == "origin":
            own[name] = pd.Categorical(found.pop(name).ravel()[:1]).repeat(count)
        elif role_of(name) == "weight" or plain(name) in map(plain, reading.columns[1:]):
            reading.check_length(found[name].size, labels, f"values of {name}")
        else:
            del found[name]
    extras.take(reading, pd.DataFrame(own), labels)


def other_arrays(reading: Reading) -> Arrays:
    """Those of an `.npz` that are neither the scores nor their classes' names."""
    names = array_files.list_arrays(reading.path) if reading.path.suffix.lower() == ".npz" else []
    wanted = [name for name in names if name not in reading.scores and not _is_classes(name)]
    found: Arrays = {}
    for name in wanted:
        try:
            found |= array_files.read_arrays(reading.path, [name])
        except InputError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=1)
    return found


def ids(reading: Reading, count: int) -> Ids:
    """The arrays of an `.npz` that may name its `count` rows."""
    with warnings.catch_warnings(action="ignore"):
        return ids_in({k: x for k, x in other_arrays(reading).items() if x.size == count})


def _from_scores(
    reading: Reading, name: str, values: np.ndarray, classes: list[str], labels: Labels
) -> Predictions:
    if values.ndim > 3 or values.dtype.kind not in "fiu" or not values.size or values.shape[-1] < 2:
        raise InputError(
            f"{name} in {reading.path} must be numbers shaped [N, K] or [M, N, K], with a column "
            f"for each of two or more classes; it is {values.dtype} {list(values.shape)}."
        )
    values = values.reshape(-1, *values.shape[-2:])
    reading.check_length(values.shape[1], labels, f"rows of {name}")
    are_named = not (reading.calibration or any(map(is_number, labels.names)))
    if (classes or are_named) and len(classes) != values.shape[-1]:
        raise InputError(f"{reading.path} needs an array class_names, for the columns of {name}.")
    if classes and not (reading.calibration or {*labels.names} <= {*map(canonical, classes)}):
        places = {str(place): name for place, name in enumerate(classes)}
        if all(map(str.isdigit, classes)) and {*labels.names} <= places.keys():  # As in Python.
            labels = labels._replace(names=[canonical(places[name]) for name in labels.names])
    reading.notes.append(name)
    reading.scores.append(name)
    return scores.from_classes(reading, values, classes, labels, role_of(name) == "logit")


def _read(reading: Reading) -> Arrays:
    """An `.npy`'s array. Of an `.npz`, those with a role, unless none of them holds scores."""
    path = reading.path
    if path.suffix.lower() == ".npy":
        return {"the array": array_files.read_array(path.open("rb"), str(path))}
    names = array_files.list_arrays(path)
    if any(role_of(name) in (*_SCORE_ROLES, "confidence") for name in names):
        known = [x for x in names if role_of(x) not in (None, "bookkeeping") or _is_classes(x)]
        known += [name for name in names if extras.could_be_extra(reading, name)]
        names = [*known, *([] if reading.calibration else reading.truth_candidates(names))]
    return array_files.read_arrays(path, names) if names else {}


def _is_classes(name: str) -> bool:
    return plain(name) in ("classnames", "classes")


def _truth(reading: Reading, found: Arrays) -> tuple[str, Labels]:
    names = reading.truth_candidates(list(found))
    candidates = {name: _as_labels(reading, name, found[name]) for name in names}
    is_archive = reading.path.suffix.lower() == ".npz"
    listing = array_files.list_arrays(reading.path) if is_archive else list(found)
    name = reading.one_truth(candidates, listing)
    return name, candidates[name]


def _as_labels(reading: Reading, name: str, array: np.ndarray) -> Labels:
    labels = arrays.as_labels(array, f"{name} in {reading.path}")
    return reading.labels(pd.Series(labels, name=name))
