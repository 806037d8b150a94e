"""Calibrates a finished run, from its saved predictions and never from its test split."""

import contextlib
import dataclasses
import warnings

import numpy as np

from camix.errors import InputError
from camix.plugins.sources import UntrustedCode
from camix.runs import record
from camix.runs.exposure import exposure_of, holdout_rows_read_by_policy
from camix.runs.folder import SEEN, RunFolder
from camix.runs.registry import has_folds
from camix.runs.summary import saved_predictions
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.fitting import Request, fit
from camix.tools.predict.classifier import load, with_image_statistics

_ELSEWHERE = "or calibrate the file that `camix predict --probs` writes for new labelled images."


def calibrate_run(folder: RunFolder, request: Request) -> tuple[Calibration, str]:
    """The calibration, and which examples its guarantees come from, in words."""
    validation, holdout = saved_predictions(folder, "validation"), None
    if request.has_guarantee and "holdout" in folder.read("result.json"):
        holdout, source = saved_predictions(folder, "holdout"), "the holdout"
        remedy = "They come from the holdout. Train with a higher data.holdout"
        if len(rows := holdout_rows_read_by_policy(folder)):
            holdout = holdout.take(np.setdiff1d(np.arange(len(holdout)), rows))
            source += f", less {len(rows):,} examples that an earlier run's mixing policy has read"
            remedy = f"They come from {source}. Train both runs with one data.holdout"
    else:
        whole = "the folds' predictions" if has_folds(folder.config()) else "validation"
        source = f"the other half of {whole}"
        remedy = "They are half of validation. Train with --config.data.holdout=0.2"
        if request.has_guarantee and record.policy_used_validation(folder):
            raise InputError(
                "A guarantee needs examples that training never used. This run has no holdout, and "
                f"a mixing policy has read its {len(validation):,} validation examples. Train "
                f"with --config.data.holdout=0.1, {_ELSEWHERE}"
            )
    start = folder.config().train.init_from
    if request.has_guarantee and start and "started_from" not in folder.read("run.json"):
        raise InputError(
            f"This run started from {start}, which may have trained on {source}, and an earlier "
            f"camix did not check that. Train it again with --rerun, {_ELSEWHERE}"
        )
    calibration = fit(validation, request, holdout, f"{remedy}, {_ELSEWHERE}")
    if folder.has(SEEN):
        with contextlib.suppress(InputError):  # An older run may have lost the data that tells.
            used = exposure_of(folder)
            calibration = calibration.fitted_to(used.validation, *[used.holdout] * bool(holdout))
    assert calibration.reference
    reference = with_image_statistics(calibration.reference, folder)
    return dataclasses.replace(calibration, reference=reference), source


def prepare_ood_flags(folder: RunFolder, false_alarms: float) -> str:
    """Has the run keep the features by which `predict` flags OOD inputs. Returns a line on that."""
    if not folder.checkpoints.folders():
        return ""
    try:
        load(folder.path).ood_test(false_alarms)
    except UntrustedCode:
        raise
    except InputError as error:
        warnings.warn(f"{error} So `predict` cannot flag OOD inputs as unfamiliar.", stacklevel=1)
        return ""
    return (
        "\n`predict` flags OOD inputs as unfamiliar, with false alarms on at most "
        f"{100 * false_alarms:g}% of in-distribution ones."
    )
