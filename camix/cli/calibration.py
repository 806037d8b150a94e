"""The commands that turn a score into a decision: `calibrate` and `apply`."""

import argparse
import dataclasses
import sys
import warnings
from typing import Any

from camix import plugins
from camix.cli.predictions import read, read_unlabelled
from camix.data.column_names import Columns
from camix.errors import InputError
from camix.files import as_path
from camix.metrics import Predictions
from camix.metrics.arrays import with_sampling
from camix.metrics.origin import Origin
from camix.outputs import Outputs, format_of
from camix.plugins.trust import UntrustedCode
from camix.posthoc import fitting
from camix.posthoc.calibration import Calibration, warning_about
from camix.posthoc.reference import sample_of
from camix.report.calibration import describe
from camix.scoring import files, output


def calibrate_command(args: argparse.Namespace) -> None:
    """`camix calibrate`."""
    outputs = Outputs("calibrate", args.force)
    outputs.check(args.out, args.file, args.labels)
    options: Any = {
        field.name: getattr(args, field.name) for field in dataclasses.fields(fitting.Request)
    }
    request = fitting.Request(**options | {"method": plugins.chosen(args.method, {})})
    if as_path(args.file).is_dir():
        calibration, summary = _calibrate_run(args.file, request)
    else:
        predictions, _ = read(args.file, args)
        calibration = fitting.fit(predictions, request)
        pair = fitting.before_and_after(predictions, request, calibration)
        where = "the other half" if request.has_guarantee else "cross-validation"
        summary = describe(calibration, *pair, where, source=where)
    outputs.write(args.out, f"{calibration.to_json()}\n".encode())
    print(summary)
    print(f"Wrote {args.out}", file=sys.stderr)


def _calibrate_run(workdir: str, request: fitting.Request) -> tuple[Calibration, str]:
    from camix.runs import calibrate  # Slow to import.
    from camix.runs.data import familiar_of
    from camix.runs.folder import RunFolder
    from camix.runs.load import load_model

    folder = RunFolder.of_finished_run(workdir)
    calibration, source = calibrate.calibrate_run(folder, request)
    test: Predictions = calibrate.saved_predictions(folder, "test")
    summary = describe(calibration, test, calibration.calibrated(test), "the test split", source)
    if not folder.checkpoints.folders():
        return calibration, summary
    try:
        familiar_of(folder, load_model(folder)).threshold(request.false_alarms)
    except UntrustedCode:
        raise
    except InputError as error:
        warnings.warn(f"{error} So `predict` cannot flag unfamiliar inputs.", stacklevel=1)
        return calibration, summary
    return calibration, (
        f"{summary}\n`predict` flags inputs that are unlike the training data, with false alarms "
        f"on at most {100 * request.false_alarms:g}% of familiar ones."
    )


def apply_command(args: argparse.Namespace) -> None:
    """`camix apply`."""
    outputs = Outputs("apply", args.force)
    outputs.check(args.out, args.file, args.calibration)
    writers = {"csv": output.as_csv, "npz": output.as_npz}
    write = writers[format_of("--out", args.out, *writers)]
    calibration = Calibration.load(args.calibration)
    named = Columns(args.label_column)
    predictions, reading = read_unlabelled(
        args.file, calibration, args.logits, named, trust_labels=args.trust_labels, only_warns=True
    )
    origin = Origin(predictions.origin.model or calibration.origin.model, calibration.digest)
    found = calibration.decide(calibration.calibrated(predictions))
    predictions = with_sampling(predictions, reading.extras.get("weights"), None)
    sample, reference = calibration.calibrated(sample_of(predictions)), calibration.reference
    if reference and reference.compare(sample, calibration.class_names).shifted:
        warnings.warn(warning_about(calibration), stacklevel=1)
    del predictions
    content = write(files.other_columns(reading), found, calibration.class_names, origin)
    outputs.write(args.out, content)
    print(f"Wrote {len(found.confidence):,} predictions to {args.out}", file=sys.stderr)
