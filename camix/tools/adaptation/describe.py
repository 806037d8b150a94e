"""What `camix adapt` says of its result, and the table of its trials."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from camix.report.formats import Table, printable
from camix.tools.adaptation.adapter import Adaptation

_MOST_SHARES = 10
LEGEND = (
    "Means over the sets, before and after adapting to each without its labels. Always renews "
    "every layer's statistics whatever the inputs are, and told is given the classes' shares."
)


def as_json(found: Adaptation) -> dict[str, Any]:
    """What `camix adapt --json` prints."""
    calibration, correction = found.calibration, found.calibration.correction
    return {
        "tested": found.tested,
        "shifted": found.shifted,
        "p_value": found.p_value,
        "in_inputs": found.in_inputs,
        "in_shares": found.shares is not None,
        "renewed_statistics": calibration.renewal is not None,
        "shares": found.shares,
        "estimated_shares": found.estimated_shares,
        "share_intervals": found.share_intervals,
        "temperature": correction.temperature if correction else 1.0,
        "n": found.examples,
        "n_labelled": found.labelled,
        "coverage": calibration.sets and calibration.sets.coverage,
        "risk": calibration.abstention and calibration.abstention.risk,
        "before": {name: before for name, (before, _) in found.measures.items()},
        "now": {name: now for name, (_, now) in found.measures.items()},
    }


def describe(found: Adaptation) -> str:
    """What differs, what was done about it, and what has become of the guarantees."""
    calibration, count = found.calibration, f"{found.examples:,}"
    if not found.tested:
        lines = ["There are too few inputs to test for a shift."]
    elif not found.shifted:
        lines = [f"These {count} inputs cannot be told from validation's."]
    elif found.in_inputs:
        lines = [f"These {count} inputs are shifted, by more than their classes' shares explain."]
    else:
        lines = [f"These {count} inputs are shifted."]
    for name, (before, now) in found.measures.items():
        was = "was" if name == "accuracy" else "was promised at"
        past = "" if before is None else f" {was} {before:.1%}, and"
        lines.append(f"The {name}{past} is {now:.1%} on these labels.")
    if calibration.renewal is not None:
        lines.append("BatchNorm's statistics are renewed.")
    if found.shares:
        lines.append(f"The predictions are corrected for these shares: {_listed(found.shares)}.")
    if found.labelled and calibration.correction:
        lines.append(f"This was chosen by {found.labelled:,} labels, which also fit a temperature.")
    if calibration.is_adapted:
        return "\n".join([*lines, *_guarantees(found)])
    if not found.shifted:
        return "\n".join([*lines, "The predictions stay as they are."])
    advice = "Give a hundred labels to --labels"
    if shares := found.estimated_shares:
        lines.append(f"If only the classes' shares have changed, they are: {_listed(shares)}.")
        advice += "; or, if you know that only the shares have changed, add --shares=estimate"
    if calibration.is_top_label:
        advice = "With new labels, run `camix calibrate` again"
    lines.append(f"The predictions stay as they are, since no step is safe. {advice}.")
    if calibration.sets or calibration.abstention:
        lines.append("The calibration's guarantees do not hold for these inputs.")
    return "\n".join(lines)


def _guarantees(found: Adaptation) -> list[str]:
    calibration, lines = found.calibration, list[str]()
    for name, now in {"Sets": calibration.sets, "Abstentions": calibration.abstention}.items():
        if now:
            lines.append(f"{name} are renewed, and hold for inputs like these.")
        elif name.lower() in calibration.lapsed:
            lines.append(f"{name} are left out. Their guarantee needs enough new --labels.")
    if calibration.abstention and calibration.abstention.threshold is None:
        lines.append("No threshold proves the risk on these labels, so it always abstains.")
    if not found.labelled:
        lines.append("Without labels, nothing shows how accurate the predictions now are.")
    return lines


def _listed(shares: Mapping[str, float]) -> str:
    names = sorted(shares, key=shares.__getitem__, reverse=True)
    shown = [
        f"{printable(name)}={shares[name]:.{2 + (shares[name] < 0.1)}f}"
        for name in names[:_MOST_SHARES]
    ]
    return ", ".join([*shown, "..."] if len(names) > _MOST_SHARES else shown)


def trials_table(runs: Mapping[str, Sequence[Sequence[dict[str, Any]]]], title: str) -> Table:
    """From each method's runs, each with its list of trials. Cells are means over the runs."""
    rows = [_row(method, same) for method, own in runs.items() for same in zip(*own, strict=False)]
    header = ["New inputs", "Size", "Sets", "Shifted %"]
    header += [x for heading in ("Accuracy %", "NLL", "ECE %") for x in (heading, "after")]
    return Table("adaptation", title, [*header, "Others' accuracy %"], rows, LEGEND)


def _row(method: str, trials: Sequence[dict[str, Any]]) -> list[str]:
    def mean(key: str, measure: str = "") -> float:
        return float(np.mean([each[key][measure] if measure else each[key] for each in trials]))

    row = [", ".join(filter(None, [method, trials[0]["inputs"]])), f"{mean('n'):,.0f}"]
    row += [f"{sum(each['sets'] for each in trials):,}", f"{100 * mean('shifted'):.1f}"]
    for name, scale, form in [("accuracy", 100, ".1f"), ("nll", 1, ".3f"), ("ece", 100, ".1f")]:
        row += [format(scale * mean(when, name), form) for when in ("before", "after")]
    others = (name for name in ("always", "told") if name in trials[0])
    return [*row, ", ".join(f"{x} {100 * mean(x, 'accuracy'):.1f}" for x in others)]
