"""The runs behind a report, grouped into the rows of its tables, and the rows' labels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from etils import epath

from camix import plugins
from camix.errors import InputError
from camix.metrics import Metric, Predictions
from camix.metrics.metric import METRICS, find_metric, measure, reliability
from camix.posthoc import Calibrator, Temperature, find_calibrator
from camix.report.formats import printable
from camix.report.metric_tables import Result, value_at, values_at
from camix.runs.folder import ADAPTATION, OOD, RunFolder
from camix.runs.registry import KIND, MAIN_SEAMS, MODEL, OPTIMIZER, POLICY, POSTERIOR, SEAMS, START
from camix.runs.summary import as_predictions, measured

Item = TypeVar("Item")
Key = TypeVar("Key")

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


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items of each `key`, in their order."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclasses.dataclass(frozen=True)
class Analysis:
    """What is computed from saved predictions when a report is made, beyond `result.json`."""

    splits: Sequence[str] = ("test",)
    metrics: Sequence[Metric] = ()
    calibrators: Mapping[str, Calibrator] = dataclasses.field(default_factory=dict)

    @classmethod
    def named(
        cls, splits: Sequence[str], metrics: Iterable[str], calibrators: Iterable[str]
    ) -> "Analysis":
        """The analysis with the metrics and calibrators of these names."""
        found = {plugins.plain_name(x).replace(".", ","): find_calibrator(x) for x in calibrators}
        return cls(splits, [*map(find_metric, metrics)], found)


class Examples(NamedTuple):
    """A run's top labels, and each example's term `[N]` of the metrics that are means."""

    top_labels: Predictions
    terms: dict[str, np.ndarray]


@dataclasses.dataclass
class Run:
    """A run that an experiment asked for. It may have failed, or not have begun.

    `changed` says what had changed, such as "data" or "code", if the run was reused in spite of it.
    `flops` has the experiment's count of its FLOPs, if it made one. `slot` is its entry in
    the study's `planned`, and is empty for a loose run.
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
        """All its metrics: `result.json`, later evaluations, costs and the analysis; or nothing."""
        try:
            self.folder.settle()
            if not self.folder.finished:
                return {}
            result = self.folder.read("result.json")
            result |= self._later_evaluations(result["test"]["n"])
            saved = {split: self.predictions(split) for split in self.analysis.splits}
            validation = self.predictions("validation") if self.analysis.calibrators else None
        except InputError as error:
            self.failure = str(error)
            return {}
        if self.flops:
            result["training_flops"] = self.flops["training"]
            result["prediction_flops"] = self.flops["member"] * len(result["test"]["members"])
        # From the median epoch, which leaves out compiling and holds for a run that was resumed.
        epochs = [line["seconds"] for line in self.history if "seconds" in line]
        result["training_seconds"] = len(epochs) * np.median(epochs) if epochs else None
        metrics = [METRICS["member_accuracy"], METRICS["aurc"], *self.analysis.metrics]
        for split, predictions in saved.items():
            new, stored = measured(predictions, result["temperature"], metrics), result[split]
            result[split] = new | stored | {"scaled": new["scaled"] | stored["scaled"]}
            for name, calibrator in self.analysis.calibrators.items() if validation else ():
                calibrated = calibrator.fit(validation).apply(predictions)  # type: ignore[arg-type]
                bins = reliability(calibrated)._asdict()
                result[split][name] = measure(calibrated, metrics[1:]) | bins
        return result

    def _later_evaluations(self, test_size: int) -> dict[str, Any]:
        folder, found = self.folder, {}
        if folder.has("shift.json"):
            shift = folder.read("shift.json")
            found["shift"] = shift | {"n": min(shift.get("limit") or test_size, test_size)}
            if counts := [x["effective_n"] for x in shift["sets"] if "effective_n" in x]:
                found["shift"]["effective_n"] = min(counts)
        if folder.has(ADAPTATION):
            found["adaptation"] = folder.read(ADAPTATION)
        if folder.has(OOD):
            found["ood"] = {name: x["scores"] for name, x in folder.read(OOD)["sets"].items()}
        return found

    @functools.cached_property
    def examples(self) -> Examples:
        """What intervals and figures need of the report's split, which is read once for all."""
        predictions = self.predictions(self.analysis.splits[-1])
        scaled = Temperature(self.result["temperature"]).apply(predictions)
        terms = {x: METRICS[x].compute(predictions) for x in ("accuracy", "confidence_gap", "nll")}
        terms["scaled.nll"] = METRICS["nll"].compute(scaled)
        return Examples(predictions.top_labels(), terms)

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
        return value_at(self.result, path)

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
        rename: what a report makes of its words.
    """

    settings: Mapping[str, Any]
    runs: list[Run]
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    name: str = ""
    suffix: str = ""
    tuned: Sequence[str] = ()
    rename: Callable[[str], str] = str

    @property
    def finished(self) -> list[Run]:
        """The runs that have a result."""
        return [run for run in self.runs if run.result]

    @property
    def results(self) -> list[Result]:
        """The finished runs' results."""
        return [run.result for run in self.finished]

    @property
    def fingerprint(self) -> str:
        """That of its data; or nothing, if it has no results or the data changed between seeds."""
        found = {run.data["fingerprint"] for run in self.finished}
        return found.pop() if len(found) == 1 else ""

    def values(self, path: str) -> np.ndarray:
        """`[seeds, ...]`: each finished run's value at a dotted path, such as `test.ece`."""
        return values_at(self.results, path)

    def pooled(self) -> Predictions:
        """All seeds' top labels on the report's split, one seed after another."""
        seeds = [run.examples.top_labels for run in self.finished]
        return Predictions.joined([x for x in seeds if x.class_names == seeds[0].class_names])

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
        return self.rename(printable((self.name or describe(shown, self.titles)) + self.suffix))

    @property
    def chosen(self) -> str:
        """The tuned settings in words; or nothing."""
        return ", ".join(word(key, self.settings[key], self.titles) for key in self.tuned)

    @property
    def kind(self) -> str:
        """The kind of ensemble, with any start or posterior that the row sets; or nothing."""
        keys = (key for key in (KIND.key, START, POSTERIOR.key) if key not in self.tuned)
        own = {key: self.settings[key] for key in keys if key in self.settings}
        return self.rename(describe(own, self.titles)) if own else ""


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
    notes: Sequence[str] = ()
    baseline: str = ""  # The label of the row that the others are compared with.
    tuning_failures: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By run's name.
    planned: Sequence[str] = ()  # Every run of the experiment, whichever task was to train it.
    # From `--compare`, by label: the published runs, and how a row's recipe differs from theirs.
    published: Mapping[str, Sequence[Result]] = dataclasses.field(default_factory=dict)
    unlike: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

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
    def finished(self) -> list[Row]:
        """The rows that have results."""
        return [row for row in self.rows if row.finished]

    @property
    def results(self) -> list[Result]:
        """Those of all finished runs."""
        return [result for row in self.rows for result in row.results]

    @property
    def missing(self) -> list[str]:
        """The runs that have neither finished nor failed, with those of tasks that never began."""
        listed = {run.slot for run in self.runs}
        begun = [run.folder.path.name for run in self.runs if run.status == "unfinished"]
        return begun + [slot for slot in self.planned if slot not in listed]

    @property
    def has_ensembles(self) -> bool:
        """Whether any finished run has more than one member."""
        return any(len(result[self.split]["members"]) > 1 for result in self.results)

    @property
    def ood_scores(self) -> dict[str, Any]:
        """Some run's scores on each OOD set, by its name. They are of test, so a sweep has none."""
        results = self.results if self.split == "test" else []
        return {name: x for result in results for name, x in result.get("ood", {}).items()}

    def by_kind(self) -> dict[str, list[Row]]:
        """The rows with results, for each kind of ensemble."""
        return grouped(self.finished, lambda row: row.kind)

    @property
    def single_kind(self) -> str:
        """What it calls a single network; "Single" if it has none."""
        row = self.find({KIND.key: "single"})
        return row.kind if row else "Single"

    def find(self, settings: Mapping[str, Any]) -> Row | None:
        """The first row that has results and these `settings`."""
        return next((x for x in self.finished if {**x.settings, **settings} == x.settings), None)

    def best(self) -> Row | None:
        """The row with the best mean of `rank_by` and no failed seed; none if runs are missing."""
        if not (path := self.rank_by) or self.missing:
            return None
        metrics = METRICS | {metric.name: metric for metric in self.analysis.metrics}
        metric = metrics.get(path.rpartition(".")[2])
        cost = metric.cost if metric else float  # Anything else, such as seconds, is a cost.
        complete = (x for x in self.rows if np.isfinite(x.values(path)).sum() == len(x.runs))
        return min(complete, key=lambda row: cost(row.values(path).mean()), default=None)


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
    shown = plugins.plain_name(value) if is_method else short_text(value)
    return f"{group if name in ('name', 'method') else name.replace('_', ' ')} {shown}"


def short_text(value: Any) -> str:
    """A setting's value, without a path's folders or a float's rounding error."""
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))  # Or three times 0.006 would be 0.018000000000000002.
    return plugins.short_name(value) if isinstance(value, str) else repr(value)
