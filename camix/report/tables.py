"""Tables of metrics: a study's, with a row for each method, and those that one run prints."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.data.corruptions import SEVERITIES
from camix.metrics import Metric
from camix.metrics.intervals import accuracy_interval
from camix.metrics.metric import METRICS
from camix.metrics.reliability import hardest_classes
from camix.posthoc import Temperature
from camix.posthoc.temperature import is_supported
from camix.report.formats import Table, printable
from camix.report.study import Result, Row, Study, values_at
from camix.runs.folder import SPLITS

_MAIN_METRICS = ("accuracy", "ece", "confidence_gap", "nll")
_LEGEND = "Gap is confidence minus accuracy. Scaled is after temperature scaling on validation."
_RUN_LEGEND = "Gap is confidence minus accuracy. The temperature is fitted on validation."
_FPR95_LEGEND = (
    "FPR95 is the fraction of OOD inputs accepted when 95% of in-distribution inputs are."
)
_MOST_CLASSES_LISTED, _MOST_CLASSES_PRINTED, _MOST_MEMBERS_PRINTED = 100, 20, 8


class Column(NamedTuple):
    """A heading, the dotted path of its values in a run's result, and how to print them.

    With a `cost`, which is lowest for the best value, the best row is marked. With `sizes`, the
    prefix of the entries that count the examples, it shows an accuracy's 95% interval instead.
    """

    heading: str
    path: str
    format: str = ".2f"
    scale: float = 100
    cost: Callable[[float], float] | None = None
    sizes: str | None = None
    shows_spread: bool = True

    def cell(self, results: Sequence[Result]) -> str:
        """Mean ± standard deviation over the `results` of a row's seeds; or the one value."""
        if not (values := self.scale * values_at(results, self.path)).size:
            return "n/a"
        if self.sizes is not None:
            count = int(values_at(results, f"{self.sizes}n").min())
            independent = values_at(results, f"{self.sizes}effective_n").min(initial=count)
            _, low, high = accuracy_interval(values.mean() / self.scale, independent)
            return f"{100 * low:.1f} to {100 * high:.1f} (n={count:,})"
        text = f"{values.mean():{self.format}}"
        if self.shows_spread and values.size > 1:
            text += f" ± {values.std(ddof=1):{self.format.lstrip('+')}}"
        return text

    def best(self, rows: Sequence[Sequence[Result]]) -> list[int]:
        """The rows whose means are the best as they are printed, if any is worse."""
        costs = {}
        for index, results in enumerate(rows):
            values = values_at(results, self.path)
            if self.cost and values.size and np.isfinite(values).all():
                printed = format(self.scale * values.mean(), self.format.replace(",", ""))
                costs[index] = self.cost(float(printed))
        best = [index for index, cost in costs.items() if cost == min(costs.values())]
        return best if len(best) < len(costs) else []


def column(metric: Metric | str, prefix: str = "", before: str = "") -> Column:
    """The column of a metric below `prefix`, with the word `before` its heading."""
    metric = METRICS[metric] if isinstance(metric, str) else metric
    heading = f"{before} {metric.heading or metric.name}{' %' * metric.percent}".strip()
    form = ("+" if metric.signed else "") + (".2f" if metric.percent else ".3f")
    return Column(heading, prefix + metric.name, form, 100 if metric.percent else 1, metric.cost)


def member_columns(study: Study) -> list[Column]:
    """What shows an ensemble that has collapsed into one network. No row is best in these."""
    names = ["member_accuracy", "disagreement"] if study.has_ensembles else []
    return [column(name, f"{study.split}.")._replace(cost=None) for name in names]


def _main_columns(prefix: str = "") -> list[Column]:
    return [column(name, prefix) for name in _MAIN_METRICS]


def _calibrated_columns(prefix: str, before: str) -> list[Column]:
    return [column(name, prefix, before) for name in ("ece", "nll")]


def _interval_column(prefix: str, sizes: str) -> Column:
    return Column("Accuracy's 95% interval", f"{prefix}accuracy", sizes=sizes)


def _shift_columns(prefix: str = "", sizes: str = "") -> list[Column]:
    scaled = _calibrated_columns(f"{prefix}scaled.", "Scaled")
    return [*_main_columns(prefix), *scaled, _interval_column(prefix, sizes)]


def tabulate(
    name: str,
    title: str,
    header: Sequence[str],
    columns: Sequence[Column],
    rows: Sequence[tuple[Sequence[str], Sequence[Result]]],
    note: str = "",
) -> Table:
    """Each row is its cells under the `header`, and the results that fill the `columns`."""
    cells = [[*first, *(x.cell(results) for x in columns)] for first, results in rows]
    best = {
        (index, place)
        for place, each in enumerate(columns, len(header))
        for index in each.best([results for _, results in rows])
    }
    return Table(name, title, [*header, *(x.heading for x in columns)], cells, note, best)


# A study's tables.


def main_table(study: Study) -> Table:
    """The main metrics, those that the experiment adds, and each after calibration."""
    split, analysis = study.split, study.analysis
    columns = _main_columns(f"{split}.")
    columns += [column(x, f"{split}.") for x in analysis.metrics if x.name not in _MAIN_METRICS]
    columns += _calibrated_columns(f"{split}.scaled.", "Scaled")
    columns += [x for x in member_columns(study) if all(x.path != y.path for y in columns)]
    for name in analysis.calibrators:
        columns += _calibrated_columns(f"{split}.{name}.", name)
    if len(splits := analysis.splits) == 1:
        columns.append(_interval_column(f"{split}.", f"{split}."))
    else:
        columns[:1] = [Column(f"{x.title()} accuracy", f"{x}.accuracy", ".6f", 1) for x in splits]
        columns += [Column(f"{x.title()} interval", f"{x}.accuracy", sizes=f"{x}.") for x in splits]
    has_seeds = any(len(row.finished) > 1 for row in study.rows)
    note = "Mean ± standard deviation over seeds" if has_seeds else "One seed"
    note += f", on the {split} split. {_LEGEND}"
    if study.has_ensembles:
        note += (
            " Disagreement is the fraction of examples on which two members name different classes."
        )
    return _by_method(study, "table", study.title, columns, note)


def details_table(study: Study) -> Table:
    """The metrics for which the main table has no room."""
    brier, kl = (column(name, f"{study.split}.") for name in ("brier", "pairwise_kl"))
    columns = [brier, Column("Temperature", "temperature", ".2f", 1), kl]
    note = "KL is a mean over pairs of members, and 0 for a single network."
    return _by_method(study, "details", "Further measures", columns, note)


def shift_tables(study: Study) -> list[Table]:
    """The means under corruption, and ECE at each severity."""
    sources = sorted({source for row in study.rows for source in row.values("shift.source")})
    if not (study.shift and sources):
        return []
    which = f"{' and '.join(sources)} corruptions"
    means = _shift_columns("shift.mean.", "shift.")
    eces = [Column(f"Severity {s}", f"shift.by_severity.{s}.ece") for s in SEVERITIES]
    note = "Means over 15 types"
    return [
        _by_method(
            study, "shift", f"Under {which}", means, f"{note} at five severities. {_LEGEND}"
        ),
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
        f"set of out-of-distribution (OOD) inputs from the test split. {_FPR95_LEGEND}"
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


# One run's results, as text.


def describe_result(result: Result) -> str:
    """The metrics of `result.json`."""
    test, temperature = result["test"], result["temperature"]
    rows = {split: result[split] for split in SPLITS if split in result}
    rows[f"test, temperature {temperature:.2f}"] = test | test["scaled"]
    notes = []
    if len(members := test["members"]) > 1:
        for index, member in enumerate(members[:_MOST_MEMBERS_PRINTED]):
            rows[f"test, member {index}"] = test | member
        notes.append(
            f"Members disagree on {test['disagreement']:.2%}; "
            f"their pairwise KL is {test['pairwise_kl']:.3f}."
        )
    notes.append(Temperature(temperature).caveat(result["validation"]["n"]))
    if not is_supported(temperature, result["validation"]):
        notes.append("`predict` and `export` therefore leave it out, unless you add --scaled.")
    return "\n".join(filter(None, [_results_text(rows), *notes]))


def describe_new_data(name: str, found: dict[str, Any], temperature: float) -> str:
    """The metrics on the data of this `name`, as they are and with the run's `temperature`."""
    return _results_text({name: found, f"temperature {temperature:.2f}": found | found["scaled"]})


def describe_shift(shift: Result, test_size: int) -> str:
    """The metrics of `shift.json`. Each of its sets corrupts the same `test_size` images."""
    first = {"n": test_size} | shift["sets"][0]
    sizes = {key: first[key] for key in ("n", "effective_n") if key in first}

    def text(title: str, rows: Mapping[str, dict[str, Any]]) -> str:
        return _text(title, {name: sizes | x for name, x in rows.items()}, _shift_columns())

    sets = {f"{each['corruption']} {each['severity']}": each for each in shift["sets"]}
    severities = {f"severity {s}": x for s, x in shift["by_severity"].items()}
    means = shift["by_corruption"] | severities | {"all": shift["mean"]}
    title = f"Under {shift['source']} corruptions of the {shift.get('split', 'test')} split"
    return "\n\n".join([text(title, sets), text(f"{title}: means", means), _LEGEND])


def describe_separation(found: Result) -> str:
    """How well each score of `evaluate --ood` detects the OOD inputs."""
    title = f"Telling {found['n_ood']:,} OOD inputs from {found['n']:,} in-distribution ones"
    return f"{_detection_text(title, found['ood'])}\n{_FPR95_LEGEND}"


def describe_ood(sets: Mapping[str, Result]) -> list[str]:
    """The same for each of the `sets` of `ood.json`, and then the legend."""
    tables = [
        _detection_text(
            f"Telling {x['n']:,} OOD inputs of {printable(name)} from test", x["scores"]
        )
        for name, x in sets.items()
    ]
    return [*tables, _FPR95_LEGEND] if tables else []


def _results_text(rows: Mapping[str, Result]) -> str:
    columns = [*_main_columns(), column("brier"), _interval_column("", "")]
    return f"{_text('Results', rows, columns)}\n{_RUN_LEGEND}"


def _detection_text(title: str, scores: Mapping[str, Result]) -> str:
    return _text(title, scores, [Column("AUROC", "auroc", ".4f", 1), Column("FPR95 %", "fpr95")])


def _text(title: str, rows: Mapping[str, Result], columns: list[Column]) -> str:
    return tabulate("run", title, [""], columns, [([k], [x]) for k, x in rows.items()]).text()


def describe_classes(found: dict[str, Any], where: str = "") -> str:
    """The entries "classes" and "positive" of a scorecard. Of many classes, it lists the worst."""
    rows, title = found["classes"], f"Each class{where}"
    rates = [key for key in ("recall", "precision", "coverage") if key in rows[0]]
    if len(rows) > _MOST_CLASSES_PRINTED:
        worst = "coverage" if "coverage" in rates else "recall"
        title = (
            f"The {_MOST_CLASSES_PRINTED} of {len(rows):,} classes with the lowest {worst}{where}"
        )
        rows = sorted((x for x in rows if x["count"]), key=lambda x: x[worst])[
            :_MOST_CLASSES_PRINTED
        ]
    lines = [
        [row["class"], f"{row['count']:,}", *(_or_absent(row[key], ".1%") for key in rates)]
        for row in rows
    ]
    table = Table("classes", title, ["Class", "Count", *map(str.title, rates)], lines).text()
    if "positive" not in found:
        return table
    return f"{table}\n\n{_describe_positive(found['positive'], where)}"


def _describe_positive(own: dict[str, Any], where: str) -> str:
    bins = zip(own["bin_expected"], own["bin_observed"], own["bin_count"], strict=True)
    lines = [[f"{expected:.2%}", f"{observed:.2%}", f"{n:,}"] for expected, observed, n in bins]
    title = f"The probability of {printable(own['class'])}{where}, in bins of equal mass"
    ratio = _or_absent(own["observed_over_expected"], ".2f")
    if interval := own["observed_over_expected_interval"]:
        ratio += " (95% interval {:.2f} to {:.2f})".format(*interval)
    table = Table("positive", title, ["Expected", "Observed", "Count"], lines).text()
    return f"{table}\nObserved over expected: {ratio}. AUROC: {_or_absent(own['auroc'], '.4f')}."


def _or_absent(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)
