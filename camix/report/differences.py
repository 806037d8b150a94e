"""Differences between a study's rows, with their 95% intervals.

They give the tables of intervals and paired differences, and test the paper's finding: that Mixup
and ensembling compound.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from camix.data.corruptions import TYPES
from camix.metrics import intervals
from camix.metrics.intervals import Estimate
from camix.report.formats import Table
from camix.report.study import Row, Study
from camix.runs.registry import POLICY

Term = tuple[float, Row, str]  # A weight, and the row and the metric whose mean it multiplies.

_COVERAGE = (
    "The 95% intervals cover the choice of examples and, where a row has more than one seed, the "
    "variation between seeds."
)
_MOST_ROWS_IN_ALL_PAIRS = 20
_FROM_SCALED = "From scaled is the method's own value minus the other's after temperature scaling."
_NLLS = {
    "Δ NLL": ("nll", "nll"),
    "Δ NLL, from scaled": ("nll", "scaled.nll"),
    "Δ scaled NLL": ("scaled.nll", "scaled.nll"),
}


def contrast(*terms: Term) -> Estimate:
    """Σ weight · (a row's mean of a metric), with a 95% interval over examples and seeds.

    The metrics are all ECE, or all means over examples. It is paired by example, and by seed among
    the rows that have the same seeds.
    """
    seeds = [
        (weight / len(row.finished), run.examples, metric)
        for weight, row, metric in terms
        for run in row.finished
    ]
    models = [examples.top_labels for _, examples, _ in seeds]
    if terms[0][2] == "ece":
        estimate = intervals.ece_contrast(models, np.array([weight for weight, _, _ in seeds]))
    else:
        values = [weight * np.float64(x.terms[metric]) for weight, x, metric in seeds]
        estimate = intervals.mean_interval(np.sum(values, axis=0), models[0])
    return _with_seeds(estimate, terms[0][1].runs[0].analysis.splits[-1], *terms)


def _difference(metric: str, own: Row, base: Row) -> Estimate:
    return contrast((1, own, metric), (-1, base, metric))


def _with_seeds(estimate: Estimate, prefix: str, *terms: Term) -> Estimate:
    """Widens the `estimate` of the terms' sum by the seeds' variation. They are below `prefix`."""
    sums: dict[tuple[int, ...], Any] = collections.defaultdict(float)
    for weight, row, metric in terms:
        values = {run.seed: run.value(f"{prefix}.{metric}") for run in row.finished}
        seeds = tuple(sorted(seed for seed in values if values[seed] is not None))
        sums[seeds] += weight * np.array([values[seed] for seed in seeds])
    return functools.reduce(intervals.with_seeds, sums.values(), estimate)


def _cell(estimate: Estimate, form: str = "+.2f", scale: float = 100) -> str:
    """The value with its interval in brackets, by default in points."""
    return "{} ({} to {})".format(*(f"{scale * x:{form}}" for x in estimate))


def interval_tables(study: Study) -> list[Table]:
    """How sure each ECE is, and the differences between rows, clean and under shift."""
    rows = [row for row in study.rows if row.fingerprint]
    bases = [row for row in rows if row.label() == study.baseline]
    if bases or len(rows) > _MOST_ROWS_IN_ALL_PAIRS:
        base, which = [*bases, *rows][0], "Each row is compared with one, which --baseline chooses."
        pairs = [(own, base) for own in rows if own is not base]
    else:
        pairs = [(own, base) for base, own in itertools.combinations(rows, 2)]
        which = "Every pair of rows on the same data is compared, unless --baseline chooses one."
    pairs = [pair for pair in pairs if _are_comparable(*pair)]
    tables = [_ece_intervals(rows, study.split), _differences(pairs, which)]
    return tables + ([_shift_differences(pairs)] if study.shift else [])


def _ece_intervals(rows: list[Row], split: str) -> Table:
    def line(row: Row) -> list[str]:
        seeds = [run.examples.top_labels for run in row.finished]
        floor = np.mean([intervals.noise_floor(seed).value for seed in seeds])
        ece = _with_seeds(intervals.ece_interval(seeds), split, (1, row, "ece"))
        return [row.label(), _cell(Estimate(*np.clip(ece, 0, 1)), ".2f"), f"{100 * floor:.2f}"]

    note = (
        f"{_COVERAGE} The noise floor is the ECE that a perfectly calibrated model would show on "
        "as many examples."
    )
    header = ["Method", "ECE %", "Noise floor %"]
    return Table("intervals", "How sure the ECE is", header, [*map(line, rows)], note)


def _differences(pairs: list[tuple[Row, Row]], which: str) -> Table:
    compared = {
        "Δ accuracy %": ("accuracy", "accuracy"),
        "Δ ECE %": ("ece", "ece"),
        "Δ gap %": ("confidence_gap", "confidence_gap"),
    }
    note = f"{which} {_COVERAGE}"
    return _paired("differences", "example", pairs, compared, contrast, note)


def _shift_differences(pairs: list[tuple[Row, Row]]) -> Table:
    def by_type(weight: float, row: Row, metric: str) -> np.ndarray:
        paths = (f"shift.by_corruption.{name}.{metric}" for name in TYPES)
        return weight * np.array([row.values(path).mean() for path in paths])

    def over_types(*terms: Term) -> Estimate:
        total = np.sum([by_type(*term) for term in terms], axis=0)
        return _with_seeds(intervals.mean_interval(total), "shift.mean", *terms)

    pairs = [pair for pair in pairs if all(row.values("shift.source").size for row in pair)]
    compared = {
        "Δ accuracy %": ("accuracy", "accuracy"),
        "Δ ECE %": ("ece", "ece"),
        "Δ ECE %, from scaled": ("ece", "scaled.ece"),
    }
    note = (
        "Means over seeds and severities. The 95% intervals cover the choice of the 15 types of "
        "corruption and, where a row has more than one seed, the variation between seeds."
    )
    return _paired("shift_differences", "corruption", pairs, compared, over_types, note)


def _paired(
    name: str,
    unit: str,
    pairs: list[tuple[Row, Row]],
    compared: dict[str, tuple[str, str]],
    estimate: Callable[[Term, Term], Estimate],
    note: str,
) -> Table:
    """`compared` has the two rows' metrics for each column in points. The NLLs follow those."""
    lines = []
    for own, base in pairs:
        cells = [own.label(), base.label()]
        for heading, (ours, theirs) in (compared | _NLLS).items():
            found = estimate((1, own, ours), (-1, base, theirs))
            cells.append(_cell(found, "+.3f", 1) if heading in _NLLS else _cell(found))
        lines.append(cells)
    header = ["Method", "Minus", *compared, *_NLLS]
    return Table(name, f"Differences, paired by {unit}", header, lines, f"{note} {_FROM_SCALED}")


def mixup_effects(study: Study) -> Table | None:
    """Mixup's effect in each kind, and whether it and that kind of ensemble compound."""
    single, lines = study.single_kind, []
    for kind in study.by_kind():
        pair, plain = _find(study, kind, "mixup"), _find(study, kind, "none")
        if not (pair and plain and _are_comparable(pair, plain)):
            continue
        effects = [_difference(x, pair, plain) for x in ("accuracy", "confidence_gap", "ece")]
        last = ["", "", ""]
        alone = _find(study, single, "mixup")
        if kind != single and alone and _are_comparable(pair, alone):
            joint = _difference("ece", pair, alone), contrast((1, pair, "confidence_gap"))
            last = [*map(_cell, joint), compounds(effects[2], *joint)]
        lines.append([kind, _fewest_seeds(pair, plain), *map(_cell, effects), *last])
    header = ["Kind", "Seeds", "On accuracy", "On gap", "On ECE"]
    header += ["Pair's ECE, less single's with Mixup", "Pair's gap", "Compounds"]
    note = (
        f"In points. {_COVERAGE} An effect is Mixup minus no mixing. The pair is the ensemble with "
        "Mixup. The two compound if the pair is under-confident, and has a higher ECE than each "
        "alone."
    )
    return Table("mixup_effects", "Mixup's effect", header, lines, note) if lines else None


def compounds(over_ensemble: Estimate, over_mixup: Estimate, gap: Estimate) -> str:
    """The verdict, from the pair's ECE less that of each alone, and from its confidence gap.

    A difference of effects on ECE would not do. ECE is unsigned, so effects that merely add in
    the gap seem to interact wherever it crosses 0.
    """
    parts = over_ensemble, over_mixup, Estimate(-gap.value, -gap.high, -gap.low)
    return _verdict(Estimate(*np.min(parts, axis=0)), words=("yes", "no"))


def claims(study: Study) -> Table | None:
    """Whether each step of the paper's argument holds, for a single network and each ensemble."""
    lines = []
    for kind in study.by_kind():
        for text, metric, signed_rows in _claims_about(study, kind):
            terms = [(sign, row, metric) for sign, row in signed_rows if row]
            rows = [row for _, row, _ in terms]
            if len(terms) == len(signed_rows) and _are_comparable(*rows):
                found = contrast(*terms)
                lines.append(
                    [f"{kind}: {text}", _fewest_seeds(*rows), _cell(found), _verdict(found)]
                )
    header, note = ["Claim", "Seeds", "By", "Verdict"], f"In points. {_COVERAGE}"
    return Table("claims", "The paper's finding", header, lines, note) if lines else None


def _claims_about(study: Study, kind: str) -> list[tuple[str, str, list[tuple[int, Row | None]]]]:
    """Each is that a sum of some rows' values of a metric, with these signs, is above 0."""
    plain, mixup, camixup = (_find(study, kind, x) for x in ("none", "mixup", "camixup"))
    single, single_mixup = (_find(study, study.single_kind, x) for x in ("none", "mixup"))
    by_mean = _find(study, kind, "camixup", decide_by="ensemble")
    if kind == study.single_kind:
        return [
            ("Mixup raises its accuracy", "accuracy", [(1, mixup), (-1, plain)]),
            ("Mixup lowers its ECE", "ece", [(1, plain), (-1, mixup)]),
        ]
    return [
        ("It is more accurate than a single network", "accuracy", [(1, plain), (-1, single)]),
        ("Its ECE is below a single network's", "ece", [(1, single), (-1, plain)]),
        ("Mixup raises its accuracy", "accuracy", [(1, mixup), (-1, plain)]),
        ("With Mixup it is under-confident", "confidence_gap", [(-1, mixup)]),
        ("Mixup raises its ECE", "ece", [(1, mixup), (-1, plain)]),
        ("With Mixup its ECE is above a single network's", "ece", [(1, mixup), (-1, single_mixup)]),
        ("CAMixup lowers that ECE", "ece", [(1, mixup), (-1, camixup)]),
        ("CAMixup is more accurate than no mixing", "accuracy", [(1, camixup), (-1, plain)]),
        ("With CAMixup it is still under-confident", "confidence_gap", [(-1, camixup)]),
        ("Deciding by the ensemble lowers its ECE further", "ece", [(1, camixup), (-1, by_mean)]),
    ]


def _find(study: Study, kind: str, policy: str, decide_by: str = "member") -> Row | None:
    for row in study.by_kind().get(kind, []):
        found = row.settings.get(POLICY.key), row.settings.get("mixing.decide_by", "member")
        if found == (policy, decide_by):
            return row
    return None


def _are_comparable(*rows: Row) -> bool:
    """Whether all seeds of these rows were tested on the same examples."""
    return all(row.fingerprint and row.fingerprint == rows[0].fingerprint for row in rows)


def _fewest_seeds(*rows: Row) -> str:
    return str(min(len(row.finished) for row in rows))


def _verdict(estimate: Estimate, words: tuple[str, str] = ("holds", "does not hold")) -> str:
    return words[0] if estimate.low > 0 else words[1] if estimate.high < 0 else "within noise"
