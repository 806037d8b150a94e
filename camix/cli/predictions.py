"""The predictions that a command is given: a file's, or a run's."""

import argparse
import sys
from pathlib import Path

from camix.metrics import Predictions
from camix.posthoc.calibration import Calibration
from camix.scoring.files import named_as, read_predictions
from camix.scoring.reading import Reading


def read(
    name: str, args: argparse.Namespace, calibration: Calibration | None = None
) -> Predictions:
    """A file's predictions, or a run's on its test split. It says on stderr how it read them."""
    path = Path(name)
    if path.is_dir():
        from camix.runs.calibrate import saved_predictions  # Slow to import.
        from camix.runs.folder import RunFolder

        folder = RunFolder(path)
        folder.settle()
        path = path / "predictions" / "test.npz"
    if path != Path(name) and folder.is_ours():
        predictions = saved_predictions(folder, "test")
        reading = Reading(path, notes=["the run's logits and labels"])
    else:
        labels = Path(args.labels) if args.labels else None
        predictions, reading = read_predictions(path, args.logits, labels, args.label_column)
    if calibration:
        predictions = named_as(calibration.class_names, predictions, reading)
    print(reading, file=sys.stderr)
    return predictions
