"""The words for a row of a table.

The runs behind a report, grouped into the rows of its table. A figure is drawn from these.

Gathers runs into rows.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from camix import plugins
from camix.errors import InputError
from camix.metrics import Metric, Predictions
from camix.metrics.metric import METRICS, measure
from camix.posthoc import Calibrator, Temperature
from camix.report.formats import printable
from camix.runs.folder import ADAPTATION, OOD, RunFolder
from camix.runs.registry import KIND, MAIN_SEAMS, MODEL, OPTIMIZER, POLICY, POSTERIOR, SEAMS, START
from camix.runs.summary import as_predictions

_AUGMIX_NAMES = {"no mixing": "AugMix", "Mixup": "AugMixup", "CAMixup": "AugCAMixup"}
_TITLES = {
    ("train.optimizer", "sam"): "SAM",
    ("train.optimizer", "muon"): "Muon",
    ("train.optimizer", "ivon"): "IVON",
    ("posterior.method", "swa"): "weight averaging",
    ("posterior.method", "swag"): "SWAG",
    ("posterior.method", "snapshots"): "snapshots",
    ("posterior.method", "laplace"): "Laplace",
    ("posterior.method", "ivon"): "IVON's samples",
    ("augment.method", "trivial"): "TrivialAugment",
}


def describe(settings: Mapping[str, Any], titles: Mapping[str, str]) -> str:
    """The `settings` in the paper's words, such as "BatchEnsemble, AugCAMixup"."""
    words = {key: word(key, value, titles) for key, value in settings.items() if value != ""}
    if settings.get(POSTERIOR.key) == "combined":
        words = {key: x for key, x in words.items() if not key.startswith(POSTERIOR.options)}
        count = settings.get(f"{POSTERIOR.options}runs")
        words[POSTERIOR.key] = f"{count} runs combined" if count else "combined"
    is_implied = settings.get(POSTERIOR.key) in ("none", settings.get(OPTIMIZER.key, "none"))
    if len(words) > 1 and is_implied:
        del words[POSTERIOR.key]
    if POLICY.key in words and words.pop("augment.augmix", None) == "augmix True":
        words[POLICY.key] = _AUGMIX_NAMES.get(words[POLICY.key], f"AugMix + {words[POLICY.key]}")
    return ", ".join(words.values()) or "all runs"


def word(key: str, value: Any, titles: Mapping[str, str]) -> str:
    """One setting in words. A method has the title that its run recorded; no file is imported."""
    if key in (seam.key for seam in MAIN_SEAMS):
        plain = plugins.plain_name(value)
        is_built_in = value in SEAMS[key].table
        title = titles.get(key) or (
            plugins.title_of(value, SEAMS[key].table) if is_built_in else plain
        )
        return f"model {title}" if key == MODEL.key and title == plain else title
    if isinstance(value, str) and (key, value) in _TITLES:
        return _TITLES[key, value]
    group, _, name = key.rpartition(".")
    is_method = key in SEAMS or (isinstance(value, str) and value.startswith("object:"))
    shown = plugins.plain_name(value) if is_method else _short(value)
    return f"{group if name in ('name', 'method') else name.replace('_', ' ')} {shown}"


def distinctions(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """For rows that would share a label, what each adds: the settings in which they differ."""
    keys = dict.fromkeys(key for row in rows for key in row)
    differing = [key for key in keys if len({repr(row.get(key, ...)) for row in rows}) > 1]
    for spell in (_short, str):
        found = [", ".join(f"{k}={spell(row[k])}" for k in differing if k in row) for row in rows]
        if len(set(found)) == len(rows):
            break
    return [f" ({each})" if each else "" for each in found]


def _short(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))  # Or three times 0.006 would be 0.018000000000000002.
    return plugins.short_name(value) if isinstance(value, str) else repr(value)


# Keys of a run's result.
COSTS = (
    "parameters",
    "training_flops",
    "prediction_flops",
    "training_seconds",
    "prediction_seconds",
)


@dataclasses.dataclass(frozen=True)
class Analysis:
    """What is computed from saved predictions when a report is made, beyond `result.json`."""

    splits: Sequence[str] = ("test",)
    metrics: Sequence[Metric] = ()
    calibrators: Mapping[str, Calibrator] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Run:
    """A run that an experiment asked for. It may have failed, or not have begun.

    `changed` says what had changed, such as "data" or "code", if the run was reused in spite of it.
    `flops` has the experiment's count of its FLOPs, if it made one. `slot` is its entry in
    the study's `planned`.
    """

    folder: RunFolder
    seed: int
    analysis: Analysis
    failure: str | None = None
    changed: str = ""
    flops: Mapping[str, float] = dataclasses.field(default_factory=dict)
    slot: str = ""

    @functools.cached_property
    def result(self) -> dict[str, Any]:
        """`result.json`, with later evaluations and the analysis's values; or nothing."""
        try:
            self.folder.settle()
            if not self.folder.finished:
                return {}
            result = self.folder.read("result.json")
            saved = {split: self.predictions(split) for split in self.analysis.splits}
            validation = self.predictions("validation") if self.analysis.calibrators else None
            if self.folder.has("shift.json"):
                shift, whole = self.folder.read("shift.json"), result["test"]["n"]
                result["shift"] = shift | {"n": min(shift.get("limit") or whole, whole)}
                if counts := [x["effective_n"] for x in shift["sets"] if "effective_n" in x]:
                    result["shift"]["effective_n"] = min(counts)
            if self.folder.has(ADAPTATION):
                result["adaptation"] = self.folder.read(ADAPTATION)
            if self.folder.has(OOD):
                result["ood"] = {k: x["scores"] for k, x in self.folder.read(OOD)["sets"].items()}
        except InputError as error:
            self.failure = str(error)
            return {}
        if self.flops:
            result["training_flops"] = self.flops["training"]
            result["prediction_flops"] = self.flops["member"] * len(result["test"]["members"])
        # From the median epoch, which leaves out compiling and holds for a run that was resumed.
        epochs = [line["seconds"] for line in self.history if "seconds" in line]
        result["training_seconds"] = len(epochs) * np.median(epochs) if epochs else None
        for split, predictions in saved.items():
            scaled = Temperature(result["temperature"]).apply(predictions)
            for metric in [METRICS["member_accuracy"], *self.analysis.metrics]:
                result[split].setdefault(metric.name, metric(predictions))
                result[split]["scaled"].setdefault(metric.name, metric(scaled))
            for name, calibrator in self.analysis.calibrators.items() if validation else ():
                calibrated = calibrator.fit(validation).apply(predictions)  # type: ignore[arg-type]
                result[split][name] = measure(calibrated, self.analysis.metrics)
        return result

    @functools.cached_property
    def history(self) -> list[dict[str, Any]]:
        """The line that each epoch logged. A damaged log gives none, and spoils nothing else."""
        try:
            return self.folder.history()
        except InputError:
            return []

    @property
    def status(self) -> str:
        """One of "finished", "awaiting rerun", "failed" and "unfinished"."""
        if self.result:
            return "awaiting rerun" if self.folder.awaits_rerun else "finished"
        return "failed" if self.failure else "unfinished"

    def value(self, path: str) -> Any:
        """The entry of `result` at a dotted path, such as `test.scaled.ece`; None if absent."""
        entry: Any = self.result
        for key in path.split("."):
            entry = (entry or {}).get(key)
        return entry

    def predictions(self, split: str = "test") -> Predictions:
        """The members' logits `[M, N, K]` on a split, with its labels and class names."""
        return as_predictions(self.folder.predictions(split), self.class_names)

    @property
    def class_names(self) -> list[str]:
        """The K classes' names, fit to be drawn."""
        return [printable(name) for name in self.data["class_names"]]

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """The entry "data" of `run.json`."""
        return self.folder.read("run.json")["data"]


@dataclasses.dataclass
class Row:
    """The runs that differ only in their seed.

    Attributes:
        settings: the config keys that set this row apart, with their values.
        runs: one for each seed.
        titles: what to call the methods among the settings, by key.
        name: the label that the experiment gave it, if any.
        suffix: what tells it from other rows that would have its label.
        tuned: the keys among the settings whose values were chosen on the holdout.
    """

    settings: Mapping[str, Any]
    runs: list[Run]
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    name: str = ""
    suffix: str = ""
    tuned: Sequence[str] = ()

    @property
    def finished(self) -> list[Run]:
        """The runs that have a result."""
        return [run for run in self.runs if run.result]

    def values(self, path: str) -> np.ndarray:
        """`[seeds, ...]`: each finished run's value at a dotted path, such as `test.ece`."""
        return np.array([v for run in self.finished if (v := run.value(path)) is not None])

    def curve(self, read: Callable[[dict[str, Any]], Any]) -> np.ndarray | None:
        """`[epochs, ...]`: the mean over seeds of what `read` finds in each epoch's logged line."""
        curves = [[*map(read, run.history)] for run in self.finished]
        whole = [each for each in curves if each and not any(x is None for x in each)]
        longest = [each for each in whole if len(each) == max(map(len, whole))]
        return np.mean(longest, axis=0) if longest else None

    def label(self, without: str = "") -> str:
        """Its own name, or the paper's words, such as "BatchEnsemble, AugCAMixup", less one key."""
        hidden = {without, START, POSTERIOR.key} if without == KIND.key else {without}
        shown = {k: x for k, x in self.settings.items() if k not in (*hidden, *self.tuned)}
        return printable((self.name or describe(shown, self.titles)) + self.suffix)

    @property
    def chosen(self) -> str:
        """The tuned settings in words; or nothing."""
        return ", ".join(word(key, self.settings[key], self.titles) for key in self.tuned)

    @property
    def kind(self) -> str:
        """The kind of ensemble, with any start or posterior that the row sets; or nothing."""
        keys = (key for key in (KIND.key, START, POSTERIOR.key) if key not in self.tuned)
        own = {key: self.settings[key] for key in keys if key in self.settings}
        return describe(own, self.titles) if own else ""


@dataclasses.dataclass
class Study:
    """An experiment's rows and what to show of them. Its report goes into `directory`."""

    directory: epath.Path
    title: str
    rows: list[Row]
    analysis: Analysis
    figures: Sequence[str] = ()
    tables: Sequence[str] = ()
    rank_by: str | None = None
    shift: bool = False
    command: str = ""
    notes: Sequence[str] = ()
    baseline: str = ""  # The label of the row that the others are compared with.
    tuning_failures: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By run's name.
    published: Sequence[Row] = ()  # Rows from `--compare`, which only the leaderboard shows.
    unlike: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # From those.
    planned: Sequence[str] = ()  # Every run of the experiment, whichever task was to train it.

    @property
    def name(self) -> str:
        """The experiment's; or, for loose runs, that of their folder."""
        return (self.directory.parent if self.directory.name == "report" else self.directory).name

    @property
    def split(self) -> str:
        """The split that the report is about."""
        return self.analysis.splits[-1]

    @property
    def runs(self) -> list[Run]:
        """The runs of all rows."""
        return [run for row in self.rows for run in row.runs]

    @property
    def missing(self) -> list[str]:
        """The runs that have neither finished nor failed, with those of tasks that never began."""
        listed = {run.slot for run in self.runs}
        begun = [run.folder.path.name for run in self.runs if run.status == "unfinished"]
        return begun + [slot for slot in self.planned if slot not in listed]

    @property
    def has_ensembles(self) -> bool:
        """Whether any finished run has more than one member."""
        return any(len(run.value(f"{self.split}.members") or ()) > 1 for run in self.runs)

    def by_kind(self) -> dict[str, list[Row]]:
        """The rows with results, for each kind of ensemble."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.finished:
                groups.setdefault(row.kind, []).append(row)
        return groups

    def find(self, settings: Mapping[str, Any]) -> Row | None:
        """The first row that has results and these `settings`."""
        rows = (row for row in self.rows if row.finished)
        return next((row for row in rows if {**row.settings, **settings} == row.settings), None)

    def best(self) -> Row | None:
        """The row with the best mean of `rank_by` and no failed seed; none if runs are missing."""
        if not (path := self.rank_by) or self.missing:
            return None
        metrics = METRICS | {metric.name: metric for metric in self.analysis.metrics}
        metric = metrics.get(path.rpartition(".")[2])  # Anything else, such as seconds, is a cost.
        complete = [row for row in self.rows if len(row.values(path)) == len(row.runs)]
        means = {
            i: mean
            for i, row in enumerate(complete)
            if np.isfinite(mean := row.values(path).mean())
        }
        costs = {i: metric.cost(mean) if metric else mean for i, mean in means.items()}
        return complete[min(costs, key=costs.__getitem__)] if costs else None


def merged(rows: list[Row]) -> list[Row]:
    """Joins rows of the same settings, and tells apart those that would then share a label."""
    groups = grouped(rows, sameness)
    for first, *others in groups:
        first.runs += [run for row in others for run in row.runs]
    merged = [group[0] for group in groups]
    for alike in grouped(merged, Row.label):
        for row, suffix in zip(alike, distinctions([x.settings for x in alike]), strict=True):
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
