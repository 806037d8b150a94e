"""The commands on many runs: `reproduce`, `sweep` and `report`."""

import argparse
import dataclasses
import re
from collections.abc import Sequence

import jax

from camix import plugins
from camix.cli.runs import start
from camix.data.dataset import SIZES, blank_dataset
from camix.errors import InputError
from camix.files import as_path
from camix.metrics.metric import find_metric
from camix.report import leaderboard
from camix.report.build import checked_names, write_report
from camix.report.finding import check_baseline, find_studies, is_tuning
from camix.report.results_csv import SHIPPED
from camix.report.selection import Selection, labels_of
from camix.report.study import Study
from camix.runs import schema
from camix.runs.config import ConfigSource, resolve
from camix.runs.folder import RunFolder
from camix.runs.inspection import least_bytes
from camix.runs.network import NeuralNetwork
from camix.runs.run import RunJob
from camix.runtime import process
from camix.runtime.progress import say
from camix.sweep.experiment import (
    Experiment,
    Flags,
    find_experiment,
    plan,
    run_experiment,
    searched,
)
from camix.sweep.ray import RayOptions
from camix.sweep.runner import Runner
from camix.sweep.sharing import with_members
from camix.sweep.trials import NEVER_SEARCHED, Overrides, candidates, grid, tuned
from camix.trainer import Trainer

DEFAULT_HOLDOUT = 0.1
_PREFIXES = {"E": 1e18, "P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}


def reproduce_command(args: argparse.Namespace) -> int:
    """`camix reproduce`."""
    _configure(args)
    name, experiment = find_experiment(args.experiment)
    keys = "figures", "metrics", "calibrators"
    more = {key: [*getattr(experiment, key), *getattr(args, key)] for key in keys}
    return _run(name, dataclasses.replace(experiment, **more), args)  # type: ignore[arg-type]


def sweep_command(args: argparse.Namespace) -> int:
    """`camix sweep`: the `--grid` as an experiment that is ranked on the holdout."""
    _configure(args)
    source, metric = args.config or "digits", plugins.chosen(args.metric, {})
    axes = _axes(args.grid, source, args.overrides)
    holdout = resolve(source, args.overrides).data.holdout
    if not holdout and "data.holdout" in args.overrides:
        raise InputError("A sweep ranks on data.holdout, never on test. Set it above 0.")
    experiment = Experiment(
        title=f"Sweep over {', '.join(axes)}",
        rows=grid(axes),
        figures=["error_and_ece"],
        settings={"data.holdout": holdout or DEFAULT_HOLDOUT},
        seeds=1,
        splits=["holdout"],
        rank_by=f"holdout.{find_metric(metric).name}",
        metrics=[metric],
    )
    return _run("sweep", experiment, args)


def report_command(args: argparse.Namespace) -> int:
    """`camix report`."""
    jax.config.update("jax_platforms", "cpu")  # Counting FLOPs must not take a card from a run.
    additions = checked_names(args.figures, args.metrics, args.calibrators)
    studies = find_studies([*map(as_path, args.workdirs)], additions)
    if args.compare:
        if not (on_test := [study for study in studies if study.split == "test"]):
            raise InputError("--compare needs results on test, and a sweep shows only the holdout.")
        for study in on_test:
            leaderboard.compare(study, args.compare)
    if args.baseline:
        check_baseline(args.baseline, studies)
        for study in studies:
            if args.baseline in (row.label() for row in study.rows):
                study.baseline = args.baseline
    columns = [name.strip() for name in args.columns.split(",") if name.strip()]
    selection = Selection(args.rows, columns, args.renames, args.width)
    if selection != Selection("", [], []):
        studies = _selected(studies, selection)
    print("\n\n".join(write_report(study, args.force, selection) for study in studies))
    return int(any(x.missing or not all(run.result for run in x.runs) for x in studies))


def _selected(studies: list[Study], selection: Selection) -> list[Study]:
    """Those that have a wanted row. A report of tuning is not for a paper, and stays as it is."""
    studies = [study for study in studies if not is_tuning(study)] or studies
    if not (found := [x for x in studies if any(map(selection.shows, labels_of(x)))]):
        labels = dict.fromkeys(label for study in studies for label in labels_of(study))
        raise InputError(f"--rows={selection.rows} matches no label of: {'; '.join(labels)}.")
    return found


def _configure(args: argparse.Namespace) -> None:
    """Comes before the user's files run: they may start threads, or make an array on a device."""
    process.configure()
    if args.ray or args.jobs > 1:
        jax.config.update("jax_platforms", "cpu")  # The accelerators are for the workers.


def _axes(items: Sequence[str], source: ConfigSource, overrides: Overrides) -> dict[str, list]:
    """From `items` such as `mixing.alpha=0.2,1` or `train.decay_at=(0.5,0.8),(0.9,)`."""
    axes: dict[str, list] = {}
    for item in items:
        key, _, values = item.removeprefix("config.").partition("=")
        if not values:
            raise InputError(f"--grid takes KEY=A,B, as in mixing.alpha=0.2,1; it got {item!r}.")
        if key in axes or key in overrides:
            raise InputError(f"{key} is given twice. Give all its values in one --grid {key}=A,B.")
        if key in NEVER_SEARCHED:
            raise InputError(
                f"{key} cannot be searched: rows are compared on the same seeds and examples."
            )
        axes[key] = [schema.checked(key, value) for value in re.split(r",(?![^(\[]*[)\]])", values)]

    def runs(axes: dict[str, list]) -> set[str]:
        return {resolve(source, {**overrides, **row}).key for row in grid(axes)}

    every_run = runs(axes)
    for key, axis in axes.items():
        if len(axis) > 1 and runs(axes | {key: axis[:1]}) == every_run:
            raise InputError(
                f"Every value of {key} gives the same run. Turn on what uses it, as "
                "--config.mixing.method=mixup does for mixing.alpha; files must differ in name."
            )
    return axes


def _run(name: str, experiment: Experiment, args: argparse.Namespace) -> int:
    per_trial = args.cpus_per_trial, args.gpus_per_trial, args.retries, args.tpus_per_trial
    ray = RayOptions(args.ray, *per_trial) if args.ray and not args.dry_run else None
    given = {"compare": "", **vars(args), "ray": ray, "command": args.command_line}
    flags = Flags(**{field.name: given[field.name] for field in dataclasses.fields(Flags)})
    if flags.compare == SHIPPED:  # Its rows had three trials, and kept their BatchNorm statistics.
        settings = {"train.refit_norm": False, **experiment.settings}
        experiment = dataclasses.replace(experiment, settings=settings, most_trials=3)
    if args.dry_run:
        _dry_run(experiment, flags)
        return 0
    start(args)
    study, summary = run_experiment(name, experiment, flags)
    print(summary, end="")
    if args.task:
        done = sum(bool(run.result) for run in study.runs)
        say(f"Finished runs of this task: {done}. For the report, leave out --task.")
    failed = {
        run.folder.path.name: run.failure
        for run in study.runs
        if not (run.result or args.task) or run.failure
    }
    failed |= study.tuning_failures
    for run, reason in failed.items():
        say(f"camix: error: {run} failed: {reason}")
    return int(bool(failed))


def _dry_run(experiment: Experiment, flags: Flags) -> None:
    """Prints each run's state, FLOPs, memory and name. Nothing is downloaded, compiled or written.

    A tuned row's later seeds are listed once its tuning has finished.
    """
    runner, (_, trials) = Runner(as_path(flags.workdir), experiment.shift), plan(experiment, flags)
    trials = searched(trials, runner, experiment.most_trials)
    is_tuned = all(runner.folder(trial).finished for trial in candidates(trials))
    rest = tuned(trials, runner.folder) if is_tuned else [x for x in trials if not x.tune]
    runs, costs, left = {x.name: x for x in with_members([*candidates(trials), *rest])}, {}, []
    for name, trial in runs.items():
        job = runner.job(trial)
        if trial.row_key not in costs:
            costs[trial.row_key] = (0.0, 0.0) if trial.members else _cost(job)
        cost = costs[trial.row_key]
        state = _state(job.folder)
        flops, memory = map(_with_prefix, cost, ("FLOP", "B")) if cost else ("?", "?")
        print(f"{state:<8}  {flops:>10}  {memory:>8}  {name}", flush=True)
        left += [cost] if state != "finished" else []
    summary = f"Runs left to train: {len(left)} of {len(runs)}."
    if known := [cost for cost in left if cost]:
        total, most = sum(flops for flops, _ in known), max(memory for _, memory in known)
        summary += (
            f" {'They' if len(known) == len(left) else 'Those that can be counted'} take "
            f"{_with_prefix(total, 'FLOP')}, and a device needs at least {_with_prefix(most, 'B')}."
        )
    say(summary)


def _state(folder: RunFolder) -> str:
    if folder.awaits_rerun:
        return "to rerun"
    return "finished" if folder.finished else "begun" if folder.has_progress() else "to do"


def _cost(job: RunJob) -> tuple[float, float] | None:
    """The FLOPs of a run's training steps, and the least memory that a step takes of a device.

    A forest has none, nor has a run that needs another model or TFDS to be read.
    """
    config = job.config
    if config.model.pretrained or config.train.teacher or config.data.name.startswith("tfds:"):
        return None
    if not isinstance(job.learner, NeuralNetwork):
        return None
    # Not the job's own data, which may need a download, or an earlier run that is yet to train.
    dataset = (blank_dataset if config.data.name in SIZES else job.read_data)(**config.data)
    flops = job.learner.count_flops(dataset)["training"]
    return flops, least_bytes(Trainer(job.learner.recipe, dataset))


def _with_prefix(number: float, unit: str) -> str:
    """Three digits of `number`, with the prefix that suits it.

    >>> _with_prefix(1.234e15, "FLOP")
    '1.23 PFLOP'
    """
    prefix = next((name for name, size in _PREFIXES.items() if number >= 0.9995 * size), "M")
    return f"{number / _PREFIXES[prefix]:.3g} {prefix}{unit}"
