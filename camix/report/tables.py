"""What the tables of a study say."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.data.corruptions import SEVERITIES
from camix.metrics.summary import HEADLINE
from camix.report.formats import Table, to_csv
from camix.report.study import Row, Study
from camix.report.uncertainty import uncertainty_tables


class Column(NamedTuple):
    heading: str
    path: str
    format: str = ".2f"
    scale: float = 100


def metric_columns(prefix: str) -> list[Column]:
    """The main metrics below `prefix`, with temperature scaling beside them."""
    return [
        Column("Accuracy %", f"{prefix}accuracy"),
        Column("ECE %", f"{prefix}ece"),
        Column("Gap %", f"{prefix}confidence_gap", "+.2f"),
        Column("NLL", f"{prefix}nll", ".3f", 1),
        Column("Scaled ECE %", f"{prefix}scaled.ece"),
        Column("Scaled NLL", f"{prefix}scaled.nll", ".3f", 1),
    ]


LEGEND = "Gap is confidence minus accuracy. Scaled is after temperature scaling on validation."


def all_tables(study: Study) -> list[Table]:
    """The main table first, then the one under shift if there is one, then the details."""
    split = study.split
    columns = metric_columns(f"{split}.")
    if len(study.splits) > 1:
        columns[:1] = [
            Column(f"{s.title()} accuracy", f"{s}.accuracy", ".6f", 1) for s in study.splits
        ]
    note = f"Mean ± standard deviation over seeds, on the {split} split. {LEGEND}"
    details = [
        Column("Brier", f"{split}.brier", ".3f", 1),
        Column("Temperature", "temperature", ".2f", 1),
        Column("Disagreement %", f"{split}.disagreement"),
        Column("Pairwise KL", f"{split}.pairwise_kl", ".3f", 1),
    ]
    diversity = "Disagreement and KL are means over pairs of members, and 0 for a single network."
    return [
        _table(study, "table", study.title, columns, note),
        *_shift_tables(study),
        *uncertainty_tables(study),
        _table(study, "details", "Further measures", details, diversity),
    ]


def _table(study: Study, name: str, title: str, columns: Sequence[Column], note: str) -> Table:
    def seeds(row: Row) -> str:
        statuses = [run.status for run in row.runs]
        missing = [f"{statuses.count(s)} {s}" for s in ("failed", "unfinished") if s in statuses]
        return f"{len(row.finished)}" + (f" ({', '.join(missing)})" if missing else "")

    rows = [
        [row.label(), seeds(row), *(cell(row.values(c.path), c) for c in columns)]
        for row in study.rows
    ]
    return Table(name, title, ["Method", "Seeds", *(c.heading for c in columns)], rows, note)


def cell(values: Any, column: Column) -> str:
    """Mean ± standard deviation; the value alone if there is one."""
    values = np.multiply(values, column.scale)
    if not values.size:
        return "n/a"
    spread = f" ± {values.std(ddof=1):{column.format.lstrip('+')}}" if values.size > 1 else ""
    return f"{values.mean():{column.format}}{spread}"


def _shift_tables(study: Study) -> list[Table]:
    sources = sorted({source for row in study.rows for source in row.values("shift.source")})
    if not (study.shift and sources):
        return []
    which = f"{' and '.join(sources)} corruptions"
    note = f"Means over 15 types at five severities. {LEGEND}"
    by_severity = [Column(f"Severity {s}", f"shift.by_severity.{s}.ece") for s in SEVERITIES]
    return [
        _table(study, "shift", f"Under {which}", metric_columns("shift.mean."), note),
        _table(
            study,
            "severity",
            f"ECE % by severity, under {which}",
            by_severity,
            "Means over 15 types.",
        ),
    ]


def results_csv(study: Study) -> bytes:
    """A row for each run, as unrounded fractions. Columns without a split's name are the test's."""
    paths = {}
    for split in reversed(study.splits):
        for path in [*HEADLINE, *(f"scaled.{m}" for m in HEADLINE), "disagreement", "pairwise_kl"]:
            paths[f"{split}.{path}".removeprefix("test.")] = f"{split}.{path}"
    if study.shift:
        paths["shift.source"] = "shift.source"
        paths |= {f"shift.{p}": f"shift.mean.{p}" for p in [*HEADLINE, "scaled.nll", "scaled.ece"]}
    paths |= {"temperature": "temperature", "seconds": "seconds"}
    keys = list(dict.fromkeys(key for row in study.rows for key in row.settings))
    header = ["run", "method", *keys, "seed", "status", *(name.replace(".", "_") for name in paths)]
    lines = (
        [
            run.folder.path.name,
            row.label(),
            *map(row.settings.get, keys),
            run.seed,
            run.status,
            *map(run.value, paths.values()),
        ]
        for row in study.rows
        for run in row.runs
    )
    return to_csv(header, lines)
