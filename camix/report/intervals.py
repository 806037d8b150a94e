"""The tables of a study that say how much of each figure is chance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from camix.data.corruptions import TYPES
from camix.metrics import Predictions, intervals
from camix.metrics.intervals import Estimate
from camix.metrics.metric import METRICS
from camix.report.formats import Table
from camix.report.study import Row, Study

_COVERAGE = (
    "95% intervals for what these trained models would average on unlimited data; "
    "they leave out variation between seeds."
)
_MEANS = ("accuracy", "confidence_gap", "nll")  # The metrics that are means over examples.


class Examples(NamedTuple):
    """A row's results on each example, by seed: top labels, and each of `_MEANS` as `[N]`."""

    row: Row
    fingerprint: str
    top_labels: dict[int, Predictions]
    values: dict[int, dict[str, np.ndarray]]


def examples_of(row: Row | None, split: str) -> Examples | None:
    """None for a row with no results, or whose data changed between its seeds."""
    if not row or len(fingerprints := {run.data["fingerprint"] for run in row.finished}) != 1:
        return None
    found = Examples(row, fingerprints.pop(), {}, {})
    for run in row.finished:
        predictions = run.predictions(split)
        found.top_labels[run.seed] = predictions.top_labels()
        found.values[run.seed] = {name: METRICS[name].compute(predictions) for name in _MEANS}
    return found


def contrast(metric: str, *terms: tuple[float, Examples], with_seeds: bool = False) -> Estimate:
    """Σ weight · (a row's mean of `metric`), with a 95% interval that is paired by example.

    `with_seeds` takes only the seeds that all rows have, and covers the variation between them too.
    """
    shared = sorted(set.intersection(*(set(each.values) for _, each in terms)))
    seeds = [shared if with_seeds else list(each.values) for _, each in terms]
    parts = [
        (weight / len(own), each, seed)
        for (weight, each), own in zip(terms, seeds, strict=True)
        for seed in own
    ]
    if metric == "ece":
        models = [each.top_labels[seed] for _, each, seed in parts]
        estimate = intervals.ece_contrast(models, np.array([weight for weight, *_ in parts]))
    else:
        values = [weight * np.float64(each.values[seed][metric]) for weight, each, seed in parts]
        estimate = intervals.mean_interval(np.sum(values, axis=0))
    if not with_seeds:
        return estimate
    of_seeds = [sum(w * METRICS[metric](x.top_labels[seed]) for w, x in terms) for seed in shared]
    return intervals.with_seeds(estimate, np.array(of_seeds))


def interval_tables(study: Study) -> list[Table]:
    """How sure each ECE is, and the differences between rows, clean and under shift."""
    rows = [each for row in study.rows if (each := examples_of(row, study.split))]
    pairs = [(own, base) for i, own in enumerate(rows) for base in _baselines(own, rows[:i])]
    tables = [_ece_intervals(rows), _differences(pairs)]
    return tables + [_shift_differences(pairs)] * study.shift


def _ece_intervals(rows: list[Examples]) -> Table:
    def line(each: Examples) -> list[str]:
        seeds = list(each.top_labels.values())
        floor = np.mean([intervals.noise_floor(seed.confidence).value for seed in seeds])
        return [each.row.label(), shown(intervals.ece_interval(seeds), ".2f"), f"{100 * floor:.2f}"]

    note = (
        f"{_COVERAGE} The noise floor is the ECE that a perfectly calibrated model would show on "
        "as many examples."
    )
    header = ["Method", "ECE %", "Noise floor %"]
    return Table("intervals", "How sure the ECE is", header, [*map(line, rows)], note)


def _differences(pairs: list[tuple[Examples, Examples]]) -> Table:
    def line(own: Examples, base: Examples) -> list[str]:
        metrics = ("accuracy", "ece", "confidence_gap", "nll")
        *shares, nll = (contrast(metric, (1, own), (-1, base)) for metric in metrics)
        return [own.row.label(), base.row.label(), *map(shown, shares), shown(nll, "+.3f", 1)]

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
        return [own.label(), base.label(), *map(shown, shares), shown(nll, "+.3f", scale=1)]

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


def shown(estimate: Estimate, form: str = "+.2f", scale: float = 100) -> str:
    """The value with its interval in brackets, by default in points."""
    return "{} ({} to {})".format(*(f"{scale * x:{form}}" for x in estimate))
