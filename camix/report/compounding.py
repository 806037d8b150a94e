"""The paper's finding as a figure and two tables: Mixup and ensembling compound."""

import functools
from collections.abc import Callable
from typing import NamedTuple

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
    singles = groups.get(_single(study), [])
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
    """Mixup's effect in each kind, and whether it and that kind of ensemble compound."""
    find, single = _finder(study), _single(study)
    lines = []
    for kind in study.by_kind():
        pair, plain, alone = find(kind, "mixup"), find(kind, "none"), find(single, "mixup")
        if not (pair and plain and (seeds := _fewest_seeds(effect := [(1.0, pair), (-1, plain)]))):
            continue
        found = [contrast(metric, *effect) for metric in ("accuracy", "confidence_gap", "ece")]
        verdict = []
        if kind != single and alone and _fewest_seeds(joining := [(1.0, pair), (-1, alone)]):
            found += [contrast("ece", *joining), contrast("confidence_gap", (1, pair))]
            verdict = [compounds(*found[2:])]
        cells = [*map(shown, found), *verdict]
        lines.append([kind, str(seeds), *cells, *[""] * (6 - len(cells))])
    header = ["Kind", "Seeds", "On accuracy", "On gap", "On ECE"]
    header += ["Pair's ECE, less single's with Mixup", "Pair's gap", "Compounds"]
    note = (
        f"In points. {COVERAGE} An effect is Mixup minus no mixing. The pair is the ensemble with "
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


class _Claim(NamedTuple):
    """That the `metric` of the row `higher` is above that of `lower`. An absent row counts as 0."""

    text: str
    metric: str
    higher: tuple[str, ...] = ()
    lower: tuple[str, ...] = ()


def _about_an_ensemble(kind: str, single: str) -> list[_Claim]:
    plain, mixup, camixup = ((kind, policy) for policy in ("none", "mixup", "camixup"))
    by_mean = (kind, "camixup", "ensemble")
    return [
        _Claim("It is more accurate than a single network", "accuracy", plain, (single, "none")),
        _Claim("Its ECE is below a single network's", "ece", (single, "none"), plain),
        _Claim("Mixup raises its accuracy", "accuracy", mixup, plain),
        _Claim("With Mixup it is under-confident", "confidence_gap", lower=mixup),
        _Claim("Mixup raises its ECE", "ece", mixup, plain),
        _Claim("With Mixup its ECE is above a single network's", "ece", mixup, (single, "mixup")),
        _Claim("CAMixup lowers that ECE", "ece", mixup, camixup),
        _Claim("CAMixup is more accurate than no mixing", "accuracy", camixup, plain),
        _Claim("With CAMixup it is still under-confident", "confidence_gap", lower=camixup),
        _Claim("Deciding by the ensemble lowers its ECE further", "ece", camixup, by_mean),
    ]


def claims(study: Study) -> Table | None:
    """Whether each step of the paper's argument holds, for a single network and each ensemble."""
    find, single = _finder(study), _single(study)
    plain, mixup = (single, "none"), (single, "mixup")
    about = {kind: _about_an_ensemble(kind, single) for kind in study.by_kind()}
    about[single] = [
        _Claim("Mixup raises its accuracy", "accuracy", mixup, plain),
        _Claim("Mixup lowers its ECE", "ece", plain, mixup),
    ]
    lines = []
    for kind, own in about.items():
        for claim in own:
            rows = [(sign, find(*x)) for sign, x in [(1, claim.higher), (-1, claim.lower)] if x]
            terms = [(float(sign), each) for sign, each in rows if each]
            if len(terms) == len(rows) and (seeds := _fewest_seeds(terms)):
                estimate = contrast(claim.metric, *terms)
                cells = [str(seeds), shown(estimate), _verdict(estimate)]
                lines.append([f"{kind}: {claim.text}", *cells])
    header = ["Claim", "Seeds", "By", "Verdict"]
    note = f"In points. {COVERAGE}"
    return Table("claims", "The paper's finding", header, lines, note) if lines else None


def _single(study: Study) -> str:
    """What the study calls a single network; "Single" if it has none."""
    row = study.find({KIND: "single"})
    return row.kind if row else "Single"


def _finder(study: Study) -> Callable[..., Examples | None]:
    @functools.cache
    def find(kind: str, policy: str, decide_by: str = "member") -> Examples | None:
        for row in study.by_kind().get(kind, []):
            found = row.settings.get(POLICY), row.settings.get("mixing.decide_by", "member")
            if found == (policy, decide_by):
                return examples_of(row, study.split)
        return None

    return find


def _fewest_seeds(terms: list[tuple[float, Examples]]) -> int:
    """How many seeds each row has at least; 0 if they were not tested on the same examples."""
    if len({each.fingerprint for _, each in terms}) != 1:
        return 0
    return min(len(each.values) for _, each in terms)


def _verdict(estimate: Estimate, words: tuple[str, str] = ("holds", "does not hold")) -> str:
    return words[0] if estimate.low > 0 else words[1] if estimate.high < 0 else "within noise"
