"""The predictions that a command is given: a file's, or a run's."""

import argparse
import dataclasses
import sys
from pathlib import Path

from camix.data.source import NONE
from camix.metrics import Predictions
from camix.metrics.predictions import RAW, SCALED, Origin
from camix.posthoc import Temperature
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_check import check_labels, check_not_sorted
from camix.tools.files import predictions as files
from camix.tools.files.columns import Columns
from camix.tools.files.predictions import named_as, read_predictions
from camix.tools.files.reading import Reading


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
        predictions = with_runs_origin(path, predictions)
    if calibration:
        predictions = named_as(calibration.class_names, predictions, reading)
    print(reading, file=sys.stderr)
    check_labels(predictions, is_trusted, rivals=reading.rivals)
    return predictions, reading


def read_unlabelled(
    name: str,
    calibration: Calibration,
    logits: bool,
    named: Columns,
    *,
    trust_labels: bool = False,
    only_warns: bool = False,
) -> tuple[Predictions, Reading]:
    """As `read`, for a file that `calibration` is to be applied to."""
    predictions, reading = files.read_unlabelled(Path(name), calibration, logits, named, only_warns)
    predictions = named_as(
        calibration.class_names, with_runs_origin(Path(name), predictions), reading
    )
    print(reading, file=sys.stderr)
    check_not_sorted(predictions, trust_labels)
    return predictions, reading


def with_runs_origin(path: Path, predictions: Predictions) -> Predictions:
    """The `predictions` of a file, which are a run's raw ones if the file is one of that run's."""
    home = path.resolve().parent
    if home.name != "predictions" or not (home.parent / "result.json").exists():
        return predictions
    from camix.runs.folder import SPLITS, RunFolder  # Slow to import.
    from camix.runs.record import model_of

    if path.name not in (f"{x}.npz" for x in SPLITS) or not RunFolder(home.parent).is_ours():
        return predictions
    return dataclasses.replace(predictions, origin=Origin(model_of(RunFolder(home.parent)), RAW))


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
    return predictions, Reading(path / "predictions" / "test.npz", notes=notes)
