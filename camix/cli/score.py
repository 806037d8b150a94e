"""`camix score`."""

import argparse
import json
import sys
from pathlib import Path

from camix.errors import InputError
from camix.files import as_path, write_atomically
from camix.metrics import Predictions
from camix.metrics.intervals import ece_difference
from camix.metrics.metric import find_metric
from camix.posthoc.calibration import Calibration
from camix.report.score import describe, reliability_diagram
from camix.scoring.files import named_as, read_predictions
from camix.scoring.reading import Reading
from camix.scoring.scorecard import check_same_examples, judged


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = Path(args.plot or "").suffix.lower().lstrip(".")
    if args.plot and picture_format not in ("png", "pdf", "svg"):
        raise InputError(f"--plot must name a .png, .pdf or .svg file; it is {args.plot!r}.")
    names, metrics = [x for x in (args.file, args.other) if x], [*map(find_metric, args.metrics)]
    calibration = Calibration.load(args.calibration) if args.calibration else None
    cards, tops, difference = [], [], None
    for name in names:  # One file in memory at a time.
        card, top_labels = judged(read(name, args, calibration), args.bins, metrics, calibration)
        cards.append(card)
        tops.append(top_labels)
    if args.other:
        check_same_examples(names, *tops)
        ece, *interval = ece_difference(tops[:1], tops[1:], args.bins)
        difference = {"ece": ece, "ece_interval": interval}
    if args.plot:
        write_atomically(as_path(args.plot), reliability_diagram(names, cards, picture_format))
    if args.json:
        second = {"other": cards[1], "difference": difference} if difference else {}
        print(json.dumps(cards[0] | second))
    elif calibration and not args.other:
        both = [cards[0]["before"], cards[0]]
        print(describe([args.file, f"{args.file} (calibrated)"], both, None, metrics))
    else:
        print(describe(names, cards, difference, metrics))


def read(
    name: str, args: argparse.Namespace, calibration: Calibration | None = None
) -> Predictions:
    """A file's predictions, or a run's on its test split. It says on stderr how it read them."""
    path = Path(name)
    if path.is_dir():
        from camix.runs.calibrate import saved_predictions  # Slow to import.
        from camix.runs.folder import RunFolder

        folder = RunFolder(path)
        folder.settle()
        path = path / "predictions" / "test.npz"
    if path != Path(name) and folder.is_ours():
        predictions = saved_predictions(folder, "test")
        reading = Reading(path, notes=["the run's logits and labels"])
    else:
        labels = Path(args.labels) if args.labels else None
        predictions, reading = read_predictions(path, args.logits, labels, args.label_column)
    if calibration:
        predictions = named_as(calibration.class_names, predictions, reading)
    print(reading, file=sys.stderr)
    return predictions
