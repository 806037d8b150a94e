"""The predictions that a command is given: another framework's file, or a run's."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from camix.data.source import NONE
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.predictions import RAW, SCALED, Origin
from camix.posthoc import Temperature
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.from_arrays import with_sampling
from camix.tools.calibration.label_check import check_labels, check_not_sorted
from camix.tools.files import label_files
from camix.tools.files.columns import COMMAND_FLAGS, NOT_NAMED, Columns, is_called, respelt, role_of
from camix.tools.files.score_columns import is_top_score, read_scores
from camix.tools.files.score_values import Reading, common_total
from camix.tools.files.special_columns import Extras, has_fractions, take_truth, two_truths
from camix.tools.files.table_files import (
    Labels,
    holds_arrays,
    read_array,
    read_as_written,
    read_table,
)


def read(
    name: str, args: argparse.Namespace, calibration: Calibration | None = None
) -> tuple[Predictions, Reading]:
    """A file's predictions, or a run's on its test split. It says on stderr how it read them."""
    path, is_trusted = Path(name), args.trust_labels
    if path.is_dir() and (found := _of_run(path, calibration)):
        (predictions, reading), is_trusted = found, True
    else:
        path = path / "predictions" / "test.npz" if path.is_dir() else path
        labels = Path(args.labels) if args.labels else None
        named = Columns(args.label_column, _column(args.group_column), _column(args.weight_column))
        predictions, reading = read_predictions(path, args.logits, labels, named)
    if calibration:
        predictions = _named_as(calibration.class_names, predictions, reading)
    print(reading, file=sys.stderr)
    check_labels(predictions, is_trusted, rivals=reading.rivals)
    return predictions, reading


def read_predictions(
    path: Path, logits: bool = False, labels: Path | None = None, named: Columns = NOT_NAMED
) -> tuple[Predictions, Reading]:
    """The labelled predictions in a file, and how they were read.

    `logits` says what unmarked scores are. The true labels are in the file `labels`, if that is
    given. `named` has the columns or arrays that the user has named, in either file.
    """
    if labels is None:
        reading = _open(path, logits, named)
        column = take_truth(reading)
        reading.notes.append(f"{column.name} as the true label")
        predictions = read_scores(reading, truth := reading.as_labels(column), False)
        _check_is_no_prediction(reading, str(column.name), truth, predictions)
        return _with_extras(reading, predictions), reading

    reading = _open(path, logits, named._replace(label=""))
    truth, theirs, notes = label_files.read_labels(labels, named, reading.extras)
    reading.notes += notes
    ours = label_files.ids_in(reading, len(truth.codes))
    predictions = read_scores(reading, truth, False)
    ours = {name: x for name, x in ours.items() if name not in reading.scores}
    label_files.check_same_order(ours, theirs, path, labels)
    rivals = label_files.other_orders(ours, theirs, predictions, labels)
    weights = _weights(reading.extras)
    reading.rivals = {how: x if weights is None else x[weights > 0] for how, x in rivals.items()}
    return _with_extras(reading, predictions), reading


def read_unlabelled(
    name: str,
    calibration: Calibration,
    logits: bool,
    named: Columns,
    *,
    trust_labels: bool = False,
    only_warns: bool = False,
) -> tuple[Predictions, Reading]:
    """As `read`, for a file that `calibration` is to be applied to. Any labels are not read.

    The `calibration` settles what the labels otherwise would: which classes there are, and whether
    a single score is a class's probability or the confidence in a prediction. If the weights and
    groups serve a command that `only_warns` with them, unclear ones are left out.
    """
    reading = _open(Path(name), logits, named, calibration)
    columns = reading.columns
    # In a table, `label` beside the confidence in it is the predicted class.
    label_is_predicted = calibration.is_top_label or (
        not holds_arrays(reading.path)
        and "prediction" not in map(role_of, columns)
        and any(is_top_score(reading, column) for column in columns.values())
    )
    truths = ["truth"] if label_is_predicted else ["truth", "label", "class"]
    for key in [key for key in columns if role_of(key) in truths or is_called(key, named.label)]:
        if not has_fractions(columns[key]):
            del columns[key]
    predictions = _with_extras(reading, read_scores(reading, None, only_warns))
    predictions = _named_as(calibration.class_names, predictions, reading)
    print(reading, file=sys.stderr)
    check_not_sorted(predictions, trust_labels)
    return predictions, reading


def other_columns(reading: Reading) -> list[tuple[str, np.ndarray]]:
    """What a file that has been read holds beside its scores. A table's cells come as text."""
    is_one_array = reading.path.suffix.lower() == ".npy"
    return [] if is_one_array else read_as_written(reading, {*reading.scores})


def _open(path: Path, logits: bool, named: Columns, to_apply: Calibration | None = None) -> Reading:
    table = read_table(path, named._replace(flags=COMMAND_FLAGS))
    if "predictions" in table.others and "label_ids" in table.names:
        # What transformers' `Trainer.predict` gives are logits, unless the user has changed them.
        values = read_array(path, "predictions")
        if values.ndim == 3 and read_array(path, "label_ids").shape == values.shape[:2]:
            raise InputError(
                f"{path} has predictions {list(values.shape)} for each token of each text, and "
                "camix takes one row for each example. To judge the tokens, leave out the padding: "
                "keep = label_ids != -100; then save predictions[keep] and label_ids[keep]."
            )
        logits |= values.ndim == 2 and values.dtype.kind == "f" and not common_total(values[None])
    return Reading(**vars(table), logits=logits, calibration=to_apply)


def _check_is_no_prediction(
    reading: Reading, truth: str, labels: Labels, predictions: Predictions
) -> None:
    """Refuses a `label` that may be the predicted class, as a pipeline of transformers calls it.

    It may if it goes with the only score; or if it is always right, and an unread column holds
    classes too, under a name that the table of roles lacks.
    """
    if reading.named.label or role_of(truth) == "truth":
        return
    is_unpredicted = predictions.predicted.all() and (predictions.labels == 0).sum() >= 5
    if reading.positive and is_unpredicted and reading.scores == ["score"]:
        raise InputError(
            f"In {reading.path}, score is never under a half, so {truth} seems to be the predicted "
            "class and score its own. Give the true labels with --labels=FILE; or, if these are "
            f"they, add {reading.named.flag('label', truth)}."
        )
    if not predictions.right.all():
        return
    classes = {*predictions.class_names, *labels.names}
    for name, column in reading.columns.items():
        if role_of(name) in (None, "class") and column.notna().all() and not has_fractions(column):
            other = Labels.of(column)
            if set(other.names) <= classes and not labels.means_the_same_as(other):
                raise two_truths(reading, truth, name)


def _with_extras(reading: Reading, predictions: Predictions) -> Predictions:
    """`predictions` with the extras that were read. Training examples are left out, and counted."""
    reading.columns.clear()  # The rest is not needed, and may be large.
    extras, named = reading.extras, reading.named
    for kind, name, found in [
        ("group", named.group, extras.groups),
        ("weight", named.weight, extras.weights),
    ]:
        if name not in ("", NONE) and found is None:
            raise InputError(f"{reading.path} has no {name!r}, which --{kind}-column names.")
    unknown = Origin(calibration=RAW if predictions.are_logits else "")
    origin = _runs_origin(reading.path) or extras.origin or unknown
    predictions = dataclasses.replace(predictions, origin=origin)
    if reading.calibration:  # Every row is kept.
        return dataclasses.replace(predictions, groups=extras.groups)
    if (seen := extras.seen) is not None and seen.any():
        if seen.all():
            raise InputError(
                f"The model has trained on all {len(seen):,} examples of {reading.path}, or was "
                "fitted to them, so they say nothing of its confidence. Predict new ones."
            )
        reading.notes.append(f"left out {seen.sum():,} examples that the model was fitted to")
    return with_sampling(predictions, _weights(extras), extras.groups)


def _weights(extras: Extras) -> np.ndarray | None:
    """The rows' weights `[N]`, with 0 for those that the model was fitted to."""
    if extras.seen is None:
        return extras.weights
    return ~extras.seen * (1.0 if extras.weights is None else extras.weights)


def _named_as(expected: Sequence[str], predictions: Predictions, reading: Reading) -> Predictions:
    """With its classes spelt as `expected`. Columns without names are taken in that order."""
    names = respelt(predictions.class_names, expected)
    if not reading.names_classes and len(names) == len(expected) and names != tuple(expected):
        reading.notes.append("its columns as the calibration's classes, in order")
        names = tuple(expected)
    return dataclasses.replace(predictions, class_names=names)


def _runs_origin(path: Path) -> Origin | None:
    """That of a run's raw predictions, if the file is one of that run's."""
    home = path.resolve().parent
    if home.name != "predictions" or not (home.parent / "result.json").exists():
        return None
    from camix.runs.folder import SPLITS, RunFolder  # Slow to import.
    from camix.runs.record import model_of

    folder = RunFolder(home.parent)
    is_ours = path.name in (f"{split}.npz" for split in SPLITS) and folder.is_ours()
    return Origin(model_of(folder), RAW) if is_ours else None


def _column(flag: str | None) -> str:
    """A flag that is left empty says that there is no such column."""
    return "" if flag is None else flag or NONE


def _of_run(path: Path, calibration: Calibration | None) -> tuple[Predictions, Reading] | None:
    from camix.runs.folder import RunFolder
    from camix.runs.summary import saved_predictions  # Slow to import.

    folder = RunFolder(path)
    folder.settle()
    if not folder.is_ours():
        return None
    predictions, notes = saved_predictions(folder, "test"), ["the run's logits and labels"]
    if calibration and calibration.origin.calibration == SCALED:
        scaled = Temperature(folder.read("result.json")["temperature"]).apply(predictions)
        predictions = dataclasses.replace(scaled, origin=Origin(scaled.origin.model, SCALED))
        notes.append("scaled, as the calibration's were")
    return predictions, Reading(path / "predictions" / "test.npz", NOT_NAMED, notes=notes)
