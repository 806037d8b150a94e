"""`camix score`.

What `camix score` says of a model's predictions, in words and as a diagram.
"""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camix.files import OutputFiles, format_of
from camix.metrics import Metric
from camix.metrics.intervals import ece_difference
from camix.metrics.metric import find_metric
from camix.plugins import chosen
from camix.report import style
from camix.report.formats import Table, printable
from camix.report.run import describe_classes
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.scorecard import check_same_examples, judged, verdict
from camix.tools.files.given import read


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = args.plot and format_of("--plot", args.plot, "png", "pdf", "svg")
    outputs, names = OutputFiles("score", args.force), [x for x in (args.file, args.other) if x]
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


Card = dict[str, Any]

_LINES = {
    "n": ("Examples", "{:,}"),
    "accuracy": ("Accuracy", "{:.2%}"),
    "accuracy_interval": ("  95% interval", "{0[0]:.2%} to {0[1]:.2%}"),
    "nll": ("NLL", "{:.4f}"),
    "brier": ("Brier", "{:.4f}"),
    "ece": ("ECE, equal-width bins", "{:.2%}"),
    "ece_interval": ("  95% interval", "{0[0]:.2%} to {0[1]:.2%}"),
    "ece_noise_floor": ("  if perfectly calibrated", "{:.2%}"),
    "ece_equal_mass": ("ECE, equal-mass bins", "{:.2%}"),
    "ece_classwise": ("ECE, class-wise", "{:.2%}"),
    "mce": ("Maximum calibration error", "{:.2%}"),
    "confidence_gap": ("Confidence minus accuracy", "{:+.2%}"),
    "confidence_gap_interval": ("  95% interval", "{0[0]:+.2%} to {0[1]:+.2%}"),
    "aurc": ("Area under risk-coverage (AURC)", "{:.2%}"),
    "augrc": ("  generalised (AUGRC)", "{:.2%}"),
}
_DECISIONS = {
    "coverage": ("Sets that hold the label", "{:.2%}"),
    "set_size": ("  classes in a set", "{:.2f}"),
    "accepted": ("Predictions accepted", "{:.2%}"),
    "risk": ("  wrong among them", "{:.2%}"),
}


def describe(
    names: list[str], cards: list[Card], difference: Card | None, metrics: Sequence[Metric]
) -> str:
    """The scorecards of the files of these `names`, side by side, and what they come to."""
    further = {m.name: (m.heading or m.name, "{:.2%}" if m.percent else "{:.4f}") for m in metrics}
    further |= {key: x for key, x in _DECISIONS.items() if cards[-1].get(key) is not None}
    rows = [
        [title, *(form.format(card[key]) if key in card else "n/a" for card in cards)]
        for key, (title, form) in (
            _LINES | {k: x for k, x in further.items() if k not in _LINES}
        ).items()
    ]
    title = f"Calibration, in {len(cards[0]['bin_count'])} bins"
    parts = [Table("score", title, ["", *names], rows).text(), ""]
    for name, card in zip(names, cards, strict=True):
        if "before" in card or "before" not in cards[-1]:
            parts += [describe_classes(card, f", in {name}" if len(cards) > 1 else ""), ""]
    parts += [printable(f"{name} {verdict(card)}") for name, card in zip(names, cards, strict=True)]
    if difference:
        low, high = difference["ece_interval"]
        lower = names[0] if high < 0 else names[1]
        conclusion = "within noise" if low <= 0 <= high else f"{lower} has the lower ECE"
        parts.append(
            f"ECE of the first minus the second: {difference['ece']:+.2%} "
            f"(paired 95% interval {low:+.2%} to {high:+.2%}): {conclusion}."
        )
    if any("nll" not in card for card in cards):
        parts.append("NLL, Brier and class-wise ECE need every class's probability.")
    parts.append("Intervals cover what the same model would show on unlimited data of this kind.")
    return "\n".join(parts)


def reliability_diagram(names: list[str], cards: list[Card], file_format: str) -> bytes:
    """Accuracy against confidence for each scorecard, with 95% bars, above its bins' counts.

    For two classes, the positive one's own curve stands beside them.
    """
    is_binary = all("positive" in card for card in cards)
    with style.styled():
        figure = Figure(figsize=(9.2 if is_binary else 4.6, 5.6))
        layout = [["own", "top"], ["own", "bottom"]] if is_binary else [["top"], ["bottom"]]
        panels = figure.subplot_mosaic(layout, height_ratios=[3, 1])  # type: ignore[arg-type]
        top, bottom = panels["top"], panels["bottom"]
        top.sharex(bottom)
        top.tick_params(labelbottom=False)
        labels = [
            f"{printable(name)} (ECE {card['ece']:.2%})"
            for name, card in zip(names, cards, strict=True)
        ]
        styles = style.line_styles(labels)
        for label, card in zip(labels, cards, strict=True):
            counts, accuracy, confidence = (
                np.array(card[f"bin_{x}"]) for x in ("count", "accuracy", "confidence")
            )
            x, y, n = (each[counts > 0] for each in (confidence, accuracy, counts))
            top.errorbar(x, y, style.accuracy_bars(y, n), elinewidth=0.7, **styles[label])
            edges = np.linspace(0, 1, len(counts) + 1)
            bottom.stairs(counts, edges, fill=True, alpha=0.5, color=styles[label]["color"])
        top.plot([0, 1], [0, 1], **style.GUIDE)
        top.text(0.03, 0.95, "under-confident", color="0.4")
        top.text(0.97, 0.03, "over-confident", color="0.4", ha="right")
        top.set(ylabel="Accuracy", xlim=(0, 1.01), ylim=(-0.01, 1.01))
        bottom.set(xlabel="Confidence", ylabel="Examples", yscale="symlog")
        bottom.yaxis.set_major_formatter("{x:,.0f}")
        if is_binary:
            _draw_positive(panels["own"], [card["positive"] for card in cards], [*styles.values()])
        style.shared_legend(figure, styles)
        return style.render(figure, file_format)


def _draw_positive(axes: Axes, curves: list[Card], styles: list[dict[str, Any]]) -> None:
    """The axes end with the data, since a rare class's probabilities are all small."""
    for curve, own in zip(curves, styles, strict=False):
        x, y, n = (np.array(curve[f"bin_{key}"]) for key in ("expected", "observed", "count"))
        axes.errorbar(x, y, style.accuracy_bars(y, n), elinewidth=0.7, **own)
    end = min(max(axes.get_xlim()[1], axes.get_ylim()[1]), 1.01)
    axes.plot([0, end], [0, end], **style.GUIDE)
    name = printable(curves[0]["class"])
    axes.set(
        xlabel=f"Probability of {name}", ylabel=f"Rate of {name}", xlim=(0, end), ylim=(0, end)
    )
