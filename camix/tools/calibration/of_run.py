"""Calibrates a finished run, from its saved predictions and never from its test split."""

import contextlib
import dataclasses

import numpy as np

from camix.errors import InputError
from camix.runs import record
from camix.runs.exposure import Exposure, exposure_of, steered_in_holdout
from camix.runs.folder import SEEN, RunFolder
from camix.runs.load import saved_predictions
from camix.runs.registry import has_folds
from camix.tools.adaptation.validation import as_run_has_it, looks_in
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.fitting import Request, fit

_ELSEWHERE = "or calibrate the file that `camix predict --probs` writes for new labelled images."


def calibrate_run(folder: RunFolder, request: Request) -> tuple[Calibration, str]:
    """The calibration, and a sentence on which examples its guarantees come from."""
    result, settings = folder.read("result.json"), folder.config()
    validation, fresh = saved_predictions(folder, "validation"), None
    if request.has_guarantee and "holdout" in result:
        fresh, source = saved_predictions(folder, "holdout"), "the holdout"
        remedy = f"They come from the holdout. Train with a higher data.holdout, {_ELSEWHERE}"
        if len(rows := steered_in_holdout(folder)):
            fresh = fresh.take(np.setdiff1d(np.arange(len(fresh)), rows))
            source += f", less {len(rows):,} examples that an earlier run's mixing policy has read"
            remedy = f"They come from {source}. Train both runs with one data.holdout, {_ELSEWHERE}"
    else:
        source = "the other half of validation"
        remedy = f"They are half of validation. Train with --config.data.holdout=0.2, {_ELSEWHERE}"
        if request.has_guarantee and record.policy_used_validation(folder):
            raise InputError(
                "A guarantee needs examples that training never used. This run has no holdout, and "
                f"a mixing policy has read its {len(validation):,} validation examples. Train "
                f"with --config.data.holdout=0.1, {_ELSEWHERE}"
            )
        if has_folds(settings):
            source = "the other half of the folds' predictions"
    is_unchecked = settings["train.init_from"] and "started_from" not in folder.read("run.json")
    if request.has_guarantee and is_unchecked:
        raise InputError(
            f"This run started from {settings['train.init_from']}, which may have trained on "
            f"{source}, and an earlier camix did not check that. Train it again with --rerun, "
            f"{_ELSEWHERE}"
        )
    calibration, order = (
        fit(validation, request, fresh, remedy),
        np.arange(len(validation.class_names)),
    )
    with contextlib.suppress(InputError):  # An older run may have lost the data that would tell.
        exposure = exposure_of(folder) if folder.has(SEEN) else Exposure()
        calibration = calibration.fitted_to(exposure.validation, *[exposure.holdout] * bool(fresh))
    looks = looks_in(folder, reads_data=False)
    reference = calibration.reference and as_run_has_it(calibration.reference, folder, order, looks)
    return dataclasses.replace(calibration, reference=reference), source
