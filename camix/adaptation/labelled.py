"""Chooses what to do about new inputs by the labels of some, and renews the guarantees."""

import contextlib
import dataclasses

import numpy as np

from camix.adaptation.steps import NewInputs, Step
from camix.metrics import Predictions
from camix.metrics.metric import METRICS
from camix.posthoc import Temperature, abstention, choice, conformal
from camix.posthoc.calibration import Calibration
from camix.posthoc.reference import Shift
from camix.posthoc.shares import Correction
from camix.posthoc.temperature import quietly

FEWEST_LABELS = 20


def fewest_for_guarantee(calibration: Calibration) -> int | None:
    """How many further labelled inputs renew one of its guarantees; None if it has none."""
    sets, rule, needs = calibration.sets, calibration.abstention, []
    if sets:
        classes = len(calibration.class_names) if sets.by_class else 1
        needs.append(classes * conformal.fewest_examples(sets.coverage))
    if rule:
        needs.append(abstention.fewest_examples(rule.risk))
    return min(needs, default=None)


def choose(new: NewInputs, shift: Shift, shares: np.ndarray | None, labels: np.ndarray) -> Step:
    """The step with the least NLL in cross-validation, with a temperature of its own.

    `labels [N]` is −1 where it is not known. The step that would be taken without labels stays
    unless another beats it by a standard error. For inputs that are not shifted, that is no step.
    """
    rows = np.flatnonzero(labels >= 0)

    def labelled(step: Step) -> Predictions:
        return dataclasses.replace(step.corrected.take(rows), labels=labels[rows])

    usual, *others = steps = _candidates(new, shift, shares)
    losses = [_losses_on_unseen(labelled(step)) for step in steps]
    if not shift.shifted and shares is None:
        as_it_is = choice.on_unseen(labelled(usual), lambda seen, unseen: unseen)[1]
        if not _beats(losses[0], METRICS["nll"].compute(as_it_is)):
            return usual
    best = int(np.argmin([each.mean() for each in losses]))
    step = steps[best] if others and _beats(losses[best], losses[0]) else usual
    temperature = _temperature(labelled(step)).temperature
    offsets = step.correction.offsets if step.correction else 0 * new.reference.shares
    return step._replace(correction=Correction(offsets / temperature, temperature))


def with_guarantees(
    calibration: Calibration, asked: Calibration, guide: Predictions, fresh: Predictions
) -> Calibration:
    """With those of the guarantees of `asked` that the `fresh` examples are enough for."""
    if asked.sets:
        with contextlib.suppress(conformal.TooFewExamples):
            calibration = dataclasses.replace(calibration, sets=asked.sets.tune(guide).fit(fresh))
    if asked.abstention:
        with contextlib.suppress(conformal.TooFewExamples):
            rule = asked.abstention.fit(guide, fresh)
            calibration = dataclasses.replace(calibration, abstention=rule)
    return calibration


def _candidates(new: NewInputs, shift: Shift, shares: np.ndarray | None) -> list[Step]:
    """First the step that is taken without labels."""
    steps = [new.choose(shift, shares)]
    if shift.shifted or shares is not None:
        steps += [Step(new.predictions), new.reweighted()]
    if shift.in_inputs and (renew := new.renew):
        steps += [Step(*renew(new.reference.shares, probes)) for probes in (True, False)]
        steps.append(new.renewed_and_reweighted(renew))
    return steps


def _temperature(labelled: Predictions) -> Temperature:
    """Few mistakes say too little to make a model more confident."""
    with quietly():
        found = Temperature().fit(labelled)
    has_many = np.count_nonzero(~labelled.right) >= choice.FEWEST_MISTAKES
    return found if has_many or found.temperature > 1 else Temperature()


def _losses_on_unseen(labelled: Predictions) -> np.ndarray:
    _, after = choice.on_unseen(labelled, lambda seen, unseen: _temperature(seen).apply(unseen))
    return METRICS["nll"].compute(after)


def _beats(losses: np.ndarray, others: np.ndarray) -> bool:
    gains = others.astype(float) - losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))
