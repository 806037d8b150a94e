"""From new inputs to the calibration that suits them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from camix.adaptation import labelled
from camix.adaptation.given import Known, places_of, shares_of
from camix.adaptation.steps import NewInputs, Step
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.arrays import check_lengths, checked_weights
from camix.posthoc.calibration import Calibration
from camix.posthoc.fitting import digest_of
from camix.posthoc.reference import FEWEST_INPUTS, MOST_INPUTS, Reference, one_of_each, some_rows
from camix.posthoc.signs import Signs


class Adaptation(NamedTuple):
    """What `camix.adapt` found, and what it did.

    Attributes:
        calibration: to use on inputs like these. If nothing was done, it is the one that was given.
        shifted: whether the inputs differ from validation's.
        in_inputs: whether they differ in more than their classes' shares, as pictures may.
        shares: each class's share, if the predictions are corrected for new ones; else None.
        examples: how many inputs it was given.
        labelled: how many of their labels it used.
        tested: whether there were enough to test. With known shares, fewer will do.
    """

    calibration: Calibration
    shifted: bool
    in_inputs: bool
    shares: dict[str, float] | None
    examples: int
    labelled: int
    tested: bool

    def fitted_to(self, data: str) -> "Adaptation":
        """With the digest of its labelled `data`, which would flatter it if they were scored."""
        if not self.calibration.is_adapted:
            return self
        return self._replace(calibration=dataclasses.replace(self.calibration, data=data))


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Adapts a `calibration` to any model's new predictions. `RunAdapter` takes a run's inputs."""

    calibration: Calibration
    reference: Reference

    def distinct(self, examples: Any, rows: np.ndarray) -> np.ndarray:
        """The places among `rows [n]` that are no copies. Equal predictions need not be."""
        return np.arange(len(rows))

    def new_inputs(self, examples: Any, rows: np.ndarray, distinct: np.ndarray) -> NewInputs:
        """What the steps need of the `examples` at `rows [n]`."""
        return NewInputs(self.predict(examples, rows, self.calibration), self.reference, distinct)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """The predictions of any `calibration` for the `examples` at `rows [n]`."""
        return calibration.calibrated(examples.take(rows))

    def adapt(
        self,
        examples: Any,
        labels: np.ndarray | None = None,
        shares: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Adaptation:
        """`labels [N]` is −1 where it is not known. Of each of the `groups [N]` it takes one input.

        Labels and `shares [K]` go by the calibration's order of classes. With `weights [N]`, each
        input is used with a chance in proportion to its own.
        """
        given = self.calibration
        labels = np.full(len(examples), -1) if labels is None else labels
        drawn = _drawn(labels, groups, weights)
        firsts = drawn[self.distinct(examples, drawn)]
        labels = np.where(np.isin(np.arange(len(labels)), firsts), labels, -1)
        self._check_sizes(labels[firsts], shares is not None, _units(groups, weights))
        kept = firsts[: self._kept_for_guarantees(labels[firsts])]
        rows = drawn[~np.isin(drawn, kept)]
        rows = rows[some_rows(min(len(rows), MOST_INPUTS))]

        new = self.new_inputs(examples, rows, np.flatnonzero(np.isin(rows, firsts)))
        shift = new.test(given.class_names)
        if used := np.count_nonzero(labels[rows] >= 0):
            step = labelled.choose(new, shift, shares, labels[rows])
        else:
            step = new.choose(shift, shares)
        calibration = self._calibration(new, step) if shift.shifted or step.correction else given
        if calibration.is_adapted and len(kept):
            guide, fresh = (
                dataclasses.replace(self.predict(examples, own, calibration), labels=labels[own])
                for own in (rows[labels[rows] >= 0], kept)
            )
            calibration = labelled.with_guarantees(calibration, given, guide, fresh)
        named = None
        if step.shares is not None:
            named = dict(zip(given.class_names, step.shares.tolist(), strict=True))
        tested = self.reference.can_test(len(new.distinct))
        return Adaptation(calibration, *shift, named, len(examples), int(used) + len(kept), tested)

    def _kept_for_guarantees(self, labels: np.ndarray) -> int:
        """How many of the known `labels [n]` take no part in adapting."""
        count = int(np.count_nonzero(labels >= 0))
        needed = labelled.fewest_for_guarantee(self.calibration)
        half = min(count // 2, count - labelled.FEWEST_LABELS, len(labels) - FEWEST_INPUTS)
        return min(half, MOST_INPUTS) if needed and half >= needed else 0

    def _check_sizes(self, own: np.ndarray, knows_shares: bool, units: str) -> None:
        """`own [n]` has the label, or −1, of each independent input."""
        inputs, labels = len(own), np.count_nonzero(own >= 0)
        if inputs < FEWEST_INPUTS and not knows_shares:
            raise InputError(
                f"Adapting needs {FEWEST_INPUTS} {units} or more, and a few hundred to do well; "
                f"there are {inputs}."
            )
        if (size := self.reference.predicted.sum()) < FEWEST_INPUTS and not knows_shares:
            raise InputError(
                f"New inputs are compared with validation, which has only {size} independent "
                f"examples. It needs {FEWEST_INPUTS} or more."
            )
        if 0 < labels < labelled.FEWEST_LABELS:
            raise InputError(
                f"Labels help from {labelled.FEWEST_LABELS} {units} on, and there are {labels}. "
                "Label more, or leave them out."
            )
        if self.calibration.is_top_label and (labels or knows_shares):
            raise InputError(
                "This calibration is for top labels, which can only be tested. With new labels, "
                "run `camix calibrate` again."
            )

    def _calibration(self, new: NewInputs, step: Step) -> Calibration:
        """It has no guarantee, and later inputs are compared with these."""
        after = step.corrected.take(new.distinct)
        reference = Reference.of(after, has_labels=False)
        if new.looks is not None:
            looks = Signs.of(new.looks, after.probs[: len(new.looks)])
            reference = dataclasses.replace(reference, looks=looks)
        if self.calibration.is_top_label:  # Its file may name other classes.
            reference = self.reference
        return dataclasses.replace(
            self.calibration,
            sets=None,
            abstention=None,
            reference=reference,
            is_adapted=True,
            renewal=step.renewal,
            correction=step.correction,
        )


def _drawn(labels: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None) -> np.ndarray:
    """The rows to use, in random order: the labelled ones, and then up to `MOST_INPUTS` others."""
    rows = some_rows(len(labels), len(labels))
    if weights is not None:
        rows = rows[np.random.RandomState(1).uniform(0, weights.max(), len(rows)) < weights[rows]]
    rows = one_of_each(rows[np.argsort(labels[rows] < 0, kind="stable")], groups)
    return rows[: np.count_nonzero(labels[rows] >= 0) + MOST_INPUTS]


def _units(groups: np.ndarray | None, weights: np.ndarray | None) -> str:
    units = "different inputs" if groups is None else "groups"
    return units if weights is None else f"{units} (once drawn by their weights)"


def adapt_with(adapter: Adapter, examples: Any, known: Known) -> Adaptation:
    """`adapter.adapt`, for what is `known` in the forms that `camix.adapt` takes."""
    names, count = adapter.calibration.class_names, len(examples)
    labels, shares, groups, weights = known
    check_lengths(count, groups=groups, weights=weights)
    return adapter.adapt(
        examples,
        None if labels is None else places_of(labels, count, names),
        None if shares is None else shares_of(shares, names, adapter.reference.shares),
        None if groups is None else np.asarray(groups).astype(str),
        None if weights is None else checked_weights(weights),
    )


def adapt_predictions(calibration: Calibration, new: Predictions, known: Known) -> Adaptation:
    """For any model's `new` predictions."""
    found = adapt_with(adapter_of(calibration), new, known)
    if not found.labelled:
        return found
    places = places_of(known.labels, len(new), calibration.class_names)
    return found.fitted_to(digest_of(new.take(np.flatnonzero(places >= 0))))


def adapter_of(calibration: Calibration) -> Adapter:
    """For the predictions of the model that `calibration` was fitted to."""
    check_is_original(calibration)
    if not calibration.reference:
        raise InputError(
            "This calibration is from an earlier camix, which kept nothing to compare new "
            "predictions with. Run `camix calibrate` again."
        )
    return Adapter(calibration, calibration.reference)


def check_is_original(calibration: Calibration) -> None:
    """Refuses to adapt twice, since the errors of one estimate would pass into the next."""
    if calibration.is_adapted:
        raise InputError(
            "This calibration is adapted already. Give the run, or the one from `camix calibrate`."
        )
