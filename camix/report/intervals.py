"""The tables of a study that say how much of each figure is chance."""

import collections
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from camix.data.corruptions import TYPES
from camix.metrics import Predictions, intervals
from camix.metrics.intervals import Estimate
from camix.metrics.metric import METRICS
from camix.posthoc import Temperature
from camix.report.formats import Table
from camix.report.study import Row, Study

COVERAGE = (
    "The 95% intervals cover the choice of examples and, where a row has more than one seed, the "
    "variation between seeds."
)
MOST_ROWS_IN_ALL_PAIRS = 20
_FROM_SCALED = "From scaled is the method's own figure minus the other's after temperature scaling."
_NLL_HEADINGS = ("Δ NLL", "Δ NLL, from scaled", "Δ scaled NLL")
_MEANS = ("accuracy", "confidence_gap", "nll")  # The metrics that are means over examples.


class Examples(NamedTuple):
    """A row's results on each example, by seed: top labels, and each mean's terms `[N]`."""

    row: Row
    split: str
    fingerprint: str
    top_labels: dict[int, Predictions]
    values: dict[int, dict[str, np.ndarray]]


def examples_of(row: Row | None, split: str) -> Examples | None:
    """None for a row with no results, or whose data changed between its seeds."""
    if not row or len(fingerprints := {run.data["fingerprint"] for run in row.finished}) != 1:
        return None
    found = Examples(row, split, fingerprints.pop(), {}, {})
    for run in row.finished:
        predictions = run.predictions(split)
        found.top_labels[run.seed] = predictions.top_labels()
        found.values[run.seed] = {name: METRICS[name].compute(predictions) for name in _MEANS}
        scaled = Temperature(run.value("temperature")).apply(predictions)
        found.values[run.seed]["scaled.nll"] = METRICS["nll"].compute(scaled)
    return found


def contrast(metric: str, *terms: tuple[float, Examples]) -> Estimate:
    """Σ weight · (a row's mean of `metric`), with a 95% interval over examples and seeds.

    It is paired by example, and by seed among the rows that have the same seeds.
    """
    if metric != "ece":
        return _contrast_of_means(*((weight, each, metric) for weight, each in terms))
    parts = [(w / len(each.values), x) for w, each in terms for x in each.top_labels.values()]
    estimate = intervals.ece_contrast([x for _, x in parts], np.array([w for w, _ in parts]))
    return _with_seeds(estimate, [(w, each.row, f"{each.split}.ece") for w, each in terms])


def _contrast_of_means(*terms: tuple[float, Examples, str]) -> Estimate:
    """As `contrast`, where each term names its own metric, which is a mean over examples."""
    values = [
        weight / len(each.values) * np.float64(seed[metric])
        for weight, each, metric in terms
        for seed in each.values.values()
    ]
    paths = [(weight, each.row, f"{each.split}.{metric}") for weight, each, metric in terms]
    examples = next(iter(terms[0][1].top_labels.values()))
    return _with_seeds(intervals.mean_interval(np.sum(values, axis=0), examples), paths)


def _with_seeds(estimate: Estimate, terms: list[tuple[float, Row, str]]) -> Estimate:
    """Widens the `estimate` of Σ weight · (a row's mean at a path) by its seeds' variation."""
    sums: dict[tuple[int, ...], Any] = collections.defaultdict(float)
    for weight, row, path in terms:
        found = {run.seed: x for run in row.finished if (x := run.value(path)) is not None}
        seeds = tuple(sorted(found))
        sums[seeds] += weight * np.array([found[seed] for seed in seeds])
    return functools.reduce(intervals.with_seeds, sums.values(), estimate)


def interval_tables(study: Study) -> list[Table]:
    """How sure each ECE is, and the differences between rows, clean and under shift."""
    rows = [each for row in study.rows if (each := examples_of(row, study.split))]
    pairs, which = _pairs(rows, study.baseline)
    tables = [_ece_intervals(rows), _differences(pairs, which)]
    return tables + ([_shift_differences(pairs)] if study.shift else [])


def _pairs(rows: list[Examples], baseline: str) -> tuple[list[tuple[Examples, Examples]], str]:
    """Each row with the baseline, or else with every earlier row; and a sentence that says so."""
    bases = [each for each in rows if each.row.label() == baseline]
    if bases or len(rows) > MOST_ROWS_IN_ALL_PAIRS:
        base, which = [*bases, *rows][0], "Each row is compared with one, which --baseline chooses."
        pairs = [(own, base) for own in rows if own is not base]
    else:
        pairs = [(own, base) for base, own in itertools.combinations(rows, 2)]
        which = "Every pair of rows on the same data is compared, unless --baseline chooses one."
    return [(own, base) for own, base in pairs if own.fingerprint == base.fingerprint], which


def _ece_intervals(rows: list[Examples]) -> Table:
    def line(each: Examples) -> list[str]:
        seeds = [*each.top_labels.values()]
        floor = np.mean([intervals.noise_floor(seed).value for seed in seeds])
        ece = _with_seeds(intervals.ece_interval(seeds), [(1, each.row, f"{each.split}.ece")])
        ece = Estimate(*np.clip(ece, 0, 1))
        return [each.row.label(), shown(ece, ".2f"), f"{100 * floor:.2f}"]

    note = (
        f"{COVERAGE} The noise floor is the ECE that a perfectly calibrated model would show on "
        "as many examples."
    )
    header = ["Method", "ECE %", "Noise floor %"]
    return Table("intervals", "How sure the ECE is", header, [*map(line, rows)], note)


def _differences(pairs: list[tuple[Examples, Examples]], which: str) -> Table:
    def line(own: Examples, base: Examples) -> list[str]:
        metrics = ("accuracy", "ece", "confidence_gap", "nll", "scaled.nll")
        *shares, nll, scaled = (contrast(metric, (1, own), (-1, base)) for metric in metrics)
        nlls = nll, _contrast_of_means((1, own, "nll"), (-1, base, "scaled.nll")), scaled
        cells = [*map(shown, shares), *(shown(each, "+.3f", 1) for each in nlls)]
        return [own.row.label(), base.row.label(), *cells]

    lines = [line(*pair) for pair in pairs]
    header = ["Method", "Minus", "Δ accuracy %", "Δ ECE %", "Δ gap %", *_NLL_HEADINGS]
    note = f"{which} {COVERAGE} {_FROM_SCALED}"
    return Table("differences", "Differences, paired by example", header, lines, note)


def _shift_differences(pairs: list[tuple[Examples, Examples]]) -> Table:
    def per_type(row: Row, metric: str) -> np.ndarray:
        return np.array([row.values(f"shift.by_corruption.{t}.{metric}").mean() for t in TYPES])

    def line(own: Row, base: Row) -> list[str]:
        compared = [("accuracy", "accuracy"), ("ece", "ece"), ("ece", "scaled.ece")]
        compared += [("nll", "nll"), ("nll", "scaled.nll"), ("scaled.nll", "scaled.nll")]
        found = [
            _with_seeds(
                intervals.mean_interval(per_type(own, ours) - per_type(base, theirs)),
                [(1, own, f"shift.mean.{ours}"), (-1, base, f"shift.mean.{theirs}")],
            )
            for ours, theirs in compared
        ]
        cells = [*map(shown, found[:3]), *(shown(each, "+.3f", 1) for each in found[3:])]
        return [own.label(), base.label(), *cells]

    lines = [
        line(own.row, base.row)
        for own, base in pairs
        if own.row.values("shift.source").size and base.row.values("shift.source").size
    ]
    header = ["Method", "Minus", "Δ accuracy %", "Δ ECE %", "Δ ECE %, from scaled", *_NLL_HEADINGS]
    note = (
        "Means over seeds and severities. The 95% intervals cover the choice of the 15 types of "
        "corruption and, where a row has more than one seed, the variation between seeds. "
    ) + _FROM_SCALED
    return Table("shift_differences", "Differences, paired by corruption", header, lines, note)


def shown(estimate: Estimate, form: str = "+.2f", scale: float = 100) -> str:
    """The value with its interval in brackets, by default in points."""
    return "{} ({} to {})".format(*(f"{scale * x:{form}}" for x in estimate))
