"""`camix evaluate`."""

import argparse
import dataclasses
import json
from typing import Any

import numpy as np

from camix.data import groups, marks
from camix.data.column_names import Columns
from camix.data.source import Split
from camix.errors import InputError
from camix.evaluation.classifier import Model
from camix.evaluation.inputs import read_labelled
from camix.evaluation.novelty import separation
from camix.evaluation.shift import measured
from camix.metrics import Predictions
from camix.metrics.classes import class_measures
from camix.plugins import chosen
from camix.posthoc import Temperature
from camix.posthoc.temperature import is_supported
from camix.report.classes import describe_classes
from camix.report.run import (
    describe_new_data,
    describe_result,
    describe_separation,
    describe_shift,
    describe_strangers,
)
from camix.runs import record, strangers
from camix.runs.calibrate import saved_predictions
from camix.runs.data import familiar_of, were_seen
from camix.runs.folder import RunFolder
from camix.runs.load import load_model
from camix.runs.run import RunJob
from camix.runs.shift import evaluate_part, evaluate_shift
from camix.runtime import hosts, process
from camix.runtime.progress import say

_FREE_KEYS = ("data.dir", "data.corruptions", "data.corruption_limit", "data.ood")
_OF_NEW_DATA = ("data.group_column", "data.weight_column")


def evaluate_command(args: argparse.Namespace) -> None:
    """`camix evaluate`."""
    folder = RunFolder.of_finished_run(args.workdir)
    free = (*_FREE_KEYS, *_OF_NEW_DATA) if args.data else _FREE_KEYS
    if fixed := sorted(set(args.overrides).difference(free)):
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
    if args.shift or args.data or args.ood or "data.ood" in args.overrides:
        process.configure()
    if "data.ood" in args.overrides:
        with folder.lock():
            strangers.evaluate(folder, folder.config(args.overrides))
    if args.shift:
        run = RunJob(folder.config(args.overrides), folder)
        if not (args.reuse or record.data_of(folder).is_same_data(run.dataset.info)):
            raise InputError(
                f"The data has changed since {folder.path} was trained, so its test split may hold "
                "training examples. Restore it, or train again with --rerun; or add --reuse."
            )
        if is_part:
            found = evaluate_part(folder, run.config, run.dataset, args.split, args.limit)
        else:
            evaluate_shift([folder], run.config, run.dataset)
            found = folder.read("shift.json")
        text = describe_shift(found, result["test"]["n"])
    elif args.data or args.ood:
        found, text = _on_new_data(folder, load_model(folder), args)
    else:
        each = _class_measures(saved_predictions(folder, "test"), result)
        found = result | {"test": result["test"] | each}
        sets = strangers.saved(folder)
        found |= {"strangers": sets} if sets else {}
        parts = describe_result(result), describe_classes(each, ", on test")
        text = "\n\n".join([*parts, *describe_strangers(sets)])
    if hosts.is_writer():
        print(json.dumps(found) if args.json else text)


def _on_new_data(
    folder: RunFolder, model: Model, args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """The measures of --data, or else of the test split; and how --ood stands apart from that."""
    data, ood = args.data, args.ood
    names, result = model.info.class_names, folder.read("result.json")
    overrides = {key: value for key, value in args.overrides.items() if key in _FREE_KEYS}
    others = model.read(strangers.strangers_at(ood, folder.config(overrides)))[1] if ood else None
    left_out = {}
    if data:
        keys = folder.config(args.overrides).data  # Its columns are the run's, unless a flag says.
        columns = Columns(group=keys.group_column, weight=keys.weight_column)
        split, reading = read_labelled(chosen(data, {}), names, columns)
        say(reading)
        new = _unseen(folder, model, split, overrides)
        left_out = {"n_seen_in_training": len(split) - len(new)}
        logits, *features = model.outputs(new.inputs, with_features=bool(ood))
        predictions = Predictions.from_logits(logits, new.labels, names)
        predictions = dataclasses.replace(predictions, groups=new.groups)
    else:
        predictions = saved_predictions(folder, "test")
        logits = np.asarray(predictions.scores)
    found = measured(predictions, result["temperature"]) | _class_measures(predictions, result)
    found |= left_out
    texts = [
        describe_new_data(data or "test", found, result["temperature"]),
        describe_classes(found),
    ]
    if others is not None:
        familiar = familiar_of(folder, model, overrides)
        distances = familiar.distances(features[0]) if data else familiar.test
        their_logits, their_features = model.outputs(others)
        theirs = their_logits, familiar.distances(their_features)
        found |= {"ood": separation((logits, distances), theirs), "n_ood": len(others)}
        texts.append(describe_separation(found))
    return found, "\n\n".join(texts)


def _unseen(folder: RunFolder, model: Model, split: Split, overrides: dict[str, Any]) -> Split:
    """The examples that the run has not trained on, as the model takes them, in their groups."""
    examples = model.read(split.inputs)[1]
    group_marks = marks.of_groups(split.groups, len(split))
    own = np.column_stack([model.marks(examples), group_marks])
    is_seen = were_seen(folder, own, overrides)
    if is_seen.all():
        flag = f" If its groups only share their names, add {groups.GROUP_FLAG}=none."
        raise InputError(
            f"The run has trained on all {len(split):,} of these examples, or on their groups. "
            f"Give it new ones.{'' if split.groups is None else flag}"
        )
    if is_seen.any():
        say(f"Left out {is_seen.sum():,} examples: the run has trained on them, or on their group.")
    numbers = groups.connected(own if folder.config().data.copies == "together" else own[:, -1:])
    found = Split(examples, split.labels, groups=numbers).take(np.flatnonzero(~is_seen))
    is_grouped = len(np.unique(numbers[~is_seen])) < len(found)
    return found if is_grouped else dataclasses.replace(found, groups=None)


def _class_measures(predictions: Predictions, result: dict[str, Any]) -> dict[str, Any]:
    """Of the probabilities that `predict` gives by default."""
    if is_supported(result["temperature"], result["validation"]):
        predictions = Temperature(result["temperature"]).apply(predictions)
    return class_measures(predictions)
