"""Chooses what to do about new inputs, without their labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.metrics import Predictions
from camix.tools.adaptation.given import ESTIMATE
from camix.tools.calibration.label_shift import (
    Correction,
    estimate_shares,
    gain_beyond_chance,
    imbalance,
)
from camix.tools.calibration.shift_test import Reference, Shift

# These were chosen on training images of CIFAR-10 and Fashion-MNIST that no run trained on.
_LEAST_IMBALANCE = 0.05
_LEFT_BY_INPUTS = 0.2  # The share of a corruption's own imbalance that may outlast the probe.
_TURNS = 3
_DISTRUST = 3  # How fast the shares lose their weight as the renewal's effect grows.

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

    def choose(self, shift: Shift, shares: Any = None) -> Step:
        """The step that the inputs support. The `shares [K]` may be known, or `ESTIMATE`.

        Predictions alone support none. A corruption that favours some class looks just like a rise
        in that class's share, and correcting for the rise would add to the harm.
        """
        renew = self.renew if shift.in_inputs else None
        if shares is not None:
            step = Step(self.predictions)
            if renew and shares is ESTIMATE:
                step = self.renewed_by_turns(renew)
            elif renew:
                step = Step(*renew(shares, False))
            shares = self._estimate(step) if shares is ESTIMATE else shares
            return step._replace(correction=self.reference.correction_to(shares), shares=shares)
        if renew:
            return self._probed(renew)
        is_in_shares = shift.shifted and not shift.in_inputs and self.looks is not None
        return self.reweighted() if is_in_shares else Step(self.predictions)

    def reweighted(self, step: Step | None = None, trust: float = 1) -> Step:
        """Corrects the shares, after any `step`, by the `trust` in what is not chance of them."""
        reference, old, step = self.reference, self.reference.shares, step or Step(self.predictions)
        probs = reference.unbiased(step.predictions)
        shares, gain, beyond = gain_beyond_chance(probs, old, reference.size)
        if min(trust, beyond) <= 0:
            return step
        trusted = old * (shares / old) ** (trust * beyond / gain)
        return step._replace(correction=reference.correction_to(trusted), shares=shares)

    def renewed_by_turns(self, renew: Renew) -> Step:
        """Estimates the shares under the probe, and renews its layers for them, by turns."""
        step = Step(*renew(self.reference.shares, True))
        for _ in range(_TURNS - 1):
            step = Step(*renew(self._estimate(step), True))
        return step

    def _estimate(self, step: Step) -> np.ndarray:
        return estimate_shares(self.reference.unbiased(step.predictions), self.reference.shares)

    def _trust(self, step: Step) -> float:
        """What a renewal leaves of a corruption biases the shares, and so they are trusted less.

        The bias grows with how far the renewal has moved the predictions, and EM magnifies it by
        the ratio of the labels' variance that the model leaves to that which it explains.
        """
        moved = np.abs(step.predictions.probs - self.predictions.probs).sum(1).mean() / 2
        mean, square = self.reference.moments
        noise = (mean - square).sum() / max((square - mean**2).sum(), 1e-12)
        return float(1 - _DISTRUST * (moved * noise) ** 2)

    def _probed(self, renew: Renew) -> Step:
        """A corruption is mostly undone in the first layers, and classes show mostly in the last.

        So the probe renews only the first, and the imbalance that remains is the classes'. With
        next to none, every layer is renewed; with much, the shares are corrected too.
        """
        reference, old = self.reference, self.reference.shares
        probe = Step(*renew(old, True))
        before, after = (
            imbalance(reference.unbiased(x), old, reference.size)
            for x in (self.predictions, probe.predictions)
        )
        if after < _LEAST_IMBALANCE:
            return Step(*renew(old, False))
        if after < _LEAST_IMBALANCE + _LEFT_BY_INPUTS * before:  # It could be either.
            return probe
        step = self.renewed_by_turns(renew)
        return self.reweighted(step, self._trust(step))
