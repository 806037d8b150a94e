"""Leaves a class alone when the examples say too little about it."""

import dataclasses
from typing import Any, Self

import numpy as np

from camix.metrics.predictions import Predictions
from camix.metrics.scores import finite_logs, log_softmax
from camix.posthoc.calibrator import Calibrator, Scaling, Unchanged
from camix.posthoc.temperature import Temperature

FEWEST_OF_A_CLASS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class SkipRareClasses(Scaling):
    """The classes `spared` keep their probabilities, and `inner` shares the rest among the others.

    Fitted to all classes, a calibrator would learn that one with no examples never occurs.
    """

    inner: Scaling
    spared: tuple[int, ...]

    def fit(self, predictions: Predictions) -> Self:
        """`inner`, fitted to the other classes' examples and columns."""
        others = self._others(len(predictions.class_names))
        own = predictions.take(np.flatnonzero(np.isin(predictions.labels, others)))
        if isinstance(self.inner, Unchanged) or not len(own):
            return self
        logits = finite_logs(own.log_probs[:, others])
        among = Predictions.from_logits(logits, np.searchsorted(others, own.labels))
        return dataclasses.replace(self, inner=self.inner.fit(among.sampled_as(own)))

    def scale(self, log_probs: Any) -> Any:
        """The calibrated log-probabilities `[N, K]` for an ensemble's `log_probs [N, K]`."""
        xp, classes = log_probs.__array_namespace__(), log_probs.shape[-1]
        others, logs = self._others(classes), finite_logs(log_probs)
        # Columns are chosen by products, which every runtime of an exported model has.
        choose = np.eye(classes, dtype=np.float32)[:, others]
        among = log_softmax(logs @ choose)
        their_total = (logs @ choose - among)[:, :1]
        with np.errstate(divide="ignore"):
            shared = their_total + finite_logs(log_softmax(self.inner.scale(among)))
        return xp.where(choose.any(1), shared @ choose.T, log_probs)

    def _others(self, classes: int) -> np.ndarray:
        return np.setdiff1d(np.arange(classes), self.spared)


def sparing_rare_classes(calibrator: Calibrator, predictions: Predictions) -> Calibrator:
    """A built-in `calibrator` that spares the classes with few examples among `predictions`.

    Few is under ten, and under a quarter of the mean. Where all classes are that small, a
    temperature spares none, since it is one number for all of them.
    """
    counts = np.bincount(predictions.labels, minlength=len(predictions.class_names))
    rare = np.flatnonzero(counts < min(FEWEST_OF_A_CLASS, counts.mean() / 4))
    is_sparse = isinstance(calibrator, Temperature) and counts.mean() < FEWEST_OF_A_CLASS
    if not (len(rare) and isinstance(calibrator, Scaling)) or is_sparse:
        return calibrator
    if len(counts) - len(rare) < 2:
        calibrator = Unchanged()
    return SkipRareClasses(calibrator, tuple(rare.tolist()))
