"""How much of a network can be renewed before it takes a set's only class for a corruption."""

from typing import NamedTuple

import numpy as np

from camix.data.images import Framing
from camix.data.source import Split
from camix.evaluation.norms import Norms
from camix.metrics import Predictions
from camix.posthoc import Temperature
from camix.posthoc.shares import SMALLEST_SHARE, imbalance

# From the most to the least: the share of the layers that is renewed, and how strongly.
_PROBES = [(2 / 3, 1.0), (1 / 2, 1.0), (1 / 2, 0.7), (1 / 2, 0.5), (1 / 2, 0.35), (1 / 2, 0.2)]
_MUST_REMAIN = 0.4  # Of a single class's imbalance.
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

        def mean_imbalance(strength: np.ndarray) -> float:
            found = []
            for own in sets:
                logits, _ = norms.renewed(
                    own.inputs, framing, np.tensordot(old, moments, 1), strength
                )
                scaled = Temperature(temperature).apply(Predictions.from_logits(logits, own.labels))
                found.append(imbalance(scaled.probs, old, len(split)))
            return float(np.mean(found))

        enough = _MUST_REMAIN * mean_imbalance(0 * norms.depths)
        for reach, strength in _PROBES:
            if mean_imbalance(probe := strength * (norms.depths < reach)) >= enough:
                break
        return cls(moments, probe)
