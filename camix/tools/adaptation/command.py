"""`camix adapt`."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camix.data.source import NONE
from camix.errors import InputError
from camix.files import OutputFiles, as_path
from camix.tools.adaptation import describe
from camix.tools.adaptation.adapter import Adaptation, adapt_predictions, adapter_of
from camix.tools.adaptation.given import ESTIMATE, Known
from camix.tools.calibration.calibration import Calibration
from camix.tools.files.columns import Columns
from camix.tools.files.given import read_unlabelled
from camix.tools.files.predictions import other_columns
from camix.tools.files.some_labels import read_some_labels


def adapt_command(args: argparse.Namespace) -> None:
    """`camix adapt`."""
    outputs = OutputFiles("adapt", args.force)
    outputs.check(args.out, args.model, args.input, args.labels, args.calibration)
    if not as_path(args.model).exists():
        raise InputError(f"There is no run or calibration {args.model}.")
    adapt = _adapt_run if as_path(args.model).is_dir() else _adapt_file
    found = adapt(args, _shares(args.shares) if args.shares else None)
    if args.out:
        outputs.write(args.out, f"{found.calibration.to_json()}\n".encode())
    print(json.dumps(describe.as_json(found)) if args.json else describe.describe(found))
    if args.out or found.calibration.is_adapted:
        note = f"Wrote {args.out}" if args.out else "Nothing is saved without --out."
        print(note, file=sys.stderr)


def _adapt_run(args: argparse.Namespace, shares: Any) -> Adaptation:
    from camix.runs.folder import RunFolder
    from camix.runtime import process
    from camix.tools.adaptation.adapt import (
        adapt_run,
        run_adapter,  # Slow to import.
    )

    process.configure()
    folder = RunFolder.of_finished_run(args.model)
    calibration = args.calibration and Calibration.load(args.calibration)
    adapter = run_adapter(folder, calibration, args.scaled)
    names, examples = adapter.classifier.model.read(args.input)
    are_files = Path(args.input).suffix.lower() not in (".npy", ".npz")
    known = Known(None, shares, args.group_column, args.weight_column, args.trust_labels)
    known = _with_labels(known, args, len(names), {"": names} if are_files else {})
    return adapt_run(folder, adapter, args.input, names, examples, known)


def _adapt_file(args: argparse.Namespace, shares: Any) -> Adaptation:
    if args.calibration:
        raise InputError(f"--calibration goes with a run, and {args.model} is no folder.")
    adapter = adapter_of(calibration := Calibration.load(args.model))
    named = Columns(group=args.group_column, weight=args.weight_column)
    predictions, reading = read_unlabelled(
        args.input, calibration, args.logits, named, trust_labels=args.trust_labels
    )
    columns = other_columns(reading) if args.labels else []
    names = {name: x.tolist() for name, x in columns if x.shape == (len(predictions),)}
    weights = reading.extras.get("weights")
    known = Known(None, shares, predictions.groups, weights, args.trust_labels)
    known = _with_labels(known, args, len(predictions), names)
    return adapt_predictions(adapter, predictions, known, reading.extras.get("seen"))


def _with_labels(
    known: Known, args: argparse.Namespace, count: int, names: Mapping[str, Sequence[str]]
) -> Known:
    """The file's weights and groups are passed over where the inputs have their own."""
    if not args.labels:
        return known
    group = NONE if isinstance(known.groups, np.ndarray) else args.group_column
    weight = NONE if isinstance(known.weights, np.ndarray) else args.weight_column
    named = Columns(args.label_column, group, weight)
    labels, reading = read_some_labels(Path(args.labels), count, names, named)
    print(reading, file=sys.stderr)
    return known._replace(labels=labels, label_groups=reading.extras.get("groups"))


def _shares(text: str) -> Any:
    """From `0.9,0.1`, or from `cat=0.9,dog=0.05`."""
    if text == ESTIMATE:
        return text
    try:
        if "=" not in text:
            return [*map(float, text.split(","))]
        items = [item.rpartition("=") for item in text.split(",")]
        shares = {name.strip(): float(share) for name, _, share in items}
    except ValueError:
        raise InputError(
            f"--shares takes estimate, or fractions as 0.9,0.1 or cat=0.9,dog=0.1; it is {text!r}."
        ) from None
    if len(shares) < len(items):
        raise InputError(f"--shares names a class twice: {text!r}.")
    return shares
