"""The forms of `camix evaluate` that take new data, OOD inputs, a calibration or `--adapt`."""

import argparse
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from camix.cli.runs import FREE_KEYS, job_for_shift
from camix.data import example_hashes
from camix.data.corruptions import clean_set
from camix.data.source import Split
from camix.errors import InputError
from camix.metrics import Predictions
from camix.plugins import chosen
from camix.report.formats import printable
from camix.report.metric_tables import describe_classes, describe_new_data, describe_separation
from camix.runs.exposure import dataset_of, uses_of
from camix.runs.folder import RunFolder
from camix.runs.ood import ood_inputs, separation, training_features_of
from camix.runs.summary import default_class_measures, measured, saved_predictions
from camix.runtime.progress import say
from camix.tools.adaptation import scenarios
from camix.tools.adaptation.run_adapter import RunAdapter
from camix.tools.adaptation.scenarios import trials_table
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.label_check import check_labels
from camix.tools.calibration.scorecard import calibrated_card, describe
from camix.tools.files.columns import Columns
from camix.tools.files.inputs import read_labelled
from camix.tools.predict.classifier import CalibratedRun, Classifier, load

Found = tuple[dict[str, Any], str]  # What the command prints with --json, and without.


class _Examples(NamedTuple):
    """The labelled examples of --data that are new to the run; or else its test split."""

    raw: Predictions  # The run's own logits for them.
    left_out: dict[str, int]  # How many were not new, by the reason.
    split: Split | None = None  # This and the rest are only for --data.
    hashes: Any = None
    features: Any = None  # With --ood.


def evaluate(folder: RunFolder, args: argparse.Namespace) -> Found:
    """`camix evaluate` with --data, --ood, --calibration or --adapt."""
    calibration = Calibration.load(args.calibration) if args.calibration else None
    if args.shift:
        job = job_for_shift(folder, args)
        options = args.split, args.limit, calibration
        found = scenarios.try_adapting(folder, job.config, job.dataset, *options)
        where = f"the {args.split} split, and {found['source']} corruptions of it"
        return found, _describe_adapting(found["trials"], where)

    classifier = load(folder.path)
    run = classifier.calibrated(calibration, args.scaled)
    overrides = {key: value for key, value in args.overrides.items() if key in FREE_KEYS}
    ood = ood_inputs(args.ood, folder.config(overrides)) if args.ood else None
    if args.data:
        examples = _new_examples(classifier, args, overrides)
    else:
        examples = _Examples(saved_predictions(folder, "test"), {})
    if calibration and not args.adapt:
        return _with_calibration(run, examples, args, overrides)
    check_labels(examples.raw, args.trust_labels or not args.data)
    if args.adapt and examples.split:
        trials = scenarios.try_on_data(RunAdapter(run, overrides), examples.split)
        return {"trials": trials}, _describe_adapting(trials, args.data)
    return _as_trained(classifier, examples, ood, args.data, overrides)


def _new_examples(classifier: Classifier, args: argparse.Namespace, overrides: dict) -> _Examples:
    folder, model = classifier.folder, classifier.model
    keys = folder.config(args.overrides).data  # Its columns are the run's, unless a flag says.
    columns = Columns(group=keys.group_column, weight=keys.weight_column)
    split, reading = read_labelled(chosen(args.data, {}), classifier.class_names, columns)
    say(reading)
    inputs = model.read(split.inputs)[1]
    hashes, units = classifier.identify(inputs, split.groups)
    uses = uses_of(folder, hashes, overrides)
    is_fitted = (uses.steered | uses.validation) & ~uses.trained
    if not len(rows := np.flatnonzero(~(uses.trained | is_fitted))):
        flag = " If its groups only share their names, add --config.data.group_column=none."
        raise InputError(
            f"The run has trained on all {len(split):,} of these examples, or on their groups, or "
            f"was fitted to them. Give it new ones.{'' if split.groups is None else flag}"
        )
    if trained := int(uses.trained.sum()):
        say(f"Left out {trained:,} examples: the run has trained on them, or on their group.")
    if fitted := int(is_fitted.sum()):
        say(f"Left out {fitted:,} examples: its temperature or a mixing policy was fitted to them.")
    is_grouped = len(np.unique(units[rows])) < len(rows)
    new = Split(inputs, split.labels, groups=units if is_grouped else None).take(rows)
    logits, *features = model.outputs(new.inputs, with_features=bool(args.ood))
    raw = dataclasses.replace(classifier.uncalibrated(logits, False, new.labels), groups=new.groups)
    left_out = {"n_seen_in_training": trained, "n_fitted": fitted}
    return _Examples(raw, left_out, new, hashes[rows], *features)


def _as_trained(
    classifier: Classifier, examples: _Examples, ood: Any, data: str | None, overrides: dict
) -> Found:
    """The run's own measures, and how well its scores tell any `ood` inputs from the `examples`."""
    folder, model, raw = classifier.folder, classifier.model, examples.raw
    found = measured(raw, classifier.temperature)
    found |= default_class_measures(raw, folder.read("result.json")) | examples.left_out
    texts = [describe_new_data(data or "test", found, classifier.temperature)]
    texts.append(describe_classes(found))
    if ood is not None:
        others = model.read(ood)[1]
        familiar = training_features_of(folder, model, overrides)
        distances = familiar.distances(examples.features) if data else familiar.test
        logits, features = model.outputs(others)
        ours, theirs = (np.asarray(raw.scores), distances), (logits, familiar.distances(features))
        found |= {"ood": separation(ours, theirs), "n_ood": len(others)}
        texts.append(describe_separation(found))
    return found, "\n\n".join(texts)


def _with_calibration(
    run: CalibratedRun, examples: _Examples, args: argparse.Namespace, overrides: dict
) -> Found:
    """As `camix score --calibration`. "before" has what `predict` gives."""
    classifier, calibration, raw = run.classifier, run.calibration, examples.raw
    logits = raw.scores
    if calibration.renewal is not None:
        split = examples.split or clean_set(dataset_of(classifier.folder, overrides), "test")
        logits = run.model.logits(run.model.read(split.inputs)[1])
    before = classifier.calibrated(None, None).of_logits(raw.scores, raw.labels).sampled_as(raw)
    after = run.of_logits(logits, raw.labels).sampled_as(raw)
    given = classifier.uncalibrated(raw.scores, run.is_scaled, raw.labels)
    is_fitted = calibration.was_fitted_to(given)
    if args.data:  # Corrupted inputs may be at chance until they are calibrated.
        check_labels(after, args.trust_labels)
        is_fitted |= example_hashes.are_among(examples.hashes, calibration.fitted)
    card, _ = calibrated_card(calibration, before, after, is_fitted, args.trust_labels)
    fitted = card.pop("n_fitted") + examples.left_out.get("n_fitted", 0)
    return card | examples.left_out | {"n_fitted": fitted}, describe([args.data or "test"], [card])


def _describe_adapting(trials: list[dict[str, Any]], where: str) -> str:
    table = trials_table({"": [trials]}, f"Adapting to {printable(where)}")
    return f"{table.text()}\n{table.note}"
