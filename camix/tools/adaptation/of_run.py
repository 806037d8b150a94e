"""How much of a network can be renewed before it takes a set's only class for a corruption.

Adapts a run's classifier, whose inputs can be looked at and whose BatchNorm can be renewed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from camix.data.images import Framing
from camix.data.source import Split, take
from camix.data.splits import MOST_INPUTS
from camix.metrics import Predictions
from camix.posthoc import Temperature
from camix.tools.adaptation.adapter import Adapter
from camix.tools.adaptation.batch_norm import Norms
from camix.tools.adaptation.steps import NewInputs
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_shift import SMALLEST_SHARE, imbalance
from camix.tools.predict.classifier import Classifier

# From the most thorough to the least: the share of the layers that is renewed, how strongly, and
# how much of a single class's imbalance must remain. Where the first layers know the classes, a
# mistake costs more, so more must remain.
_PROBES = [
    (2 / 3, 1.0, 0.4),
    (1 / 2, 1.0, 0.4),
    (1 / 2, 0.7, 0.6),
    (1 / 2, 0.5, 0.6),
    (1 / 2, 0.35, 0.6),
    (1 / 2, 0.2, 0.6),
]
_CLASSES, _OF_A_CLASS = 10, 64


class Baseline(NamedTuple):
    """Validation's `moments [K, 2, C]` for each class, and the probe's strength `[C]`."""

    moments: np.ndarray
    probe: np.ndarray

    @classmethod
    def of(cls, norms: Norms, split: Split, framing: Framing, temperature: float) -> "Baseline":
        """Takes the most thorough probe under which sets of one class still look imbalanced.

        Where classes differ in colour or texture, the first layers already tell them apart.
        """
        moments = norms.class_moments(split, framing)
        sizes = np.bincount(split.labels, minlength=len(moments))
        old = np.maximum(sizes / len(split), SMALLEST_SHARE)
        classes = np.argsort(-sizes, kind="stable")[: min(_CLASSES, np.count_nonzero(sizes))]
        sets = [split.take(np.flatnonzero(split.labels == k)[:_OF_A_CLASS]) for k in classes]

        def mean_imbalance(strength: Any, weight: float = 1.0) -> float:
            found, target = [], norms.target(moments, old, strength, weight)
            for own in sets:
                logits, _ = norms.renewed(own.inputs, framing, target)
                scaled = Temperature(temperature).apply(Predictions.from_logits(logits, own.labels))
                found.append(imbalance(scaled.probs, old, len(split)))
            return float(np.mean(found))

        whole = mean_imbalance(0, weight=0)
        for reach, strength, needed in _PROBES:
            if mean_imbalance(probe := strength * (norms.depths < reach)) >= needed * whole:
                break
        return cls(moments, probe)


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
