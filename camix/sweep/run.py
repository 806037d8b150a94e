"""Runs an experiment from its rows to its report.

What an experiment's runs will cost, for `--dry-run`. Nothing is downloaded or compiled.
"""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from camix.data.corrupted_sets import origin
from camix.data.dataset import SIZES, Dataset, blank_dataset, load_dataset
from camix.errors import InputError
from camix.files import as_path
from camix.report import published
from camix.report.build import check_is_free, write_report
from camix.report.finding import MANIFEST, check_baseline, study_of
from camix.report.study import Study
from camix.runs import assemble
from camix.runs.config import ConfigSource, resolve
from camix.runs.cost import least_bytes
from camix.runs.folder import RunFolder
from camix.runs.identity import Config
from camix.runs.network import NeuralNetwork
from camix.runtime import hosts, process
from camix.sweep import tuning
from camix.sweep.design import Design
from camix.sweep.jobs import run_in_jobs
from camix.sweep.manifest import add_to_manifest, count_flops, manifest_of, presentation, slot_of
from camix.sweep.ray import RayOptions, run_on_ray
from camix.sweep.runner import Outcomes, Runner, title_of
from camix.sweep.trials import Trial, expand, in_waves, refuse_objects, share_of
from camix.trainer import Trainer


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


def list_runs(experiment: Design, request: Flags) -> list[tuple[Trial, str]]:
    """Each of the experiment's runs, with its state. Nothing is written.

    A tuned row's later seeds are listed once its tuning has finished.
    """
    runner, states = Runner(as_path(request.workdir), experiment.shift), {}
    presentation(experiment)
    trials = _share(_trials(experiment, request), request)
    candidates = tuning.candidates(trials)
    is_tuned = all(runner.folder(trial).finished for trial in candidates)
    rest = tuning.chosen(trials, runner.folder) if is_tuned else [t for t in trials if not t.tune]
    for trial in [*candidates, *rest]:
        folder = runner.folder(trial)
        begun = "begun" if folder.has_progress() else "to do"
        state = "to rerun" if folder.awaits_rerun else "finished" if folder.finished else begun
        states[trial.name] = trial, state
    return [*states.values()]


def describe_runs(experiment: Design, request: Flags) -> tuple[str, str]:
    """A line for each run, with its state, FLOPs, memory and name; and a sentence on them all."""
    runs = list_runs(experiment, request)
    lines, left = [], []
    for (trial, state), cost in zip(runs, costs_of([t.config for t, _ in runs]), strict=True):
        flops, memory = map(with_prefix, cost, ("FLOP", "B")) if cost else ("?", "?")
        lines.append(f"{state:<8}  {flops:>10}  {memory:>8}  {trial.name}")
        left += [cost] if state != "finished" else []
    summary = f"Runs left to train: {len(left)} of {len(runs)}."
    if known := [cost for cost in left if cost]:
        total, most = sum(x.flops for x in known), max(x.memory for x in known)
        summary += (
            f" {'They' if len(known) == len(left) else 'Those that can be counted'} take "
            f"{with_prefix(total, 'FLOP')}, and a device needs at least {with_prefix(most, 'B')}."
        )
    return "\n".join(lines), summary


def run_experiment(name: str, experiment: Design, request: Flags) -> tuple[Study, str]:
    """Trains what is missing, and writes the report into the workdir's folder `name`.

    Returns the study and, on the host that writes, the summary to print. A task trains only its
    share, which is all that its study holds, and writes no report.
    """
    every = _trials(experiment, request)
    plan = hashlib.sha256(repr([(t.name, t.label, t.tune) for t in every]).encode()).hexdigest()
    asked = {"command": request.command, "plan": plan[:16]}
    shown = presentation(experiment) | asked | {"planned": [*map(slot_of, every)]}
    uses_holdout = "holdout" in experiment.splits
    if not all(trial.config.data.holdout for trial in every if uses_holdout or trial.tune):
        use = "shows" if uses_holdout else "tunes on"
        raise InputError(
            f"The experiment {use} the holdout, so data.holdout must be above 0, as with "
            "--config.data.holdout=0.1."
        )
    workdir = as_path(request.workdir)
    if request.baseline:
        shown["baseline"] = request.baseline
        planned = study_of(workdir / name, manifest_of(shown, every, Outcomes()))
        check_baseline(request.baseline, [planned])
    elif request.compare and experiment.is_published:
        shown["baseline"] = ""
    process.drop_unshared_cache()
    check_is_free(workdir / name, request.force)
    runner, summaries = Runner(workdir, experiment.shift, request.reuse), []
    tuner, trials = runner.next_stage(with_shift=False), _share(every, request)
    _check(runner, trials, request)
    if request.compare:
        _check_compares(runner, trials, request.compare)
    if candidates := tuning.candidates(trials):
        _check(tuner, candidates, request)
    if request.rerun:
        hosts.on_writer(lambda: runner.ask_for_rerun(tuning.every_variant(trials)))
    if candidates:
        check_is_free(workdir / f"{name}_tuning", request.force)
        about = presentation(tuning.as_experiment(experiment)) | asked
        alone = dataclasses.replace(request, compare="")
        summaries.append(_complete(f"{name}_tuning", about, candidates, tuner, alone)[1])
        shown["tuning_failures"] = tuner.outcomes.failures
        trials = tuning.chosen(trials, runner.folder)
        runner = runner.next_stage(experiment.shift)
        _check(runner, trials, dataclasses.replace(request, rerun=False))
    runner.waits = not request.task
    study, summary = _complete(name, shown, trials, runner, request)
    return study, "\n".join(filter(None, [*summaries, summary]))


def _trials(experiment: Design, request: Flags) -> list[Trial]:
    """Beside its published results, an experiment needs only the rows that the user has added."""
    if request.compare == published.SHIPPED:  # Its rows keep the statistics of their training.
        settings = {"train.refit_norm": False, **experiment.settings}
        experiment = dataclasses.replace(experiment, settings=settings)
    trials = expand(experiment, request.config, request.overrides, request.seeds)
    if not (request.compare and experiment.is_published):
        return trials
    if not (added := [trial for trial in trials if not trial.label]):
        raise InputError(
            "With --compare this experiment trains only rows of your own. Name a method, as in "
            "--config.train.loss=FILE.py:NAME."
        )
    return added


def _share(trials: list[Trial], request: Flags) -> list[Trial]:
    return share_of(trials, *request.task) if request.task else trials


def _check_compares(runner: Runner, trials: list[Trial], source: str) -> None:
    """Before anything trains."""
    board = published.read(source)
    for trial in trials:
        fingerprint = runner.run(trial).dataset.info.fingerprint
        board.check(title_of(trial), fingerprint, published.recipe_of(trial.config), trial.row)
        if runner.with_shift:
            data = trial.config.data
            size = min(
                data.corruption_limit or math.inf, len(runner.run(trial).dataset.held_out["test"])
            )
            board.check_shift(title_of(trial), origin(data.name, data.corruptions), size)


def _check(runner: Runner, trials: list[Trial], request: Flags) -> None:
    if (
        workers := "Ray's workers"
        if request.ray
        else ("The jobs of --jobs" if request.jobs > 1 else "")
    ):
        refuse_objects(trials, workers)
    runner.check(trials, request.rerun, on_these_devices=not workers)


def _complete(
    name: str, shown: dict[str, Any], trials: list[Trial], runner: Runner, request: Flags
) -> tuple[Study, str]:
    """Trains the `trials`, and reports on them in the folder `name`."""
    folder, parts = RunFolder(runner.workdir / name), {*shown["tables"], *shown["figures"]}
    shows_cost = request.compare or parts & {"leaderboard", "nll_against_cost"}
    flops = count_flops(runner, trials) if shows_cost else {}

    def manifest() -> dict[str, Any]:
        return manifest_of(shown, trials, runner.outcomes, flops)

    def write_manifest() -> None:
        if request.task:
            add_to_manifest(folder, manifest())
        else:
            folder.write(MANIFEST, manifest())

    hosts.on_writer(write_manifest)  # Now, so that `camix report` can show a sweep as it runs.
    distinct = list({trial.name: trial for trial in trials}.values())  # Tuned rows can coincide.
    for wave in in_waves(distinct):
        if request.ray:
            runner.outcomes.add(run_on_ray(runner, wave, request.ray))
        elif request.jobs > 1:
            run_in_jobs(runner, wave, request.jobs)
        else:
            runner.run_all(wave)
    hosts.on_writer(write_manifest)
    study = study_of(folder.path, manifest())
    if request.task or not hosts.is_writer():
        return study, ""
    if request.compare:
        published.compare(study, request.compare)
    return study, f"{write_report(study, request.force)}\n"


_PREFIXES = {"E": 1e18, "P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6}


class Cost(NamedTuple):
    """The FLOPs of a run's training steps, and the least memory that a step takes of a device."""

    flops: float
    memory: float


def costs_of(configs: list[Config]) -> list[Cost | None]:
    """Each run's. A forest has none, nor has a run that needs another model or TFDS to be read."""
    read, found = functools.lru_cache(maxsize=1)(_dataset), dict[str, Cost | None]()
    keys = [resolve(config, {"seed": 0}).key for config in configs]
    for key, config in dict(zip(keys, configs, strict=True)).items():
        found[key] = None
        if config.model.pretrained or config.train.teacher or config.data.name.startswith("tfds:"):
            continue
        learner = assemble.learner(config)
        if isinstance(learner, NeuralNetwork):
            dataset = read(**config.data)
            memory = least_bytes(Trainer(learner.recipe, dataset))
            found[key] = Cost(learner.count_flops(dataset)["training"], memory)
    return [found[key] for key in keys]


def with_prefix(number: float, unit: str) -> str:
    """Three digits of `number`, with the prefix that suits it.

    >>> with_prefix(1.234e15, "FLOP")
    '1.23 PFLOP'
    """
    prefix = next((name for name, size in _PREFIXES.items() if number >= 0.9995 * size), "M")
    return f"{number / _PREFIXES[prefix]:.3g} {prefix}{unit}"


def _dataset(name: str, **keys: object) -> Dataset:
    return (blank_dataset if name in SIZES else load_dataset)(name, **keys)  # type: ignore[arg-type]
