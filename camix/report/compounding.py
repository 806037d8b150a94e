"""The paper's finding as a figure and two tables: Mixup and ensembling compound."""

import functools
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from camix.metrics.intervals import Estimate
from camix.report.formats import Table
from camix.report.intervals import COVERAGE, Examples, contrast, examples_of, shown
from camix.report.study import Study
from camix.report.style import GUIDE, line_styles, shared_legend

KIND, POLICY = "ensemble.method", "mixing.method"


def confidence_gap(study: Study) -> Figure | None:
    """Confidence minus accuracy, from a single network to each kind of ensemble.

    Above 0 is over-confident. Lines join the means, and each small dot is a seed.
    """
    groups = study.by_kind()
    singles = [row for row in study.rows if row.finished and row.settings.get(KIND) == "single"]
    ensembles = {kind: rows for kind, rows in groups.items() if singles and kind != singles[0].kind}
    if not ensembles:
        return None
    styles = line_styles(row.label(without=KIND) for rows in groups.values() for row in rows)
    starts = {row.label(without=KIND): row for row in singles}
    figure = Figure(figsize=(max(2.5 * len(ensembles), 4.5), 3.8))
    panels = figure.subplots(1, len(ensembles), sharey=True, squeeze=False)[0]
    for axes, (kind, rows) in zip(panels, ensembles.items(), strict=True):
        for place, row in enumerate(rows):
            label = row.label(without=KIND)
            ends = {0: starts[label], 1: row} if label in starts else {1: row}
            gaps = {x: 100 * end.values(f"{study.split}.confidence_gap") for x, end in ends.items()}
            axes.plot(list(gaps), [each.mean() for each in gaps.values()], **styles[label])
            for x, each in gaps.items():
                beside = np.full(len(each), x + (2 * x - 1) * (0.07 + 0.03 * place))
                axes.plot(beside, each, ".", markersize=3, color=styles[label]["color"])
        axes.axhline(0, **GUIDE)
        axes.set_xticks([0, 1], [singles[0].kind, kind])
        axes.set(xlim=(-0.3, 1.4))
    panels[0].set_ylabel("Confidence − accuracy (points)")
    shared_legend(figure, styles)
    return figure


def mixup_effects(study: Study) -> Table | None:
    """Mixup's effect in each kind, and how an ensemble's differs from a single network's."""
    find = _finder(study)

    def effect(kind: str, sign: int = 1) -> list[tuple[float, Examples]]:
        mixed, plain = find(kind, "mixup"), find(kind, "none")
        return [(sign, mixed), (-sign, plain)] if mixed and plain else []

    lines = []
    for kind in dict.fromkeys(row.settings.get(KIND, "") for row in study.rows):
        if not (seeds := _fewest_seeds(terms := effect(kind))):
            continue
        cells = [shown(contrast(metric, *terms)) for metric in ("accuracy", "ece")]
        both = terms + effect("single", -1)
        if kind != "single" and len(both) == 4 and _fewest_seeds(both):
            accuracy, ece = (contrast(x, *both) for x in ("accuracy", "ece"))
            cells += [shown(accuracy), shown(ece), _verdict(ece, above=0, words=("yes", "no"))]
        lines.append([terms[0][1].row.kind, str(seeds), *cells, *[""] * (5 - len(cells))])
    header = ["Kind", "Seeds", "On accuracy", "On ECE", "On accuracy, less single's"]
    header += ["On ECE, less single's", "Compounds"]
    note = (
        f"In points. {COVERAGE} An effect is Mixup minus no mixing. The two compound where Mixup "
        "does less for the ensemble's ECE than for a single network's: that interaction is the "
        "paper's claim."
    )
    return Table("mixup_effects", "Mixup's effect", header, lines, note) if lines else None


def claims(study: Study) -> Table | None:
    """Whether each step of the paper's argument holds, for a single network and a Deep Ensemble."""
    find = _finder(study)
    single, single_mixup = find("single", "none"), find("single", "mixup")
    deep, mixup, camixup = (find("deep", policy) for policy in ("none", "mixup", "camixup"))
    by_ensemble = find("deep", "camixup", "ensemble")
    # Each claim, its metric, its weights on rows, and what their sum is claimed to lie above.
    statements: list[tuple[str, str, dict[float, Examples | None], float]] = [
        ("Mixup raises a single network's accuracy", "accuracy", {1: single_mixup, -1: single}, 0),
        ("Mixup raises the Deep Ensemble's accuracy", "accuracy", {1: mixup, -1: deep}, 0),
        (
            "Mixup more than halves a single network's ECE",
            "ece",
            {0.5: single, -1: single_mixup},
            0,
        ),
        (
            "With Mixup, the ensemble is under-confident by over 5",
            "confidence_gap",
            {-1: mixup},
            0.05,
        ),
        ("With Mixup, its ECE is above a single network's", "ece", {1: mixup, -1: single_mixup}, 0),
        ("CAMixup lowers that ECE", "ece", {1: mixup, -1: camixup}, 0),
        ("With CAMixup, the ensemble is still under-confident", "confidence_gap", {-1: camixup}, 0),
        (
            "Deciding by the ensemble lowers its ECE further",
            "ece",
            {1: camixup, -1: by_ensemble},
            0,
        ),
    ]
    lines = []
    for claim, metric, rows, threshold in statements:
        terms = [(weight, each) for weight, each in rows.items() if each]
        if len(terms) == len(rows) and (seeds := _fewest_seeds(terms)):
            estimate = contrast(metric, *terms)
            lines.append([claim, str(seeds), shown(estimate), _verdict(estimate, threshold)])
    note = f"In points. {COVERAGE} The halving is by how much the ECE is below the half."
    header = ["Claim", "Seeds", "By", "Verdict"]
    return Table("claims", "The paper's finding", header, lines, note) if lines else None


def _finder(study: Study) -> Callable[..., Examples | None]:
    @functools.cache
    def find(kind: str, policy: str, decide_by: str = "") -> Examples | None:
        wanted = {KIND: kind, POLICY: policy} | (
            {"mixing.decide_by": decide_by} if decide_by else {}
        )
        row = study.find(wanted)
        is_other = row and row.settings.get("mixing.decide_by", "member") != (decide_by or "member")
        return None if is_other else examples_of(row, study.split)

    return find


def _fewest_seeds(terms: list[tuple[float, Examples]]) -> int:
    """How many seeds each row has at least; 0 if they were not tested on the same examples."""
    if len({each.fingerprint for _, each in terms}) != 1:
        return 0
    return min(len(each.values) for _, each in terms)


def _verdict(
    estimate: Estimate, above: float, words: tuple[str, str] = ("holds", "does not hold")
) -> str:
    return (
        words[0] if estimate.low > above else words[1] if estimate.high < above else "within noise"
    )
