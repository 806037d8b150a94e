"""Adapts a run's classifier, whose inputs can be looked at and whose BatchNorm can be renewed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from camix.adaptation.adapter import Adapter
from camix.adaptation.probe import Baseline
from camix.adaptation.steps import NewInputs
from camix.data.source import take
from camix.evaluation.classifier import Classifier
from camix.evaluation.norms import Norms
from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration
from camix.posthoc.reference import MOST_INPUTS

MOST_LOOKS = 500
_WEIGHT_OF_OLD = 16  # The stored statistics count as so many inputs (Schneider et al., 2020).


@dataclasses.dataclass(frozen=True, eq=False)
class RunAdapter(Adapter):
    """`find_baseline` is called only if the statistics are to be renewed.

    `scaled` is as for `Classifier.decide`.
    """

    classifier: Classifier
    find_baseline: Callable[[Norms], Baseline]
    scaled: bool | None

    def places(self) -> np.ndarray:
        """That order is the run's."""
        return self.classifier.class_order(self.calibration).argsort()

    def most_inputs(self, examples: Any) -> int:
        """Rows of features cost little, so all are read."""
        return MOST_INPUTS if len(self.classifier.model.framing.shape) == 3 else len(examples)

    def new_inputs(self, examples: Any, rows: np.ndarray, distinct: np.ndarray) -> NewInputs:
        """`examples` are as `Model.read` gives them."""
        model, calibration = self.classifier.model, self.calibration
        inputs = model.encoded(take(examples, rows))

        def calibrated(logits: np.ndarray) -> Predictions:
            return self.classifier.calibrated(logits, calibration, self.scaled)

        @functools.cache
        def renewed(shares: tuple[float, ...], probes: bool) -> tuple[Predictions, np.ndarray]:
            moments, probe = self._baseline
            norms, order = self.classifier.norms, self.classifier.class_order(calibration)
            weight = len(rows) / (len(rows) + _WEIGHT_OF_OLD)
            target = norms.target(moments[order], np.array(shares), probe if probes else 1, weight)
            logits, renewal = norms.renewed(inputs, model.trained.predictor.framing, target)
            return calibrated(logits), renewal

        def renew(shares: np.ndarray, probes: bool) -> tuple[Predictions, np.ndarray]:
            return renewed(tuple(shares), probes)

        looks = model.looks(take(inputs, distinct[:MOST_LOOKS]))
        predictions = calibrated(model.network_logits(inputs))
        has_norms = len(self.classifier.norms.depths) > 0
        return NewInputs(predictions, self.reference, distinct, looks, renew if has_norms else None)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """With any renewal that `calibration` has."""
        logits = self.classifier.model_for(calibration).logits(take(examples, rows))
        return self.classifier.calibrated(logits, calibration, self.scaled)

    @functools.cached_property
    def _baseline(self) -> Baseline:
        return self.find_baseline(self.classifier.norms)
