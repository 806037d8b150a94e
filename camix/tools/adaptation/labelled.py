"""Chooses what to do about new inputs by the labels of some, and renews the guarantees."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from camix.metrics import Predictions
from camix.metrics.metric import METRICS
from camix.posthoc import Temperature
from camix.posthoc.temperature import quietly
from camix.tools.adaptation.steps import NewInputs, Step
from camix.tools.calibration import fitting, guarantees
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_shift import Correction
from camix.tools.calibration.shift_test import (
    Reference,
    Shift,
    chance_of_counts,
    chance_of_rise,
    combined,
)

FEWEST_LABELS = 20


def fewest_for_guarantee(calibration: Calibration) -> int | None:
    """How many further labelled inputs renew one of its guarantees; None if it has none."""
    sets, rule, needs = calibration.sets, calibration.abstention, []
    if sets:
        classes = len(calibration.class_names) if sets.by_class else 1
        needs.append(classes * guarantees.fewest_examples(sets.coverage))
    if rule:
        needs.append(guarantees.fewest_for_risk(rule.risk))
    return min(needs, default=None)


def before_and_now(
    calibration: Calibration, reference: Reference, sample: Predictions
) -> tuple[dict[str, tuple[float | None, float]], float]:
    """The accuracy, coverage and risk that were, and those of a labelled `sample`; and a p-value.

    Before, they are validation's accuracy and what the guarantees promise. The p-value is that none
    is worse now, and that the labels' counts are validation's.
    """
    count, is_wrong, chances = len(sample), ~sample.right, list[float]()

    def test(rate: float, failures: np.ndarray, size: float = reference.size / 2) -> float:
        share = count / (count + size)  # Half of validation gave the guarantees.
        chances.append(chance_of_rise(rate * size * len(failures) / count, failures.sum(), share))
        return float(failures.sum() / max(len(failures), 1))

    found = {"accuracy": (reference.accuracy, float(sample.right.mean()))}
    if reference.accuracy is not None:
        test(1 - reference.accuracy, is_wrong, reference.size)
    if sets := calibration.sets:
        is_covered = sets.apply(sample.probs)[np.arange(count), sample.labels]
        found["coverage"] = sets.coverage, 1 - test(1 - sets.coverage, ~is_covered)
    if rule := calibration.abstention:
        found["risk"] = rule.risk, test(rule.risk, is_wrong[~rule.apply(sample.confidence)])
    if reference.confidence:
        old = reference.confidence.sizes.round().astype(int)
        chances.append(chance_of_counts(old, np.bincount(sample.labels, minlength=len(old))))
    return found, combined(chances or [1.0])


def choose(new: NewInputs, shift: Shift, shares: Any, labels: np.ndarray) -> Step:
    """The step with the least NLL in cross-validation, with a temperature of its own.

    `labels [N]` is −1 where it is not known. The step that would be taken without labels stays
    unless another beats it by a standard error.
    """
    rows = np.flatnonzero(labels >= 0)

    def labelled(step: Step) -> Predictions:
        return dataclasses.replace(step.corrected.take(rows), labels=labels[rows])

    steps = _candidates(new, shift, shares)
    losses = [_losses_on_unseen(labelled(step)) for step in steps]
    best = int(np.argmin([each.mean() for each in losses]))
    step = steps[best] if _beats(losses[best], losses[0]) else steps[0]
    scaling = Correction(0 * new.reference.shares, _temperature(labelled(step)).temperature)
    return step._replace(correction=step.correction.then(scaling) if step.correction else scaling)


def with_guarantees(
    calibration: Calibration, asked: Calibration, guide: Predictions, fresh: Predictions
) -> Calibration:
    """With those of the guarantees of `asked` that the `fresh` examples are enough for."""
    if asked.sets:
        with contextlib.suppress(guarantees.TooFewExamples):
            calibration = dataclasses.replace(calibration, sets=asked.sets.tune(guide).fit(fresh))
    if asked.abstention:
        with contextlib.suppress(guarantees.TooFewExamples):
            rule = asked.abstention.fit(guide, fresh)
            calibration = dataclasses.replace(calibration, abstention=rule)
    return calibration


def _candidates(new: NewInputs, shift: Shift, shares: Any) -> list[Step]:
    """First the step that is taken without labels."""
    steps = [new.choose(shift, shares), Step(new.predictions), new.reweighted()]
    if shift.in_inputs and (renew := new.renew):
        steps += [Step(*renew(new.reference.shares, probes)) for probes in (True, False)]
        steps.append(new.reweighted(new.renewed_by_turns(renew)))
    return steps


def _temperature(labelled: Predictions) -> Temperature:
    """Few mistakes say too little to make a model more confident."""
    with quietly():
        found = Temperature().fit(labelled)
    has_many = np.count_nonzero(~labelled.right) >= fitting.FEWEST_MISTAKES
    return found if has_many or found.temperature > 1 else Temperature()


def _losses_on_unseen(labelled: Predictions) -> np.ndarray:
    _, after = fitting.on_unseen(labelled, lambda seen, unseen: _temperature(seen).apply(unseen))
    return METRICS["nll"].compute(after)


def _beats(losses: np.ndarray, others: np.ndarray) -> bool:
    gains = others.astype(float) - losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))
