"""Chooses how to adapt to new inputs: re-estimating BatchNorm, correcting the priors, or both.

The two interfere. Re-estimating the statistics undoes a corruption, but also removes what a common
class adds to them. Correcting for label shift takes a corruption's bias for a change in the priors.
A corruption is mostly undone in the first layers, and classes show mostly in the last. So a
*shallow* re-estimation, of the first layers only, separates the two.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.metrics import Predictions
from camix.posthoc import Temperature
from camix.posthoc.calibrator import quietly
from camix.tools.calibration import fitting
from camix.tools.calibration.label_shift import Correction, imbalance, likelihood_gain
from camix.tools.calibration.shift_test import Reference, Shift

ESTIMATE = "estimate"  # In place of known priors: those that EM finds.

# These were chosen on training images of CIFAR-10 and Fashion-MNIST that no run trained on.
_LEAST_IMBALANCE = 0.05
_LEFT_BY_CORRUPTION = 0.2  # The fraction of a corruption's imbalance that may outlast the shallow.
_ROUNDS = 3
_DISTRUST = 3  # How fast the estimated priors lose their weight as re-estimation's effect grows.


class Adjustment(NamedTuple):
    """What is done to a model, and the new inputs' predictions before the `correction`."""

    predictions: Predictions
    renewal: np.ndarray | None = None  # Of BatchNorm's statistics, as `Calibration` has it.
    correction: Correction | None = None
    priors: np.ndarray | None = None  # [K], which the correction is for.

    @property
    def corrected(self) -> Predictions:
        """The predictions after all of it."""
        return self.correction.apply(self.predictions) if self.correction else self.predictions


@dataclasses.dataclass(frozen=True)
class NewInputs:
    """Some inputs' calibrated `predictions`, beside the `reference` of validation's.

    Attributes:
        distinct: the indices of one of each set of copies. Copies count towards the priors and
            BatchNorm's statistics, but are no further evidence of a shift.
        statistics: for a run, the image statistics `[n, D]` of the first distinct inputs.
        reestimate: for a run with BatchNorm, gives its `Adjustment` for inputs with some class
            priors `[K]`, and whether it is to be shallow.
    """

    predictions: Predictions
    reference: Reference
    distinct: np.ndarray
    statistics: np.ndarray | None = None
    reestimate: Callable[[np.ndarray, bool], Adjustment] | None = None

    def test(self, class_names: Sequence[str]) -> Shift:
        """Whether they differ from validation's, whose classes have these names."""
        distinct = self.predictions.take(self.distinct)
        return self.reference.compare(distinct, class_names, self.statistics)

    def choose(self, shift: Shift, priors: Any = None) -> Adjustment:
        """What the inputs support without labels. The `priors [K]` may be known, or `ESTIMATE`.

        Predictions alone support nothing. A corruption that favours some class looks just like a
        rise in that class's prior, and correcting for the rise would add to the harm.
        """
        found, can_reestimate = Adjustment(self.predictions), shift.in_inputs and self.reestimate
        if priors is ESTIMATE:
            found = self._alternated() if can_reestimate else found
            priors = self.reference.priors_of(found.predictions)
        elif can_reestimate:
            found = self._disentangled() if priors is None else can_reestimate(priors, False)
        if priors is not None:
            return found._replace(correction=self.reference.correction_to(priors), priors=priors)
        is_label_shift = shift.shifted and not shift.in_inputs and self.statistics is not None
        return self._reweighted(found) if is_label_shift else found

    def choose_by_labels(self, shift: Shift, priors: Any, labels: np.ndarray) -> Adjustment:
        """The adjustment with the least cross-validated NLL, and then a temperature of its own.

        `labels [N]` is −1 where it is not known. What `choose` gives stays, unless another beats it
        by a standard error.
        """
        unchanged, rows = Adjustment(self.predictions), np.flatnonzero(labels >= 0)
        options = [self.choose(shift, priors), unchanged, self._reweighted(unchanged)]
        if shift.in_inputs and self.reestimate:
            options += [self.reestimate(self.reference.shares, x) for x in (True, False)]
            options.append(self._reweighted(self._alternated()))
        samples = [
            dataclasses.replace(option.corrected.take(rows), labels=labels[rows])
            for option in options
        ]
        held_out = [fitting.cross_validate(sample, [_cautious_temperature]) for sample in samples]
        examples, losses = held_out[0][0], np.concatenate([losses for _, losses in held_out])
        best = losses.mean(1).argmin()
        best = best if fitting.beats(examples, losses[best], losses[0]) else 0
        temperature = _cautious_temperature(samples[best]).temperature
        scaling = Correction(0 * self.reference.shares, temperature)
        return options[best]._replace(correction=scaling.after(options[best].correction))

    def _disentangled(self) -> Adjustment:
        """The imbalance that outlasts a shallow re-estimation is taken for label shift.

        With next to none, every layer is re-estimated. With much, the priors are corrected too.
        """
        assert self.reestimate
        reference, old = self.reference, self.reference.shares
        shallow = self.reestimate(old, True)
        before, after = (
            imbalance(reference.unbiased(x), old, reference.size)
            for x in (self.predictions, shallow.predictions)
        )
        if after < _LEAST_IMBALANCE:
            return self.reestimate(old, False)
        if after < _LEAST_IMBALANCE + _LEFT_BY_CORRUPTION * before:  # It could be either.
            return shallow
        found = self._alternated()
        return self._reweighted(found, self._trust(found))

    def _alternated(self) -> Adjustment:
        """Alternates a shallow re-estimation for the priors so far with EM on its predictions."""
        assert self.reestimate
        found = self.reestimate(self.reference.shares, True)
        for _ in range(_ROUNDS - 1):
            found = self.reestimate(self.reference.priors_of(found.predictions), True)
        return found

    def _reweighted(self, found: Adjustment, trust: float = 1) -> Adjustment:
        """Adds a correction for EM's priors, shrunk by their sampling noise and by the `trust`."""
        reference, old = self.reference, self.reference.shares
        probs = reference.unbiased(found.predictions)
        priors, gain, debiased = likelihood_gain(probs, old, reference.size)
        if min(trust, debiased) <= 0:
            return found
        shrunk = old * (priors / old) ** (trust * debiased / gain)
        return found._replace(correction=reference.correction_to(shrunk), priors=priors)

    def _trust(self, found: Adjustment) -> float:
        """What re-estimation leaves of a corruption biases EM, so its priors are trusted less.

        The bias grows with how far the predictions have moved, in total variation. EM magnifies it
        by the ratio of the labels' variance that the model leaves to that which it explains.
        """
        moved = np.abs(found.predictions.probs - self.predictions.probs).sum(1).mean() / 2
        mean, square = self.reference.moments
        noise = (mean - square).sum() / max((square - mean**2).sum(), 1e-12)
        return float(1 - _DISTRUST * (moved * noise) ** 2)


def _cautious_temperature(labelled: Predictions) -> Temperature:
    """Few mistakes say too little to make a model more confident."""
    with quietly():
        found = Temperature().fit(labelled)
    has_many = np.count_nonzero(~labelled.right) >= fitting.FEWEST_MISTAKES
    return found if has_many or found.temperature > 1 else Temperature()
