"""Runs an experiment from its rows to its report."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

from camix import plugins
from camix.errors import InputError, unknown
from camix.files import as_path
from camix.metrics.metric import METRICS
from camix.posthoc import CALIBRATORS
from camix.report.build import FIGURES, TABLES, find_all, write_report
from camix.report.manifest import MANIFEST, analysis_of, read_study
from camix.report.study import Study
from camix.runs import identity
from camix.runs.config import ConfigSource
from camix.runs.folder import FORMAT, SPLITS, RunFolder
from camix.runs.run import describe_change
from camix.runtime import hosts, process
from camix.sweep.experiment import Experiment
from camix.sweep.jobs import run_in_jobs
from camix.sweep.ray_tune import RayOptions, run_on_ray
from camix.sweep.runner import Outcomes, Runner
from camix.sweep.trials import Trial, expand, refuse_objects

_BUILT_IN: dict[str, Mapping[str, Any]] = {
    "figures": FIGURES,
    "tables": TABLES,
    "metrics": METRICS,
    "calibrators": CALIBRATORS,
}


@dataclasses.dataclass(frozen=True)
class Request:
    """How an experiment is to be run this time: the flags of `camix reproduce`."""

    workdir: str | os.PathLike[str]
    config: ConfigSource | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seeds: int | None = None
    rerun: bool = False
    ray: RayOptions | None = None
    command: str = ""
    jobs: int = 1


def list_runs(experiment: Experiment, request: Request) -> dict[str, str]:
    """The state of each of the experiment's runs, by its name. Nothing is written."""
    runner, states = Runner(as_path(request.workdir), experiment.shift), {}
    _presentation(experiment)
    for trial in expand(experiment, request.config, request.overrides, request.seeds):
        folder = runner.folder(trial)
        begun = "begun" if folder.has_progress() else "to do"
        states[trial.name] = (
            "to rerun" if folder.awaits_rerun else "finished" if folder.finished else begun
        )
    return states


def run_experiment(name: str, experiment: Experiment, request: Request) -> tuple[Study, str]:
    """Trains what is missing, and writes the report into the workdir's folder `name`.

    Returns the study and, on the host that writes, the summary to print.
    """
    trials = expand(experiment, request.config, request.overrides, request.seeds)
    presentation = _presentation(experiment) | {"command": request.command}
    if "holdout" in experiment.splits and not all(trial.config.data.holdout for trial in trials):
        raise InputError("The experiment shows the holdout, so data.holdout must be above 0.")
    runner = Runner(as_path(request.workdir), experiment.shift)
    folder = RunFolder(runner.workdir / name)
    process.drop_unshared_cache()
    if workers := "Ray's workers" if request.ray else "The jobs of --jobs" * (request.jobs > 1):
        refuse_objects(trials, workers)
    runner.check(trials, request.rerun, on_these_devices=not workers)

    def write_manifest() -> None:
        runs = [_entry(trial, runner.outcomes) for trial in trials]
        folder.write(MANIFEST, {"format": FORMAT, **presentation, "runs": runs})

    if request.rerun:
        hosts.on_writer(lambda: runner.ask_for_rerun(trials))
    hosts.on_writer(write_manifest)  # Now, so that `camix report` can show a sweep as it runs.
    if request.ray:
        runner.outcomes = run_on_ray(runner, trials, request.ray)
    elif request.jobs > 1:
        run_in_jobs(runner, trials, request.jobs)
    else:
        runner.run_all(trials)
    hosts.on_writer(write_manifest)
    for changed in ("data", "code"):
        if names := [name for name, what in runner.outcomes.changes.items() if what == changed]:
            warnings.warn(describe_change(changed, names), stacklevel=1)
    study = read_study(folder.path)
    return study, f"{write_report(study)}\n" if hosts.is_writer() else ""


def _presentation(experiment: Experiment) -> dict[str, Any]:
    """What the report is to show, by name. A name that leads nowhere is refused now."""
    names = {
        key: [plugins.name_of(each, table) for each in getattr(experiment, key)]
        for key, table in _BUILT_IN.items()
    }
    find_all("figure", names["figures"], FIGURES)
    find_all("table", names["tables"], TABLES)
    analysis_of(experiment.splits, names["metrics"], names["calibrators"])
    for split in set(experiment.splits) - set(SPLITS):
        raise unknown("split", split, SPLITS)
    return names | {
        key: getattr(experiment, key) for key in ("title", "splits", "rank_by", "shift")
    }


def _entry(trial: Trial, outcomes: Outcomes) -> dict[str, Any]:
    return {
        "name": trial.name,
        "row": trial.row,
        "label": trial.label,
        "titles": identity.titles(trial.config),
        "seed": trial.config.seed,
        "failure": outcomes.failures.get(trial.name),
        "changed": outcomes.changes.get(trial.name, ""),
    }
