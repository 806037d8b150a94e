"""`camix predict`: a table of a run's predictions for new inputs."""

import argparse
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from camix.data import images
from camix.data.source import NONE, take
from camix.data.splits import some_rows
from camix.errors import InputError
from camix.files import OutputFiles
from camix.metrics import Predictions
from camix.report.formats import to_csv
from camix.runtime import hosts, process
from camix.runtime.progress import say
from camix.tools.calibration.calibration import ORIGIN_COLUMN, Calibration, decision_columns
from camix.tools.calibration.shift_test import FEWEST_INPUTS, MOST_IMAGES
from camix.tools.files.columns import Columns
from camix.tools.files.inputs import groups_in
from camix.tools.predict.classifier import CalibratedRun, Classifier, load
from camix.trained import Inputs


def predict_command(args: argparse.Namespace) -> int:
    """`camix predict`. The status is 1 if some of the images could not be read."""
    outputs = OutputFiles("predict", args.force)
    outputs.check(args.out, args.input, args.calibration)
    process.configure()
    calibration = Calibration.load(args.calibration) if args.calibration else None
    classifier = load(args.workdir)
    names, examples = classifier.model.read(args.input)
    faults: dict[int, str] = {}
    try:
        columns = _columns(classifier, calibration, names, examples, args)
    except images.UnreadableImages:
        faults = images.unreadable(examples)  # type: ignore[arg-type]
        if not (rows := [row for row in range(len(names)) if row not in faults]):
            raise
        names, examples = [names[row] for row in rows], examples.take(np.array(rows))
        columns = _columns(classifier, calibration, names, examples, args)
    content = to_csv(list(columns), zip(*columns.values(), strict=True))
    if hosts.is_writer() and args.out:
        outputs.write(args.out, content)
        say(f"Wrote {len(names):,} predictions to {args.out}")
    elif hosts.is_writer():
        print(content.decode(), end="")
    for fault in faults.values():
        say(f"camix: error: {fault} It has no row.")
    return int(bool(faults))


def _columns(
    classifier: Classifier,
    calibration: Calibration | None,
    names: list[str],
    examples: Inputs,
    args: argparse.Namespace,
) -> dict[str, Any]:
    run, classes = classifier.calibrated(calibration, args.scaled), classifier.class_names
    is_scaled, decisions = classifier.is_scaled(args.scaled, calibration), {}
    if calibration:
        found: Any = classifier.decide(examples, calibration, args.scaled)
        decisions = decision_columns(found, classes)
        if found.unfamiliar is not None:
            rate = f", at a false-alarm rate of {100 * calibration.false_alarms:g}%"
            say(
                f"{found.unfamiliar.sum():,} of {len(names):,} inputs are unfamiliar"
                f"{'' if calibration.is_adapted else rate}."
            )
    else:
        found = classifier.predict(examples, args.scaled)
    columns = {"input": names, "class": found.class_name, "confidence": found.confidence}
    columns |= {"disagreement": found.disagreement, **decisions}
    try:
        named = Columns(group=classifier.folder.config().data.group_column, weight=NONE)
        groups = groups_in(args.input, names, classes, named)
    except InputError:  # The column is unclear. `calibrate --labels` asks about it.
        groups = None
    _warn_if_shifted(run, examples, found.probs, groups)
    if args.probs:
        homes = _class_folders(names, classes)
        if all(len(home) == 1 for home in homes):
            columns["true_label"] = [*map(min, homes)]
        columns |= {f"prob_{name}": x for name, x in zip(classes, found.probs.T, strict=True)}
        columns |= _sampling_columns(run, names, examples, groups, is_scaled)
    origin = run.origin if calibration else classifier.origin(is_scaled)
    return columns | {ORIGIN_COLUMN: [str(origin)] * len(names)}


def _warn_if_shifted(run: CalibratedRun, examples: Inputs, probs: np.ndarray, groups: Any) -> None:
    """Tests one of each group and of any copies, by its `probs [N, K]` in the run's order."""
    rows, calibration = some_rows(len(probs), groups=groups), run.calibration
    _, copies = run.classifier.identify(take(examples, rows), None, by_pixels=False)
    rows = rows[np.unique(copies, return_index=True)[1]]
    if len(rows) < FEWEST_INPUTS:
        return
    try:
        reference = calibration.reference or run.validation_reference(reads_data=False)
    except InputError as error:
        warnings.warn(f"{error} So the inputs are not tested for a shift.", stacklevel=1)
        return
    model, some = run.classifier.model, take(examples, rows[:MOST_IMAGES])
    statistics = run.classifier.image_statistics(model.encoded(some)) if reference.looks else None
    unknown = np.zeros(len(rows), int)
    new = Predictions.from_probs(probs[rows][:, run.order], unknown, calibration.class_names)
    dataclasses.replace(calibration, reference=reference).warn_if_shifted(new, statistics)


def _sampling_columns(
    run: CalibratedRun, names: list[str], examples: Inputs, groups: Any, is_scaled: bool
) -> dict[str, Any]:
    """What `score` and `calibrate` must know: which examples are related, and which are not new."""
    columns = dict[str, Any]()
    hashes, units = run.classifier.identify(examples, groups)
    _, firsts, unit_of, _ = np.unique_all(units)
    if groups is not None or len(firsts) < len(names):
        given = [""] * len(names) if groups is None else groups.tolist()
        columns["subject_id"] = [given[x] or f"input {names[x]}" for x in firsts[unit_of]]
    is_seen = run.was_fitted_to(hashes, with_validation=is_scaled)  # It fitted the temperature.
    if is_seen.any():
        say(f"The model was fitted to {is_seen.sum():,} of these, which `calibrate` will skip.")
        columns["seen_in_training"] = is_seen.tolist()
    return columns


def _class_folders(names: list[str], classes: Sequence[str]) -> list[set[str]]:
    """For each input, the classes after which a folder above it is named."""
    known = set(classes)
    return [known.intersection(PurePath(name).parts[:-1]) for name in names]
