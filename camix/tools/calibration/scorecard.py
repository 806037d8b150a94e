"""`camix score` and `camix.score`: the scorecard of any model's predictions."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epy
from numpy.typing import ArrayLike

from camix.errors import InputError
from camix.files import OutputFiles, format_of
from camix.metrics import Metric, Predictions, intervals
from camix.metrics.metric import (
    METRICS,
    binned_error,
    class_measures,
    classwise_error,
    find_metric,
    reliability,
)
from camix.metrics.predictions import checked_labels
from camix.plugins import chosen
from camix.report.formats import Table, printable
from camix.report.metric_tables import describe_classes
from camix.runtime.progress import say
from camix.tools.calibration.calibration import Calibration, decision_measures
from camix.tools.calibration.from_arrays import checked_predictions
from camix.tools.calibration.label_check import check_labels
from camix.tools.files.prediction_files import read

with epy.lazy_imports():  # They are slow to import, and only --plot draws.
    from matplotlib import figure as figures

    from camix.report import style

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


def score(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    logits: bool = False,
    class_names: Sequence[str] = (),
    num_bins: int = 15,
    calibration: Calibration | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    trust_labels: bool = False,
) -> Card:
    """The measures of `camix score --json`, from arrays. Rates are fractions.

    `scores` are probabilities, or with `logits` logits, as `[N, K]` or `[M, N, K]`; `labels [N]`
    count from 0, or are among `class_names`. With a `calibration`, the measures are of the
    calibrated predictions, "before" has the others, and "n_fitted" counts the rows that are left
    out because it was fitted to them. `weights` and `groups`, and `scores [N]`
    for two classes, are as for `calibrate`, and so is `trust_labels`.

    >>> card = score([[0.8, 0.2], [0.4, 0.6]], [0, 0])
    >>> card["accuracy"], round(card["ece"], 3), card["aurc"]
    (0.5, 0.4, 0.25)
    """
    columns = (2,) if np.ndim(scores) == 1 else np.shape(scores)[-1:]
    if not len(class_names) and calibration and columns == (len(calibration.class_names),):
        # The labels are read as those were that the calibration was fitted to.
        names, own = calibration.class_names, np.array(calibration.labels or ())
        class_names = own if tuple(own.astype(str)) == names else names  # type: ignore[assignment]
        if class_names is names and own.dtype.kind == np.asarray(labels).dtype.kind == "i":
            labels = np.array(names)[checked_labels(np.asarray(labels), len(names))]
    if num_bins < 1:
        raise InputError(f"num_bins must be at least 1; it is {num_bins}.")
    predictions = checked_predictions(scores, labels, logits, class_names, weights, groups)
    check_labels(predictions, trust_labels)
    positive = predictions.class_names[1] if np.ndim(scores) == 1 else ""
    return _card(predictions, calibration, trust_labels, num_bins, (), positive)[0]


def score_command(args: argparse.Namespace) -> None:
    """`camix score`."""
    picture_format = args.plot and format_of("--plot", args.plot, "png", "pdf", "svg")
    outputs, names = OutputFiles("score", args.force), [x for x in (args.file, args.other) if x]
    outputs.check(args.plot, *names)
    metrics = [find_metric(chosen(name, {})) for name in args.metrics]
    calibration = Calibration.load(args.calibration) if args.calibration else None

    def card_of(name: str) -> tuple[Card, Predictions]:  # One file is in memory at a time.
        found, reading = read(name, args, calibration)
        return _card(found, calibration, args.trust_labels, args.bins, metrics, reading.positive)

    cards, tops = zip(*map(card_of, names), strict=True)
    found, difference = cards[0], None
    if args.other:
        _check_same_examples(names, *tops)
        ece, *interval = intervals.ece_difference(tops[:1], tops[1:], args.bins)
        difference = {"ece": ece, "ece_interval": interval}
        found = found | {"other": cards[1], "difference": difference}
    if args.plot:
        outputs.write(args.plot, _reliability_diagram(names, cards, picture_format))
    print(json.dumps(found) if args.json else describe(names, cards, metrics, difference))


def _card(
    predictions: Predictions, calibration: Calibration | None, trust_labels: bool, *options: Any
) -> tuple[Card, Predictions]:
    """The `scorecard` with these `options`, after any `calibration`; and its top labels."""
    if not calibration:
        return scorecard(predictions, *options), predictions.top_labels()
    pair = predictions, calibration.calibrated(predictions)
    is_fitted = calibration.was_fitted_to(predictions)
    return calibrated_card(calibration, *pair, is_fitted, trust_labels, *options)


def calibrated_card(
    calibration: Calibration,
    before: Predictions,
    after: Predictions,
    is_fitted: np.ndarray,
    trust_labels: bool,
    *options: Any,
) -> tuple[Card, Predictions]:
    """The `scorecard` of the predictions `after` a calibration, and their top labels.

    It leaves out the examples that the calibration `is_fitted [N]` to, which would flatter it. If
    that is all of them, it refuses; or with `trust_labels`, it keeps them.
    """
    left_out = int(is_fitted.sum())
    if is_fitted.all():
        if not trust_labels:
            raise InputError(
                f"The calibration was fitted to all {left_out:,} of these examples, which would "
                "flatter it, so all are left out. Give it others. To see the flattered figures, "
                "add --trust-labels; in Python, trust_labels=True."
            )
        say("The calibration was fitted to all of these examples, so the figures flatter it.")
        left_out = 0
    elif left_out:
        say(f"Left out {left_out:,} examples that the calibration was fitted to.")
        before, after = (each.take(np.flatnonzero(~is_fitted)) for each in (before, after))
    card = scorecard(after, *options) | decision_measures(calibration, after)
    return card | {"before": scorecard(before, *options), "n_fitted": left_out}, after.top_labels()


def scorecard(
    predictions: Predictions, num_bins: int = 15, metrics: Sequence[Metric] = (), positive: str = ""
) -> Card:
    """Every measure that `predictions` allow, and any further `metrics`. Rates are fractions.

    Of two classes, `positive` names the one whose curve is shown, if the file has said.
    """
    card: Card = {"n": len(predictions), "accuracy": METRICS["accuracy"](predictions)}
    card["accuracy_interval"] = intervals.share_interval(predictions, predictions.right)[1:]
    if predictions.scores is not None:
        card |= {name: METRICS[name](predictions) for name in ("nll", "brier")}
        card["ece_classwise"] = classwise_error(predictions, num_bins)
    diagram = reliability(predictions, num_bins)
    ece, gap = intervals.ece_interval([predictions], num_bins), intervals.gap_interval(predictions)
    floor = intervals.noise_floor(predictions, num_bins)
    card |= {
        **{name: METRICS[name](predictions) for name in ("aurc", "augrc")},
        "ece": ece.value,
        "ece_interval": [ece.low, ece.high],
        "ece_noise_floor": floor.value,
        "ece_noise_floor_range": [floor.low, floor.high],
        "ece_equal_mass": binned_error(predictions, num_bins, equal_mass=True),
        "mce": float(np.abs(diagram.bin_confidence - diagram.bin_accuracy).max()),
        "confidence_gap": gap.value,
        "confidence_gap_interval": [gap.low, gap.high],
        **{key: array.tolist() for key, array in diagram._asdict().items()},
        **{metric.name: metric(predictions) for metric in metrics if metric.name != "ece"},
    }
    card |= class_measures(predictions, num_bins, positive)
    return card | {"verdict": f"The model {_verdict(card)}"}


def _verdict(card: Card) -> str:
    """Completes the sentence "The model ..."."""
    own = card.get("positive", {})
    low, high = own.get("observed_over_expected_interval") or (0, np.inf)
    if low > 1 or high < 1:
        side = "under" if low > 1 else "over"
        return (
            f"{side}estimates the class {own['class']}: it says {own['expected']:.2%} on average, "
            f"where the rate is {own['observed']:.2%}."
        )
    (low, high), gap = card["confidence_gap_interval"], card["confidence_gap"]
    if low > 0 or high < 0:
        side, direction = ("over", "above") if gap > 0 else ("under", "below")
        size = f"{100 * abs(gap):.2f} points"
        return f"is {side}-confident: its confidence is {size} {direction} its accuracy."
    if card["ece"] > card["ece_noise_floor_range"][1]:
        return "is miscalibrated in some bins, though its mean confidence matches its accuracy."
    return "cannot be told from a calibrated model on this many examples."


def _check_same_examples(names: Sequence[str], first: Predictions, second: Predictions) -> None:
    """Labels must agree row by row, though one file may number what the other names."""
    both = f"{names[0]} and {names[1]} must hold the same examples in the same order"
    if len(first) != len(second):
        raise InputError(f"{both}; they have {len(first):,} and {len(second):,} rows.")
    differs = pd.factorize(first.labels)[0] != pd.factorize(second.labels)[0]
    if differs.any():
        raise InputError(f"{both}; their labels differ at row {differs.argmax()} (from 0).")
    for name in ("weights", "groups"):
        ours, theirs = getattr(first, name), getattr(second, name)
        if (ours is None) != (theirs is None) or not np.array_equal(ours, theirs):
            raise InputError(f"{both}; their {name} differ. Add --{name[:-1]}-column=none.")


def describe(
    names: list[str], cards: Sequence[Card], metrics: Sequence[Metric] = (), difference: Any = None
) -> str:
    """The `cards` of the files of these `names` side by side; or one's before and after."""
    if len(cards) == 1 and "before" in cards[0]:
        names, cards = [names[0], f"{names[0]} (calibrated)"], [cards[0]["before"], cards[0]]
    further = {m.name: (m.heading or m.name, "{:.2%}" if m.percent else "{:.4f}") for m in metrics}
    further |= {key: x for key, x in _DECISIONS.items() if cards[-1].get(key) is not None}
    lines = _LINES | {key: line for key, line in further.items() if key not in _LINES}
    rows = [
        [title, *(form.format(card[key]) if key in card else "n/a" for card in cards)]
        for key, (title, form) in lines.items()
    ]
    title = f"Calibration, in {len(cards[0]['bin_count'])} bins"
    parts = [Table("score", title, ["", *names], rows).text(), ""]
    named = [*zip(names, cards, strict=True)]
    for name, card in named:
        parts += [describe_classes(card, f", in {name}" if len(cards) > 1 else ""), ""]
    parts += [printable(f"{name} {_verdict(card)}") for name, card in named]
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


def _reliability_diagram(names: list[str], cards: Sequence[Card], file_format: str) -> bytes:
    """Accuracy against confidence for each scorecard, with 95% bars, above its bins' counts.

    For two classes, the positive one's own curve stands beside them.
    """
    is_binary = all("positive" in card for card in cards)
    with style.styled():
        figure = figures.Figure(figsize=(9.2 if is_binary else 4.6, 5.6))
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
        return style.render(figure, file_format)[0]


def _draw_positive(axes: Any, curves: list[Card], styles: list[dict[str, Any]]) -> None:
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
