"""Runs trials on Ray Tune, on a private Ray or a cluster, into the same folders as `runner.py`."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

import jax
import psutil

from camix.errors import InputError, TrainingError
from camix.files import as_path
from camix.runs.config import resolve
from camix.runtime import process
from camix.runtime.progress import say
from camix.sweep.runner import Outcomes, Runner
from camix.sweep.trials import Trial

CONNECT_SECONDS = 20
_TOKEN = secrets.token_hex(32)  # One for the process: Ray keeps its first, and tuning starts two.


@dataclasses.dataclass(frozen=True)
class RayOptions:
    """Where Ray is, and what each trial asks of it."""

    address: str
    cpus: float
    gpus: float | None  # None: one, if the cluster has any.
    retries: int
    tpus: float | None = None  # None: all of a host's, if the cluster has any.

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("ray"):
            raise InputError("--ray needs the [ray] extra. In the checkout: pip install '.[ray]'")


def run_on_ray(runner: Runner, trials: Sequence[Trial], options: RayOptions) -> Outcomes:
    """Completes every trial in a worker of its own."""
    with connected(options.address) as ray, contextlib.redirect_stdout(sys.stderr):
        from ray import tune

        resources = trial_resources([n["Resources"] for n in ray.nodes() if n["Alive"]], options)
        work = functools.partial(
            _run_trial,
            trials={trial.name: trial for trial in trials},
            workdir=str(runner.workdir),
            with_shift=runner.with_shift,
            environment=trial_environment(resources),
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
        changes = {}
        for result in results:
            if result.config and result.error:
                reasons[result.config["name"]] = str(result.error).strip().rpartition("\n")[2]
            elif result.config and "failure" in (result.metrics or {}):
                reasons[result.config["name"]] = result.metrics["failure"]
                changes[result.config["name"]] = result.metrics["changed"]
    return Outcomes({name: reason for name, reason in reasons.items() if reason}, changes)


def trial_resources(nodes: list[dict[str, float]], options: RayOptions) -> dict[str, float]:
    """Refuses a request that no node can meet, which Tune would leave pending for ever."""
    most = {kind: max(node.get(kind, 0) for node in nodes) for kind in ("GPU", "TPU")}
    gpus = min(most["GPU"], 1) if options.gpus is None else options.gpus
    tpus = most["TPU"] * (not gpus) if options.tpus is None else options.tpus
    wanted = {"CPU": options.cpus, "GPU": gpus} | ({"TPU": tpus} if tpus else {})

    def describe(resources: dict[str, float]) -> str:
        return " and ".join(f"{resources.get(kind, 0):g} {kind}s" for kind in wanted)

    if not any(all(node.get(kind, 0) >= wanted[kind] for kind in wanted) for node in nodes):
        flags = " or ".join(f"--{kind.lower()}s-per-trial" for kind in wanted)
        raise InputError(
            f"A trial asks for {describe(wanted)}, but the nodes have "
            f"{'; '.join(sorted(set(map(describe, nodes))))}. Lower {flags}."
        )
    return wanted


def trial_environment(resources: dict[str, float]) -> dict[str, str]:
    """The variables that a trial with these `resources` sets before it uses JAX."""
    environment = {}
    if data := os.environ.get("CAMIX_DATA_DIR"):
        environment["CAMIX_DATA_DIR"] = str(as_path(data))
    if not (resources["GPU"] or resources.get("TPU")):  # Ray leaves the cards visible then.
        environment["JAX_PLATFORMS"] = "cpu"
    if resources["GPU"] % 1:  # Or each trial on a shared card would claim most of its memory.
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return environment


def _run_trial(
    point: dict[str, str],
    trials: dict[str, Trial],
    workdir: str,
    with_shift: bool,
    environment: dict[str, str],
) -> dict[str, str]:
    """Runs in a worker. A crash is retried; an error that camix raised would only recur."""
    os.environ.update(environment)
    if "JAX_PLATFORMS" in environment:  # JAX read that variable when it was imported.
        jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])
    process.configure()
    runner, trial = Runner(as_path(workdir), with_shift), trials[point["name"]]
    try:
        resolve(trial.config)  # The command has checked the code that it names, so that may run.
        # A retry waits for the dying worker, and any trial for another command's.
        changed = runner.job(trial).complete(wait=-1)
    except (InputError, TrainingError) as error:
        return {"failure": str(error), "changed": ""}
    runner.evaluate_shift([trial])
    return {"failure": runner.outcomes.failures.get(trial.name, ""), "changed": changed}


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected to `address`. "local" starts a Ray and stops it after."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    private = {
        # Ray reads this at import. Despite its name, it binds Ray to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",  # Not the default before Ray 2.59.
        "RAY_AUTH_TOKEN": _TOKEN,  # Or Ray would keep one in the home folder.
    }
    variables = quiet | (private if address == "local" else {})
    with _environment(**variables), tempfile.TemporaryDirectory() as scratch:
        import ray

        try:
            _start(ray, Path(scratch)) if address == "local" else _join(ray, address)
        except ray.exceptions.RayError as error:  # Such as a missing or wrong token.
            raise InputError(f"Ray at {address} refused the connection: {error}") from error
        except (ConnectionError, TimeoutError, ValueError, RuntimeError) as error:
            raise InputError(
                f"No Ray answers at {address} ({str(error) or 'timed out'}). Start one with "
                "`ray start --head` and give its HOST:PORT, or use --ray=local."
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()
            if address == "local":
                _end_workers()


def _start(ray: Any, scratch: Path) -> None:
    # Even with usage statistics off, Ray's head asks cloud metadata servers where it is, unless
    # its home folder has this file. Ray's own processes get such a home; trials get the real one.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    for_trials = {"env_vars": {"HOME": str(Path.home())}}
    with _environment(HOME=str(scratch), PYTHONUSERBASE=site.getuserbase()):
        ray.init(
            "local", include_dashboard=False, runtime_env=for_trials, logging_level=logging.ERROR
        )


def _end_workers() -> None:
    """`ray.shutdown` leaves its workers to notice that it has gone. They have our token."""
    every = psutil.process_iter(["environ"])
    left = [x for x in every if (x.info["environ"] or {}).get("RAY_AUTH_TOKEN") == _TOKEN]
    left = [x for x in left if x.pid != os.getpid()]
    for worker in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    psutil.wait_procs(left, timeout=5)


def _join(ray: Any, address: str) -> None:
    """Ray itself would go on trying a dead address for minutes."""
    if address != "auto":
        target = urlsplit(address if "://" in address else f"//{address}")
        if not target.port:
            raise ValueError("the address has no port")
        try:
            socket.create_connection((target.hostname, target.port), CONNECT_SECONDS / 2).close()
        except OSError as error:
            raise ConnectionError(error) from error
    joined: Future[Any] = Future()

    def join() -> None:
        try:
            joined.set_result(ray.init(address, logging_level=logging.ERROR))
        except Exception as error:
            joined.set_exception(error)

    Thread(target=join, daemon=True).start()
    joined.result(CONNECT_SECONDS)


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
