"""Keeps a calibrator away from the classes that have too few examples to calibrate."""

import dataclasses
from typing import Any, Self

import numpy as np

from camix.metrics.predictions import Predictions
from camix.metrics.scores import finite_logs, log_softmax
from camix.posthoc.calibrator import Calibrator, Scaling, Temperature, Unchanged

FEWEST_OF_A_CLASS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class SkipRareClasses(Scaling):
    """The `skipped` classes keep their probabilities. `inner` divides the rest among the others.

    Fitted to all classes, a calibrator would learn that one with no examples never occurs.
    """

    inner: Scaling
    skipped: tuple[int, ...]

    def fit(self, predictions: Predictions) -> Self:
        """Fits `inner` to the other classes' examples and columns."""
        others = np.setdiff1d(np.arange(len(predictions.class_names)), self.skipped)
        own = predictions.take(np.flatnonzero(np.isin(predictions.labels, others)))
        if isinstance(self.inner, Unchanged) or not len(own):
            return self
        logits = finite_logs(own.log_probs[:, others])
        among = Predictions.from_logits(logits, np.searchsorted(others, own.labels))
        return dataclasses.replace(self, inner=self.inner.fit(among.sampled_as(own)))

    def scale(self, log_probs: Any) -> Any:
        """The calibrated log-probabilities `[N, K]` for an ensemble's `log_probs [N, K]`."""
        xp, logs = log_probs.__array_namespace__(), finite_logs(log_probs)
        # Columns are selected by a matrix product, which every ONNX runtime has.
        select = np.delete(np.eye(log_probs.shape[-1], dtype=np.float32), self.skipped, axis=1)
        among = log_softmax(logs @ select)
        their_total = (logs @ select - among)[:, :1]
        with np.errstate(divide="ignore"):
            scaled = their_total + finite_logs(log_softmax(self.inner.scale(among)))
        return xp.where(select.any(1), scaled @ select.T, log_probs)


def skipping_rare_classes(calibrator: Calibrator, predictions: Predictions) -> Calibrator:
    """A built-in `calibrator`, wrapped to skip the classes with few examples among `predictions`.

    Few is under ten, and under a quarter of the mean. Where all classes are that small, a
    temperature skips none, since it is one number for all of them.
    """
    counts = np.bincount(predictions.labels, minlength=len(predictions.class_names))
    rare = np.flatnonzero(counts < min(FEWEST_OF_A_CLASS, counts.mean() / 4))
    is_sparse = isinstance(calibrator, Temperature) and counts.mean() < FEWEST_OF_A_CLASS
    if not (len(rare) and isinstance(calibrator, Scaling)) or is_sparse:
        return calibrator
    if len(counts) - len(rare) < 2:
        calibrator = Unchanged()
    return SkipRareClasses(calibrator, tuple(rare.tolist()))


def unwrapped(calibrator: Calibrator) -> tuple[Calibrator, tuple[int, ...]]:
    """The calibrator inside any `SkipRareClasses`, and the indices of the classes that it skips."""
    if isinstance(calibrator, SkipRareClasses):
        return calibrator.inner, calibrator.skipped
    return calibrator, ()
