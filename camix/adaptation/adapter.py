"""From new inputs to the calibration that suits them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from camix.adaptation import labelled
from camix.adaptation.given import places_of, shares_of
from camix.adaptation.steps import NewInputs, Step
from camix.errors import InputError
from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration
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
    """

    calibration: Calibration
    shifted: bool
    in_inputs: bool
    shares: dict[str, float] | None
    examples: int
    labelled: int


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Adapts a `calibration` to any model's new predictions. `RunAdapter` takes a run's inputs."""

    calibration: Calibration
    reference: Reference

    def new_inputs(self, examples: Any, rows: np.ndarray) -> NewInputs:
        """What the steps need of the `examples` at `rows [n]`."""
        return NewInputs(self.predict(examples, rows, self.calibration), self.reference)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """The predictions of any `calibration` for the `examples` at `rows [n]`."""
        return calibration.calibrated(examples.take(rows))

    def adapt(
        self,
        examples: Any,
        labels: np.ndarray | None = None,
        shares: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Adaptation:
        """`labels [N]` is −1 where it is not known. Of each of the `groups [N]` it takes one input.

        Labels and `shares [K]` go by the calibration's order of classes.
        """
        given = self.calibration
        labels = np.full(len(examples), -1) if labels is None else labels
        rows, kept = self._rows(labels, groups, shares is not None)
        new = self.new_inputs(examples, rows)
        shift = self.reference.compare(new.predictions, given.class_names, new.looks)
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
        return Adaptation(calibration, *shift, named, len(examples), int(used) + len(kept))

    def _rows(
        self, labels: np.ndarray, groups: np.ndarray | None, knows_shares: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows to adapt to, in random order; and labelled ones that are kept for guarantees."""
        rows = some_rows(len(labels), len(labels))
        rows = rows[np.argsort(labels[rows] < 0, kind="stable")]  # The labelled come first.
        rows = one_of_each(rows, groups)
        count = int(np.count_nonzero(labels[rows] >= 0))
        self._check_sizes(len(rows), count, knows_shares, "inputs" if groups is None else "groups")
        needed = labelled.fewest_for_guarantee(self.calibration)
        half = min(count // 2, count - labelled.FEWEST_LABELS, len(rows) - FEWEST_INPUTS)
        kept, rows = np.split(rows, [min(half, MOST_INPUTS) if needed and half >= needed else 0])
        return rows[some_rows(min(len(rows), MOST_INPUTS))], kept

    def _check_sizes(self, inputs: int, labels: int, knows_shares: bool, units: str) -> None:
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
        after = step.corrected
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


def adapt_with(
    adapter: Adapter, examples: Any, labels: Any, shares: Any, groups: Any
) -> Adaptation:
    """`adapter.adapt`, for the last three in the forms that `camix.adapt` takes."""
    names, count = adapter.calibration.class_names, len(examples)
    if groups is not None and np.shape(groups) != (count,):
        raise InputError(f"groups must have one value for each of {count:,} inputs.")
    return adapter.adapt(
        examples,
        None if labels is None else places_of(labels, count, names),
        None if shares is None else shares_of(shares, names, adapter.reference.shares),
        None if groups is None else np.asarray(groups).astype(str),
    )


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
