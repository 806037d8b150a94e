"""`camix evaluate`."""

import argparse
import json
import warnings
from typing import Any

from camix.errors import InputError
from camix.evaluation.classifier import Model
from camix.evaluation.familiar import separation
from camix.evaluation.labelled import read_labelled
from camix.evaluation.shift import measured
from camix.metrics import Predictions
from camix.report.run import describe_new_data, describe_result, describe_separation, describe_shift
from camix.runs import record
from camix.runs.familiar import familiar_of
from camix.runs.folder import RunFolder
from camix.runs.load import load_model
from camix.runs.run import Run
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runtime import hosts, process
from camix.runtime.progress import say

_FREE_KEYS = ("data.dir", "data.corruptions", "data.corruption_limit")


def evaluate_command(args: argparse.Namespace) -> None:
    """`camix evaluate`."""
    folder = RunFolder.of_finished_run(args.workdir)
    if fixed := sorted(set(args.overrides).difference(_FREE_KEYS)):
        raise InputError(
            f"{fixed[0]} is fixed by training. Only {', '.join(_FREE_KEYS)} can be set."
        )
    if args.shift and (args.data or args.ood):
        raise InputError(
            "--shift corrupts the run's own test split. Run it without --data or --ood."
        )
    is_part = args.split != "test" or args.limit
    if is_part and not args.shift:
        raise InputError(
            "--split and --limit choose the images that --shift corrupts. Add --shift."
        )
    found = result = folder.read("result.json")
    if args.shift or args.data or args.ood:
        process.configure()
    if args.shift:
        run = Run(folder.config(args.overrides), folder)
        if not record.data_of(folder).is_same_data(run.dataset.info):
            warnings.warn(f"The data has changed since {folder.path} was trained.", stacklevel=1)
        if is_part:
            found = evaluate_part(folder, run.config, run.dataset, args.split, args.limit)
        else:
            evaluate_shift([folder], run.config, run.dataset)
            found = folder.read("shift.json")
        text = describe_shift(found, result["test"]["n"])
    elif args.data or args.ood:
        found, text = _on_new_data(folder, load_model(folder), args)
    else:
        text = describe_result(result)
    if hosts.is_writer():
        print(json.dumps(found) if args.json else text)


def _on_new_data(
    folder: RunFolder, model: Model, args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """The measures of --data, or else of the test split; and how --ood stands apart from that."""
    data, ood = args.data, args.ood
    names, temperature = model.info.class_names, folder.read("result.json")["temperature"]
    strangers = model.read(ood)[1] if ood else None
    if data:
        split, reading = read_labelled(data, names)
        say(reading)
        logits, *features = model.outputs(model.read(split.inputs)[1], with_features=bool(ood))
        labels = split.labels
    else:
        logits, labels = map(folder.predictions("test").__getitem__, ("logits", "labels"))
    found = measured(Predictions.from_logits(logits, labels, names), temperature)
    texts = [describe_new_data(data or "test", found, temperature)]
    if strangers is not None:
        familiar = familiar_of(folder, model, args.overrides)
        distances = familiar.distances(features[0]) if data else familiar.test
        their_logits, their_features = model.outputs(strangers)
        theirs = their_logits, familiar.distances(their_features)
        found |= {"ood": separation((logits, distances), theirs), "n_ood": len(strangers)}
        texts.append(describe_separation(found))
    return found, "\n\n".join(texts)
