"""`camix adapt`."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from camix.adaptation.adapter import Adaptation, adapt_predictions
from camix.adaptation.given import Known, without_seen
from camix.cli.predictions import read_unlabelled
from camix.data import arrays
from camix.data.column_names import Columns
from camix.data.groups import NONE
from camix.errors import InputError
from camix.files import as_path
from camix.outputs import Outputs
from camix.posthoc.calibration import Calibration
from camix.report import adaptation
from camix.scoring import files
from camix.scoring.some_labels import check_has_no_weights, read_some_labels


def adapt_command(args: argparse.Namespace) -> None:
    """`camix adapt`."""
    outputs = Outputs("adapt", args.force)
    outputs.check(args.out, args.model, args.input, args.labels, args.calibration)
    if not as_path(args.model).exists():
        raise InputError(f"There is no run or calibration {args.model}.")
    adapt = _adapt_run if as_path(args.model).is_dir() else _adapt_file
    found, given = adapt(args, _shares(args.shares) if args.shares else None)
    outputs.write(args.out, f"{found.calibration.to_json()}\n".encode())
    print(json.dumps(adaptation.as_json(found)) if args.json else adaptation.describe(found, given))
    print(f"Wrote {args.out}", file=sys.stderr)


def _adapt_run(args: argparse.Namespace, shares: Any) -> tuple[Adaptation, Calibration]:
    from camix.cli.predict import groups_of  # Slow to import.
    from camix.runs.adapt import adapt_run, run_adapter
    from camix.runs.folder import RunFolder
    from camix.runtime import process

    process.configure()
    folder = RunFolder.of_finished_run(args.model)
    calibration = args.calibration and Calibration.load(args.calibration)
    adapter = run_adapter(folder, calibration, args.scaled)
    names, examples = adapter.classifier.model.read(args.input)
    are_files = Path(args.input).suffix.lower() not in (".npy", ".npz")
    if Path(args.input).suffix.lower() == ".npz":
        check_has_no_weights(arrays.list_arrays(Path(args.input)), args.input, args.weight_column)
    labels = _labels(args, len(names), {"": names} if are_files else {}, args.weight_column)
    groups = groups_of(folder, Path(args.input), names, adapter.classifier.class_names)
    return adapt_run(folder, adapter, examples, Known(labels, shares, groups)), adapter.calibration


def _adapt_file(args: argparse.Namespace, shares: Any) -> tuple[Adaptation, Calibration]:
    if args.calibration:
        raise InputError(f"--calibration goes with a run, and {args.model} is no folder.")
    calibration, named = Calibration.load(args.model), Columns(weight=args.weight_column)
    predictions, reading = read_unlabelled(args.input, calibration, args.logits, named)
    columns = files.other_columns(reading) if args.labels else []
    names = {name: x.tolist() for name, x in columns if x.shape == (len(predictions),)}
    weights = reading.extras.get("weights")
    labels = _labels(args, len(predictions), names, args.weight_column if weights is None else NONE)
    if labels is not None and "seen" in reading.extras:
        labels = without_seen(labels, reading.extras["seen"], calibration.class_names)
    known = Known(labels, shares, predictions.groups, weights)
    return adapt_predictions(calibration, predictions, known), calibration


def _labels(
    args: argparse.Namespace, count: int, names: Mapping[str, Sequence[str]], weight_column: str
) -> Any:
    if not args.labels:
        return None
    named = Columns(args.label_column, weight=weight_column)
    labels, reading = read_some_labels(Path(args.labels), count, names, named)
    print(reading, file=sys.stderr)
    return labels


def _shares(text: str) -> Any:
    """From `0.9,0.1`, or from `cat=0.9,dog=0.05`."""
    try:
        if "=" not in text:
            return [*map(float, text.split(","))]
        items = [item.rpartition("=") for item in text.split(",")]
        shares = {name.strip(): float(share) for name, _, share in items}
    except ValueError:
        raise InputError(
            f"--shares takes fractions, as 0.9,0.1 or as cat=0.9,dog=0.05; it is {text!r}."
        ) from None
    if len(shares) < len(items):
        raise InputError(f"--shares names a class twice: {text!r}.")
    return shares
