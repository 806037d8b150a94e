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
from camix.report.score import describe, reliability_diagram, verdict
from camix.scoring.files import read_predictions
from camix.scoring.scorecard import check_same_examples, scorecard


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = Path(args.plot or "").suffix.lower().lstrip(".")
    if args.plot and picture_format not in ("png", "pdf", "svg"):
        raise InputError(f"--plot must name a .png, .pdf or .svg file; it is {args.plot!r}.")
    names, metrics = [x for x in (args.file, args.other) if x], [*map(find_metric, args.metrics)]
    cards, tops, difference = [], [], None
    for name in names:  # One file in memory at a time.
        predictions = _read(Path(name), args)
        card = scorecard(predictions, args.bins, metrics)
        cards.append(card | {"verdict": f"The model {verdict(card)}"})
        tops.append(predictions.top_labels())
    if args.other:
        check_same_examples(names, *tops)
        ece, *interval = ece_difference(tops[:1], tops[1:], args.bins)
        difference = {"ece": ece, "ece_interval": interval}
    if args.plot:
        write_atomically(as_path(args.plot), reliability_diagram(names, cards, picture_format))
    if args.json:
        second = {"other": cards[1], "difference": difference} if difference else {}
        print(json.dumps(cards[0] | second))
    else:
        print(describe(names, cards, difference, metrics))


def _read(path: Path, args: argparse.Namespace) -> Predictions:
    if path.is_dir():
        from camix.runs.folder import RunFolder  # Slow to import.

        folder = RunFolder(path)
        folder.settle()
        path = path / "predictions" / "test.npz"
        if folder.is_ours():
            print(f"Read {path}: the run's logits and labels.", file=sys.stderr)
            saved = folder.predictions("test")
            return Predictions.from_logits(saved["logits"], saved["labels"])
    labels = Path(args.labels) if args.labels else None
    predictions, reading = read_predictions(path, args.logits, labels, args.label_column)
    print(reading, file=sys.stderr)
    return predictions
