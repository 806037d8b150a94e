"""One run's results as text."""

import functools
from typing import Any

from camix.report.formats import Table
from camix.report.tables import LEGEND, Column, cell, metric_columns


def describe_result(result: dict[str, Any]) -> str:
    """The metrics of `result.json`."""
    test = result["test"]
    rows: dict[str, Any] = {
        split: result[split]
        for split in ("train", "validation", "holdout", "test")
        if split in result
    }
    rows[f"test, temperature {result['temperature']:.2f}"] = test["scaled"]
    notes = ["Gap is confidence minus accuracy. The temperature is fitted on validation."]
    if len(test["members"]) > 1:
        rows |= {f"test, member {index}": member for index, member in enumerate(test["members"])}
        notes.append(
            f"Members disagree on {test['disagreement']:.2%}; "
            f"their pairwise KL is {test['pairwise_kl']:.3f}."
        )
    columns = [*metric_columns("")[:4], Column("Brier", "brier", ".3f", 1)]
    return "\n".join([_text("Results", rows, columns), *notes])


def describe_shift(shift: dict[str, Any]) -> str:
    """The metrics of `shift.json`."""
    rows = {f"{each['corruption']} {each['severity']}": each for each in shift["sets"]}
    means = shift["by_corruption"] | {f"severity {s}": x for s, x in shift["by_severity"].items()}
    title = f"Under {shift['source']} corruptions"
    tables = [(title, rows), (f"{title}: means", means | {"all": shift["mean"]})]
    return "\n\n".join([*(_text(*table, metric_columns("")) for table in tables), LEGEND])


def _text(title: str, rows: dict[str, Any], columns: list[Column]) -> str:
    def value(metrics: dict[str, Any], column: Column) -> str:
        return cell(functools.reduce(dict.__getitem__, column.path.split("."), metrics), column)

    lines = [
        [name, *(value(metrics, column) for column in columns)] for name, metrics in rows.items()
    ]
    return Table("run", title, ["", *(column.heading for column in columns)], lines).text()
