"""Knows a calibration's own examples again, by 64-bit marks of their predictions."""

import base64
import hashlib

import numpy as np

from camix.metrics.predictions import Predictions
from camix.metrics.sampling import in_context, scrambled

_VALUES_PER_CHUNK = 2**20


def marks_of(predictions: Predictions) -> np.ndarray:
    """The marks by which these examples can be told from others with the same model's scores.

    A row's probabilities serve where they are its own. Where chance repeats them, as it does when
    they are rounded, only a long run of equal rows shows the same examples.
    """
    contents, *contexts = _marks(predictions).T
    _, _, codes, counts = np.unique_all(contents)
    are_telling = 2 * np.sum(counts == 2) <= np.sum(counts == 1) / 100  # Good and Turing's rule.
    is_own = are_telling & (counts[codes] == 1)
    return np.concatenate([contents[is_own], *(x[~is_own] for x in contexts)])


def are_among(predictions: Predictions, known: np.ndarray) -> np.ndarray:
    """Whether each example `[N]` has a mark in `known`. A few matches by chance count for none."""
    marks = _marks(predictions)
    found = np.isin(marks, known).any(1)
    repeats = np.sum(np.unique_counts(marks[:, 0])[1] == 2)
    by_chance = 2 * (repeats + 1) * len(known) / len(marks)
    return found & (found.sum() >= min(3 + 3 * by_chance, len(marks) / 20))


def packed(*marks: np.ndarray) -> str:
    """The different marks among arrays of any shape, as text. A mark of 0 is none."""
    found = np.unique(np.concatenate([each.ravel() for each in marks]))
    return base64.b64encode(found[found > 0].astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    """The marks that were `packed`."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8")


def digest_of(predictions: Predictions) -> str:
    """All that a calibration of format 2 kept of its examples."""
    confidence = np.sort(predictions.confidence.astype(np.float32))
    return hashlib.sha256(confidence.tobytes()).hexdigest()[:12]


def _marks(predictions: Predictions) -> np.ndarray:
    """`[N, 3]`: of each row's probabilities, in any order of classes; and `in_context`."""
    probs = predictions.confidence[:, None] if predictions.scores is None else predictions.probs
    chunks = np.array_split(probs, -(-probs.size // _VALUES_PER_CHUNK))
    own = np.concatenate([scrambled(x.astype(np.float32).view(np.uint32)).sum(1) for x in chunks])
    return np.column_stack([own, in_context(own + predictions.right)])
