"""`camix score`."""

import argparse
import json
import warnings
from pathlib import Path

from camix.cli.predictions import read
from camix.errors import InputError
from camix.metrics.intervals import ece_difference
from camix.metrics.metric import find_metric
from camix.outputs import Outputs
from camix.plugins import chosen
from camix.posthoc.calibration import Calibration, flattery
from camix.posthoc.fitting import digest_of
from camix.report.score import describe, reliability_diagram
from camix.scoring.scorecard import check_same_examples, judged


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = Path(args.plot or "").suffix.lower().lstrip(".")
    if args.plot and picture_format not in ("png", "pdf", "svg"):
        raise InputError(f"--plot must name a .png, .pdf or .svg file; it is {args.plot!r}.")
    outputs, names = Outputs("score", args.force), [x for x in (args.file, args.other) if x]
    outputs.check(args.plot, *names)
    metrics = [find_metric(chosen(name, {})) for name in args.metrics]
    calibration = Calibration.load(args.calibration) if args.calibration else None
    cards, tops, difference = [], [], None
    for name in names:  # One file in memory at a time.
        predictions, reading = read(name, args, calibration)
        if calibration and calibration.data == digest_of(predictions):
            warnings.warn(flattery(name), stacklevel=1)
        card, top_labels = judged(predictions, args.bins, metrics, calibration, reading.positive)
        del predictions
        cards.append(card)
        tops.append(top_labels)
    if args.other:
        check_same_examples(names, *tops)
        ece, *interval = ece_difference(tops[:1], tops[1:], args.bins)
        difference = {"ece": ece, "ece_interval": interval}
    if args.plot:
        outputs.write(args.plot, reliability_diagram(names, cards, picture_format))
    if args.json:
        second = {"other": cards[1], "difference": difference} if difference else {}
        print(json.dumps(cards[0] | second))
    elif calibration and not args.other:
        both = [cards[0]["before"], cards[0]]
        print(describe([args.file, f"{args.file} (calibrated)"], both, None, metrics))
    else:
        print(describe(names, cards, difference, metrics))
