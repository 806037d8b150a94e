"""From new inputs to the calibration that suits them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from camix.data.example_hashes import connected
from camix.data.image_statistics import FeatureSummary
from camix.data.splits import MOST_INPUTS, one_of_each, some_rows
from camix.errors import InputError
from camix.metrics import Predictions
from camix.runtime.progress import say
from camix.tools.adaptation import labelled
from camix.tools.adaptation.given import ESTIMATE, Known, check_is_random, places_of, shares_of
from camix.tools.adaptation.steps import NewInputs, Step
from camix.tools.calibration.arrays import check_lengths, checked_weights
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.file_format import marks_of
from camix.tools.calibration.label_check import check_labels, fits_better
from camix.tools.calibration.label_shift import estimate_shares, standard_errors
from camix.tools.calibration.shift_test import FEWEST_INPUTS, LEVEL, Reference, Shift, combined


class Adaptation(NamedTuple):
    """What `camix.adapt` found, and what it did.

    Attributes:
        calibration: to use on inputs like these. If nothing was done, it is the one that was given.
        shifted: whether the inputs, or their labels, differ from validation's.
        in_inputs: whether they differ in more than their classes' shares, as pictures may.
        shares: each class's share, if the predictions are corrected for new ones; else None.
        examples: how many inputs it read.
        labelled: how many of their labels it used.
        tested: whether there were enough to test. With known shares, fewer will do.
        p_value: of the test for a shift, which finds one at 0.015 or below.
        estimated_shares: each class's share by EM, whether or not it was applied.
        share_intervals: their 95% intervals, which hold if nothing but the shares has changed.
        measures: with labels, the "accuracy", and any "coverage" and "risk", of the calibration
            that was given: as it was measured or promised before, and on these labels.
    """

    calibration: Calibration
    shifted: bool
    in_inputs: bool
    shares: dict[str, float] | None
    examples: int
    labelled: int
    tested: bool
    p_value: float | None
    estimated_shares: dict[str, float] | None
    share_intervals: dict[str, list[float]] | None
    measures: dict[str, tuple[float | None, float]]


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Adapts a `calibration` to any model's new predictions. `RunAdapter` takes a run's inputs."""

    calibration: Calibration
    reference: Reference

    def places(self) -> np.ndarray:
        """The calibration's place `[K]` of each class, in the order in which a user counts them."""
        return np.arange(len(self.calibration.class_names))

    def most_inputs(self, examples: Any) -> int:
        """How many of the `examples` that have no label it reads."""
        return len(examples)

    def new_inputs(self, examples: Any, rows: np.ndarray, distinct: np.ndarray) -> NewInputs:
        """What the steps need of the `examples` at `rows [n]`."""
        return NewInputs(self.predict(examples, rows, self.calibration), self.reference, distinct)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """The predictions of any `calibration` for the `examples` at `rows [n]`."""
        return calibration.calibrated(examples.take(rows))

    def adapt(
        self,
        examples: Any,
        known: Known,
        is_seen: np.ndarray | None = None,
        copies: np.ndarray | None = None,
    ) -> tuple[Adaptation, np.ndarray]:
        """The adaptation to N `examples`, and the rows `[n]` whose labels it used.

        It takes one input of each group, and each with a chance in proportion to its weight. With
        labels, it leaves out those that anything was fitted to, by `is_seen [N]`. Inputs with the
        same number in `copies [N]` count towards the shares, but are no further evidence.
        """
        given, reference = self.calibration, self.reference
        labels, shares, groups, weights, trusts_labels, _ = self._checked(known, len(examples))
        pool = _pool(labels, weights, is_seen)
        drawn = one_of_each(pool, groups)
        drawn = drawn[: np.count_nonzero(labels[drawn] >= 0) + self.most_inputs(examples)]
        firsts = one_of_each(drawn, copies)
        self._check_sizes(labels[firsts], shares, _units(groups, weights))
        used = firsts[labels[firsts] >= 0]
        kept = used[: self._kept_for_guarantees(labels[firsts])]
        guide = used[len(kept) :]

        sample = self._labelled(examples, used, labels, given) if len(used) else None
        if sample and not trusts_labels:
            predict = functools.partial(self.predict, examples, calibration=given)
            parts = pool[labels[pool] >= 0], pool[labels[pool] < 0]
            check_is_random(predict, *parts, _numbered(groups, copies))

        rows = drawn[~np.isin(drawn, kept)]
        rows = rows[some_rows(len(rows), len(rows))]
        new = self.new_inputs(examples, rows, np.flatnonzero(np.isin(rows, firsts)))
        shift, measures = new.test(given.class_names), dict[str, Any]()
        if sample and not trusts_labels:  # Corrupted inputs may be at chance until the renewal.
            renewal = new.choose(shift, shares).renewal
            self._check_labels(examples, used, labels, dataclasses.replace(given, renewal=renewal))
        if sample:
            measures, chance = labelled.before_and_now(given, reference, sample)
            p_value = combined([shift.p_value, chance])
            shift = Shift(p_value <= LEVEL, shift.in_inputs and p_value <= LEVEL, p_value)
        if sample and (shift.shifted or shares is not None):
            own = np.where(np.isin(rows, guide), labels[rows], -1)
            step = labelled.choose(new, shift, shares, own)
        else:
            step = new.choose(shift, shares)

        calibration = given
        if step.correction or step.renewal is not None:
            calibration = self._calibration(new, step)
            if len(kept):
                guiding, fresh = (
                    self._labelled(examples, own, labels, calibration) for own in (guide, kept)
                )
                calibration = labelled.with_guarantees(calibration, given, guiding, fresh)
            calibration = dataclasses.replace(calibration, lapsed=_lapsed(given, calibration))
        tested = reference.can_test(len(new.distinct))
        estimate, intervals = self._estimate(step.predictions, len(new.distinct))
        found = Adaptation(
            calibration,
            shift.shifted,
            shift.in_inputs,
            self._by_class(step.shares),
            len(drawn),
            len(used),
            tested,
            shift.p_value if tested else None,
            estimate,
            intervals,
            measures,
        )
        return found, used

    def _labelled(
        self, examples: Any, rows: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> Predictions:
        found = self.predict(examples, rows, calibration)
        return dataclasses.replace(found, labels=labels[rows], groups=None)

    def _check_labels(
        self, examples: Any, rows: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> None:
        """Refuses `labels [N]` that do not belong to the predictions at their `rows [n]`."""
        sample = self._labelled(examples, rows, labels, calibration)
        if labels[0] < 0:
            earlier = self._labelled(examples, rows - 1, np.roll(labels, -1), calibration)
            if fits_better(earlier, sample):
                raise InputError(
                    f"The labels do not seem to belong to their inputs: {sample.right.mean():.0%} "
                    f"are predicted rightly, and {earlier.right.mean():.0%} would be if each were "
                    "for the input before. Number the rows from 0. If they are, add --trust-labels."
                )
        check_labels(sample, marks_unknown=bool((labels >= 0).all()))

    def _checked(self, known: Known, count: int) -> Known:
        """As arrays. Labels are places among the calibration's classes, or −1 where not known."""
        labels, shares, groups, weights, _, label_groups = known
        groups, places = label_groups if groups is None else groups, self.places()
        names = [self.calibration.class_names[place] for place in places]
        check_lengths(count, groups=groups, weights=weights)
        if shares is not None:
            shares = shares_of(shares, names, self.reference.shares[places])
            shares = shares if shares is ESTIMATE else shares[places.argsort()]
        own = np.full(count, -1) if labels is None else places_of(labels, count, names)
        return known._replace(
            labels=np.append(places, -1)[own],
            shares=shares,
            groups=None if groups is None else np.asarray(groups).astype(str),
            weights=None if weights is None else checked_weights(weights),
        )

    def _estimate(self, predictions: Predictions, independent: int) -> tuple[Any, Any]:
        """Each class's share, and its 95% interval. So many of the inputs are no copies."""
        if predictions.scores is None or not self.reference.can_test(independent):
            return None, None
        probs, old = self.reference.unbiased(predictions), self.reference.shares
        shares = estimate_shares(probs, old)
        errors = standard_errors(probs, old, shares, independent, self.reference.size)
        intervals = (shares[:, None] + np.outer(errors, [-1.96, 1.96])).clip(0, 1)
        return self._by_class(shares), self._by_class(intervals)

    def _by_class(self, values: np.ndarray | None) -> Any:
        names = self.calibration.class_names
        return None if values is None else dict(zip(names, values.tolist(), strict=True))

    def _kept_for_guarantees(self, labels: np.ndarray) -> int:
        """How many of the known `labels [n]` take no part in adapting."""
        count = int(np.count_nonzero(labels >= 0))
        needed = labelled.fewest_for_guarantee(self.calibration)
        half = min(count // 2, count - labelled.FEWEST_LABELS, len(labels) - FEWEST_INPUTS)
        return min(half, MOST_INPUTS) if needed and half >= needed else 0

    def _check_sizes(self, own: np.ndarray, shares: Any, units: str) -> None:
        """`own [n]` has the label, or −1, of each independent input."""
        inputs, labels = len(own), np.count_nonzero(own >= 0)
        knows_shares = shares is not None and shares is not ESTIMATE
        if inputs < FEWEST_INPUTS and not knows_shares:
            raise InputError(
                f"Adapting needs {FEWEST_INPUTS} {units} or more, and a few hundred to do well; "
                f"there are {inputs}."
            )
        if (size := self.reference.size) < FEWEST_INPUTS and not knows_shares:
            raise InputError(
                f"New inputs are compared with validation, which has only {size} independent "
                f"examples. It needs {FEWEST_INPUTS} or more."
            )
        if 0 < labels < labelled.FEWEST_LABELS:
            raise InputError(
                f"Labels help from {labelled.FEWEST_LABELS} {units} on, and there are {labels}. "
                "Label more, or leave them out."
            )
        if self.calibration.is_top_label and (labels or shares is not None):
            raise InputError(
                "This calibration is for top labels, which can only be tested. With new labels, "
                "run `camix calibrate` again."
            )

    def _calibration(self, new: NewInputs, step: Step) -> Calibration:
        """It has no guarantee, and later inputs are compared with these, if there are enough."""
        after = step.corrected.take(new.distinct)
        reference = Reference.of(after, has_labels=False)
        if new.looks is not None:
            looks = FeatureSummary.of(new.looks, after.probs[: len(new.looks)])
            reference = dataclasses.replace(reference, looks=looks)
        if len(after) < FEWEST_INPUTS and step.correction:
            reference = dataclasses.replace(self.reference, undo=step.correction.inverse())
        return dataclasses.replace(
            self.calibration,
            sets=None,
            abstention=None,
            reference=reference,
            is_adapted=True,
            renewal=step.renewal,
            correction=step.correction,
        )


def _pool(labels: np.ndarray, weights: np.ndarray | None, is_seen: np.ndarray | None) -> np.ndarray:
    """The rows that may be used, in random order, but with the labelled ones first."""
    rows = some_rows(len(labels), len(labels))
    if weights is not None:
        rows = rows[np.random.RandomState(1).uniform(0, weights.max(), len(rows)) < weights[rows]]
    if is_seen is not None and is_seen.any() and (labels >= 0).any():
        say(
            f"Left out {is_seen.sum():,} inputs, with {np.count_nonzero(labels[is_seen] >= 0):,} "
            "labels: the model or its calibration was fitted to them."
        )
        rows = rows[~is_seen[rows]]
    return rows[np.argsort(labels[rows] < 0, kind="stable")]


def _numbered(groups: np.ndarray | None, copies: np.ndarray | None) -> np.ndarray | None:
    """A number `[N]` for the inputs that either links. A group without a name is none."""
    links = [
        (np.unique_inverse(x)[1] + 1 + i * len(x)) * (x.astype(str) != "")
        for i, x in enumerate((groups, copies))
        if x is not None
    ]
    return connected(np.column_stack(links)) if links else None


def _lapsed(given: Calibration, now: Calibration) -> tuple[str, ...]:
    pairs = {"sets": (given.sets, now.sets), "abstentions": (given.abstention, now.abstention)}
    return tuple(name for name, (before, after) in pairs.items() if before and not after)


def _units(groups: np.ndarray | None, weights: np.ndarray | None) -> str:
    units = "different inputs" if groups is None else "groups"
    return units if weights is None else f"{units} (once drawn by their weights)"


def adapt_predictions(
    adapter: Adapter, new: Predictions, known: Known, is_seen: np.ndarray | None = None
) -> Adaptation:
    """For any model's `new` predictions."""
    if known.labels is not None:
        is_fitted = adapter.calibration.was_fitted_to(new)
        is_seen = is_fitted if is_seen is None else is_seen | is_fitted
    found, used = adapter.adapt(new, known, is_seen)
    return fitted_to(found, marks_of(new.take(used))) if len(used) else found


def fitted_to(found: Adaptation, marks: np.ndarray) -> Adaptation:
    """With the `marks` of its labelled examples, which would flatter it if they were scored."""
    if not found.calibration.is_adapted:
        return found
    return found._replace(calibration=found.calibration.fitted_to(marks))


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
