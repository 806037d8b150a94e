"""Adapts a run's classifier, whose inputs can be looked at and whose BatchNorm can be renewed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from camix.adaptation.adapter import Adapter
from camix.adaptation.norm import Norms
from camix.adaptation.steps import NewInputs
from camix.data.source import take
from camix.evaluation.classifier import Classifier
from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration

MOST_LOOKS = 500
_WEIGHT_OF_OLD = 16  # The stored statistics count as so many inputs (Schneider et al., 2020).


@dataclasses.dataclass(frozen=True, eq=False)
class RunAdapter(Adapter):
    """`find_moments` gives validation's `Norms.class_moments`. It is called only when needed.

    `scaled` is as for `Classifier.decide`.
    """

    classifier: Classifier
    find_moments: Callable[[Norms], np.ndarray]
    scaled: bool | None = None

    def new_inputs(self, examples: Any, rows: np.ndarray) -> NewInputs:
        """`examples` are as `Model.read` gives them."""
        model, calibration = self.classifier.model, self.calibration
        inputs = model.encoded(take(examples, rows))

        def calibrated(logits: np.ndarray) -> Predictions:
            return self.classifier.calibrated(logits, calibration, self.scaled)

        @functools.cache
        def renewed(shares: tuple[float, ...], first_half: bool) -> tuple[Predictions, np.ndarray]:
            depths, weight = self._norms.depths, len(rows) / (len(rows) + _WEIGHT_OF_OLD)
            strength = weight * (depths < (0.5 if first_half else 1))
            wanted = np.tensordot(shares, self._moments, 1)
            logits, statistics = self._norms.renewed(inputs, wanted, strength)
            return calibrated(logits), statistics

        def renew(shares: np.ndarray, first_half: bool) -> tuple[Predictions, np.ndarray]:
            return renewed(tuple(shares), first_half)

        looks = model.looks(take(inputs, np.arange(min(len(rows), MOST_LOOKS))))
        predictions = calibrated(model.network_logits(inputs))
        has_norms = len(self._norms.depths) > 0
        return NewInputs(predictions, self.reference, looks, renew if has_norms else None)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """With any statistics that `calibration` has."""
        logits = self.classifier.model_for(calibration).logits(take(examples, rows))
        return self.classifier.calibrated(logits, calibration, self.scaled)

    @functools.cached_property
    def _norms(self) -> Norms:
        return Norms(self.classifier.trained)

    @functools.cached_property
    def _moments(self) -> np.ndarray:
        return self.find_moments(self._norms)[self.classifier.class_order(self.calibration)]
