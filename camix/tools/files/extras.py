"""What a prediction file says beside scores and labels: weights, groups, and what made it."""

import contextlib
import dataclasses
import shlex

import numpy as np
import pandas as pd

from camix.data.source import NONE, plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.predictions import RAW, Origin
from camix.tools.calibration.from_arrays import checked_weights, with_sampling
from camix.tools.files import columns as groups
from camix.tools.files import tables
from camix.tools.files.columns import canonical, may_group, may_weigh, role_of
from camix.tools.files.reading import Labels, Reading, has_fractions


def could_be_extra(reading: Reading, name: str) -> bool:
    """Whether `take` may want the column or array of this name."""
    is_named = plain(name) in map(plain, filter(None, reading.columns[1:]))
    has_role = role_of(name) in ("weight", "origin", "seen")
    return is_named or has_role or may_group(name) or may_weigh(name)


def identifiers(frame: pd.DataFrame) -> list[str]:
    """The columns that may name each row's example. An unnamed one is only pandas's index."""
    names = (x for x in map(str, frame) if role_of(x) == "bookkeeping" or may_group(x))
    named = (x for x in names if not plain(x).startswith("unnamed"))
    return [x for x in named if frame[x].is_unique and not has_fractions(frame[x])]


def take(reading: Reading, frame: pd.DataFrame, labels: Labels) -> None:
    """Moves the extra columns out of `frame`, into `reading.extras`."""
    classes = set(map(plain, labels.names))
    names = [x for x in frame if could_be_extra(reading, x) and plain(canonical(x)) not in classes]
    for name in (name for name in names if role_of(name) in ("origin", "seen")):
        column = frame.pop(name)
        if role_of(name) == "seen":
            reading.extras["seen"] = (
                column.astype(str).str.casefold().isin(["true", "1"]).to_numpy()
            )
        elif origin := _origin(reading, column):
            reading.extras["origin"] = origin
    for read in (_take_weights, take_groups):
        with contextlib.suppress(InputError) if reading.only_warns else contextlib.nullcontext():
            read(reading, frame, [name for name in names if name in frame], labels)
    if reading.calibration:  # Without labels, nothing else would tell these from scores.
        for name in [x for x in frame if x in names]:
            if _groups(frame, name) or role_of(name) == "weight":
                del frame[name]


def _take_weights(reading: Reading, frame: pd.DataFrame, names: list[str], labels: Labels) -> None:
    if name := _weight_column(reading, frame, names):
        weights = tables.numbers(frame.pop(name), reading.path)
        if (unsound := ~(np.isfinite(weights) & (weights >= 0))).any():
            raise reading.fault(unsound, f": the weight {name} must be finite, and at least 0.")
        reading.extras["weights"] = checked_weights(weights)
        reading.notes.append(f"{name} as the weights")


def take_groups(reading: Reading, frame: pd.DataFrame, names: list[str], labels: Labels) -> None:
    """Moves the groups' column, if one of these `names` is that, into `reading.extras`."""
    if name := _group_column(reading, frame, names, labels):
        reading.notes.append(f"{name} as {frame[name].nunique():,} groups")
        reading.extras["groups"] = _numbered(frame.pop(name))


def attached(reading: Reading, predictions: Predictions) -> Predictions:
    """`predictions` with the extras that were read. Training examples are left out, and counted."""
    extras = reading.extras
    origin = extras.get("origin", Origin(calibration=RAW if predictions.are_logits else ""))
    predictions = dataclasses.replace(predictions, origin=origin)
    for kind, name in {"group": reading.columns.group, "weight": reading.columns.weight}.items():
        if name not in ("", NONE) and f"{kind}s" not in extras:
            raise InputError(f"{reading.path} has no {name!r}, which --{kind}-column names.")
    if reading.calibration:  # Every row is kept.
        return dataclasses.replace(predictions, groups=extras.get("groups"))
    weights = extras.get("weights")
    if (seen := extras.get("seen")) is not None and seen.any():
        if seen.all():
            raise InputError(
                f"The model has trained on all {len(seen):,} examples of {reading.path}, or was "
                "fitted to them, so they say nothing of its confidence. Predict new ones."
            )
        reading.notes.append(f"left out {seen.sum():,} examples that the model was fitted to")
        weights = ~seen * (1.0 if weights is None else weights)
    return with_sampling(predictions, weights, extras.get("groups"))


def kept(reading: Reading) -> np.ndarray | slice:
    """The rows that `attached` keeps."""
    is_kept = np.logical_not(reading.extras.get("seen", False)) & (
        reading.extras.get("weights", 1) > 0
    )
    return is_kept if is_kept.ndim else slice(None)


def _origin(reading: Reading, column: pd.Series) -> Origin | None:
    origins = {Origin.parse(str(text)) for text in column.unique()}
    if len(origins) > 1 and any(origins):
        raise InputError(
            f"The rows of {reading.path} come from different models or calibrations, as its column "
            f"{column.name} shows. Keep the rows of one."
        )
    return origins.pop()


def _numbered(column: pd.Series) -> np.ndarray:
    """A number `[N]` for each group. A row that has none is alone in its own."""
    codes, distinct = pd.factorize(column)
    return np.where(codes < 0, len(distinct) + np.arange(len(codes)), codes)


def _groups(frame: pd.DataFrame, name: str) -> bool:
    return may_group(name) and not has_fractions(frame[name])


def _named(names: list[str], asked: str) -> str:
    if asked == NONE:
        return ""
    return next((name for name in names if plain(name) == plain(asked)), "")


def _weight_column(reading: Reading, frame: pd.DataFrame, names: list[str]) -> str:
    sure = [name for name in names if role_of(name) == "weight"]
    if reading.columns.weight:
        return _named(names, reading.columns.weight)
    if len(sure) == 1:
        return sure[0]
    for name in sure or filter(may_weigh, names):
        if frame[name].nunique() > 1:
            raise InputError(
                f"{name} in {reading.path} may say how much each row counts. If it does, add "
                f"--weight-column={shlex.quote(name)}. If none does, add --weight-column={NONE}."
            )
    return ""


def _group_column(reading: Reading, frame: pd.DataFrame, names: list[str], labels: Labels) -> str:
    if reading.columns.group:
        return _named(names, reading.columns.group)
    distinct = {}
    for name in (name for name in names if _groups(frame, name)):
        codes, values = pd.factorize(frame[name])
        pairs = pd.unique(codes * len(labels.names) + labels.codes)
        if (
            not len(pairs) == len(values) == len(labels.names)
        ):  # Or it is the class, by another name.
            distinct[name] = len(values) + int((codes < 0).sum())
    return groups.choose_column(distinct, len(frame), str(reading.path), "--group-column")
