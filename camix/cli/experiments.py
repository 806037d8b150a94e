"""The commands on many runs: `reproduce`, `sweep` and `report`."""

import argparse
import dataclasses

import jax

from camix import plugins
from camix.cli.startup import start
from camix.errors import InputError
from camix.files import as_path
from camix.report import published
from camix.report.build import FIGURES, find_all, write_report
from camix.report.finding import analysis_of, check_baseline, find_studies
from camix.runtime import process
from camix.runtime.progress import say
from camix.sweep.experiment import Experiment, find_experiment, search_experiment
from camix.sweep.ray import RayOptions
from camix.sweep.run import Flags, describe_runs, run_experiment


def reproduce_command(args: argparse.Namespace) -> int:
    """`camix reproduce`."""
    _configure(args)
    name, experiment = find_experiment(args.experiment)
    more = {key: [*getattr(experiment, key), *names] for key, names in _additions(args).items()}
    return _run(name, dataclasses.replace(experiment, **more), args)  # type: ignore[arg-type]


def sweep_command(args: argparse.Namespace) -> int:
    """`camix sweep`."""
    _configure(args)
    experiment = search_experiment(
        args.grid, plugins.chosen(args.metric, {}), args.config or "digits", args.overrides
    )
    return _run("sweep", experiment, args)


def report_command(args: argparse.Namespace) -> int:
    """`camix report`."""
    studies = find_studies([*map(as_path, args.workdirs)], _additions(args))
    if args.compare:
        if not (on_test := [study for study in studies if study.split == "test"]):
            raise InputError("--compare needs figures on test, and a sweep shows only the holdout.")
        for study in on_test:
            published.compare(study, args.compare)
    if args.baseline:
        check_baseline(args.baseline, studies)
        for study in studies:
            if args.baseline in (row.label() for row in study.rows):
                study.baseline = args.baseline
    print("\n\n".join(write_report(study, args.force) for study in studies))
    return int(any(x.missing or not all(run.result for run in x.runs) for x in studies))


def _configure(args: argparse.Namespace) -> None:
    """Comes before the user's files run: they may start threads, or make an array on a device."""
    process.configure()
    if args.ray or args.jobs > 1:
        jax.config.update("jax_platforms", "cpu")  # The accelerators are for the workers.


def _additions(args: argparse.Namespace) -> dict[str, list[str]]:
    """The metrics, calibrators and figures that flags ask for, which must all be found."""
    keys = ("metrics", "calibrators", "figures")
    names = {key: [plugins.chosen(name, {}) for name in getattr(args, key)] for key in keys}
    analysis_of([], names["metrics"], names["calibrators"])
    find_all("figure", names["figures"], FIGURES)
    return names


def _run(name: str, experiment: Experiment, args: argparse.Namespace) -> int:
    per_trial = args.cpus_per_trial, args.gpus_per_trial, args.retries, args.tpus_per_trial
    ray = RayOptions(args.ray, *per_trial) if args.ray and not args.dry_run else None
    choices = args.config, args.overrides, args.seeds, args.rerun, ray, args.command_line
    request = Flags(args.workdir, *choices, args.jobs, args.baseline, args.reuse, args.force)
    request = dataclasses.replace(request, task=args.task, compare=getattr(args, "compare", ""))
    if args.dry_run:
        runs, summary = describe_runs(experiment, request)
        print(runs, flush=True)
        say(summary)
        return 0
    start(args)
    study, summary = run_experiment(name, experiment, request)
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
