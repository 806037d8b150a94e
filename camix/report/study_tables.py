"""The tables of a study that every report has, if there are results for them."""

import operator

import numpy as np

from camix.data.corruptions import SEVERITIES
from camix.metrics.metric import hardest_classes
from camix.report.formats import Table
from camix.report.metric_tables import (
    COSTS,
    MAIN_METRICS,
    Column,
    calibrated_columns,
    column,
    interval_column,
    main_columns,
    shift_columns,
    tabulate,
    values_at,
)
from camix.report.study import Row, Study

_MOST_CLASSES_LISTED = 100


def main_table(study: Study) -> Table:
    """The main metrics, those that the experiment adds, and each after calibration."""
    split, analysis = study.split, study.analysis
    columns = main_columns(f"{split}.")
    columns += [column(x, f"{split}.") for x in analysis.metrics if x.name not in MAIN_METRICS]
    columns += calibrated_columns(f"{split}.scaled.", "Scaled")
    columns += [x for x in member_columns(study) if all(x.path != y.path for y in columns)]
    for name in analysis.calibrators:
        columns += calibrated_columns(f"{split}.{name}.", name)
    if len(splits := analysis.splits) == 1:
        columns.append(interval_column(f"{split}.", f"{split}."))
    else:
        columns[:1] = [Column(f"{x.title()} accuracy", f"{x}.accuracy", ".6f", 1) for x in splits]
        columns += [Column(f"{x.title()} interval", f"{x}.accuracy", sizes=f"{x}.") for x in splits]
    has_seeds = any(len(row.finished) > 1 for row in study.rows)
    note = "Mean ± standard deviation over seeds" if has_seeds else "One seed"
    return _by_method(study, "table", study.title, columns, f"{note}, on the {split} split.")


def details_table(study: Study) -> Table:
    """The metrics for which the main table has no room."""
    brier, kl, aurc = (column(name, f"{study.split}.") for name in ("brier", "pairwise_kl", "aurc"))
    columns = [brier, Column("Temperature", "temperature", ".2f", 1), kl, aurc]
    columns += [x for x in COSTS if values_at(study.results, x.path).size]
    note = "KL is a mean over pairs of members, and 0 for a single network."
    return _by_method(study, "details", "Further measures", columns, note)


def shift_tables(study: Study) -> list[Table]:
    """The means under corruption, and ECE at each severity."""
    sources = sorted({source for row in study.rows for source in row.values("shift.source")})
    if not (study.shift and sources):
        return []
    which = f"{' and '.join(sources)} corruptions"
    means = shift_columns("shift.mean.", "shift.")
    eces = [Column(f"Severity {s}", f"shift.by_severity.{s}.ece") for s in SEVERITIES]
    note = "Means over 15 types"
    return [
        _by_method(study, "shift", f"Under {which}", means, f"{note} at five severities."),
        _by_method(study, "severity", f"ECE % by severity, under {which}", eces, f"{note}."),
    ]


def ood_table(study: Study) -> Table | None:
    """OOD detection for each set of `data.ood`, by confidence and by distance."""
    columns = []
    for name in study.ood_scores:
        for score, by in {"max_probability": "", "distance": ", by distance"}.items():
            prefix = f"ood.{name}.{score}."
            columns.append(Column(f"{name}: AUROC %{by}", f"{prefix}auroc", cost=operator.neg))
            columns.append(Column(f"FPR95 %{by}", f"{prefix}fpr95", cost=float))
    note = (
        "How well a low confidence, or the features' distance from the training set, tells each "
        "set of out-of-distribution (OOD) inputs from the test split."
    )
    return _by_method(study, "ood", "OOD detection", columns, note) if columns else None


def _by_method(study: Study, name: str, title: str, columns: list[Column], note: str) -> Table:
    def seeds(row: Row) -> str:
        remarks = [run.status for run in row.runs if run.status != "finished"]
        remarks += [f"on older {run.changed}" for run in row.finished if run.changed]
        counted = [f"{remarks.count(x)} {x}" for x in dict.fromkeys(remarks)]
        return f"{len(row.finished)}" + (f" ({', '.join(counted)})" if counted else "")

    rows = [([row.label(), seeds(row)], row.results) for row in study.rows]
    return tabulate(name, title, ["Method", "Seeds"], columns, rows, note)


def classes_table(study: Study) -> Table | None:
    """Each class's accuracy and confidence gap, with a pair of columns for each row."""
    if not (pooled := {row.label(): row.pooled() for row in study.finished}):
        return None
    first, seeds, lines = next(iter(pooled.values())), len(study.finished[0].finished), []
    for label in hardest_classes(first, _MOST_CLASSES_LISTED):
        name = first.class_names[label]
        cells = [name, f"{np.count_nonzero(first.labels == label) // seeds:,}"]
        for each in pooled.values():
            own = np.isin(each.labels, np.flatnonzero(np.array(each.class_names) == name))
            for values, form in [(each.right[own], ".1f"), (each.gaps[own], "+.1f")]:
                cells.append(format(100 * values.mean(), form) if own.any() else "n/a")
        lines.append(cells)
    header = ["Class", "n", *(f"{row}: {x}" for row in pooled for x in ("accuracy %", "gap %"))]
    note = (
        "By true class, over all seeds; n is the class's number of examples. Gap is confidence "
        f"minus accuracy. Of over {_MOST_CLASSES_LISTED} classes, the least accurate are listed."
    )
    return Table("classes", "Each class", header, lines, note)


def member_columns(study: Study) -> list[Column]:
    """What shows an ensemble that has collapsed into one network. No row is best in these."""
    names = ["member_accuracy", "disagreement"] if study.has_ensembles else []
    return [column(name, f"{study.split}.")._replace(cost=None) for name in names]
