"""The forms of `camix evaluate` that take new data, strangers or a calibration."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from camix.cli.evaluate import FREE_KEYS, job_for_shift
from camix.data import example_hashes
from camix.data.corrupted_sets import clean_set
from camix.data.source import Split
from camix.errors import InputError
from camix.metrics import Predictions
from camix.plugins import chosen
from camix.report.formats import printable
from camix.report.run import describe_classes, describe_new_data, describe_separation
from camix.runs.exposure import dataset_of, uses_of
from camix.runs.folder import RunFolder
from camix.runs.load import load_model, saved_predictions
from camix.runs.model import Model
from camix.runs.novelty import separation
from camix.runs.ood import familiar_of, ood_inputs
from camix.runs.summary import default_class_measures, measured
from camix.runtime.progress import say
from camix.tools.adaptation import evaluation
from camix.tools.adaptation.adapt import run_adapter, try_adapting
from camix.tools.adaptation.describe import trials_table
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_check import check_labels
from camix.tools.calibration.score import describe
from camix.tools.calibration.scorecard import decision_measures, scorecard, unfitted_rows
from camix.tools.calibration.shift_test import FEWEST_INPUTS
from camix.tools.files.columns import GROUP_FLAG, Columns
from camix.tools.files.inputs import read_labelled
from camix.tools.predict.classifier import load


def evaluate(folder: RunFolder, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """What `camix evaluate` prints for --data, --ood, --calibration or --adapt: JSON, and text."""
    calibration = Calibration.load(args.calibration) if args.calibration else None
    if args.shift:
        job = job_for_shift(folder, args)
        found = try_adapting(folder, job.config, job.dataset, args.split, args.limit, calibration)
        where = f"the {args.split} split, and {found['source']} corruptions of it"
        return found, describe_trials(found["trials"], where)
    if args.adapt:
        return with_adaptation(folder, calibration, args)
    if calibration:
        return with_calibration(folder, calibration, args)
    return as_it_is(folder, load_model(folder), args)


def with_calibration(
    folder: RunFolder, calibration: Calibration, args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """As `camix score --calibration`, on --data or test. "before" has what `predict` gives."""
    classifier, name = load(folder.path), args.data or "test"
    left_out, own = dict[str, int](), None
    if args.data:
        split, own, left_out = _new_data(folder, classifier.model, args)
        logits = classifier.model.logits(split.inputs)
        saved: dict[str, Any] = {"logits": logits, "labels": split.labels, "groups": split.groups}
    else:
        saved = folder.predictions("test")
    renewed, model = saved["logits"], classifier.model_for(calibration)
    if calibration.renewal is not None:
        if not args.data:
            split = clean_set(dataset_of(folder, args.overrides), "test")
        renewed = model.logits(model.read(split.inputs)[1])
    given = classifier.uncalibrated(saved["logits"], classifier.is_scaled(args.scaled, calibration))
    is_fitted = calibration.was_fitted_to(dataclasses.replace(given, labels=saved["labels"]), own)
    rows = unfitted_rows(is_fitted, args.trust_labels)
    left_out["n_fitted"] = left_out.get("n_fitted", 0) + len(is_fitted) - len(rows)

    def predictions(logits: Any, own: Calibration, scaled: bool | None) -> Predictions:
        labels = classifier.class_order(own).argsort()[saved["labels"]]
        found = classifier.calibrated(logits, own, scaled)
        return dataclasses.replace(found, labels=labels, groups=saved.get("groups")).take(rows)

    calibrated = predictions(renewed, calibration, args.scaled)
    check_labels(calibrated, args.trust_labels or not args.data)
    before = scorecard(predictions(saved["logits"], classifier.own_calibration(), None))
    after = scorecard(calibrated) | decision_measures(calibration, calibrated)
    text = describe([name, f"{name} (calibrated)"], [before, after], None, [])
    return after | {"before": before} | left_out, text


def with_adaptation(
    folder: RunFolder, calibration: Calibration | None, args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """--data before and after `camix adapt`, without its labels and with some."""
    adapter = run_adapter(folder, calibration, args.scaled, _where(args))
    split = _new_data(folder, adapter.classifier.model, args)[0]
    if len(split) < FEWEST_INPUTS:
        raise InputError(f"Adapting needs {FEWEST_INPUTS} inputs or more; there are {len(split)}.")
    if not args.trust_labels:
        model = adapter.classifier.model
        own = Predictions.from_logits(
            model.logits(split.inputs), split.labels, model.info.class_names
        )
        check_labels(dataclasses.replace(own, groups=split.groups))
    found = [evaluation.means_of("Without labels", [evaluation.trial(adapter, split, always=True)])]
    if sets := evaluation.trial_with_labels(adapter, split):
        found.append(evaluation.means_of(f"With {evaluation.LABELS} labels, on the rest", sets))
    return {"trials": found}, describe_trials(found, args.data)


def describe_trials(found: list[dict[str, Any]], where: str) -> str:
    """The table of one run's trials of adaptation."""
    table = trials_table({"": [found]}, f"Adapting to {printable(where)}")
    return f"{table.text()}\n{table.note}"


def _where(args: argparse.Namespace) -> dict[str, Any]:
    """The overrides that say where to find the run's own data."""
    return {key: value for key, value in args.overrides.items() if key in FREE_KEYS}


def _new_data(
    folder: RunFolder, model: Model, args: argparse.Namespace
) -> tuple[Split, np.ndarray, dict[str, int]]:
    """The examples of --data that are new to the run, their marks, and how many are not."""
    keys = folder.config(args.overrides).data  # Its columns are the run's, unless a flag says.
    columns = Columns(group=keys.group_column, weight=keys.weight_column)
    split, reading = read_labelled(chosen(args.data, {}), model.info.class_names, columns)
    say(reading)
    examples = model.read(split.inputs)[1]
    contents, group_marks = (
        model.marks(examples),
        example_hashes.of_groups(split.groups, len(split)),
    )
    own = example_hashes.of_examples(contents, group_marks)
    uses = uses_of(folder, own, _where(args))
    is_fitted = (uses.steered | uses.validation) & ~uses.trained
    if not len(rows := np.flatnonzero(~(uses.trained | is_fitted))):
        flag = f" If its groups only share their names, add {GROUP_FLAG}=none."
        raise InputError(
            f"The run has trained on all {len(split):,} of these examples, or on their groups, or "
            f"was fitted to them. Give it new ones.{'' if split.groups is None else flag}"
        )
    trained, fitted = int(uses.trained.sum()), int(is_fitted.sum())
    if trained:
        say(f"Left out {trained:,} examples: the run has trained on them, or on their group.")
    if fitted:
        say(f"Left out {fitted:,} examples: its temperature or a mixing policy was fitted to them.")
    numbers = example_hashes.group_numbers(contents, group_marks, keys.copies)
    is_grouped = len(np.unique(numbers[rows])) < len(rows)
    new = Split(examples, split.labels, groups=numbers if is_grouped else None).take(rows)
    return new, own[rows], {"n_seen_in_training": trained, "n_fitted": fitted}


def as_it_is(
    folder: RunFolder, model: Model, args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """The measures of --data, or else of the test split; and how --ood stands apart from that."""
    data, ood = args.data, args.ood
    names, result = model.info.class_names, folder.read("result.json")
    overrides = _where(args)
    others = model.read(ood_inputs(ood, folder.config(overrides)))[1] if ood else None
    left_out = dict[str, int]()
    if data:
        new, _, left_out = _new_data(folder, model, args)
        logits, *features = model.outputs(new.inputs, with_features=bool(ood))
        predictions = Predictions.from_logits(logits, new.labels, names)
        predictions = dataclasses.replace(predictions, groups=new.groups)
        check_labels(predictions, args.trust_labels)
    else:
        predictions = saved_predictions(folder, "test")
        logits = np.asarray(predictions.scores)
    found = measured(predictions, result["temperature"]) | default_class_measures(
        predictions, result
    )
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
