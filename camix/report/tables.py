"""What the tables of a study say.

What a study's runs were trained on, and how.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix import plugins
from camix.csv_text import to_csv
from camix.data.corruptions import SEVERITIES
from camix.data.dataset import is_path
from camix.errors import InputError
from camix.metrics import Metric
from camix.metrics.intervals import accuracy_interval
from camix.metrics.metric import HEADLINE, METRICS
from camix.report.formats import Table, printable
from camix.report.intervals import interval_tables
from camix.report.published import column_of, recipe_of
from camix.report.study import COSTS, Row, Run, Study
from camix.runs import registry, schema
from camix.runs.record import used_settings


class Column(NamedTuple):
    """A heading, the dotted path of its values in a run's result, and how to print them.

    With a `size`, the path of the number of examples, it shows the accuracy's interval instead.
    With a `cost`, which is lowest for the best value, the best row is marked.
    """

    heading: str
    path: str
    format: str = ".2f"
    scale: float = 100
    size: str = ""
    cost: Callable[[float], float] | None = None


def column(metric: Metric | str, prefix: str, before: str = "") -> Column:
    """The column of a metric below `prefix`, with the word `before` its heading."""
    metric = METRICS[metric] if isinstance(metric, str) else metric
    heading = f"{before} {metric.heading or metric.name}{' %' * metric.percent}".strip()
    form = ("+" if metric.signed else "") + (".2f" if metric.percent else ".3f")
    scale = 100 if metric.percent else 1
    return Column(heading, prefix + metric.name, form, scale, cost=metric.cost)


def metric_columns(prefix: str, size: str, more: Sequence[Metric] = ()) -> list[Column]:
    """The main metrics below `prefix`, those after temperature scaling, and accuracy's interval."""
    return [
        *(column(metric, prefix) for metric in _IN_MAIN_TABLE),
        *(column(metric, prefix) for metric in more),
        *(column(metric, f"{prefix}scaled.", "Scaled") for metric in ("ece", "nll")),
        Column("Accuracy's 95% interval", f"{prefix}accuracy", size=size),
    ]


def member_columns(study: Study) -> list[Column]:
    """What shows an ensemble that has collapsed into one network. No row is best in these."""
    names = ["member_accuracy", "disagreement"] if study.has_ensembles else []
    return [column(name, f"{study.split}.")._replace(cost=None) for name in names]


MEMBERS_LEGEND = (
    "Disagreement is the share of examples on which two members name different classes."
)
FPR95_LEGEND = "FPR95 is the share of strangers accepted when 95% of familiar inputs are."
LEGEND = "Gap is confidence minus accuracy. Scaled is after temperature scaling on validation."
_IN_MAIN_TABLE = ("accuracy", "ece", "confidence_gap", "nll")


def all_tables(study: Study) -> list[Table]:
    """The main table first, then the one under shift if there is one, then the details."""
    split = study.split
    analysis = study.analysis
    further = [metric for metric in analysis.metrics if metric.name not in _IN_MAIN_TABLE]
    columns = metric_columns(f"{split}.", f"{split}.n", further)
    paths = [each.path for each in columns]
    columns[-1:-1] = [each for each in member_columns(study) if each.path not in paths]
    columns[-1:-1] = [
        column(metric, f"{split}.{name}.", name)
        for name in analysis.calibrators
        for metric in ("ece", "nll")
    ]
    if len(splits := analysis.splits) > 1:
        columns[:1] = [Column(f"{s.title()} accuracy", f"{s}.accuracy", ".6f", 1) for s in splits]
        columns[-1:] = [
            Column(f"{s.title()} interval", f"{s}.accuracy", size=f"{s}.n") for s in splits
        ]
    note = f"{describe_seeds(study)}, on the {split} split. {LEGEND}"
    if study.has_ensembles:
        note += f" {MEMBERS_LEGEND}"
    details = [
        column("brier", f"{split}."),
        Column("Temperature", "temperature", ".2f", 1),
        column("pairwise_kl", f"{split}."),
    ]
    diversity = "KL is a mean over pairs of members, and 0 for a single network."
    return [
        _table(study, "table", study.title, columns, note),
        *_shift_tables(study),
        *_ood_tables(study),
        *interval_tables(study),
        _table(study, "details", "Further measures", details, diversity),
    ]


def _table(study: Study, name: str, title: str, columns: Sequence[Column], note: str) -> Table:
    def seeds(row: Row) -> str:
        marks = [run.status for run in row.runs if run.status != "finished"]
        marks += [f"on older {run.changed}" for run in row.finished if run.changed]
        counted = [f"{marks.count(mark)} {mark}" for mark in dict.fromkeys(marks)]
        return f"{len(row.finished)}" + (f" ({', '.join(counted)})" if counted else "")

    rows = [
        [row.label(), seeds(row), *(cell(row.values, c) for c in columns)] for row in study.rows
    ]
    header = ["Method", "Seeds", *(c.heading for c in columns)]
    return Table(name, title, header, rows, note, best_cells(study.rows, columns, first=2))


def describe_seeds(study: Study) -> str:
    """What a cell of a table is, as the start of a sentence."""
    is_one = max((len(row.finished) for row in study.rows), default=0) < 2
    return "One seed" if is_one else "Mean ± standard deviation over seeds"


def best_cells(rows: Sequence[Row], columns: Sequence[Column], first: int) -> set[tuple[int, int]]:
    """Each column's best cells as they are printed, if any is worse. Columns count from `first`."""
    best = set()
    for place, column in enumerate(columns, first):
        costs = {
            index: column.cost(_as_printed(values.mean(), column))
            for index, row in enumerate(rows)
            if column.cost
            and (values := row.values(column.path)).size
            and np.isfinite(values).all()
        }
        if len(set(costs.values())) > 1:
            best |= {(index, place) for index, x in costs.items() if x == min(costs.values())}
    return best


def _as_printed(value: float, column: Column) -> float:
    return float(format(column.scale * value, column.format.replace(",", "")))


def cell(look_up: Callable[[str], Any], column: Column) -> str:
    """Mean ± standard deviation of the values that `look_up` finds; or the one value."""
    values = np.multiply(look_up(column.path), column.scale)
    if not values.size:
        return "n/a"
    if column.size:
        count = int(np.min(look_up(column.size)))
        effective = np.ravel(look_up(f"{column.size.removesuffix('n')}effective_n"))  # Of groups.
        _, low, high = accuracy_interval(values.mean() / column.scale, effective.min(initial=count))
        return f"{100 * low:.1f} to {100 * high:.1f} (n={count:,})"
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
        _table(study, "shift", f"Under {which}", metric_columns("shift.mean.", "shift.n"), note),
        _table(
            study,
            "severity",
            f"ECE % by severity, under {which}",
            by_severity,
            "Means over 15 types.",
        ),
    ]


def trials_table(runs: Mapping[str, Sequence[Sequence[dict[str, Any]]]], title: str) -> Table:
    """From each method's runs, each with its list of trials. Cells are means over the runs."""
    rows = [
        _adaptation_row(method, same)
        for method, own in runs.items()
        for same in zip(*own, strict=False)
    ]
    header = ["New inputs", "Size", "Sets", "Shifted %"]
    header += [x for heading in ("Accuracy %", "NLL", "ECE %") for x in (heading, "after")]
    legend = (
        "Means over the sets, before and after adapting to each without its labels. Always "
        "re-estimates every layer's statistics whatever the inputs are, and told is given the "
        "class priors."
    )
    return Table("adaptation", title, [*header, "Others' accuracy %"], rows, legend)


def _adaptation_row(method: str, trials: Sequence[dict[str, Any]]) -> list[str]:
    def mean(key: str, measure: str = "") -> float:
        return float(np.mean([each[key][measure] if measure else each[key] for each in trials]))

    row = [", ".join(filter(None, [method, trials[0]["inputs"]])), f"{mean('n'):,.0f}"]
    row += [f"{sum(each['sets'] for each in trials):,}", f"{100 * mean('shifted'):.1f}"]
    for name, scale, form in [("accuracy", 100, ".1f"), ("nll", 1, ".3f"), ("ece", 100, ".1f")]:
        row += [format(scale * mean(when, name), form) for when in ("before", "after")]
    others = (name for name in ("always", "told") if name in trials[0])
    return [*row, ", ".join(f"{x} {100 * mean(x, 'accuracy'):.1f}" for x in others)]


def adaptation_table(study: Study) -> Table | None:
    """The trials of `data.try_adapting`, with the seeds' sets taken together."""
    runs = {
        row.label(): [x for run in row.finished if (x := run.value("adaptation.trials"))]
        for row in study.rows
    }
    return trials_table(runs, "Adapting without labels") if any(runs.values()) else None


def _ood_tables(study: Study) -> list[Table]:
    columns = [
        each
        for name in _stranger_sets(study)
        for score, by in {"max_probability": "", "distance": ", by distance"}.items()
        for each in (
            Column(f"{name}: AUROC %{by}", f"ood.{name}.{score}.auroc", cost=operator.neg),
            Column(f"FPR95 %{by}", f"ood.{name}.{score}.fpr95", cost=float),
        )
    ]
    note = (
        "How well a low confidence, or the features' distance from the training set, tells each "
        f"set of strangers from the test split. {FPR95_LEGEND}"
    )
    return [_table(study, "ood", "Strangers", columns, note)] if columns else []


def _stranger_sets(study: Study) -> dict[str, Any]:
    """Each set's scores, by its name. A report on the holdout shows nothing of the test split."""
    runs = study.runs if study.split == "test" else []
    return {name: x for run in runs for name, x in (run.value("ood") or {}).items()}


def results_csv(study: Study) -> bytes:
    """A row for each run, as unrounded fractions. Columns without a split's name are the test's."""
    names = [*HEADLINE, *(f"scaled.{name}" for name in HEADLINE)]
    names += ["member_accuracy", "disagreement", "pairwise_kl", "n"]
    names += [metric.name for metric in study.analysis.metrics]
    names += [f"{each}.{name}" for each in study.analysis.calibrators for name in HEADLINE]
    paths = [f"{split}.{name}" for split in reversed(study.analysis.splits) for name in names]
    if study.shift:
        paths += ["shift.source", "shift.n"]
        paths += [f"shift.mean.{name}" for name in [*HEADLINE, "scaled.nll", "scaled.ece"]]
    paths += schema.flatten(_stranger_sets(study), "ood.")
    paths = [*dict.fromkeys([*paths, "temperature", "seconds", *COSTS])]
    keys = list(dict.fromkeys(key for row in study.rows for key in row.settings))
    header = ["run", "method", *keys, "seed", "status", *map(column_of, paths)]
    lines = (
        [
            *(run.folder.path.name, row.label(), *map(row.settings.get, keys)),
            *(run.seed, run.status, *map(run.value, paths), row.chosen, *_origin(run)),
        ]
        for row in study.rows
        for run in row.runs
    )
    return to_csv([*header, "chosen", "data", "recipe"], lines)


def _origin(run: Run) -> tuple[str, str]:
    """The sign before the data's fingerprint keeps a spreadsheet from taking it for a number."""
    try:
        return f"#{run.data['fingerprint']}", recipe_of(run.folder.config())
    except InputError:
        return "", ""


_TERMS = {
    "data.name": "Data",
    "data.train_limit": "Training examples, at most",
    "model.pretrained": "Pretrained model",
    "model.name": "Model",
    "model.depth": "Depth",
    "model.width": "Width",
    "ensemble.size": "Members",
    "ensemble.options.start": "Members' start",
    "mixing.alpha": "Mixing's α",
    "mixing.blend": "Blend",
    "train.loss": "Loss",
    "train.epochs": "Epochs",
    "train.batch_size": "Batch",
    "train.optimizer": "Optimiser",
    "train.learning_rate": "Learning rate",
}


def describe_setup(study: Study) -> dict[str, str]:
    """The main settings by what a page calls them, each with every value that a row uses."""
    rows = []
    for run in (row.finished[0] for row in study.rows if row.finished):
        with contextlib.suppress(InputError):  # The results do not need their config.
            config = run.folder.config()
            used = used_settings(run.folder)
            sizes = registry.model_sizes(config)
            rows.append({key: sizes.get(key, value) for key, value in used.items()})
    values = {
        term: [_shown(key, row[key]) for row in rows if row.get(key)]
        for key, term in _TERMS.items()
    }
    return {term: ", ".join(dict.fromkeys(shown)) for term, shown in values.items() if shown}


def _shown(key: str, value: Any) -> str:
    if key == "data.name" and is_path(value):
        return "your own"  # Even a folder's name can be private.
    return printable(plugins.plain_name(value)) if isinstance(value, str) else f"{value:,.10g}"
