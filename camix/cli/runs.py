"""The commands on one run: `train`, `evaluate` and `predict`."""

import argparse
import sys
import warnings

from camix.cli.startup import start
from camix.data.dataset import load_dataset
from camix.errors import InputError
from camix.report.formats import to_csv
from camix.report.run import describe_result, describe_shift
from camix.runs.config import load_config
from camix.runs.folder import RunFolder, as_path, write_atomically
from camix.training import hosts, process, run, shift
from camix.training.classifier import load


def train_command(args: argparse.Namespace) -> None:
    config = load_config(args.config, args.overrides)
    start(args)
    result = run.train(config, args.workdir, args.rerun)
    if hosts.is_writer():
        print(describe_result(result))


def evaluate_command(args: argparse.Namespace) -> None:
    folder = RunFolder.of_finished_run(args.workdir)
    if fixed := sorted(set(args.overrides) - {"data.dir", "data.corruptions"}):
        raise InputError(
            f"{fixed[0]} is fixed by training. Only data.dir and data.corruptions can be set."
        )
    if not args.shift:
        print(describe_result(folder.read("result.json")))
        return
    process.configure()
    config = folder.config(args.overrides)
    dataset = load_dataset(**config.data)
    if dataset.info.fingerprint != folder.read("run.json")["data"]["fingerprint"]:
        warnings.warn(f"The data has changed since {folder.path} was trained.", stacklevel=1)
    shift.evaluate_shift([folder], config, dataset)
    print(describe_shift(folder.read("shift.json")))


def predict_command(args: argparse.Namespace) -> None:
    if args.out and as_path(args.out) == as_path(args.input):
        raise InputError("--out would overwrite the input. Name another file.")
    process.configure()
    found = load(args.workdir).predict(args.input, args.scaled)
    rows = zip(found.inputs, found.class_name, found.confidence, found.disagreement, strict=True)
    content = to_csv(["input", "class", "confidence", "disagreement"], rows)
    if args.out:
        write_atomically(as_path(args.out), content)
        print(f"Wrote {len(found.inputs):,} predictions to {args.out}", file=sys.stderr)
    else:
        print(content.decode(), end="")
