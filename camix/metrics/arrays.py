"""`Predictions` from a caller's arrays, which are checked as a file's rows are."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from camix.errors import InputError
from camix.metrics.evaluator import SUM_TOLERANCE
from camix.metrics.predictions import Predictions


def checked_predictions(
    scores: ArrayLike, labels: ArrayLike, are_logits: bool, class_names: Sequence[str]
) -> Predictions:
    """From `scores [N, K]` or `[M, N, K]`, and `labels [N]` as numbers or among `class_names`."""
    names, labels = [*map(str, class_names)], np.asarray(labels)
    are_values = len(names) and np.asarray(class_names).dtype.kind in "iub"  # As `classes_` may be.
    if are_values and labels.dtype.kind in "iufb" and not (labels % 1).any():
        labels = labels.astype(np.asarray(class_names).dtype).astype(str)
    if labels.dtype.kind in "OU":
        if strays := set(labels.astype(str).flat) - set(names):
            raise InputError(
                f"The label {min(strays)!r} is not in class_names, which names columns."
            )
        order = np.argsort(names)
        labels = order[np.searchsorted(names, labels.astype(str), sorter=order)]
    if np.asarray(scores).dtype.kind not in "fiu" or np.shape(scores)[-1:] < (2,):
        raise InputError(
            "The scores must be numbers, with a column for each of two or more classes."
        )
    make = Predictions.from_logits if are_logits else Predictions.from_probs
    predictions = make(scores, labels, names)
    values = np.asarray(predictions.scores)
    sound = np.isfinite(values.max(-1))
    if not are_logits:
        sound &= (values.min(-1) >= 0) & (np.abs(values.sum(-1) - 1) <= SUM_TOLERANCE + 1e-6)
    if not sound.all():
        wanted = (
            "finite logits" if are_logits else "probabilities that sum to 1, or pass logits=True"
        )
        raise InputError(f"Row {sound.all(0).argmin()} of the scores must hold {wanted}.")
    return predictions
