"""Rows of a `results.csv`, to rank beside a study's own if they had the same data and splits.

A finished run's FLOPs, with those of the runs that it combines, starts from or is taught by.
"""

import collections
import dataclasses
import functools
import importlib.resources
import io
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camix import plugins
from camix.data import arrays
from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.report.formats import printable
from camix.report.study import Row, Run, Study
from camix.runs import record, registry
from camix.runs.exposure import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.record import Record
from camix.runs.run import RunJob

SHIPPED = "leaderboard"
MARK = " [published]"  # It ends the label of each such row.
OTHER_SETS = "other corrupted sets"
# A row that differs in these is marked.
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
_STATUSES = ("finished", "awaiting rerun", "failed", "unfinished")  # The first two have figures.
_FIGURE = re.compile(r"(\w+_)?(accuracy|nll|ece|aurc|disagreement|parameters|flops)|shift_n")


def recipe_of(config: Config) -> str:
    """The settings that two rows of a fair comparison share, as `results.csv` has them."""
    flat = dict(config.with_sizes)
    flat["train.refit_norm"] &= registry.mixes(flat)
    values = (plugins.short_name(str(flat[key])) for key in (*_BUDGET, *_OF_A_METHOD))
    return " ".join(
        map("{}={}".format, (*_BUDGET, *_OF_A_METHOD), (x.replace(" ", "_") for x in values))
    )


def column_of(path: str) -> str:
    """The name in `results.csv` of the values at a dotted `path` of a run's result."""
    return path.removeprefix("test.").replace("shift.mean.", "shift.").replace(".", "_")


@dataclasses.dataclass
class PublishedRow(Row):
    """A row that has figures by their columns' names, and no runs."""

    figures: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    choice: str = ""

    def values(self, path: str) -> np.ndarray:
        """`[seeds]`, or nothing if the file has no such column."""
        found = self.figures.get(column_of(path), np.empty(0))
        return found[~np.isnan(found)]

    @property
    def chosen(self) -> str:
        """As the file has it."""
        return self.choice


@dataclasses.dataclass(frozen=True)
class Board:
    """The finished runs of a `results.csv`, as a data frame of text."""

    frame: Any

    def rows(self) -> list[Row]:
        """One for each method."""
        import pandas as pd

        def row(name: str, runs: Any) -> Row:
            names = filter(_FIGURE.fullmatch, runs)
            figures = {x: pd.to_numeric(runs[x], errors="coerce").to_numpy(float) for x in names}
            choice = printable(runs["chosen"].iloc[0]) if "chosen" in runs else ""
            return PublishedRow({}, [], name=name + MARK, figures=figures, choice=choice)

        return [row(name, runs) for name, runs in self.frame.groupby("method", sort=False)]

    def check(self, label: str, data: str, recipe: str, own: Collection[str]) -> list[str]:
        """Refuses the row `label` for other `data`. Returns what is unusual in its `recipe`.

        The keys `own` are its method's, and may differ.
        """
        if {f"#{data}"} != set(self.frame["data"]):
            raise InputError(
                f"{label} has other data or splits than the published rows, so their figures do "
                "not compare. Train it with their config, which for the leaderboard is "
                "--config=cifar10_6k, and set no `data` key."
            )
        theirs = [*map(_parsed, self.frame["recipe"])]
        free = {*own, *(_OF_THE_OPTIMIZER if "train.optimizer" in own else ())} - {*_BUDGET}
        unusual = []
        for key, value in _parsed(recipe).items():
            # A row that sets a key has it in a column, and says nothing of the recipe's value.
            sets = (
                self.frame[key] if key in self.frame and key not in _BUDGET else [""] * len(theirs)
            )
            values = [
                x.get(key, "") for x, own_value in zip(theirs, sets, strict=True) if not own_value
            ]
            if values and value != statistics.mode(values) and key not in free:
                unusual.append(f"{key}={value}")
        return unusual

    def check_shift(self, label: str, source: str, size: float) -> None:
        """Refuses the row `label` if it met other corrupted sets than the published ones did."""
        if {"shift_source", "shift_n"} <= set(self.frame):
            pairs = self.frame[["shift_source", "shift_n"]].itertuples(index=False)
            for theirs, count in {x for x in pairs if x[0]} - {(source, str(size))}:
                raise InputError(
                    f"{label} has other corrupted sets than the published rows. Evaluate it with "
                    f"--config.data.corruptions={theirs} --config.data.corruption_limit={count}."
                )


def read(source: str) -> Board:
    """The shipped leaderboard, or the file at `source`."""
    import pandas as pd

    file: Any = importlib.resources.files("camix.report") / f"{SHIPPED}.csv"
    if source != SHIPPED:
        if not (file := Path(source)).is_file():
            raise InputError(f"There is no file {source}. --compare alone takes the leaderboard.")
        arrays.check_bytes(source, file.stat().st_size, arrays.TABLE_BYTES, "Give a results.csv.")
    try:
        frame = pd.read_csv(io.BytesIO(file.read_bytes()), dtype=str, keep_default_na=False)
    except ValueError as error:
        raise InputError(f"Cannot read {source} as a CSV file in UTF-8: {error}") from error
    frame = frame.rename(columns=str.strip).fillna("").map(lambda x: " ".join(x.split()))
    if missing := [name for name in _NEEDED if name not in frame]:
        raise InputError(
            f"{source} has no column {missing[0]!r}. Give a results.csv with commas and figures on "
            "test, as `camix report` writes it."
        )
    frame = frame[(frame != "").any(axis=1)]
    _check_cells(source, frame["status"], frame["status"].isin(_STATUSES))
    frame = frame[frame["status"].isin(_STATUSES[:2])]
    if not len(frame):
        raise InputError(f"{source} has no finished run.")
    _check_cells(source, frame["method"], frame["method"] != "")
    for name in filter(_FIGURE.fullmatch, frame):
        is_number = np.isfinite(pd.to_numeric(frame[name], errors="coerce"))
        _check_cells(source, frame[name], is_number | (frame[name] == "") & (name not in _NEEDED))
    return Board(frame)


def _check_cells(source: str, column: Any, is_sound: Any) -> None:
    if not is_sound.all():
        raise InputError(
            f"{source} has {column[~is_sound].iloc[0]!r} in its column {column.name}. Give the "
            "file as `camix report` wrote it."
        )


def compare(study: Study, source: str) -> None:
    """Adds the rows of `source` to the study's leaderboard, unless they had other data."""
    board, unlike = read(source), collections.defaultdict[str, list[str]](list)
    for row in study.rows:
        found = unlike[label := row.label()]
        for run in row.finished:
            for part in run.folder.trained_runs():
                recipe = recipe_of(part.config())
                found += board.check(label, run.data["fingerprint"], recipe, row.settings)
            try:
                if study.shift and run.value("shift"):
                    board.check_shift(label, run.value("shift.source"), run.value("shift.n"))
            except InputError:
                found.append(OTHER_SETS)
    study.unlike = {label: [*dict.fromkeys(found)] for label, found in unlike.items() if found}
    study.notes = [*study.notes, *charge(study.runs)]
    study.published = board.rows()
    study.tables = [*dict.fromkeys([*study.tables, "leaderboard"])]


def _parsed(recipe: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in recipe.split())


def charge(runs: Sequence[Run]) -> list[str]:
    """Puts the FLOPs into the results that lack some. Returns a note for each that it cannot.

    Counting traces a run's step, so it needs the data and any code of the user's.
    """
    datasets, notes = dict[str, Dataset](), []

    @functools.cache
    def count(path: str) -> dict[str, float]:
        folder = RunFolder(path)
        if (data := repr(Record.of(folder).data)) not in datasets:
            datasets[data] = dataset_of(folder)
        if folder.config().train.epochs:
            return RunJob(folder.config(), folder).learner.count_flops(datasets[data])
        learner = RunJob(folder.config({"train.epochs": 1}), folder).learner  # It has a step.
        return learner.count_flops(datasets[data]) | {"training": 0.0}

    for run in (run for run in runs if run.result):
        try:
            if run.flops and not record.earlier_runs(run.folder.config()):
                continue
            run.result.update(training_flops=None, prediction_flops=None)
            behind = _behind(run.folder).values()
            if all(parts := [count(str(x.path)) for x in run.folder.trained_runs()]):
                sizes = (
                    x.read("result.json")["test"]["members"] for x in run.folder.trained_runs()
                )
                run.result["prediction_flops"] = sum(
                    own["member"] * len(members) for own, members in zip(parts, sizes, strict=True)
                )
                run.result["training_flops"] = sum(count(x)["training"] for x in behind)
        except InputError as error:
            notes.append(f"The FLOPs of {run.folder.path} are not all counted. {error}")
    return notes


def _behind(folder: RunFolder) -> dict[tuple[str, str], str]:
    """The folder of each run that was trained on the way to this one. A copy counts once."""
    found = {}
    for part in folder.trained_runs():
        config, saved = part.config(), part.read("run.json")
        found[record.model_of(part), saved.get("key", "")] = str(part.path)
        for key in record.earlier_runs(config):
            found |= _behind(RunFolder.of_finished_run(config[key]))
    return found
