"""Makes tables of the metrics in runs' results, and prints those of one run.

It imports nothing that trains, so that `camix score` starts quickly.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix.metrics import Metric
from camix.metrics.intervals import accuracy_interval
from camix.metrics.metric import METRICS
from camix.posthoc import Temperature
from camix.posthoc.calibrator import is_supported
from camix.report.formats import Table, printable

Result = Mapping[str, Any]  # One run's metrics, nested as in `result.json`.

MAIN_METRICS = ("accuracy", "ece", "confidence_gap", "nll")
_RUN_LEGEND = "Gap is confidence minus accuracy. The temperature is fitted on validation."
# A table's note has the sentence of each of these words that is in a heading.
_LEGENDS = {
    "gap": "Gap is confidence minus accuracy.",
    "scaled": "Scaled is after temperature scaling on validation.",
    "disagreement": "Disagreement is the fraction of examples on which two members name different "
    "classes.",
    "ood auroc": "OOD AUROC is how well a low confidence tells that set's out-of-distribution "
    "inputs from the test split's.",
    "aurc": "AURC is the area under the curve of error against coverage.",
    "fpr95": "FPR95 is the fraction of OOD inputs accepted when 95% of in-distribution inputs are.",
    "not told apart": "A row is not told apart from the ranks for which Welch's test over seeds "
    "finds no difference at 95%. That does not show them equal, and the test takes two seeds on "
    "each side.",
    "chosen": "Chosen settings had the lowest scaled NLL on the holdout.",
    "flop": "FLOPs are XLA's count, for the training steps of every run behind a model, and for "
    "predicting one input.",
}
_MOST_CLASSES_PRINTED, _MOST_MEMBERS_PRINTED = 20, 8


def value_at(result: Result, path: str) -> Any:
    """The entry at a dotted path, such as `test.scaled.ece`; None if absent."""
    entry: Any = result
    for key in path.split("."):
        entry = (entry or {}).get(key)
    return entry


def values_at(results: Iterable[Result], path: str) -> np.ndarray:
    """`[seeds, ...]`: the entry at a dotted path, of each result that has one."""
    return np.array([x for result in results if (x := value_at(result, path)) is not None])


class Column(NamedTuple):
    """A heading, the dotted path of its values in a run's result, and how to print them.

    With a `cost`, which is lowest for the best value, the best row is marked. With `sizes`, the
    prefix of the entries that count the examples, it shows an accuracy's 95% interval instead.
    A count of any magnitude has the `format` "count", which keeps at least three digits.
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
        text = self._text(values.mean())
        if self.shows_spread and values.size > 1:
            text += f" ± {values.std(ddof=1):{self.format.lstrip('+')}}"
        return text

    def best(self, rows: Sequence[Sequence[Result]]) -> list[int]:
        """The rows whose means are the best as they are printed, if any is worse."""
        costs = {}
        for index, results in enumerate(rows):
            values = values_at(results, self.path)
            if self.cost and values.size and np.isfinite(values).all():
                printed = self._text(self.scale * values.mean())
                costs[index] = self.cost(float(printed.replace(",", "")))
        best = [index for index, cost in costs.items() if cost == min(costs.values())]
        return best if len(best) < len(costs) else []

    def _text(self, value: float) -> str:
        if self.format == "count":
            return format(value, ",.0f" if value >= 100 else ".3g")
        return format(value, self.format)


COSTS = [
    Column("Parameters", "parameters", "count", 1, cost=float, shows_spread=False),
    Column("Training, GFLOP", "training_flops", "count", 1e-9, cost=float, shows_spread=False),
    Column("Prediction, MFLOP", "prediction_flops", "count", 1e-6, cost=float, shows_spread=False),
]


def column(metric: Metric | str, prefix: str = "", before: str = "") -> Column:
    """The column of a metric below `prefix`, with the word `before` its heading."""
    metric = METRICS[metric] if isinstance(metric, str) else metric
    heading = f"{before} {metric.heading or metric.name}{' %' * metric.percent}".strip()
    form = ("+" if metric.signed else "") + (".2f" if metric.percent else ".3f")
    return Column(heading, prefix + metric.name, form, 100 if metric.percent else 1, metric.cost)


def main_columns(prefix: str = "") -> list[Column]:
    """The metrics that every table of results begins with."""
    return [column(name, prefix) for name in MAIN_METRICS]


def calibrated_columns(prefix: str, before: str) -> list[Column]:
    """The metrics by which a calibrator is judged."""
    return [column(name, prefix, before) for name in ("ece", "nll")]


def interval_column(prefix: str, sizes: str) -> Column:
    """The interval of the accuracy below `prefix`, on as many examples as `sizes` has."""
    return Column("Accuracy's 95% interval", f"{prefix}accuracy", sizes=sizes)


def shift_columns(prefix: str = "", sizes: str = "") -> list[Column]:
    """The columns of a table under corruption."""
    scaled = calibrated_columns(f"{prefix}scaled.", "Scaled")
    return [*main_columns(prefix), *scaled, interval_column(prefix, sizes)]


def legend(headings: Iterable[str]) -> str:
    """The sentences that explain these columns, each after a space."""
    words = " ".join(headings).lower()
    return "".join(f" {sentence}" for word, sentence in _LEGENDS.items() if word in words)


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
    header = [*header, *(x.heading for x in columns)]
    return Table(name, title, header, cells, note + legend(header), best)


def describe_result(result: Result) -> str:
    """The metrics of `result.json`."""
    test, temperature = result["test"], result["temperature"]
    rows = {
        split: result[split]
        for split in ("train", "validation", "holdout", "test")
        if split in result
    }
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
        return _text(title, {name: sizes | x for name, x in rows.items()}, shift_columns())

    sets = {f"{each['corruption']} {each['severity']}": each for each in shift["sets"]}
    severities = {f"severity {s}": x for s, x in shift["by_severity"].items()}
    means = shift["by_corruption"] | severities | {"all": shift["mean"]}
    title = f"Under {shift['source']} corruptions of the {shift.get('split', 'test')} split"
    return "\n\n".join(
        [text(title, sets), text(f"{title}: means", means), legend(["gap", "scaled"]).strip()]
    )


def describe_separation(found: Result) -> str:
    """How well each score of `evaluate --ood` detects the OOD inputs."""
    title = f"Telling {found['n_ood']:,} OOD inputs from {found['n']:,} in-distribution ones"
    return f"{_detection_text(title, found['ood'])}\n{_LEGENDS['fpr95']}"


def describe_ood(sets: Mapping[str, Result]) -> list[str]:
    """The same for each of the `sets` of `ood.json`, and then the legend."""
    tables = [
        _detection_text(
            f"Telling {x['n']:,} OOD inputs of {printable(name)} from test", x["scores"]
        )
        for name, x in sets.items()
    ]
    return [*tables, _LEGENDS["fpr95"]] if tables else []


def _results_text(rows: Mapping[str, Result]) -> str:
    columns = [*main_columns(), column("brier"), interval_column("", "")]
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
