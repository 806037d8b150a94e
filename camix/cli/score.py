"""`camix score`."""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data.predictions import TopLabels, read_predictions
from camix.errors import InputError
from camix.metrics.intervals import Outcomes, ece_difference
from camix.metrics.scorecard import Judged, judge, scorecard
from camix.report.score import describe, reliability_diagram, verdict
from camix.runs.folder import as_path, write_atomically


def score_command(args: argparse.Namespace) -> None:
    picture_format = Path(args.plot or "").suffix.lower().lstrip(".")
    if args.plot and picture_format not in ("png", "pdf", "svg"):
        raise InputError(f"--plot must name a .png, .pdf or .svg file; it is {args.plot!r}.")
    names = [name for name in (args.file, args.other) if name]
    judged, labels = zip(*(_read(Path(name), args) for name in names), strict=True)
    cards = [scorecard(each, args.bins) for each in judged]
    cards = [card | {"verdict": f"The model {verdict(card)}"} for card in cards]
    difference = None
    if args.other:
        _check_same_examples(names, *labels)
        ece, *interval = ece_difference([judged[0].outcomes], [judged[1].outcomes], args.bins)
        difference = {"ece": ece, "ece_interval": interval}
    if args.plot:
        write_atomically(as_path(args.plot), reliability_diagram(names, cards, picture_format))
    if args.json:
        print(
            json.dumps(
                cards[0] | ({"other": cards[1], "difference": difference} if difference else {})
            )
        )
    else:
        print(describe(names, cards, difference))


def _read(path: Path, args: argparse.Namespace) -> tuple[Judged, np.ndarray]:
    found = read_predictions(path, args.logits)
    if isinstance(found, TopLabels):
        return Judged(Outcomes(found.confidence, found.right)), found.labels
    return judge(found.values, found.labels, found.are_logits, args.bins), found.labels


def _check_same_examples(names: list[str], first: np.ndarray, second: np.ndarray) -> None:
    """Labels must agree row by row, though one file may number what the other names."""
    both = f"{names[0]} and {names[1]} must hold the same examples in the same order"
    if len(first) != len(second):
        raise InputError(f"{both}; they have {len(first):,} and {len(second):,} rows.")
    differs = pd.factorize(first)[0] != pd.factorize(second)[0]
    if differs.any():
        raise InputError(
            f"{both}; their labels differ at row {differs.argmax()} (counting from 0)."
        )
