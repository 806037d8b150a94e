"""Chooses what to do about new inputs, without their labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from camix.metrics import Predictions
from camix.posthoc.reference import Reference, Shift
from camix.posthoc.shares import Correction, estimate_shares, gain_beyond_chance, imbalance

# docs/shift.md says on which images these were chosen.
_LEAST_IMBALANCE = 0.05
_LEFT_BY_INPUTS = 0.2  # The share of a corruption's own imbalance that may outlast the probe.
_TURNS = 3
_DISTRUST = 0.2  # When the inputs have changed too, so much of the old shares is kept.

# From the classes' shares [K], and whether only the probe's layers are to be renewed: the inputs'
# calibrated predictions under the new statistics, and their renewal of BatchNorm.
Renew = Callable[[np.ndarray, bool], tuple[Predictions, np.ndarray]]


class Step(NamedTuple):
    """What is done to a model, and the new inputs' predictions before the `correction`."""

    predictions: Predictions
    renewal: np.ndarray | None = None
    correction: Correction | None = None
    shares: np.ndarray | None = None  # [K], which the correction is for.

    @property
    def corrected(self) -> Predictions:
        """The predictions after all of it."""
        return self.correction.apply(self.predictions) if self.correction else self.predictions


@dataclasses.dataclass(frozen=True)
class NewInputs:
    """Some inputs' calibrated `predictions`, beside the `reference` of validation's.

    `distinct` has the places of one of each set of copies. Copies count towards the shares and the
    statistics, but are no further evidence of a shift. A run adds the `looks [n, D]` of the first
    distinct inputs, and if it has BatchNorm a way to `renew` its statistics.
    """

    predictions: Predictions
    reference: Reference
    distinct: np.ndarray
    looks: np.ndarray | None = None
    renew: Renew | None = None

    def test(self, class_names: Sequence[str]) -> Shift:
        """Whether they differ from validation's, whose classes have these names."""
        return self.reference.compare(self.predictions.take(self.distinct), class_names, self.looks)

    def choose(self, shift: Shift, shares: np.ndarray | None = None) -> Step:
        """The step that the inputs support. Their classes' `shares [K]` may be known."""
        old, renew = self.reference.shares, self.renew if shift.in_inputs else None
        if shares is not None:
            step = Step(*renew(shares, False)) if renew else Step(self.predictions)
            return step._replace(correction=Correction.between(old, shares), shares=shares)
        if renew:
            return self._probed(renew)
        # EM would take a corruption's bias towards some class for that class's share.
        is_in_shares = shift.shifted and not shift.in_inputs and self.predictions.scores is not None
        return self.reweighted() if is_in_shares else Step(self.predictions)

    def reweighted(self) -> Step:
        """Corrects the shares alone, by as much of their change as is not chance."""
        old, size = self.reference.shares, self.reference.predicted.sum()
        shares, gain, beyond = gain_beyond_chance(self.predictions.probs, old, size)
        trust = beyond / gain if beyond > 0 else 0
        correction = Correction(trust * Correction.between(old, shares).offsets)
        return Step(self.predictions, None, correction, shares)

    def renewed_and_reweighted(self, renew: Renew) -> Step:
        """Estimates the shares under the probe, and renews its layers for them, by turns."""
        shares = old = self.reference.shares
        for _ in range(_TURNS):
            predictions, renewal = renew(shares, True)
            shares = estimate_shares(predictions.probs, old)
        correction = Correction.between(old, shares + _DISTRUST * (old - shares))
        return Step(predictions, renewal, correction, shares)

    def _probed(self, renew: Renew) -> Step:
        """A corruption is mostly undone in the first layers, and classes show mostly in the last.

        So the probe renews only the first, and the imbalance that remains is the classes'.
        """
        old, size = self.reference.shares, self.reference.predicted.sum()
        probe = Step(*renew(old, True))
        before, after = (
            imbalance(x.probs, old, size) for x in (self.predictions, probe.predictions)
        )
        if after < _LEAST_IMBALANCE:
            return Step(*renew(old, False))
        if after < _LEAST_IMBALANCE + _LEFT_BY_INPUTS * before:  # It could be either.
            return probe
        return self.renewed_and_reweighted(renew)
