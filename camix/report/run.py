"""One run's results as text.

Each class's measures, and a binary task's positive class, as text.
"""

from typing import Any

from camix.posthoc import Temperature
from camix.posthoc.temperature import is_supported
from camix.report.formats import Table, printable
from camix.report.tables import FPR95_LEGEND, LEGEND, Column, cell, column, metric_columns
from camix.runs import schema

_MOST_MEMBERS = 8  # To print. `result.json` has them all.
_SEPARATION = [Column("AUROC", "auroc", ".4f", 1), Column("FPR95 %", "fpr95")]


def describe_result(result: dict[str, Any]) -> str:
    """The metrics of `result.json`."""
    test = result["test"]
    rows: dict[str, Any] = {
        split: result[split]
        for split in ("train", "validation", "holdout", "test")
        if split in result
    }
    rows[f"test, temperature {result['temperature']:.2f}"] = test["scaled"] | _sizes(test)
    notes = ["Gap is confidence minus accuracy. The temperature is fitted on validation."]
    if len(test["members"]) > 1:
        shown = test["members"][:_MOST_MEMBERS]
        rows |= {f"test, member {i}": x | _sizes(test) for i, x in enumerate(shown)}
        notes.append(
            f"Members disagree on {test['disagreement']:.2%}; "
            f"their pairwise KL is {test['pairwise_kl']:.3f}."
        )
    notes.append(Temperature(result["temperature"]).caveat(result["validation"]["n"]))
    if not is_supported(result["temperature"], result["validation"]):
        notes.append("`predict` and `export` therefore leave it out, unless you add --scaled.")
    *main, _, _, interval = metric_columns("", "n")
    table = _text("Results", rows, [*main, column("brier", ""), interval])
    return "\n".join(filter(None, [table, *notes]))


def describe_shift(shift: dict[str, Any], test_size: int) -> str:
    """The metrics of `shift.json`. Each of its sets corrupts the same `test_size` images."""
    rows = {f"{each['corruption']} {each['severity']}": each for each in shift["sets"]}
    means = shift["by_corruption"] | {f"severity {s}": x for s, x in shift["by_severity"].items()}
    title = f"Under {shift['source']} corruptions of the {shift.get('split', 'test')} split"
    tables = [(title, rows), (f"{title}: means", means | {"all": shift["mean"]})]
    size, columns = {"n": test_size} | _sizes(shift["sets"][0]), metric_columns("", "n")
    texts = [_text(name, {k: size | x for k, x in own.items()}, columns) for name, own in tables]
    return "\n\n".join([*texts, LEGEND])


def describe_new_data(name: str, found: dict[str, Any], temperature: float) -> str:
    """The metrics on the data of this `name`, as they are and with the run's `temperature`."""
    rows = {name: found, f"temperature {temperature:.2f}": found["scaled"] | _sizes(found)}
    *main, _, _, interval = metric_columns("", "n")
    table = _text("Results", rows, [*main, column("brier", ""), interval])
    return f"{table}\nGap is confidence minus accuracy. The temperature is fitted on validation."


def describe_separation(found: dict[str, Any]) -> str:
    """How well each score of `evaluate --ood` tells the strangers from the familiar inputs."""
    title = f"Telling {found['n_ood']:,} strangers from {found['n']:,} familiar inputs"
    return f"{_text(title, found['ood'], _SEPARATION)}\n{FPR95_LEGEND}"


def describe_ood(sets: dict[str, Any]) -> list[str]:
    """The same for each of the `sets` of `ood.json`, and then the legend."""
    tables = [
        _text(
            f"Telling {x['n']:,} strangers of {printable(name)} from test", x["scores"], _SEPARATION
        )
        for name, x in sets.items()
    ]
    return [*tables, FPR95_LEGEND] if tables else []


def _sizes(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: metrics[key] for key in ("n", "effective_n") if key in metrics}


def _text(title: str, rows: dict[str, Any], columns: list[Column]) -> str:
    def value(metrics: dict[str, Any], column: Column) -> str:
        flat = schema.flatten(metrics)
        return cell(lambda path: flat.get(path, []), column)

    lines = [
        [name, *(value(metrics, column) for column in columns)] for name, metrics in rows.items()
    ]
    return Table("run", title, ["", *(column.heading for column in columns)], lines).text()


MOST_LISTED = 20


def describe_classes(found: dict[str, Any], where: str = "") -> str:
    """The entries "classes" and "positive" of a scorecard. Of many classes, it lists the worst."""
    rows, title = found["classes"], f"Each class{where}"
    shares = [key for key in ("recall", "precision", "coverage") if key in rows[0]]
    if len(rows) > MOST_LISTED:
        worst = "coverage" if "coverage" in shares else "recall"
        title = f"The {MOST_LISTED} of {len(rows):,} classes with the lowest {worst}{where}"
        rows = sorted((x for x in rows if x["count"]), key=lambda x: x[worst])[:MOST_LISTED]
    lines = [
        [row["class"], f"{row['count']:,}", *(_shown(row[key], ".1%") for key in shares)]
        for row in rows
    ]
    table = Table("classes", title, ["Class", "Count", *map(str.title, shares)], lines).text()
    return (
        f"{table}\n\n{_describe_positive(found['positive'], where)}"
        if "positive" in found
        else table
    )


def _describe_positive(own: dict[str, Any], where: str) -> str:
    bins = zip(own["bin_expected"], own["bin_observed"], own["bin_count"], strict=True)
    lines = [[f"{expected:.2%}", f"{observed:.2%}", f"{n:,}"] for expected, observed, n in bins]
    title = f"The probability of {printable(own['class'])}{where}, in bins of equal mass"
    ratio = _shown(own["observed_over_expected"], ".2f")
    if interval := own["observed_over_expected_interval"]:
        ratio += " (95% interval {:.2f} to {:.2f})".format(*interval)
    table = Table("positive", title, ["Expected", "Observed", "Count"], lines).text()
    return f"{table}\nObserved over expected: {ratio}. AUROC: {_shown(own['auroc'], '.4f')}."


def _shown(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)
