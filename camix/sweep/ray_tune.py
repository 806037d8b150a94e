"""Runs trials on Ray Tune, into the same run folders as `runner.py`."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

from camix.errors import InputError, TrainingError
from camix.runs.config import load_config
from camix.runs.folder import as_path
from camix.sweep.experiment import Trial
from camix.sweep.ray_cluster import connected
from camix.sweep.runner import Runner
from camix.training import process, run
from camix.training.progress import say

LOCK_SECONDS = 30  # How long a retry waits for a dying worker to let go of the run's folder.


@dataclasses.dataclass(frozen=True)
class RayOptions:
    address: str
    cpus: float
    gpus: float | None  # None: one, if the cluster has any.
    retries: int

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("ray"):
            raise InputError("--ray needs the [ray] extra. In the checkout: pip install '.[ray]'")


def run_on_ray(runner: Runner, trials: Sequence[Trial], options: RayOptions) -> dict[str, str]:
    """Returns the reason for each failure, by the trial's name."""
    with connected(options.address) as ray, contextlib.redirect_stdout(sys.stderr):
        from ray import tune

        resources = _resources(ray, options)
        if runner.rerun:  # Here and once, so that a retried trial resumes instead of starting over.
            for folder in map(runner.folder, trials):
                with folder.lock():
                    folder.discard()
        environment = {}
        if data := os.environ.get("CAMIX_DATA_DIR"):
            environment["CAMIX_DATA_DIR"] = str(as_path(data))
        if resources["GPU"] % 1:  # Or each trial on a shared card would claim most of its memory.
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        work = functools.partial(
            _run_trial,
            configs={trial.name: trial.config.to_dict() for trial in trials},
            workdir=str(runner.workdir),
            with_shift=runner.with_shift,
            environment=environment,
        )
        say(f"Running {len(trials)} trials on Ray, each with {resources}.")
        results: Any = tune.Tuner(
            tune.with_resources(work, resources),
            param_space={"name": tune.grid_search([trial.name for trial in trials])},
            # A worker that takes the next trial keeps its compiled step.
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=str(runner.workdir / ".ray"),
                failure_config=tune.FailureConfig(max_failures=options.retries),
                verbose=0,
            ),
        ).fit()
        reasons = {trial.name: "Ray stopped before this trial ended." for trial in trials}
        for result in results:
            if result.config and result.error:
                reasons[result.config["name"]] = str(result.error).strip().rpartition("\n")[2]
            elif result.config and "failure" in (result.metrics or {}):
                reasons[result.config["name"]] = result.metrics["failure"]
    return {name: reason for name, reason in reasons.items() if reason}


def _resources(ray: Any, options: RayOptions) -> dict[str, float]:
    """Refuses a request that no node can meet, which Tune would leave pending for ever."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = float(any(node.get("GPU") for node in nodes)) if options.gpus is None else options.gpus
    wanted = {"CPU": options.cpus, "GPU": gpus}
    if not any(all(node.get(kind, 0) >= wanted[kind] for kind in wanted) for node in nodes):
        sizes = sorted({f"{n.get('CPU', 0):g} CPUs and {n.get('GPU', 0):g} GPUs" for n in nodes})
        raise InputError(
            f"A trial asks for {options.cpus:g} CPUs and {gpus:g} GPUs, but the nodes have "
            f"{'; '.join(sizes)}. Lower --cpus-per-trial or --gpus-per-trial."
        )
    return wanted


def _run_trial(
    point: dict[str, str],
    configs: dict[str, Any],
    workdir: str,
    with_shift: bool,
    environment: dict[str, str],
) -> dict[str, str]:
    """Runs in a worker. A crash is retried; an error that camix raised would only recur."""
    os.environ.update(environment)
    process.configure()
    runner = Runner(as_path(workdir), rerun=False, with_shift=with_shift)
    try:
        trial = Trial(point["name"], {}, load_config(configs[point["name"]]))
        with runner.folder(trial).lock(wait=LOCK_SECONDS):
            pass
        run.run(trial.config, runner.dataset(trial), runner.folder(trial), rerun=False)
    except (InputError, TrainingError) as error:
        return {"failure": str(error)}
    return {"failure": runner.evaluate_shift([trial]).get(trial.name, "")}
