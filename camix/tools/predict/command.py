"""`camix predict`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from camix.csv_text import to_csv
from camix.data import example_hashes, images
from camix.data.source import NONE
from camix.errors import InputError
from camix.files import OutputFiles
from camix.metrics.predictions import COLUMN
from camix.runs.exposure import uses_of
from camix.runs.folder import RunFolder
from camix.runtime import hosts, process
from camix.runtime.progress import say
from camix.tools.adaptation.validation import groups_in, warn_of_shift
from camix.tools.calibration import file_format
from camix.tools.calibration.calibration import Calibration
from camix.tools.files.columns import Columns
from camix.tools.predict.classifier import Classified, Classifier, Decided, load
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
        print(f"Wrote {len(names):,} predictions to {args.out}", file=sys.stderr)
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
    found: Classified | Decided
    origin = classifier.origin(is_scaled := classifier.is_scaled(args.scaled, calibration))
    if calibration:
        found = classifier.decide(examples, calibration, args.scaled)
        origin = origin._replace(calibration=calibration.digest)
    else:
        found = classifier.predict(examples, args.scaled)
    columns: dict[str, Any] = {
        "input": names,
        "class": found.class_name,
        "confidence": found.confidence,
        "disagreement": found.disagreement,
    }
    if calibration and isinstance(found, Decided):
        from camix.tools.predict.output import decision_columns  # It imports pandas.

        columns |= decision_columns(found, classifier.class_names)
        if found.unfamiliar is not None:
            rate = f", at a false-alarm rate of {100 * calibration.false_alarms:g}%"
            say(
                f"{found.unfamiliar.sum():,} of {len(names):,} inputs are unfamiliar"
                f"{'' if calibration.is_adapted else rate}."
            )
    folder = RunFolder(args.workdir)
    try:
        named = Columns(group=folder.config().data.group_column, weight=NONE)
        groups = groups_in(args.input, names, classifier.class_names, named)
    except InputError:  # The column is unclear. `calibrate --labels` asks about it.
        groups = None
    warn_of_shift(folder, classifier, calibration, args.scaled, examples, found.probs, groups)
    if args.probs:
        columns |= _for_scoring(
            folder, classifier, names, examples, found.probs, groups, is_scaled, calibration
        )
    return columns | {COLUMN: [str(origin)] * len(names)}


def _for_scoring(
    folder: RunFolder,
    classifier: Classifier,
    names: list[str],
    examples: Inputs,
    probs: np.ndarray,
    groups: np.ndarray | None,
    is_scaled: bool,
    calibration: Calibration | None,
) -> dict[str, Any]:
    """Each class's probability, and what `score` and `calibrate` must know of the examples."""
    classes, columns = classifier.class_names, dict[str, Any]()
    homes = _homes(names, classes)
    if all(len(home) == 1 for home in homes):
        columns["true_label"] = [*map(min, homes)]
    columns |= {f"prob_{name}": x for name, x in zip(classes, probs.T, strict=True)}
    contents, group_marks = (
        classifier.model.marks(examples),
        example_hashes.of_groups(groups, len(names)),
    )
    numbers = example_hashes.group_numbers(contents, group_marks, folder.config().data.copies)
    _, firsts, unit_of, _ = np.unique_all(numbers)
    if groups is not None or len(firsts) < len(names):  # Copies belong together too.
        given = [""] * len(names) if groups is None else groups.tolist()
        columns["subject_id"] = [given[x] or f"input {names[x]}" for x in firsts[unit_of]]
    uses = uses_of(folder, own := example_hashes.of_examples(contents, group_marks))
    is_seen = uses.trained | uses.steered | (uses.validation & is_scaled)
    if calibration:
        is_seen |= example_hashes.are_among(own, file_format.unpacked(calibration.fitted))
    if is_seen.any():
        say(f"The model was fitted to {is_seen.sum():,} of these, which `calibrate` will skip.")
        columns["seen_in_training"] = is_seen.tolist()
    return columns


def _homes(names: list[str], classes: Sequence[str]) -> list[set[str]]:
    """For each input, the classes after which a folder above it is named."""
    known = set(classes)
    return [known.intersection(PurePath(name).parts[:-1]) for name in names]
