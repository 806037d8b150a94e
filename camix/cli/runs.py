"""The commands on one run: `train`, `evaluate` and `predict`."""

import argparse
import sys
import warnings
from pathlib import PurePath
from typing import Any

from camix.cli.startup import start
from camix.errors import InputError
from camix.evaluation.classifier import Classified
from camix.files import as_path, write_atomically
from camix.report.formats import to_csv
from camix.report.run import describe_result, describe_shift
from camix.runs import record
from camix.runs.config import load_config
from camix.runs.folder import RunFolder
from camix.runs.load import load
from camix.runs.run import Run, train
from camix.runs.shift import evaluate_shift
from camix.runtime import hosts, process


def train_command(args: argparse.Namespace) -> None:
    """`camix train`."""
    process.configure()  # Before the user's files run: they may import what starts threads.
    config = load_config(args.config, args.overrides)
    start(args)
    _print(describe_result(train(config, args.workdir, args.rerun)))


def evaluate_command(args: argparse.Namespace) -> None:
    """`camix evaluate`."""
    folder = RunFolder.of_finished_run(args.workdir)
    if fixed := sorted(set(args.overrides) - {"data.dir", "data.corruptions"}):
        raise InputError(
            f"{fixed[0]} is fixed by training. Only data.dir and data.corruptions can be set."
        )
    result = folder.read("result.json")
    if not args.shift:
        print(describe_result(result))
        return
    process.configure()
    run = Run(folder.config(args.overrides), folder)
    if not record.data_of(folder).is_same_data(run.dataset.info):
        warnings.warn(f"The data has changed since {folder.path} was trained.", stacklevel=1)
    evaluate_shift([folder], run.config, run.dataset)
    _print(describe_shift(folder.read("shift.json"), result["test"]["n"]))


def predict_command(args: argparse.Namespace) -> None:
    """`camix predict`."""
    if args.out and as_path(args.out) == as_path(args.input):
        raise InputError("--out would overwrite the input. Name another file.")
    process.configure()
    classifier = load(args.workdir)
    found = classifier.predict(args.input, args.scaled)
    columns: dict[str, Any] = {
        "input": found.inputs,
        "class": found.class_name,
        "confidence": found.confidence,
        "disagreement": found.disagreement,
    }
    if args.probs:
        columns |= _probability_columns(found, list(classifier.class_names))
    content = to_csv(list(columns), zip(*columns.values(), strict=True))
    if not args.out:
        _print(content.decode(), end="")
    elif hosts.is_writer():
        write_atomically(as_path(args.out), content)
        print(f"Wrote {len(found.inputs):,} predictions to {args.out}", file=sys.stderr)


def _probability_columns(found: Classified, classes: list[str]) -> dict[str, Any]:
    """Each class's probability; and the true label, if every image is in one class's folder."""
    homes = [set(PurePath(name).parts[:-1]) & set(classes) for name in found.inputs]
    is_labelled = all(len(home) == 1 for home in homes)
    labels = {"true_label": [home.pop() for home in homes]} if is_labelled else {}
    return labels | {f"prob_{name}": x for name, x in zip(classes, found.probs.T, strict=True)}


def _print(text: str, end: str = "\n") -> None:
    if hosts.is_writer():
        print(text, end=end)
