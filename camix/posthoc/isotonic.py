"""Isotonic regression (Zadrozny and Elkan, 2002)."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy

from camix.metrics.predictions import Predictions
from camix.posthoc.calibrator import Scaling


@dataclasses.dataclass(frozen=True, eq=False)
class Isotonic(Scaling):
    """For each class, the rising function of its probability that best predicts the label.

    Class k's function f minimises Σ (f(pₖ) − yₖ)² over the examples, where y is the one-hot label
    (Zadrozny and Elkan, 2002, https://doi.org/10.1145/775047.775151). Each row is then divided by
    its sum; with two classes there is one function. It needs thousands of examples, and gives ties
    and exact zeros.

    Attributes:
        corners: how many corners each function has.
        inputs: the probabilities at the corners, one function after another.
        outputs: the values there. Between corners a function is a line, and beyond them level.
    """

    corners: Any = ()
    inputs: Any = ()
    outputs: Any = ()

    def fit(self, predictions: Predictions) -> Self:
        """The least-squares functions, by pooling adjacent violators."""
        classes = len(predictions.class_names)
        curves = [
            _fit_curve(
                predictions.probs[:, label], predictions.labels == label, predictions.weights
            )
            for label in range(classes == 2, classes)
        ]
        inputs, outputs = map(np.concatenate, zip(*curves, strict=True))
        return type(self)(np.array([len(x) for x, _ in curves]), inputs, outputs)

    def apply(self, predictions: Predictions) -> Predictions:
        """The calibrated probabilities `[1, N, K]`."""
        probs = predictions.probs
        values = np.empty((len(self.corners), len(probs)), probs.dtype)
        for index, curve in enumerate(self._curves()):
            values[index] = np.interp(probs[:, index - len(values)], *curve)
        return dataclasses.replace(predictions, scores=_rows(values.T)[None], are_logits=False)

    def scale(self, log_probs: Any) -> Any:
        """The log of `apply`'s probabilities `[N, K]`, as a sum of ramps that any runtime has."""
        xp, curves = log_probs.__array_namespace__(), self._curves()
        x, y = (
            np.array(
                [np.pad(each, (0, max(self.corners) + 1 - len(each)), "edge") for each in part],
                np.float32,
            )
            for part in zip(*curves, strict=True)
        )
        probs = xp.exp(log_probs[:, -len(curves) :, None])
        ramps = ((probs - x[:, :-1]) / np.maximum(np.diff(x), 1e-30)).clip(0, 1)
        values = y[:, 0] + (ramps * np.diff(y)).sum(-1)
        return xp.log(_rows(values.clip(0, 1)))  # The sum can round to just above 1.

    def _curves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        ends = np.cumsum(self.corners)[:-1]
        return [*zip(np.split(self.inputs, ends), np.split(self.outputs, ends), strict=True)]


def _fit_curve(
    probs: np.ndarray, is_label: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of each level stretch. Equal probabilities are pooled first."""
    levels, sizes = np.unique(probs, return_counts=True)
    # A step between two that differ only by rounding would be a cliff.
    starts = np.flatnonzero(np.diff(levels, prepend=-1) > 1e-15 * levels)
    levels, sizes = levels[starts], np.add.reduceat(sizes, starts)
    of_labels = np.searchsorted(levels, probs[is_label], "right") - 1
    hits = np.bincount(of_labels, None if weights is None else weights[is_label], len(levels))
    if weights is not None:
        sizes = np.bincount(np.searchsorted(levels, probs, "right") - 1, weights)
    fitted = scipy.optimize.isotonic_regression(hits / sizes, weights=sizes)
    ends = np.union1d(fitted.blocks[:-1], fitted.blocks[1:] - 1)
    return levels[ends].astype(np.float64), fitted.x[ends]


def _rows(values: Any) -> Any:
    """Probabilities `[N, K]` from each function's values. A row of zeros becomes uniform."""
    xp = values.__array_namespace__()
    if values.shape[1] == 1:
        return xp.concatenate([1 - values, values], axis=1)
    values = xp.where(values.sum(-1, keepdims=True) > 0, values, 1.0)
    return values / values.sum(-1, keepdims=True)
