"""Reads and checks another framework's predictions. docs/scoring.md lists the forms."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data import npz, table
from camix.errors import InputError
from camix.metrics.evaluator import SUM_TOLERANCE

TRUE_LABEL = ("true_label", "label", "labels", "y_true", "target", "y")
PREDICTED = ("pred_label", "predicted_label", "y_pred", "prediction", "predicted")
CONFIDENCE = ("confidence", "conf")
_BOOKKEEPING = re.compile(r"unnamed:_\d+|#|id|idx|index|row|no\.?|nr\.?|file|file_?name|path|input")
_CLASS_COLUMN = re.compile(
    r"(logits?|probability|proba|probs?|p)(?:[\s_.:-]+(.+)|(\d+))", re.IGNORECASE
)
_ROWS_PER_CHECK = 2**14


@dataclasses.dataclass(frozen=True)
class ClassScores:
    """Each member's probabilities or logits `[M, N, K]`, and labels `[N]` from 0 to K − 1."""

    values: np.ndarray
    are_logits: bool
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class TopLabels:
    """Each prediction's confidence `[N]`, whether it is right, and a code for the true label."""

    confidence: np.ndarray
    right: np.ndarray
    labels: np.ndarray


def read_predictions(path: Path, logits: bool = False) -> ClassScores | TopLabels:
    """Reads an `.npz`, a table or a run folder. `logits` says what unmarked class columns hold."""
    if path.is_dir():
        path = path / "predictions" / "test.npz"
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in (".npy", ".xlsx", ".xls", ".pkl", ".pt", ".parquet", ".json", ".gz"):
        raise InputError(
            f"Cannot read {path.suffix} files. Save the predictions as .npz, CSV or TSV."
        )
    return _read_npz(path, logits) if path.suffix.lower() == ".npz" else _read_table(path, logits)


def _read_npz(path: Path, logits: bool) -> ClassScores:
    arrays = npz.read_arrays(path, ["labels", "probs", "logits", "class_names"])
    name = "logits" if "logits" in arrays and (logits or "probs" not in arrays) else "probs"
    if name not in arrays or "labels" not in arrays:
        raise InputError(f"{path} needs the array labels, and probs or logits.")
    if logits and name == "probs":
        raise InputError(f"--logits was given, but the array in {path} is called probs.")
    values, labels = arrays[name], npz.as_labels(arrays["labels"], f"labels in {path}")
    if (
        values.ndim not in (2, 3)
        or values.dtype.kind not in "fiu"
        or not values.size
        or values.shape[-1] < 2
    ):
        raise InputError(
            f"{name} in {path} must be numbers shaped [N, K] or [M, N, K], with a column for each "
            f"of two or more classes; it is {values.dtype} {list(values.shape)}."
        )
    values = values.reshape(-1, *values.shape[-2:])
    if values.shape[1] != len(labels):
        raise InputError(f"{path} has {values.shape[1]} rows of {name} but {len(labels)} labels.")
    classes = arrays.get("class_names", np.arange(values.shape[-1])).astype(str).tolist()
    if len(classes) != values.shape[-1] or (
        labels.dtype.kind == "U" and "class_names" not in arrays
    ):
        raise InputError(f"{path} needs an array class_names that names each column of {name}.")
    distinct, codes = np.unique(labels, return_inverse=True)

    def where(row: int) -> str:
        return f"Row {row} of {path} (counting from 0)"

    columns = _columns_of(codes, distinct.astype(str).tolist(), classes, where)
    return _checked(ClassScores(values, name == "logits", columns), where)


def _read_table(path: Path, logits: bool) -> ClassScores | TopLabels:
    frame = table.read_table(path, TRUE_LABEL, TRUE_LABEL + PREDICTED)

    def column(aliases: Sequence[str]) -> str | None:
        return next(
            (name for alias in aliases for name in frame if table.plain(name) == alias), None
        )

    def where(row: int) -> str:
        return f"Line {frame.index[row]} of {path}"

    true, predicted, confidence = column(TRUE_LABEL), column(PREDICTED), column(CONFIDENCE)
    others = [name for name in frame if name not in (true, predicted, confidence)]
    marked = {name: match for name in others if (match := _CLASS_COLUMN.fullmatch(name))}
    if predicted and confidence and len(marked) < 2:
        if logits:
            raise InputError(f"--logits was given, but {path} has only a confidence for each row.")
        return _top_labels(
            frame[true], frame[predicted], table.numbers(frame[confidence], path), path, where
        )

    codes, labels = table.names(frame[true], path)
    if len(marked) >= 2:
        of_logits = {name for name, match in marked.items() if match[1].lower().startswith("logit")}
        if logits and not of_logits:
            raise InputError(f"--logits was given, but {path} names its columns as probabilities.")
        logits = logits or len(of_logits) == len(marked)
        classes = {
            name: m[2] or m[3] for name, m in marked.items() if (name in of_logits) == logits
        }
    else:
        classes = {name: name for name in others if name in labels or _may_be_class(frame[name])}
    if len(classes) < 2:
        raise InputError(
            f"{path} needs the columns pred_label and confidence, or a column for each of two or "
            f"more classes. It has: {', '.join(frame.columns)}."
        )
    values = np.stack([table.numbers(frame.pop(name), path) for name in classes], axis=-1)
    columns = _columns_of(codes, labels, list(classes.values()), where)
    # A stray column of numbers would break the sum of probabilities, but not of logits.
    unused = np.array(list(classes))[np.bincount(columns, minlength=len(classes)) == 0]
    if logits and len(marked) < 2 and len(unused):
        warnings.warn(
            f"No row of {path} has the label of the column {str(unused[0])!r}. It is read as a "
            "class's logits; remove it if it is something else.",
            stacklevel=1,
        )
    return _checked(ClassScores(values[None], logits, columns), where)


def _may_be_class(column: pd.Series) -> bool:
    """Not an id, a file name or a column of notes."""
    starts_as_number = column[:100].astype(str).str.fullmatch(r"[\d\s.,%eE+\-\N{MINUS SIGN}]+")
    return starts_as_number.any() and not _BOOKKEEPING.fullmatch(table.plain(str(column.name)))


def _top_labels(
    true: pd.Series,
    predicted: pd.Series,
    confidence: np.ndarray,
    path: Path,
    where: Callable[[int], str],
) -> TopLabels:
    outside = (confidence < 0) | (confidence > 1 + 1e-6)
    if outside.any():
        row = int(outside.argmax())
        raise InputError(
            f"{where(row)}: confidence is {confidence[row]:g}; it must be from 0 to 1."
        )
    columns = [table.names(column, path) for column in (true, predicted)]
    everything = sorted({name for _, names in columns for name in names})
    # Class numbers, as opposed to names, are whole and not negative, in both columns alike.
    are_numbers = any(all(name.isdigit() for name in names) for _, names in columns)
    for codes, names in columns:
        looks_numeric = [
            bool(re.fullmatch(r"[\d.,+-]+|nan", name, re.IGNORECASE)) for name in names
        ]
        stray = np.array([not name.isdigit() for name in names])[codes]
        if (are_numbers or all(looks_numeric)) and stray.any():
            row = int(stray.argmax())
            raise InputError(
                f"{where(row)}: the label {names[codes[row]]!r} is not a class number (0, 1, ...). "
                "Use class numbers throughout, or names throughout."
            )
    (_, true_names), (_, predicted_names) = columns
    unmatched = {name.casefold() for name in set(true_names) - set(predicted_names)}
    for name in set(predicted_names) - set(true_names):
        if name.casefold() in unmatched:
            raise InputError(f"{path} spells the class {name!r} in two letter cases. Use one.")
    labels, guesses = (np.searchsorted(everything, names)[codes] for codes, names in columns)
    return TopLabels(np.minimum(confidence, 1), labels == guesses, labels)


def _columns_of(
    codes: np.ndarray, labels: list[str], classes: list[str], where: Callable[[int], str]
) -> np.ndarray:
    """Each row's class, as a column: by name, or by position if only the columns have names."""
    classes = [table.canonical(name) for name in classes]
    by_name = {name: index for index, name in enumerate(classes)}
    loosely = {table.plain(name): index for index, name in enumerate(classes)}
    if len(loosely) < len(classes):
        loosely = {}
    found = [by_name.get(label, loosely.get(table.plain(label), -1)) for label in labels]
    if max(found) < 0 and not any(name.isdigit() for name in classes):
        endings = [re.search(r"\d+$", name) for name in classes]  # As in class_0, class_1.
        numbered = len({re.sub(r"\d+$", "", name) for name in classes}) == 1 and all(endings)
        numbers = [int(end[0]) for end in endings if end] if numbered else range(len(classes))
        by_number = {str(number): index for index, number in enumerate(numbers)}
        found = [by_number.get(label, -1) for label in labels]
    columns = np.array(found)[codes]
    if columns.min() < 0:
        row = int(columns.argmin())
        shown = ", ".join(classes if len(classes) <= 12 else [*classes[:3], "...", classes[-1]])
        raise InputError(
            f"{where(row)}: the label {labels[codes[row]]!r} is none of the classes {shown}."
        )
    return columns


def _checked(scores: ClassScores, where: Callable[[int], str]) -> ClassScores:
    for start in range(0, scores.values.shape[1], _ROWS_PER_CHECK):
        values = scores.values[:, start : start + _ROWS_PER_CHECK]
        faults = {"holds NaN or infinity": ~np.isfinite(values.max(-1))}  # A logit may be −∞.
        if not scores.are_logits:
            advice = "If these are logits, name them so, or pass --logits"
            faults[f"has a probability outside 0 to 1. {advice}"] = (values.min(-1) < 0) | (
                values.max(-1) > 1 + 1e-6
            )
            distance = np.abs(values.sum(-1, dtype=np.float64) - 1)
            faults[f"does not sum to 1 (within {SUM_TOLERANCE}). {advice}"] = (
                distance > SUM_TOLERANCE + 1e-6
            )
        for fault, found in faults.items():
            if found.any():
                raise InputError(f"{where(start + int(found.any(0).argmax()))} {fault}.")
    return scores
