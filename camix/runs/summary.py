"""A finished run's predictions, and the numbers of its `result.json`."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from camix.data.dataset import Dataset
from camix.data.image_files import ImageFiles
from camix.data.image_statistics import FeatureSummary, statistics_of
from camix.data.splits import some_rows
from camix.errors import InputError
from camix.metrics import Metric, Predictions
from camix.metrics.intervals import effective_count
from camix.metrics.metric import METRICS, class_gaps, class_measures, measure, reliability
from camix.metrics.predictions import RAW, Origin
from camix.posthoc import Temperature
from camix.posthoc.calibrator import is_supported
from camix.runs.folder import RunFolder
from camix.runs.learner import Predict
from camix.runs.model import checked_logits
from camix.runs.record import Record, model_of
from camix.trained import Trained

MAP_SIDE = 150
MOST_MISTAKES = 16
Arrays = dict[str, np.ndarray]


def weights_digest(predict: Predict, saved: Mapping[str, Arrays]) -> str:
    """What tells one model from another. A learner that shows no weights is known by its logits."""
    if not isinstance(predict, Trained):
        return hashlib.sha256(saved["test"]["logits"].tobytes()).hexdigest()[:12]
    members = predict.predictor.model.members(train=False)  # One set of weights can give several.
    digest = hashlib.sha256(f"{members} {predict.predictor.test_time}".encode())
    for leaf in jax.tree.leaves([variables for _, variables in predict.sets()]):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:12]


def predict_splits(
    predict: Predict, dataset: Dataset, with_train: bool, known: Arrays
) -> tuple[dict[str, Arrays], float]:
    """`logits [M, N, K]` and `labels [N]` of each split; for points in a plane, a "map" too.

    `known` has the logits of the splits that are not for `predict`. It also returns the seconds
    that the test split took for each example.
    """
    classes, seconds = len(dataset.info.class_names), {}

    def logits(inputs: Any, name: str) -> np.ndarray:
        started = time.perf_counter()
        found = np.asarray(known[name] if name in known else predict(inputs), np.float32)
        seconds[name] = (time.perf_counter() - started) / len(inputs)
        if found.ndim not in (2, 3) or found.shape[-2:] != (len(inputs), classes):
            raise InputError(
                f"A learner must predict logits [M, N, K] or [N, K], with N = {len(inputs)} and "
                f"K = {classes}; it gave {list(found.shape)}."
            )
        return checked_logits(found.reshape(-1, *found.shape[-2:]), f"{name} example")

    splits = dataset.held_out | ({"train": dataset.train} if with_train else {})
    saved = {
        name: {"logits": logits(split.inputs, name), "labels": split.labels}
        | ({} if split.groups is None else {"groups": split.groups})
        for name, split in splits.items()
    }
    if dataset.info.shape == (2,):
        points = np.asarray(dataset.train.inputs)
        margin = np.ptp(points, axis=0) / 5
        x, y = np.linspace(points.min(0) - margin, points.max(0) + margin, MAP_SIDE).T
        grid = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2).astype(np.float32)
        saved["map"] = {"logits": logits(grid, "map"), "x": x, "y": y}
        saved["map"] |= {"points": points, "labels": dataset.train.labels}
    return saved, seconds["test"]


def mistakes(test: Arrays, dataset: Dataset) -> dict[str, Arrays]:
    """For image files, the most confident mistakes on test, with their files' names.

    The pictures themselves stay out of the run's folder, which may be shared.
    """
    if not isinstance(files := dataset.originals, ImageFiles):
        return {}
    predictions = Predictions.from_logits(test["logits"], test["labels"])
    wrong = np.flatnonzero(~predictions.right)
    rows = wrong[np.argsort(-predictions.confidence[wrong], kind="stable")[:MOST_MISTAKES]]
    shown = {"logits": test["logits"][:, rows], "labels": test["labels"][rows]}
    return {
        "mistakes": shown | {"files": files.names[rows], "root": np.array(os.fsencode(files.root))}
    }


def as_predictions(saved: Arrays, class_names: Sequence[str] = ()) -> Predictions:
    """From the arrays of one of a run's splits."""
    predictions = Predictions.from_logits(saved["logits"], saved["labels"], class_names)
    return dataclasses.replace(predictions, groups=saved.get("groups"))


def summarize(saved: Mapping[str, Arrays], has_folds: bool = False) -> dict[str, Any]:
    """The temperature fitted on validation, and each split's metrics, as plain Python.

    Pretrained features often get every fold right. That says nothing of how confident to be, so
    the temperature is then left at 1.
    """
    splits = {name: as_predictions(arrays) for name, arrays in saved.items() if name != "map"}
    is_faultless = has_folds and splits["validation"].right.all()
    calibrator = Temperature() if is_faultless else Temperature().fit(splits["validation"])
    summary: dict[str, Any] = {"temperature": calibrator.temperature}
    for name, predictions in splits.items():
        sizes = np.bincount(predictions.labels, minlength=len(predictions.class_names))
        gaps = class_gaps(predictions)
        arrays = reliability(predictions)._asdict() | {"class_count": sizes, "class_gap": gaps}
        summary[name] = {
            **measured(predictions, calibrator.temperature),
            **{key: METRICS[key](predictions) for key in ("disagreement", "pairwise_kl")},
            **{key: array.tolist() for key, array in arrays.items()},
            "members": [measure(member) for member in predictions.members],
        }
    return summary


def measured(
    predictions: Predictions, temperature: float, more: Sequence[Metric] = ()
) -> dict[str, Any]:
    """The headline metrics and any `more`, with those after scaling by `temperature` as "scaled".

    Beside the number of examples, groups have how many independent ones they are worth.
    """
    sizes: dict[str, float] = {"n": len(predictions)}
    if predictions.groups is not None:
        sizes["effective_n"] = effective_count(predictions, predictions.right)
    scaled = Temperature(temperature).apply(predictions)
    return {**sizes, **measure(predictions, more), "scaled": measure(scaled, more)}


def validation_statistics(dataset: Dataset) -> Arrays:
    """The `FeatureSummary` of validation's image statistics, to test later inputs for a shift."""
    split, classes = dataset.held_out["validation"], np.arange(len(dataset.info.class_names))
    split = split.take(some_rows(len(split), groups=split.groups))
    statistics = statistics_of(split.inputs, dataset.framing)
    return vars(FeatureSummary.of(statistics, split.labels[:, None] == classes))


def default_class_measures(predictions: Predictions, result: dict[str, Any]) -> dict[str, Any]:
    """Of the probabilities that `predict` gives by default."""
    if is_supported(result["temperature"], result["validation"]):
        predictions = Temperature(result["temperature"]).apply(predictions)
    return class_measures(predictions)


def saved_predictions(folder: RunFolder, split: str) -> Predictions:
    """The members' logits on one of the run's splits, with its class names."""
    predictions = as_predictions(folder.predictions(split), Record.of(folder).data.class_names)
    model = model_of(folder) if folder.finished else ""
    return dataclasses.replace(predictions, origin=Origin(model, RAW))
