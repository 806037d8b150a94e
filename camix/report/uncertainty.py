"""The tables of a study that say how much of each figure is chance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.special

from camix.data.corruptions import TYPES
from camix.metrics import intervals
from camix.report.formats import Table
from camix.report.study import Row, Study

_COVERAGE = (
    "95% intervals for what these trained models would average on unlimited data; "
    "they leave out variation between seeds."
)


class Examples(NamedTuple):
    """A row's results on each example: each seed's outcomes, and the seeds' mean NLL `[N]`."""

    row: Row
    fingerprint: str
    outcomes: list[intervals.Outcomes]
    nll: np.ndarray


def uncertainty_tables(study: Study) -> list[Table]:
    """Leaves out a row whose data changed between its seeds."""
    comparable = (
        row for row in study.rows if len({run.data["fingerprint"] for run in row.finished}) == 1
    )
    rows = [_examples(row, study.split) for row in comparable]
    pairs = [(own, base) for i, own in enumerate(rows) for base in _baselines(own, rows[:i])]
    tables = [_ece_intervals(rows), _differences(pairs)]
    return tables + [_shift_differences(pairs)] * study.shift


def _examples(row: Row, split: str) -> Examples:
    outcomes, nlls = [], []
    for run in row.finished:
        saved = run.folder.predictions(split)
        labels, of_members = saved["labels"], scipy.special.log_softmax(saved["logits"], axis=-1)
        log_probs = scipy.special.logsumexp(of_members, axis=0) - np.log(len(of_members))
        confidence = np.exp(log_probs.max(-1)).clip(max=1)
        outcomes.append(intervals.Outcomes(confidence, log_probs.argmax(-1) == labels))
        nlls.append(-log_probs[np.arange(len(labels)), labels])
    return Examples(row, row.finished[0].data["fingerprint"], outcomes, np.mean(nlls, axis=0))


def _ece_intervals(rows: list[Examples]) -> Table:
    def line(each: Examples) -> list[str]:
        floor = np.mean([intervals.noise_floor(seed.confidence).value for seed in each.outcomes])
        ece = intervals.ece_interval(each.outcomes)
        return [each.row.label(), _shown(ece, ".2f"), f"{100 * floor:.2f}"]

    note = (
        f"{_COVERAGE} The noise floor is the ECE that a perfectly calibrated model would show on "
        "as many examples."
    )
    header = ["Method", "ECE %", "Noise floor %"]
    return Table("intervals", "How sure the ECE is", header, [*map(line, rows)], note)


def _differences(pairs: list[tuple[Examples, Examples]]) -> Table:
    def per_example(each: Examples) -> np.ndarray:
        right, gaps = np.mean([(seed.right, seed.gaps) for seed in each.outcomes], axis=0)
        return np.stack([right, gaps, each.nll])

    def line(own: Examples, base: Examples) -> list[str]:
        accuracy, gap, nll = map(intervals.mean_interval, per_example(own) - per_example(base))
        ece = intervals.ece_difference(own.outcomes, base.outcomes)
        figures = [_shown(accuracy), _shown(ece), _shown(gap), _shown(nll, "+.3f", scale=1)]
        return [own.row.label(), base.row.label(), *figures]

    lines = [line(*pair) for pair in pairs]
    header = ["Method", "Minus", "Δ accuracy %", "Δ ECE %", "Δ gap %", "Δ NLL"]
    return Table("differences", "Differences, paired by example", header, lines, _COVERAGE)


def _shift_differences(pairs: list[tuple[Examples, Examples]]) -> Table:
    def per_type(row: Row, metric: str) -> np.ndarray:
        return np.array([row.values(f"shift.by_corruption.{t}.{metric}").mean() for t in TYPES])

    def line(own: Row, base: Row) -> list[str]:
        compared = [("accuracy", "accuracy"), ("ece", "ece"), ("ece", "scaled.ece"), ("nll", "nll")]
        *shares, nll = (
            intervals.mean_interval(per_type(own, ours) - per_type(base, theirs))
            for ours, theirs in compared
        )
        return [own.label(), base.label(), *map(_shown, shares), _shown(nll, "+.3f", scale=1)]

    lines = [
        line(own.row, base.row)
        for own, base in pairs
        if own.row.values("shift.source").size and base.row.values("shift.source").size
    ]
    header = ["Method", "Minus", "Δ accuracy %", "Δ ECE %", "Δ ECE %, from scaled", "Δ NLL"]
    note = (
        "Means over seeds and severities, with 95% intervals over the 15 types: they show whether "
        "a difference holds across types of corruption, and leave out variation between seeds. "
        "From scaled is the method's ECE minus the other's after temperature scaling."
    )
    return Table("shift_differences", "Differences, paired by corruption", header, lines, note)


def _baselines(own: Examples, earlier: list[Examples]) -> Iterator[Examples]:
    """For each setting, the first row that differs in it alone; for the last, the nearest too."""
    settings = own.row.settings
    for place, key in enumerate(reversed(list(settings))):
        alike = [
            other
            for other in earlier
            if other.fingerprint == own.fingerprint
            and {**other.row.settings, key: settings[key]} == settings
        ]
        yield from alike[:1] + (alike[1:][-1:] if place == 0 else [])


def _shown(estimate: intervals.Estimate, form: str = "+.2f", scale: float = 100) -> str:
    return "{} ({} to {})".format(*(f"{scale * x:{form}}" for x in estimate))
