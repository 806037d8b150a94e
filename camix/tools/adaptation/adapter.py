"""Adapts a calibration: samples the new inputs, tests them, adjusts, and renews the guarantees."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.data import example_hashes
from camix.data.image_statistics import FeatureSummary
from camix.data.splits import MOST_INPUTS, one_of_each, some_rows
from camix.errors import InputError
from camix.metrics import Predictions
from camix.runtime.progress import say
from camix.tools.adaptation.adjustments import ESTIMATE, Adjustment, NewInputs
from camix.tools.calibration import guarantees, label_check, shift_test
from camix.tools.calibration.calibration import Calibration, prediction_hashes
from camix.tools.calibration.label_shift import standard_errors
from camix.tools.calibration.shift_test import FEWEST_INPUTS, LEVEL, Reference, Shift, bonferroni

FEWEST_LABELS = 20
Measures = dict[str, tuple[float | None, float]]  # By name: the figure before, and now.


class Known(NamedTuple):
    """What is known of N new inputs, in the calibration's class order. Most may be None.

    Attributes:
        labels: each one's class `[N]`, or −1.
        priors: those of the classes, `[K]`; or `ESTIMATE`.
        groups: a name `[N]` that related inputs share.
        weights: how much each counts, `[N]`.
        trust_labels: whether the labels go unchecked.
        label_groups: the groups in a file of labels. They serve where the inputs have none.
        is_seen: whether the model or its calibration was fitted to each, `[N]`.
        copies: a number `[N]` that equal inputs share.
    """

    labels: Any
    priors: Any = None
    groups: Any = None
    weights: Any = None
    trust_labels: bool = False
    label_groups: Any = None
    is_seen: Any = False
    copies: Any = None


class Adaptation(NamedTuple):
    """What `camix.adapt` found, and what it did.

    Attributes:
        calibration: to use on inputs like these. If nothing was done, it is the one that was given.
        shifted: whether the inputs, or their labels, differ from validation's.
        in_inputs: whether they differ by more than label shift explains, as corrupted images do.
        shares: each class's prior, if the predictions are corrected for new ones; else None.
        examples: how many inputs it read.
        labelled: how many of their labels it used.
        tested: whether there were enough to test. With known priors, fewer will do.
        p_value: of the test for a shift, which finds one at 0.015 or below.
        estimated_shares: each class's prior by EM, whether or not it was applied.
        share_intervals: their 95% intervals, which hold under label shift alone.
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
    measures: Measures


class Adapter:
    """Adapts a `calibration` to any model's new predictions. `RunAdapter` takes a run's inputs.

    Attributes:
        reference: what new inputs are compared with.
        indices: the calibration's index `[K]` of each class, in the order that a user counts them.
        most_inputs: how many of the unlabelled inputs it reads; None for all.
    """

    def __init__(self, calibration: Calibration) -> None:
        if calibration.is_adapted:  # The errors of one estimate would pass into the next.
            raise InputError(
                "This calibration is adapted already. Give the run, or the one from "
                "`camix calibrate`."
            )
        if not calibration.reference:
            raise InputError(
                "This calibration is from an earlier camix, which kept nothing to compare new "
                "predictions with. Run `camix calibrate` again."
            )
        self.calibration, self.reference = calibration, calibration.reference
        self.indices = np.arange(len(calibration.class_names))
        self.most_inputs: int | None = None

    def new_inputs(self, examples: Any, rows: np.ndarray, distinct: np.ndarray) -> NewInputs:
        """The `examples` at `rows [n]`, ready to be tested and adjusted to."""
        return NewInputs(self.predict(examples, rows, self.calibration), self.reference, distinct)

    def predict(self, examples: Any, rows: np.ndarray, calibration: Calibration) -> Predictions:
        """The predictions of any `calibration` for the `examples` at `rows [n]`."""
        return calibration.calibrated(examples.take(rows))

    def adapt(self, examples: Any, known: Known) -> Adaptation:
        """The adaptation to N `examples`, less those that it recognises by their predictions."""
        if (known.labels >= 0).any():
            known = known._replace(is_seen=known.is_seen | self.calibration.was_fitted_to(examples))
        return self.adapt_to(examples, known, lambda rows: prediction_hashes(examples.take(rows)))

    def adapt_to(
        self, examples: Any, known: Known, hashes_of: Callable[[Any], np.ndarray] | None = None
    ) -> Adaptation:
        """Adapts by what is `known`, and keeps the `hashes_of` the rows whose labels it uses.

        It takes one input of each group, and each with a chance in proportion to its weight.
        """
        given, reference, names = self.calibration, self.reference, self.calibration.class_names
        if known.groups is None:
            known = known._replace(groups=known.label_groups)
        labels, priors, pool = known.labels, known.priors, _pool(known)
        drawn = one_of_each(pool, known.groups)
        drawn = drawn[: np.count_nonzero(labels[drawn] >= 0) + (self.most_inputs or len(drawn))]
        distinct = one_of_each(drawn, known.copies)
        used = distinct[labels[distinct] >= 0]
        self._check_sizes(len(distinct), len(used), known)
        holdout, tuning = np.split(used, [self._holdout_size(len(distinct), len(used))])

        rows = drawn[~np.isin(drawn, holdout)]
        rows = rows[some_rows(len(rows), len(rows))]
        new = self.new_inputs(examples, rows, np.flatnonzero(np.isin(rows, distinct)))
        shift, measures = new.test(names), Measures()
        if len(used):
            if not known.trust_labels:  # Corrupted inputs may be at chance until re-estimation.
                self._check_labels(examples, known, pool, used, new.choose(shift, priors).renewal)
            measures, of_labels = self._test_labels(self._labelled(examples, used, labels, given))
            p_value = bonferroni([shift.p_value, of_labels])
            shift = Shift(p_value <= LEVEL, shift.in_inputs and p_value <= LEVEL, p_value)
        if len(used) and (shift.shifted or priors is not None):
            usable = np.where(np.isin(rows, tuning), labels[rows], -1)
            chosen = new.choose_by_labels(shift, priors, usable)
        else:
            chosen = new.choose(shift, priors)

        calibration = given
        if chosen.correction or chosen.renewal is not None:
            calibration = self._adjusted(new, chosen)
            if len(holdout):
                parts = (
                    self._labelled(examples, x, labels, calibration) for x in (holdout, tuning)
                )
                calibration = self._with_guarantees(calibration, *parts)
            if len(used) and hashes_of:
                calibration = calibration.fitted_to(hashes_of(used))
        tested, estimate, intervals = reference.can_test(len(new.distinct)), None, None
        if tested and not given.is_top_label:
            estimate, intervals = self._estimate(chosen.predictions, len(new.distinct))
        return Adaptation(
            calibration,
            shift.shifted,
            shift.in_inputs,
            _by_class(names, chosen.priors),
            len(drawn),
            len(used),
            tested,
            shift.p_value if tested else None,
            _by_class(names, estimate),
            _by_class(names, intervals),
            measures,
        )

    def _check_sizes(self, inputs: int, labels: int, known: Known) -> None:
        units = "different inputs" if known.groups is None else "groups"
        units += "" if known.weights is None else " (once drawn by their weights)"
        must_test = known.priors is None or known.priors is ESTIMATE
        if must_test and inputs < FEWEST_INPUTS:
            raise InputError(
                f"Adapting needs {FEWEST_INPUTS} {units} or more, and a few hundred to do well; "
                f"there are {inputs}."
            )
        if must_test and (size := self.reference.size) < FEWEST_INPUTS:
            raise InputError(
                f"New inputs are compared with validation, which has only {size} independent "
                f"examples. It needs {FEWEST_INPUTS} or more."
            )
        if 0 < labels < FEWEST_LABELS:
            raise InputError(
                f"Labels help from {FEWEST_LABELS} {units} on, and there are {labels}. Label more, "
                "or leave them out."
            )
        if self.calibration.is_top_label and (labels or known.priors is not None):
            raise InputError(
                "This calibration is for top labels, which can only be tested. With new labels, "
                "run `camix calibrate` again."
            )

    def _holdout_size(self, inputs: int, labels: int) -> int:
        """How many of the labels are kept apart for the guarantees; 0 if they would renew none."""
        sets, rule, needs = self.calibration.sets, self.calibration.abstention, []
        if sets:
            needs.append(len(sets.thresholds) * guarantees.fewest_examples(sets.coverage))
        if rule:
            needs.append(guarantees.fewest_for_risk(rule.risk))
        half = min(labels // 2, labels - FEWEST_LABELS, inputs - FEWEST_INPUTS)
        return min(half, MOST_INPUTS) if needs and half >= min(needs) else 0

    def _labelled(
        self, examples: Any, rows: np.ndarray, labels: np.ndarray, calibration: Calibration
    ) -> Predictions:
        found = self.predict(examples, rows, calibration)
        return dataclasses.replace(found, labels=labels[rows], groups=None)

    def _check_labels(
        self, examples: Any, known: Known, pool: np.ndarray, used: np.ndarray, renewal: Any
    ) -> None:
        """Refuses labels that are no random sample of the `pool`, or do not fit the predictions."""
        labels, links = known.labels, [example_hashes.of_groups(known.groups, len(examples))]
        if known.copies is not None:
            links.append(known.copies.astype(np.uint64) + 1)
        predict = functools.partial(self.predict, examples, calibration=self.calibration)
        parts = pool[labels[pool] >= 0], pool[labels[pool] < 0]
        label_check.check_is_random_sample(
            predict, *parts, example_hashes.connected(np.column_stack(links))
        )

        calibration = dataclasses.replace(self.calibration, renewal=renewal)
        sample = self._labelled(examples, used, labels, calibration)
        if labels[0] < 0:
            earlier = self._labelled(examples, used - 1, np.roll(labels, -1), calibration)
            if label_check.fits_better(earlier, sample):
                raise InputError(
                    f"The labels do not seem to belong to their inputs: {sample.right.mean():.0%} "
                    f"are predicted rightly, and {earlier.right.mean():.0%} would be if each were "
                    "for the input before. Number the rows from 0. If they are, add --trust-labels."
                )
        label_check.check_labels(sample, may_be_unknown=bool((labels >= 0).all()))

    def _test_labels(self, sample: Predictions) -> tuple[Measures, float]:
        """The accuracy, coverage and risk before and on a labelled `sample`; and a p-value.

        Before, they are validation's accuracy and what the guarantees promise. The p-value is that
        none is worse now, and that the labels' counts are validation's.
        """
        reference, count, p_values = self.reference, len(sample), list[float]()

        def tested(rate: float, failures: np.ndarray, size: float) -> float:
            """The rate of `failures`, which was `rate` on `size` examples."""
            before, fraction = rate * size * len(failures) / count, count / (count + size)
            p_values.append(shift_test.p_value_of_rise(before, failures.sum(), fraction))
            return float(failures.sum() / max(len(failures), 1))

        found: Measures = {"accuracy": (reference.accuracy, float(sample.right.mean()))}
        if reference.accuracy is not None:
            tested(1 - reference.accuracy, ~sample.right, reference.size)
        half = reference.size / 2  # That much of validation gave the guarantees.
        if sets := self.calibration.sets:
            is_covered = sets.apply(sample.probs)[np.arange(count), sample.labels]
            found["coverage"] = sets.coverage, 1 - tested(1 - sets.coverage, ~is_covered, half)
        if rule := self.calibration.abstention:
            accepted = ~rule.apply(sample.confidence)
            found["risk"] = rule.risk, tested(rule.risk, ~sample.right[accepted], half)
        if reference.confidence:
            old = reference.confidence.sizes.round().astype(int)
            counts = np.bincount(sample.labels, minlength=len(old))
            p_values.append(shift_test.p_value_of_counts(old, counts))
        return found, bonferroni(p_values or [1.0])

    def _adjusted(self, new: NewInputs, chosen: Adjustment) -> Calibration:
        """It has no guarantee, and later inputs are compared with these, if there are enough."""
        after = chosen.corrected.take(new.distinct)
        reference = Reference.of(after, has_labels=False)
        if new.statistics is not None:
            looks = FeatureSummary.of(new.statistics, after.probs[: len(new.statistics)])
            reference = dataclasses.replace(reference, looks=looks)
        if len(after) < FEWEST_INPUTS and chosen.correction:
            reference = dataclasses.replace(self.reference, undo=chosen.correction.inverse())
        return dataclasses.replace(
            self.calibration,
            sets=None,
            abstention=None,
            lapsed=self.calibration.guarantees,
            reference=reference,
            is_adapted=True,
            renewal=chosen.renewal,
            correction=chosen.correction,
        )

    def _with_guarantees(self, adapted: Calibration, *parts: Predictions) -> Calibration:
        """With those of the original's guarantees that the holdout and tuning `parts` renew."""
        for name in ("sets", "abstention"):
            if old := getattr(self.calibration, name):
                with contextlib.suppress(guarantees.TooFewExamples):
                    adapted = dataclasses.replace(adapted, **{name: old.fit(*parts)})
        lapsed = [name for name in adapted.lapsed if name not in adapted.guarantees]
        return dataclasses.replace(adapted, lapsed=lapsed)

    def _estimate(self, predictions: Predictions, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The priors `[K]`, and their 95% intervals `[K, 2]` for `count` independent inputs."""
        reference, priors = self.reference, self.reference.priors_of(predictions)
        probs = reference.unbiased(predictions)
        errors = standard_errors(probs, reference.shares, priors, count, reference.size)
        return priors, (priors[:, None] + np.outer(errors, [-1.96, 1.96])).clip(0, 1)


def _pool(known: Known) -> np.ndarray:
    """The rows that may be used, in random order, but with the labelled ones first."""
    labels, weights, is_seen = known.labels, known.weights, known.is_seen
    rows = some_rows(len(labels), len(labels))
    if weights is not None:  # Rejection sampling.
        rows = rows[np.random.RandomState(1).uniform(0, weights.max(), len(rows)) < weights[rows]]
    if np.any(is_seen) and (labels >= 0).any():
        say(
            f"Left out {is_seen.sum():,} inputs, with {np.count_nonzero(labels[is_seen] >= 0):,} "
            "labels: the model or its calibration was fitted to them."
        )
        rows = rows[~is_seen[rows]]
    return rows[np.argsort(labels[rows] < 0, kind="stable")]


def _by_class(names: Sequence[str], values: np.ndarray | None) -> Any:
    return None if values is None else dict(zip(names, values.tolist(), strict=True))
