"""The runs behind a report, grouped into the rows of its table."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from camix.errors import InputError
from camix.runs import identity
from camix.runs.folder import RunFolder

MANIFEST = "runs.json"
_NAMES = {
    "ensemble.method": {
        "single": "Single",
        "batch": "BatchEnsemble",
        "dropout": "MC-Dropout",
        "deep": "Deep Ensemble",
    },
    "mixing.method": {
        "none": "no mixing",
        "mixup": "Mixup",
        "camixup": "CAMixup",
        "forgetting": "forgetting CAMixup",
    },
}
_AUGMIX_NAMES = {"no mixing": "AugMix", "Mixup": "AugMixup", "CAMixup": "AugCAMixup"}


@dataclasses.dataclass
class Run:
    """A run that an experiment asked for. It may have failed, or not have begun."""

    folder: RunFolder
    seed: int
    failure: str | None = None

    @functools.cached_property
    def result(self) -> dict[str, Any]:
        """`result.json`, with `shift.json` as "shift" if there is one; empty if unfinished."""
        if not self.folder.finished:
            return {}
        try:
            shift = (
                {"shift": self.folder.read("shift.json")} if self.folder.has("shift.json") else {}
            )
            return self.folder.read("result.json") | shift
        except InputError as error:
            self.failure = str(error)
            return {}

    @property
    def status(self) -> str:
        return "finished" if self.result else "failed" if self.failure else "unfinished"

    def value(self, path: str) -> Any:
        """The entry of `result` at a dotted path, such as `test.scaled.ece`; None if absent."""
        entry: Any = self.result
        for key in path.split("."):
            entry = (entry or {}).get(key)
        return entry

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        return self.folder.read("run.json")["data"]


@dataclasses.dataclass
class Row:
    """The runs that differ only in their seed."""

    settings: Mapping[str, Any]
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.result]

    def values(self, path: str) -> np.ndarray:
        """A value for each seed that has it."""
        return np.array([v for run in self.finished if (v := run.value(path)) is not None])

    def label(self, without: str = "") -> str:
        """The row in the paper's words, such as "BatchEnsemble, AugCAMixup"."""
        words = {
            key: _describe(key, value) for key, value in self.settings.items() if key != without
        }
        if "mixing.method" in words and words.pop("augment.augmix", None) == "augmix True":
            method = words["mixing.method"]
            words["mixing.method"] = _AUGMIX_NAMES.get(method, f"AugMix + {method}")
        return ", ".join(words.values()) or "all runs"

    @property
    def kind(self) -> str:
        """The kind of ensemble, or nothing if the rows do not say."""
        return _describe("ensemble.method", self.settings.get("ensemble.method", ""))


def _describe(key: str, value: Any) -> str:
    if key in _NAMES:
        return _NAMES[key].get(value, value.rpartition(":")[2])
    group, _, name = key.rpartition(".")
    shown = identity.short_name(value) if isinstance(value, str) else value
    return f"{group if name == 'name' else name.replace('_', ' ')} {shown}"


@dataclasses.dataclass
class Study:
    """An experiment's rows and what to show of them. Its report goes into `directory`."""

    directory: epath.Path
    title: str
    rows: list[Row]
    figures: list[str]
    splits: list[str]
    rank_by: str | None = None
    shift: bool = False
    command: str = ""

    @property
    def split(self) -> str:
        """The split that the report is about."""
        return self.splits[-1]

    @property
    def runs(self) -> list[Run]:
        return [run for row in self.rows for run in row.runs]

    def by_kind(self) -> dict[str, list[Row]]:
        """The rows with results, for each kind of ensemble."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.finished:
                groups.setdefault(row.kind, []).append(row)
        return groups

    def best(self) -> Row | None:
        """The row with the best mean of `rank_by`, among those with all their seeds."""
        complete = [row for row in self.rows if len(row.finished) == len(row.runs)]
        if not (path := self.rank_by) or not complete:
            return None
        return (max if path.endswith("accuracy") else min)(
            complete, key=lambda row: row.values(path).mean()
        )


def find_studies(directory: epath.Path) -> list[Study]:
    """The experiments in or just below `directory`; failing that, all runs below it as one."""
    if not directory.is_dir():
        raise InputError(f"There is no folder {directory}.")
    manifests = [*directory.glob(MANIFEST), *sorted(directory.glob(f"*/{MANIFEST}"))]
    return [read_study(path.parent) for path in manifests] or [_study_of_loose_runs(directory)]


def read_study(directory: epath.Path) -> Study:
    manifest = RunFolder(directory).read(MANIFEST)
    runs = [
        (
            run["row"],
            Run(RunFolder(directory.parent / "runs" / run["name"]), run["seed"], run["failure"]),
        )
        for run in manifest.pop("runs")
    ]
    del manifest["format"]
    return Study(directory, rows=_group(runs), **manifest)


def _study_of_loose_runs(directory: epath.Path) -> Study:
    found = [
        path for depth in range(4) for path in sorted(directory.glob("*/" * depth + "run.json"))
    ]
    if not found:
        raise InputError(f"There are no runs in {directory}. Give the --workdir of a command.")
    folders = [RunFolder(path.parent) for path in found]
    configs = [folder.config() for folder in folders]
    settings = [identity.effective_settings(config) for config in configs]
    keys = dict.fromkeys([*_NAMES, *(key for each in settings for key in each if key != "seed")])
    varied = [
        key
        for key in keys
        if key in _NAMES or len({repr(config.get(key)) for config in configs}) > 1
    ]
    runs = [
        ({key: config.get(key) for key in varied}, Run(folder, config.seed))
        for folder, config in zip(folders, configs, strict=True)
    ]
    shift = any(folder.has("shift.json") for folder in folders)
    figures = ["error_and_ece", "reliability"]
    return Study(
        directory / "report",
        f"Runs in {directory.name}",
        _group(runs),
        figures,
        ["test"],
        shift=shift,
    )


def _group(runs: list[tuple[dict[str, Any], Run]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for settings, run in runs:
        rows.setdefault(json.dumps(settings, sort_keys=True), Row(settings, [])).runs.append(run)
    return list(rows.values())
