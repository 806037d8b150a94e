"""Chooses what to do about new inputs, without their labels."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special

from camix.metrics import Predictions
from camix.posthoc.reference import Reference, Shift
from camix.posthoc.shares import Correction, estimate_shares

# These three were chosen on CIFAR-10 images that no run trained on, nor is tested on.
_LEAST_IMBALANCE = 0.04
_LEFT_BY_INPUTS = 0.25  # The share of a corruption's bias that outlasts the first layers' renewal.
_DISTRUST = 0.2  # When the inputs have changed too, so much of the old shares is kept.

# From the classes' shares [K], and whether only the first half of the layers is to be renewed:
# the inputs' calibrated predictions under the new statistics, and those statistics.
Renew = Callable[[np.ndarray, bool], tuple[Predictions, np.ndarray]]


class Step(NamedTuple):
    """What is done to a model, and the new inputs' predictions before the `correction`."""

    predictions: Predictions
    statistics: np.ndarray | None = None
    correction: Correction | None = None
    shares: np.ndarray | None = None  # [K], which the correction is for.

    @property
    def corrected(self) -> Predictions:
        """The predictions after all of it."""
        return self.correction.apply(self.predictions) if self.correction else self.predictions


@dataclasses.dataclass(frozen=True)
class NewInputs:
    """Some inputs' calibrated `predictions`, beside the `reference` of validation's.

    A run adds their `looks [n, D]`, and if it has BatchNorm a way to `renew` its statistics.
    """

    predictions: Predictions
    reference: Reference
    looks: np.ndarray | None = None
    renew: Renew | None = None

    def choose(self, shift: Shift, shares: np.ndarray | None = None) -> Step:
        """The step that the inputs support. Their classes' `shares [K]` may be known."""
        old, renew = self.reference.shares, self.renew if shift.in_inputs else None
        if shares is not None:
            step = Step(*renew(shares, False)) if renew else Step(self.predictions)
            return step._replace(correction=Correction.between(old, shares), shares=shares)
        if renew:
            found = self.uneven_shares(renew)
            return self.renewed(renew, found) if found is not None else Step(*renew(old, False))
        # EM would take a corruption's bias towards some class for that class's share.
        is_in_shares = shift.shifted and not shift.in_inputs and self.predictions.scores is not None
        return self.reweighted() if is_in_shares else Step(self.predictions)

    def reweighted(self) -> Step:
        """Corrects the shares alone, by as much of their change as is not chance."""
        probs, old = self.predictions.probs, self.reference.shares
        shares, gain, by_chance = self._estimate(probs)
        trust = max(1 - by_chance / max(gain, 1e-12), 0)
        correction = Correction(trust * Correction.between(old, shares).offsets)
        return Step(self.predictions, None, correction, shares)

    def uneven_shares(self, renew: Renew, insists: bool = False) -> np.ndarray | None:
        """The shares `[K]` of inputs that look different; None if they may be validation's.

        A corruption is mostly undone in the first layers, and the classes show mostly in the last.
        So only the first are renewed, and the imbalance that remains is put down to the classes.
        """
        old = self.reference.shares
        probs = renew(old, True)[0].probs
        remains = self._imbalance(probs) - _LEFT_BY_INPUTS * self._imbalance(self.predictions.probs)
        if remains < _LEAST_IMBALANCE and not insists:
            return None
        return estimate_shares(renew(estimate_shares(probs, old), True)[0].probs, old)

    def renewed(self, renew: Renew, shares: np.ndarray) -> Step:
        """Renews every layer for inputs of these estimated `shares [K]`, and corrects them."""
        old = self.reference.shares
        correction = Correction.between(old, shares + _DISTRUST * (old - shares))
        return Step(*renew(shares, False), correction, shares)

    def _estimate(self, probs: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The shares; the log-likelihood that they gain an input; and what chance would gain."""
        old, sizes = self.reference.shares, np.array([len(probs), self.reference.predicted.sum()])
        shares = estimate_shares(probs, old)
        return shares, np.log(probs @ (shares / old)).mean(), (len(old) - 1) / 2 * sum(1 / sizes)

    def _imbalance(self, probs: np.ndarray) -> float:
        """The part of the information in `probs [N, K]` that other shares would explain.

        It is near 0 for validation's shares, and near 1 for a single class.
        """
        _, gain, by_chance = self._estimate(probs)
        information = scipy.special.rel_entr(probs, self.reference.shares).sum(1).mean()
        return float((gain - by_chance) / max(information, 1e-12))
