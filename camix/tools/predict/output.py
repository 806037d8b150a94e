"""Writes calibrated predictions, beside whatever else the user's file held."""

import io
import itertools
import json
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from camix.csv_text import inert, to_csv
from camix.metrics.predictions import COLUMN, Origin
from camix.tools.calibration.calibration import Decisions
from camix.tools.files.columns import role_of

Columns = list[tuple[str, Any]]  # A table may have several columns without a name.
_VALUES_PER_CHUNK = 2**18


def decision_columns(found: Any, class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns of those decisions that `found` has. A set is a JSON list of its classes."""
    columns = {}
    if found.sets is not None:
        packed = np.packbits(np.ascontiguousarray(found.sets), axis=1)
        rows = packed.view(f"V{packed.shape[1]}").ravel()
        _, firsts, codes = np.unique(rows, return_index=True, return_inverse=True)
        members = ([*itertools.compress(class_names, found.sets[row])] for row in firsts)
        texts = [json.dumps(names, ensure_ascii=False) for names in members]
        columns = {"prediction_set": np.array(texts, object)[codes], "set_size": found.sets.sum(1)}
    flags = {name: getattr(found, name, None) for name in ("abstain", "unfamiliar")}
    return columns | {name: flag for name, flag in flags.items() if flag is not None}


def as_csv(others: Columns, found: Decisions, class_names: Sequence[str], origin: Origin) -> bytes:
    """The user's columns of one value a row, then ours. Probabilities get seven digits."""
    ours = {"pred_label": np.array(found.class_name, object), "confidence": found.confidence}
    ours |= decision_columns(found, class_names)
    if found.probs is not None:
        ours |= {f"prob_{name}": x for name, x in zip(class_names, found.probs.T, strict=True)}
    ours[COLUMN] = np.array([str(origin)], object).repeat(len(found.confidence))
    ours = {inert(name): _inert(x) if x.dtype.kind == "O" else x for name, x in ours.items()}
    columns = []
    for name, x in _less_origin(others):
        if x.shape not in (found.confidence.shape, (*found.confidence.shape, 1)):
            warnings.warn(f"{name} is no column, so only an .npz can keep it.", stacklevel=1)
        elif x.dtype.kind == "O":  # A table's cells stay as the user wrote them.
            columns.append((name, x))
        else:  # As text, so that a number keeps all its digits.
            columns.append((inert(name), _inert(x.ravel().astype(str))))
    names, arrays = zip(*_renamed(columns, ours), *ours.items(), strict=True)
    return to_csv(names, _rows(arrays), escapes=False)


def as_npz(others: Columns, found: Decisions, class_names: Sequence[str], origin: Origin) -> bytes:
    """The user's arrays, then ours."""
    ours = {"pred_label": np.array(found.class_name), "confidence": found.confidence}
    if found.probs is not None:
        ours |= {"probs": found.probs, "class_names": np.array(class_names)}
    decisions = {"prediction_set": found.sets, "abstain": found.abstain}
    ours |= {name: x for name, x in decisions.items() if x is not None}
    ours[COLUMN] = np.array(str(origin))
    theirs = _renamed([(name or "index", x) for name, x in _less_origin(others)], ours)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take a "file" for its own.
        for name, x in [*theirs, *ours.items()]:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, x.astype(str) if x.dtype.kind == "O" else x)
    return file.getvalue()


def _less_origin(theirs: Columns) -> Columns:
    """camix's own note of what made the file is replaced by the new one."""
    return [(k, x) for k, x in theirs if not (k == COLUMN and Origin.parse(str(x.flat[0])))]


def _renamed(theirs: Columns, ours: dict[str, Any]) -> Columns:
    """The model's own predictions are kept, under names that no reader takes for the new ones."""
    taken = {*ours, *(name for name, _ in theirs)}

    def name_for(name: str) -> str:
        if name in ours or role_of(name) in ("prediction", "confidence", "probability", "logit"):
            while name in taken:
                name = f"uncalibrated_{name}"
        return name

    return [(name_for(name), values) for name, values in theirs]


def _rows(columns: Sequence[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """A few at a time, since a cell as a Python object takes many times its bytes."""
    step = max(_VALUES_PER_CHUNK // len(columns), 1)
    for start in range(0, len(columns[0]), step):
        parts = (column[start : start + step] for column in columns)
        cells = (
            map("%.7g".__mod__, x.tolist()) if x.dtype.kind == "f" else x.tolist() for x in parts
        )
        yield from zip(*cells, strict=True)


def _inert(texts: np.ndarray) -> np.ndarray:
    codes, distinct = pd.factorize(texts.astype(object))
    return np.array([*map(inert, distinct)], object)[codes]
