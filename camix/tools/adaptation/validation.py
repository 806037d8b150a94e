"""A run's validation, as new inputs are compared with it."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from camix.data.dataset import Dataset
from camix.data.image_statistics import FeatureSummary
from camix.data.source import take
from camix.data.splits import MOST_INPUTS, some_rows
from camix.errors import InputError
from camix.metrics import Predictions
from camix.runs.exposure import dataset_of
from camix.runs.folder import LOOKS, MOMENTS, RunFolder
from camix.runs.registry import has_folds
from camix.runs.summary import validation_statistics
from camix.tools.adaptation.batch_norm import Norms
from camix.tools.adaptation.of_run import MOST_LOOKS, Baseline
from camix.tools.calibration.calibration import Calibration, warning_about
from camix.tools.calibration.shift_test import FEWEST_INPUTS, Reference, most_rows
from camix.tools.files import image_folders, npz
from camix.tools.files.array_files import list_arrays
from camix.tools.files.columns import Columns, check_has_no_weights
from camix.tools.predict.classifier import Classifier
from camix.trained import Trained

_FIELDS = [field.name for field in dataclasses.fields(FeatureSummary)]


def batch_norm_baseline(trained: Trained, dataset: Dataset, temperature: float) -> dict[str, Any]:
    """The arrays of validation's `Baseline`, which a run saves; none without BatchNorm."""
    norms = Norms(trained)
    return _measured(norms, dataset, temperature)._asdict() if len(norms.depths) else {}


def looks_in(folder: RunFolder, reads_data: bool) -> FeatureSummary | None:
    """A run of format 1 kept none. If it `reads_data`, they are made now."""
    if folder.has(LOOKS):
        return FeatureSummary(*map(folder.predictions("looks", *_FIELDS).get, _FIELDS))
    if not reads_data:
        return None
    folder.cache("looks", arrays := validation_statistics(dataset_of(folder)))
    return FeatureSummary(**arrays)


def baseline_in(folder: RunFolder, norms: Norms, overrides: dict | None = None) -> Baseline:
    """What BatchNorm is renewed against: what the run or its parts kept, or else from its data."""
    if folder.has(MOMENTS):
        return Baseline(**folder.predictions("moments", *Baseline._fields))
    saved = (run.predictions("looks", "mean") for run in folder.trained_runs() if run.has(LOOKS))
    kept = [arrays for arrays in saved if "probe" in arrays]
    if sum(len(arrays["probe"]) for arrays in kept) == len(norms.depths):
        return Baseline(*(np.concatenate([x[k] for x in kept], -1) for k in Baseline._fields))
    temperature = folder.read("result.json")["temperature"]
    found = _measured(norms, dataset_of(folder, overrides), temperature)
    folder.cache("moments", found._asdict())
    return found


def _measured(norms: Norms, dataset: Dataset, temperature: float) -> Baseline:
    split = dataset.held_out["validation"]
    split = split.take(some_rows(len(split), max(MOST_INPUTS, 20 * len(dataset.info.class_names))))
    return Baseline.of(norms, split, dataset.framing, temperature)


def as_run_has_it(
    reference: Reference, folder: RunFolder, order: np.ndarray, looks: FeatureSummary | None
) -> Reference:
    """With the run's `looks`, for classes at the places `order [K]` among the run's.

    The models of folds have trained on less than the run's own, and so are less confident.
    """
    confidence = None if has_folds(folder.config()) else reference.confidence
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
    rows = some_rows(len(saved["labels"]), most_rows(calibration.class_names), saved.get("groups"))
    calibrated = classifier.calibrated(saved["logits"][:, rows], calibration, scaled)
    examples = dataclasses.replace(calibrated, labels=order.argsort()[saved["labels"][rows]])
    return as_run_has_it(Reference.of(examples), folder, order, looks_in(folder, reads_data))


def groups_in(
    source: Any, names: list[str], classes: Sequence[str], columns: Columns
) -> np.ndarray | None:
    """The group `[N]` of each input from `source`, by its `.npz` or by a table among the images."""
    if not isinstance(source, str | os.PathLike):
        return None
    if (path := Path(source)).is_dir():
        homes = ({*classes}.intersection(PurePath(name).parts[:-1]) for name in names)
        labelled = {name: min(home, default=name) for name, home in zip(names, homes, strict=True)}
        found = image_folders.groups_in(path, labelled, columns)
        return np.array([found.get(name, "") for name in names]) if found else None
    if path.suffix.lower() != ".npz":
        return None
    check_has_no_weights(list_arrays(path), str(path), columns.weight)
    return npz.groups_in(path, len(names), columns.group)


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
