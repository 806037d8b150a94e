"""How much of a network can be renewed before it takes a set's only class for a corruption."""

from typing import Any, NamedTuple

import numpy as np

from camix.data.images import Framing
from camix.data.source import Split
from camix.evaluation.norms import Norms
from camix.metrics import Predictions
from camix.posthoc import Temperature
from camix.posthoc.shares import SMALLEST_SHARE, imbalance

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
