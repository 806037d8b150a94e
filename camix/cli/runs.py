"""The commands on one run: `train`, `predict` and `export`."""

import argparse
import sys
from pathlib import PurePath
from typing import Any

import numpy as np

from camix.cli.paths import check_output
from camix.cli.startup import start
from camix.errors import InputError
from camix.evaluation import export
from camix.evaluation.classifier import Classified, Decided, class_order
from camix.files import as_path, write_atomically
from camix.posthoc.calibration import Calibration
from camix.report.formats import to_csv
from camix.report.run import describe_result
from camix.runs.config import load_config
from camix.runs.folder import RunFolder
from camix.runs.load import load, load_model
from camix.runs.run import train
from camix.runtime import hosts, process
from camix.runtime.progress import say


def train_command(args: argparse.Namespace) -> None:
    """`camix train`."""
    process.configure()  # Before the user's files run: they may import what starts threads.
    config = load_config(args.config, args.overrides)
    start(args)
    _print(describe_result(train(config, args.workdir, args.rerun)))


def predict_command(args: argparse.Namespace) -> None:
    """`camix predict`."""
    check_output(args.out, args.input, args.calibration)
    if args.scaled and args.calibration:
        raise InputError("--calibration has its own calibrator. Leave out --scaled.")
    process.configure()
    calibration = args.calibration and Calibration.load(args.calibration)
    classifier = load(args.workdir)
    found: Classified | Decided
    if calibration:
        found = classifier.decide(args.input, calibration)
    else:
        found = classifier.predict(args.input, args.scaled)
    columns: dict[str, Any] = {
        "input": found.inputs,
        "class": found.class_name,
        "confidence": found.confidence,
        "disagreement": found.disagreement,
    }
    if isinstance(found, Decided):
        from camix.scoring.output import decision_columns  # It imports pandas.

        columns |= decision_columns(found, classifier.class_names)
        if found.unfamiliar is not None:
            say(
                f"{found.unfamiliar.sum():,} of {len(found.inputs):,} inputs are unfamiliar, at a "
                f"false-alarm rate of {100 * calibration.false_alarms:g}%."
            )
    if args.probs:
        columns |= _probability_columns(found, list(classifier.class_names))
    content = to_csv(list(columns), zip(*columns.values(), strict=True))
    if not args.out:
        _print(content.decode(), end="")
    elif hosts.is_writer():
        write_atomically(as_path(args.out), content)
        print(f"Wrote {len(found.inputs):,} predictions to {args.out}", file=sys.stderr)


def export_command(args: argparse.Namespace) -> None:
    """`camix export`."""
    check_output(args.out, args.calibration)
    export.check_can_export()
    folder = RunFolder.of_finished_run(args.workdir)
    calibration = Calibration.load(args.calibration) if args.calibration else None
    model = load_model(folder)
    order = np.arange(len(model.info.class_names))
    if calibration:
        order = class_order(calibration, model.info.class_names, folder.read("result.json"))
    content = export.to_onnx(model, calibration, order)
    write_atomically(as_path(args.out), content)
    print(f"Wrote {args.out} ({len(content) / 1e6:,.1f} MB)", file=sys.stderr)


def _probability_columns(found: Classified | Decided, classes: list[str]) -> dict[str, Any]:
    """Each class's probability; and the true label, if every image is in one class's folder."""
    homes = [set(PurePath(name).parts[:-1]) & set(classes) for name in found.inputs]
    is_labelled = all(len(home) == 1 for home in homes)
    labels = {"true_label": [home.pop() for home in homes]} if is_labelled else {}
    return labels | {f"prob_{name}": x for name, x in zip(classes, found.probs.T, strict=True)}


def _print(text: str, end: str = "\n") -> None:
    if hosts.is_writer():
        print(text, end=end)
