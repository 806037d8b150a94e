"""A run's validation, as new inputs are compared with it."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from camix.adaptation.of_run import MOST_LOOKS
from camix.adaptation.probe import Baseline
from camix.data.dataset import Dataset
from camix.data.looks import looks_of
from camix.data.source import take
from camix.errors import InputError
from camix.evaluation.classifier import Classifier
from camix.evaluation.norms import Norms
from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration, warning_about
from camix.posthoc.reference import FEWEST_INPUTS, MOST_INPUTS, Reference, some_rows
from camix.posthoc.signs import Signs
from camix.runs import schema
from camix.runs.data import dataset_of, keep
from camix.runs.folder import LOOKS, MOMENTS, RunFolder
from camix.runs.registry import has_folds

_FIELDS = [field.name for field in dataclasses.fields(Signs)]


def validation_looks(dataset: Dataset) -> dict[str, np.ndarray]:
    """The arrays of `LOOKS`."""
    split, classes = dataset.held_out["validation"], np.arange(len(dataset.info.class_names))
    split = split.take(some_rows(len(split), groups=split.groups))
    looks = looks_of(split.inputs, dataset.framing)
    return vars(Signs.of(looks, split.labels[:, None] == classes))


def looks_in(folder: RunFolder, reads_data: bool) -> Signs | None:
    """A run of format 1 kept none. If it `reads_data`, they are made now."""
    if folder.has(LOOKS):
        return Signs(**folder.predictions("looks", *_FIELDS))
    if not reads_data:
        return None
    keep(folder, "looks", arrays := validation_looks(dataset_of(folder)))
    return Signs(**arrays)


def baseline_in(folder: RunFolder, norms: Norms, overrides: dict | None = None) -> Baseline:
    """What BatchNorm is renewed against. The first call reads the run's data."""
    if folder.has(MOMENTS):
        return Baseline(**folder.predictions("moments", *Baseline._fields))
    dataset = dataset_of(folder, overrides)
    split = dataset.held_out["validation"]
    split = split.take(some_rows(len(split), max(MOST_INPUTS, 20 * len(dataset.info.class_names))))
    found = Baseline.of(norms, split, dataset.framing, folder.read("result.json")["temperature"])
    keep(folder, "moments", found._asdict())
    return found


def as_run_has_it(
    reference: Reference, folder: RunFolder, order: np.ndarray, looks: Signs | None
) -> Reference:
    """With the run's `looks`, for classes at the places `order [K]` among the run's.

    The models of folds have trained on less than the run's own, and so are less confident.
    """
    confidence = None if has_folds(schema.flatten(folder.config())) else reference.confidence
    looks = looks and looks.in_order(order)
    return dataclasses.replace(reference, confidence=confidence, looks=looks)


def reference_of(
    folder: RunFolder,
    classifier: Classifier,
    calibration: Calibration,
    scaled: bool | None,
    reads_data: bool,
) -> Reference:
    """Validation, as the run's `classifier` predicts it with `calibration`."""
    saved, order = folder.predictions("validation"), classifier.class_order(calibration)
    rows = some_rows(len(saved["labels"]), groups=saved.get("groups"))
    calibrated = classifier.calibrated(saved["logits"][:, rows], calibration, scaled)
    examples = dataclasses.replace(calibrated, labels=order.argsort()[saved["labels"][rows]])
    return as_run_has_it(Reference.of(examples), folder, order, looks_in(folder, reads_data))


def warn_of_shift(
    folder: RunFolder,
    classifier: Classifier,
    calibration: Calibration | None,
    scaled: bool | None,
    examples: Any,
    probs: np.ndarray,
    groups: np.ndarray | None,
) -> None:
    """Tests `examples`, for which `predict` has given `probs [N, K]` in the run's order."""
    rows = some_rows(len(probs), groups=groups)
    rows = rows[classifier.model.distinct(take(examples, rows), folder.config().data.copies)]
    if len(rows) < FEWEST_INPUTS:
        return
    if not calibration:
        calibration, scaled = classifier.own_calibration(scaled), None
    try:
        reference = calibration.reference or reference_of(
            folder, classifier, calibration, scaled, reads_data=False
        )
    except InputError as error:
        warnings.warn(f"{error} So the inputs are not tested for a shift.", stacklevel=1)
        return
    model, names = classifier.model, calibration.class_names
    some = take(examples, rows[:MOST_LOOKS])
    looks = model.looks(model.encoded(some)) if reference.looks else None
    own = probs[rows][:, classifier.class_order(calibration)]
    new = Predictions.from_probs(own, np.zeros(len(rows), int), names)
    if reference.compare(new, names, looks).shifted:
        warnings.warn(warning_about(calibration), stacklevel=1)
