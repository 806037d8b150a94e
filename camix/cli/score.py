"""`camix score`."""

import argparse
import json

from camix.cli.predictions import read
from camix.metrics.intervals import ece_difference
from camix.metrics.metric import find_metric
from camix.outputs import Outputs, format_of
from camix.plugins import chosen
from camix.posthoc.calibration import Calibration
from camix.report.score import describe, reliability_diagram
from camix.scoring.scorecard import check_same_examples, judged


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = args.plot and format_of("--plot", args.plot, "png", "pdf", "svg")
    outputs, names = Outputs("score", args.force), [x for x in (args.file, args.other) if x]
    outputs.check(args.plot, *names)
    metrics = [find_metric(chosen(name, {})) for name in args.metrics]
    calibration = Calibration.load(args.calibration) if args.calibration else None
    cards, tops, difference = [], [], None
    for name in names:  # One file in memory at a time.
        predictions, reading = read(name, args, calibration)
        card, top_labels = judged(
            predictions, args.bins, metrics, calibration, reading.positive, args.trust_labels
        )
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
