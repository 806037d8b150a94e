"""Calibrates a finished run, from its saved predictions and never from its test split."""

import dataclasses
import warnings

from camix.errors import InputError
from camix.evaluation.classifier import run_digest
from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration
from camix.posthoc.fitting import Request, fit
from camix.runs import identity, record, schema
from camix.runs.folder import RunFolder
from camix.runs.seams import KIND, POLICY, has_folds

_BLIND_POLICIES = ("none", "mixup", "forgetting")  # These never look at validation.
_ELSEWHERE = "or calibrate the file that `camix predict --probs` writes for new labelled images."


def saved_predictions(folder: RunFolder, split: str) -> Predictions:
    """The members' logits on one of the run's splits, with its class names."""
    saved = folder.predictions(split)
    return Predictions.from_logits(
        saved["logits"], saved["labels"], record.data_of(folder).class_names
    )


def calibrate_run(folder: RunFolder, request: Request) -> tuple[Calibration, str]:
    """The calibration, and a sentence on which examples its guarantees come from."""
    result, settings = folder.read("result.json"), schema.flatten(folder.config())
    validation, fresh = saved_predictions(folder, "validation"), None
    used = settings.keys() - identity.unused_keys(settings)
    if request.has_guarantee and "holdout" in result:
        fresh, source = saved_predictions(folder, "holdout"), "the holdout"
        remedy = f"They come from the holdout. Train with a higher data.holdout, {_ELSEWHERE}"
    else:
        source = "the other half of validation"
        remedy = f"They are half of validation. Train with --config.data.holdout=0.2, {_ELSEWHERE}"
        is_steered = KIND.key in used and settings[POLICY.key] not in _BLIND_POLICIES
        if request.has_guarantee and is_steered:
            raise InputError(
                "A guarantee needs examples that training never used. This run has no holdout, and "
                f"its mixing policy has read its {len(validation):,} validation examples. Train "
                f"with --config.data.holdout=0.1, {_ELSEWHERE}"
            )
        if request.has_guarantee and has_folds(settings):
            warnings.warn(
                "This run's validation predictions come from the folds' models, so the guarantees "
                "are approximate. For exact ones, train with --config.data.holdout=0.2.",
                stacklevel=1,
            )
    if request.has_guarantee and settings["train.init_from"]:
        warnings.warn(
            f"The guarantees hold only if {settings['train.init_from']}, from which this run "
            f"started, did not use {source} either.",
            stacklevel=1,
        )
    calibration = fit(validation, request, fresh, remedy)
    return dataclasses.replace(calibration, run=run_digest(result)), source
