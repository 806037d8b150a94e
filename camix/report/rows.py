"""Gathers runs into rows."""

import collections
import json
from collections.abc import Callable

from camix.report import labels
from camix.report.results import Row


def merged(rows: list[Row]) -> list[Row]:
    """Joins rows of the same settings, and tells apart those that would then share a label."""
    groups = grouped(rows, sameness)
    for first, *others in groups:
        first.runs += [run for row in others for run in row.runs]
    merged = [group[0] for group in groups]
    for alike in grouped(merged, Row.label):
        for row, suffix in zip(
            alike, labels.distinctions([x.settings for x in alike]), strict=True
        ):
            row.suffix = suffix
    return merged


def sameness(row: Row) -> str:
    """Equal for the seeds of one row."""
    return json.dumps([row.settings, row.name], sort_keys=True)


def grouped(rows: list[Row], key: Callable[[Row], str]) -> list[list[Row]]:
    """The rows of each `key`, in their order."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())
