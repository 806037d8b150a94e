"""Lines against each number that a study's rows vary."""

from typing import Any

from matplotlib.figure import Figure

from camix.report import labels
from camix.report.formats import printable
from camix.report.results import Row, Study
from camix.report.style import line_styles

_PANELS = {"accuracy": ("Accuracy (%)", 100), "ece": ("ECE (%)", 100), "nll": ("NLL", 1)}
_MOST_TICKS = 10


def swept(study: Study) -> Figure | None:
    """Each measure against a swept value. Lines join the means, and each small dot is a seed."""
    rows = [row for row in study.rows if row.finished]
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    sweeps = {key: lines for key in keys if (lines := _lines(rows, key))}
    if not sweeps:
        return None
    figure = Figure(figsize=(10.5, 2.5 * len(sweeps)))
    grid = figure.subplots(len(sweeps), len(_PANELS), squeeze=False)
    for panels, (key, lines) in zip(grid, sweeps.items(), strict=True):
        styles = line_styles(lines)
        for axes, (metric, (title, scale)) in zip(panels, _PANELS.items(), strict=True):
            for label, line in lines.items():
                seeds = {x.settings[key]: scale * x.values(f"{study.split}.{metric}") for x in line}
                axes.plot(
                    [*seeds], [x.mean() for x in seeds.values()], label=label, **styles[label]
                )
                for value, each in seeds.items():
                    axes.plot([value] * len(each), each, ".", ms=3, color=styles[label]["color"])
            axes.set(xlabel=key, ylabel=title)
            _place_ticks(axes, sorted({x.settings[key] for line in lines.values() for x in line}))
        if any(lines):
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
    return figure


def _lines(rows: list[Row], key: str) -> dict[str, list[Row]]:
    """The rows that differ in the number at `key` alone, in its order, by what they share."""
    groups: dict[str, list[Row]] = {}
    for row in (row for row in rows if type(row.settings.get(key)) in (int, float)):
        others = {k: x for k, x in row.settings.items() if k != key}
        groups.setdefault(repr((row.name, sorted(others.items()))), []).append(row)

    def label(row: Row) -> str:
        shown = {
            k: x for k, x in row.settings.items() if k != key and (k in row.tuned or not row.name)
        }
        words = labels.describe(shown, row.titles) if shown else ""
        return printable(", ".join(filter(None, [row.name, words])))

    found = (group for group in groups.values() if len(group) > 1)
    return {label(x[0]): sorted(x, key=lambda row: row.settings[key]) for x in found}


def _place_ticks(axes: Any, values: list[float]) -> None:
    if values[0] > 0 and values[-1] >= 9 * values[0] and len(values) < _MOST_TICKS:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(values) <= _MOST_TICKS:
        axes.set_xticks(values, [f"{value:g}" for value in values])
