"""The commands on many runs: `reproduce`, `sweep` and `report`."""

import argparse
from collections.abc import Mapping, Sequence

from camix.cli.startup import is_distributed, start
from camix.errors import InputError
from camix.report.build import check_figures, write_report
from camix.report.study import MANIFEST, find_studies, read_study
from camix.runs.folder import FORMAT, RunFolder, as_path
from camix.sweep.experiment import Experiment, Trial, expand, find_experiment
from camix.sweep.ray_tune import RayOptions, run_on_ray
from camix.sweep.runner import Runner
from camix.sweep.search import search_experiment
from camix.training import hosts
from camix.training.progress import say


def reproduce_command(args: argparse.Namespace) -> int:
    return _run(*find_experiment(args.experiment), args)


def sweep_command(args: argparse.Namespace) -> int:
    experiment = search_experiment(args.grid, args.metric, args.config or "digits", args.overrides)
    return _run("sweep", experiment, args)


def report_command(args: argparse.Namespace) -> int:
    studies = find_studies(as_path(args.workdir))
    print("\n\n".join(map(write_report, studies)))
    return int(any(not run.result for study in studies for run in study.runs))


def _run(name: str, experiment: Experiment, args: argparse.Namespace) -> int:
    trials = expand(experiment, args.config, args.overrides, args.seeds)
    check_figures(experiment.figures)
    runner = Runner(as_path(args.workdir), args.rerun, experiment.shift)
    if args.dry_run:
        for trial in trials:
            folder = runner.folder(trial)
            state = "finished" if folder.finished else "begun" if folder.has_progress() else "to do"
            print(f"{state:<8}  {trial.name}")
        return 0
    if args.ray and is_distributed(args):
        raise InputError("--ray gives each run one process. Leave out the flags for several hosts.")
    ray = args.ray and RayOptions(args.ray, args.cpus_per_trial, args.gpus_per_trial, args.retries)
    start(args)
    runner.check(trials, on_these_devices=not ray)
    folder = RunFolder(runner.workdir / name)

    def write_manifest(failures: Mapping[str, str]) -> None:
        hosts.on_writer(
            lambda: folder.write(
                MANIFEST, _manifest(experiment, trials, failures, args.command_line)
            )
        )

    write_manifest({})  # Now, so that `camix report` can show a sweep that is still running.
    failures = run_on_ray(runner, trials, ray) if ray else runner.run_all(trials)
    write_manifest(failures)
    if hosts.is_writer():
        print(write_report(read_study(folder.path)))
    for trial_name, reason in failures.items():
        say(f"camix: error: {trial_name} failed: {reason}")
    return int(bool(failures))


def _manifest(
    experiment: Experiment, trials: Sequence[Trial], failures: Mapping[str, str], command: str
) -> dict:
    shown = {
        key: getattr(experiment, key) for key in ("title", "figures", "splits", "rank_by", "shift")
    }
    runs = [
        {"name": name, "row": row, "seed": config.seed, "failure": failures.get(name)}
        for name, row, config in trials
    ]
    return {"format": FORMAT, **shown, "command": command, "runs": runs}
