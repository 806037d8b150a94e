"""An experiment: a grid of config overrides, which is run from its rows to its report."""

import dataclasses
import hashlib
import math
import os
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from camix.data.corruptions import origin
from camix.errors import InputError, unknown
from camix.files import as_path
from camix.plugins.sources import import_file, shipped
from camix.report import leaderboard
from camix.report.build import check_is_free, checked_names, write_report
from camix.report.finding import ListedRun, Manifest, check_baseline
from camix.report.results_csv import read_published
from camix.report.study import Study
from camix.runs.config import ConfigSource
from camix.runs.folder import SPLITS
from camix.runtime import hosts, process
from camix.sweep.ray import RayOptions, run_on_ray
from camix.sweep.runner import Outcomes, Runner
from camix.sweep.sharing import in_waves, trials_of_task
from camix.sweep.trials import (
    Overrides,
    Trial,
    candidates,
    every_variant,
    expand,
    grid,
    refuse_objects,
    tuned,
    widened,
)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What `camix reproduce` runs. A script names it `EXPERIMENT`; a notebook calls `run`.

    Wherever a method, data, a metric, a calibrator, a figure or a table is wanted, give a built-in
    name, `FILE.py:NAME` or the Python object.

    Attributes:
        title: the heading of its report.
        rows: the overrides of each row of its table, with dotted keys. The key "label" gives a row
            its label. The key "tune" maps config keys to lists of values: the first seed is trained
            with each, and the row takes the one with the lowest scaled NLL on `data.holdout`. In
            place of such a list, or of a number, a function can make it from the config's own.
        figures: functions from the `Study` to a matplotlib figure.
        config: the base config, unless `--config` gives another.
        settings: overrides for all rows, which the user's own replace.
        seeds: how many, counting up from the config's `seed`.
        shift: whether to evaluate each run on corrupted data too.
        splits: those that the table shows.
        rank_by: a `split.metric`; the best row by it is named.
        metrics: further columns of the table.
        calibrators: further ways of calibrating, each fitted on validation, to show beside scaling.
        tables: functions from the `Study` to a further `Table`.
        baseline: the label of the row that the others are compared with; by default, all pairs are.
        is_published: whether camix ships its results, so that `--compare` need not train its rows.
        most_trials: while a row's best value to tune is at an edge of its range, one beyond that
            is tried too, until the row has had so many.
        combines_singles: whether a Deep Ensemble whose members train apart is made of single runs.
            Its first member is then the run of a row of single networks, which trains only once.
    """

    title: str
    rows: Sequence[Overrides]
    figures: Sequence[Any] = ()
    config: ConfigSource = "digits"
    settings: Overrides = dataclasses.field(default_factory=dict)
    seeds: int = 5
    shift: bool = False
    splits: Sequence[str] = ("test",)
    rank_by: str | None = None
    metrics: Sequence[Any] = ()
    calibrators: Sequence[Any] = ()
    tables: Sequence[Any] = ()
    baseline: str = ""
    is_published: bool = False
    most_trials: int = 5
    combines_singles: bool = False

    grid = staticmethod(grid)

    def trials(
        self,
        config: ConfigSource | None = None,
        overrides: Overrides | None = None,
        seeds: int | None = None,
    ) -> list[Trial]:
        """Its runs, with any other `config`, further `overrides` or other number of `seeds`."""
        config, seeds = self.config if config is None else config, seeds or self.seeds
        return expand(
            self.rows, config, self.settings, overrides or {}, seeds, self.combines_singles
        )

    def run(
        self,
        workdir: str | os.PathLike[str] = "results",
        rerun: bool = False,
        *,
        reuse: bool = False,
        force: bool = False,
    ) -> Study:
        """Trains what is missing in `workdir`, prints the table, and returns the study.

        The report goes into a folder that is named after the title. A run that fails does not stop
        the others: its `status` and `failure` say so. `rerun`, `reuse` and `force` are the flags of
        `camix reproduce`.
        """
        name = re.sub(r"\W+", "_", self.title.lower()).strip("_")[:60]
        name = "experiment" if name in ("", "runs") else name
        flags = Flags(workdir, rerun=rerun, reuse=reuse, force=force)
        study, summary = run_experiment(name, self, flags)
        print(summary, end="")
        return study

    def main(self, script: str) -> None:
        """Runs `camix reproduce` on the file `script`, with this process's flags, and exits."""
        sys.argv[1:1] = ["reproduce", script]
        runpy.run_module("camix", run_name="__main__")


def find_experiment(name: str) -> tuple[str, Experiment]:
    """The name and definition of a shipped experiment, or of the one in a `.py` file."""
    files = shipped("camix.experiments")
    if not name.endswith(".py") and name not in files:
        raise unknown("experiment", name, [*files, "FILE.py"])
    file = files.get(name, Path(name))
    experiment = getattr(import_file(file), "EXPERIMENT", None)
    if not isinstance(experiment, Experiment):
        raise InputError(f"{file} must define EXPERIMENT = camix.Experiment(...).")
    if file.stem == "runs":
        raise InputError(f"Rename {file}: the workdir keeps its runs under that name.")
    return file.stem, experiment


@dataclasses.dataclass(frozen=True)
class Flags:
    """How an experiment is to be run this time: the flags of `camix reproduce`."""

    workdir: str | os.PathLike[str]
    config: ConfigSource | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    seeds: int | None = None
    rerun: bool = False
    ray: RayOptions | None = None
    command: str = ""
    jobs: int = 1
    baseline: str = ""
    reuse: bool = False
    force: bool = False
    task: tuple[int, int] | None = None  # Its index from 0, and the number of tasks.
    compare: str = ""


def plan(experiment: Experiment, flags: Flags) -> tuple[Manifest, list[Trial]]:
    """The experiment's manifest, and the trials that this command is to run. Nothing is written."""
    trials = experiment.trials(flags.config, flags.overrides, flags.seeds)
    if flags.compare and experiment.is_published:  # Only the rows that the user adds are needed.
        experiment = dataclasses.replace(experiment, baseline="")
        if not (trials := [trial for trial in trials if not trial.label]):
            raise InputError(
                "With --compare this experiment trains only rows of your own. Name a method, as "
                "in --config.train.loss=FILE.py:NAME."
            )
    for split in set(experiment.splits) - set(SPLITS):
        raise unknown("split", split, SPLITS)
    digest = hashlib.sha256(repr([(t.name, t.label, t.tune) for t in trials]).encode())
    shown = experiment.figures, experiment.metrics, experiment.calibrators, experiment.tables
    manifest = Manifest(
        experiment.title,
        experiment.splits,
        runs=[_listed(trial, Outcomes()) for trial in trials],
        rank_by=experiment.rank_by,
        shift=experiment.shift,
        baseline=flags.baseline or experiment.baseline,
        command=flags.command,
        plan=digest.hexdigest()[:16],
        planned=[trial.slot for trial in trials],
        **checked_names(*shown),
    )
    return manifest, trials_of_task(trials, *flags.task) if flags.task else trials


def run_experiment(name: str, experiment: Experiment, flags: Flags) -> tuple[Study, str]:
    """Trains what is missing, and writes the report into the workdir's folder `name`.

    Returns the study and, on the host that writes, the summary to print. A task trains only its
    own runs, which are all that its study holds, and writes no report.
    """
    manifest, trials = plan(experiment, flags)
    shows_holdout, workdir = "holdout" in experiment.splits, as_path(flags.workdir)
    if not all(trial.config.data.holdout for trial in trials if shows_holdout or trial.tune):
        raise InputError(
            f"The experiment {'shows' if shows_holdout else 'tunes on'} the holdout, so "
            "data.holdout must be above 0, as with --config.data.holdout=0.1."
        )
    if flags.baseline:
        check_baseline(flags.baseline, [manifest.study(workdir / name)])
    process.drop_unshared_cache()
    check_is_free(workdir / name, flags.force)
    runner, summary = Runner(workdir, experiment.shift, flags.reuse), ""
    tuner = dataclasses.replace(runner, with_shift=False)
    _check(runner, trials, flags)
    if flags.compare:
        _check_compares(runner, trials, flags.compare)
    tried_before = searched(trials, tuner, experiment.most_trials)
    _check(tuner, candidates(tried_before), flags)
    if flags.rerun:
        hosts.on_writer(lambda: runner.ask_for_rerun(every_variant(tried_before)))
    if candidates(trials):
        check_is_free(workdir / f"{name}_tuning", flags.force)
        title = f"{manifest.title}: tuning"
        tuning = Manifest(title, ["holdout"], [], command=manifest.command, plan=manifest.plan)
        flags = dataclasses.replace(flags, rerun=False)  # The runs are marked by now.
        done: set[str] = set()
        while new := [trial for trial in candidates(trials) if trial.name not in done]:
            _check(tuner, new, flags)
            study = _train(f"{name}_tuning", tuning, candidates(trials), new, tuner, flags)
            done |= {trial.name for trial in new}
            trials = _widened(trials, tuner, experiment.most_trials)
        summary = _report(study, dataclasses.replace(flags, compare=""))
        manifest.tuning_failures = tuner.outcomes.failures
        trials, runner = tuned(trials, runner.folder), dataclasses.replace(runner)
        _check(runner, trials, flags)
    runner.waits = not flags.task
    study = _train(name, manifest, trials, trials, runner, flags)
    return study, "\n".join(filter(None, [summary, _report(study, flags)]))


def searched(trials: list[Trial], runner: Runner, most: int) -> list[Trial]:
    """The trials with every value to tune that the results so far lead to."""
    while all(x.finished and not x.awaits_rerun for x in map(runner.folder, candidates(trials))):
        trials, before = _widened(trials, runner, most), trials
        if trials == before:
            break
    return trials


def _widened(trials: list[Trial], runner: Runner, most: int) -> list[Trial]:
    return widened(trials, runner.folder, lambda x: runner.job(x).check_settings(False), most)


def _check(runner: Runner, trials: list[Trial], flags: Flags) -> None:
    has_workers = flags.ray or flags.jobs > 1
    if has_workers:
        refuse_objects(trials, "Ray's workers" if flags.ray else "The jobs of --jobs")
    runner.check(trials, flags.rerun, on_these_devices=not has_workers)


def _check_compares(runner: Runner, trials: list[Trial], source: str) -> None:
    """Refuses, before anything trains, a trial that could not join the published rows."""
    published = read_published(source)
    for trial in trials:
        data, dataset = trial.config.data, runner.job(trial).dataset
        published.check(trial.title, dataset.info.fingerprint, trial.config, trial.row)
        if runner.with_shift:
            size = min(data.corruption_limit or math.inf, len(dataset.held_out["test"]))
            published.check_shift(trial.title, origin(data.name, data.corruptions), size)


def _train(
    name: str,
    manifest: Manifest,
    trials: list[Trial],
    new: list[Trial],
    runner: Runner,
    flags: Flags,
) -> Study:
    """Lists the `trials` in the folder `name`, and trains the `new` ones among them."""
    directory = runner.workdir / name
    shows_cost = flags.compare or leaderboard.SHOW_FLOPS & {*manifest.tables, *manifest.figures}
    flops = runner.count_flops(trials) if shows_cost else {}

    def write_manifest() -> None:
        manifest.runs = [_listed(trial, runner.outcomes, flops) for trial in trials]
        hosts.on_writer(lambda: manifest.write(directory, is_task=bool(flags.task)))

    write_manifest()  # Now, so that `camix report` can show a sweep as it runs.
    for wave in in_waves(new):
        if flags.ray:
            runner.outcomes.add(run_on_ray(runner, wave, flags.ray))
        else:
            runner.run_all(wave, flags.jobs)
    write_manifest()
    return manifest.study(directory)


def _report(study: Study, flags: Flags) -> str:
    """Writes the report and returns its summary, unless that is for another task or host."""
    if flags.task or not hosts.is_writer():
        return ""
    if flags.compare:
        leaderboard.compare(study, flags.compare)
    return f"{write_report(study, flags.force)}\n"


def _listed(trial: Trial, outcomes: Outcomes, flops: Mapping[str, Any] = {}) -> ListedRun:
    failures = (outcomes.failures.get(each.name) for each in [trial, *trial.members])
    return ListedRun(
        trial.name,
        trial.row,
        trial.config.seed,
        failure=" ".join(dict.fromkeys(filter(None, failures))) or None,
        changed=outcomes.changes.get(trial.name, ""),
        flops=flops.get(trial.row_key, {}),
        slot=trial.slot,
        label=trial.label,
        tuned=[key for key in trial.tune if key in trial.row],
        titles=trial.config.titles,
    )
