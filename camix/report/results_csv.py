"""`results.csv`, with a line for each run: writes it, and reads one as the published results."""

import csv
import dataclasses
import importlib.resources
import io
import itertools
import math
import re
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import Any

from camix import plugins
from camix.data.source import TABLE_BYTES, check_bytes
from camix.errors import InputError
from camix.metrics.metric import HEADLINE
from camix.report.formats import printable, to_csv
from camix.report.metric_tables import Result
from camix.report.study import Run, Study, grouped
from camix.runs import registry, schema
from camix.runs.identity import Config

SHIPPED = "leaderboard"
_COSTS = "parameters", "training_flops", "prediction_flops"
_TIMES = "training_seconds", "prediction_seconds"
# A row that differs in these from the published rows is marked as of another recipe.
_BUDGET = (
    *("model.name", "model.depth", "model.width", "model.pretrained", "model.finetune"),
    *("model.whiten", "model.identity_init", "train.epochs", "train.batch_size", "train.init_from"),
    *("train.teacher", "augment.crop", "augment.flip", "augment.test_time"),
)
# These may be part of a row's method, if its settings say so.
_OF_THE_OPTIMIZER = ("train.optimizer", "train.learning_rate", "train.weight_decay")
_OF_A_METHOD = (
    *_OF_THE_OPTIMIZER,
    *("train.momentum", "train.schedule", "train.warmup", "train.lookahead"),
    *("train.label_smoothing", "model.norm_group", "train.refit_norm"),
)
_NEEDED = ("method", "status", "data", "recipe", "accuracy", "scaled_nll")
_STATUSES = ("finished", "awaiting rerun", "failed", "unfinished")  # The first two have metrics.
_RANKED = "accuracy", "nll", "ece", "scaled.nll", "scaled.ece"


def _column_name(path: str) -> str:
    return path.removeprefix("test.").replace("shift.mean.", "shift.").replace(".", "_")


# What a ranking can show of a published run: each column, and its path in a run's result.
_NUMERIC = {
    _column_name(path): path
    for path in [
        *(f"test.{name}" for name in (*_RANKED, "aurc", "member_accuracy", "disagreement")),
        *(f"shift.mean.{name}" for name in _RANKED),
        *("shift.n", *_COSTS),
    ]
}


def _path(column: str) -> str | None:
    """That of a column in a run's result, if a ranking can show it."""
    ood = re.fullmatch(r"ood_([^.]+)_max_probability_auroc", column)
    return f"ood.{printable(ood[1])}.max_probability.auroc" if ood else _NUMERIC.get(column)


def results_csv(study: Study) -> bytes:
    """The file, with unrounded fractions. Columns without a split's name are the test split's."""
    names = [*HEADLINE, *(f"scaled.{name}" for name in HEADLINE)]
    names += ["member_accuracy", "disagreement", "pairwise_kl", "n", "aurc"]
    names += [metric.name for metric in study.analysis.metrics]
    names += [f"{each}.{name}" for each in study.analysis.calibrators for name in HEADLINE]
    paths = [f"{split}.{name}" for split in reversed(study.analysis.splits) for name in names]
    if study.shift:
        paths += ["shift.source", "shift.n"]
        paths += [f"shift.mean.{name}" for name in [*HEADLINE, "scaled.nll", "scaled.ece"]]
    paths += schema.flatten(study.ood_scores, "ood.")
    paths = [*dict.fromkeys([*paths, "temperature", "seconds", *_COSTS, *_TIMES])]
    keys = list(dict.fromkeys(key for row in study.rows for key in row.settings))
    header = ["run", "method", *keys, "seed", "status", *map(_column_name, paths)]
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


def recipe_of(config: Config) -> str:
    """The settings that two rows of a fair comparison share, as the column "recipe" has them."""
    refits = config["train.refit_norm"] and registry.mixes(config)
    settings = config.with_sizes | {"train.refit_norm": refits}
    texts = {key: plugins.short_name(str(settings[key])) for key in (*_BUDGET, *_OF_A_METHOD)}
    return " ".join(f"{key}={text.replace(' ', '_')}" for key, text in texts.items())


def _parse_recipe(recipe: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in recipe.split())


@dataclasses.dataclass(frozen=True)
class Published:
    """The finished runs of a `results.csv`, each as its cells by their columns' names."""

    lines: list[dict[str, str]]

    def results(self) -> dict[str, list[Result]]:
        """Each method's runs, as far as the file has their results, with the settings "chosen"."""

        def result(line: dict[str, str]) -> Result:
            numbers = {path: float(x) for name, x in line.items() if x and (path := _path(name))}
            return schema.nest(numbers) | {"chosen": printable(line.get("chosen", ""))}

        methods = grouped(self.lines, lambda line: line["method"])
        return {printable(name): [*map(result, lines)] for name, lines in methods.items()}

    def check(self, label: str, data: str, config: Config, own: Collection[str]) -> list[str]:
        """Refuses the row `label` for other `data`. Returns what is unusual in its `config`.

        The keys `own` are its method's, and may differ.
        """
        if any(line["data"] != f"#{data}" for line in self.lines):
            raise InputError(
                f"{label} has other data or splits than the published rows, so their results do "
                "not compare. Train it with their config, which for the leaderboard is "
                "--config=cifar10_6k, and set no `data` key."
            )
        theirs = [(line, _parse_recipe(line["recipe"])) for line in self.lines]
        free = {*own, *(_OF_THE_OPTIMIZER if "train.optimizer" in own else ())} - {*_BUDGET}
        unusual = []
        for key, value in _parse_recipe(recipe_of(config)).items():
            # A row that sets a key has it in a column, and says nothing of the recipe's value.
            values = [x.get(key, "") for line, x in theirs if key in _BUDGET or not line.get(key)]
            if values and value != statistics.mode(values) and key not in free:
                unusual.append(f"{key}={value}")
        return unusual

    def check_shift(self, label: str, source: str, size: float) -> None:
        """Refuses the row `label` if it met other corrupted sets than the published ones did."""
        for line in self.lines:
            theirs, count = line.get("shift_source"), line.get("shift_n")
            if theirs and count is not None and (theirs, count) != (source, str(size)):
                raise InputError(
                    f"{label} has other corrupted sets than the published rows. Evaluate it with "
                    f"--config.data.corruptions={theirs} --config.data.corruption_limit={count}."
                )


def read_published(source: str) -> Published:
    """The shipped leaderboard, or the file at `source`."""
    file: Any = importlib.resources.files("camix.report") / f"{SHIPPED}.csv"
    if source != SHIPPED:
        if not (file := Path(source)).is_file():
            raise InputError(f"There is no file {source}. --compare alone takes the leaderboard.")
        check_bytes(source, file.stat().st_size, TABLE_BYTES, "Give a results.csv.")
    try:
        rows = csv.reader(io.StringIO(file.read_bytes().decode("utf-8-sig"), newline=""))
        header, *cells = ([" ".join(cell.split()) for cell in row] for row in rows)
    except (ValueError, csv.Error) as error:
        raise InputError(f"Cannot read {source} as a CSV file in UTF-8: {error}") from error
    if missing := [name for name in _NEEDED if name not in header]:
        raise InputError(
            f"{source} has no column {missing[0]!r}. Give a results.csv with commas and results on "
            "test, as `camix report` writes it."
        )
    if any(len(row) > len(header) for row in cells):
        raise InputError(f"Cannot read {source}: a line has more cells than its header.")
    lines = [dict(itertools.zip_longest(header, row, fillvalue="")) for row in cells if any(row)]
    finished = [line for line in lines if line["status"] not in _STATUSES[2:]]
    for line in finished:
        for name, cell in line.items():
            if not _is_valid(name, cell):
                raise InputError(
                    f"{source} has {cell!r} in its column {name}. Give the file as `camix report` "
                    "wrote it."
                )
    if not finished:
        raise InputError(f"{source} has no finished run.")
    return Published(finished)


def _is_valid(column: str, cell: str) -> bool:
    if column == "status":
        return cell in _STATUSES
    if not cell:
        return column not in ("method", "accuracy", "scaled_nll")
    try:
        return not _path(column) or math.isfinite(float(cell))
    except ValueError:
        return False
