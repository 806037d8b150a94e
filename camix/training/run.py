"""One run from config to `result.json`: started, resumed or found finished."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from ml_collections import ConfigDict

import camix
from camix.data.dataset import Dataset, load_dataset
from camix.errors import InputError
from camix.metrics.summary import summarize
from camix.runs import identity
from camix.runs.config import ConfigSource, load_config
from camix.runs.folder import FORMAT, RunFolder
from camix.training import forest, hosts
from camix.training.build import check_network, plan_run
from camix.training.loop import fit_network
from camix.training.progress import say


def train(
    config: ConfigSource, workdir: str | os.PathLike[str], rerun: bool = False
) -> dict[str, Any]:
    """Trains `config` (a name, a file or a config) in `workdir` and returns its `result.json`.

    An unfinished run goes on from its last checkpoint. A finished one is not trained again,
    unless `rerun` is set.
    """
    resolved = load_config(config)
    folder = RunFolder(workdir)
    folder.check_is_for(resolved)
    return run(resolved, load_dataset(**resolved.data), folder, rerun)


def check(config: ConfigDict, dataset: Dataset) -> None:
    """Refuses a config that cannot train on this data. Touches no device."""
    (forest.check if config.model.name == "forest" else check_network)(config, dataset)


def prepare(config: ConfigDict, dataset: Dataset) -> tuple[Callable[[RunFolder], Any], int]:
    """Checks the run. Returns the function that trains it, and the number of its devices."""
    check(config, dataset)
    if config.model.name == "forest":
        return lambda folder: forest.fit_forest(config, dataset), 1
    plan = plan_run(config, dataset)
    return functools.partial(fit_network, plan), len(plan.devices)


def run(config: ConfigDict, dataset: Dataset, folder: RunFolder, rerun: bool) -> dict[str, Any]:
    """As `train`, with the config resolved and the data loaded."""
    fit, device_count = prepare(config, dataset)
    with hosts.explain_lost_peer(), contextlib.ExitStack() as stack:
        hosts.check_agreement(identity.run_key(config) + dataset.info.fingerprint)

        def claim() -> int:
            stack.enter_context(folder.lock())
            _open(folder, config, dataset, rerun)
            return folder.finished

        def finish() -> None:
            for name, arrays in predictions.items():
                folder.write_predictions(name, **arrays)
            labelled = {name: split for name, split in predictions.items() if name != "map"}
            seconds = time.monotonic() - started
            folder.write("result.json", _provenance(device_count, seconds) | summarize(labelled))

        if hosts.on_writer(claim):
            say(f"Already finished: {folder.path}")
        else:
            say(_describe(config, dataset, device_count))
            started = time.monotonic()
            with _explain_exhaustion(config):
                predictions = fit(folder)
            hosts.on_writer(finish)
    return folder.read("result.json")


def _open(folder: RunFolder, config: ConfigDict, dataset: Dataset, rerun: bool) -> None:
    """Starts the folder afresh, or checks that what it holds can be kept."""
    folder.check_is_for(config)
    code = identity.code_fingerprint(config)
    if rerun or not folder.has_progress():
        folder.start(config, {"code": code, "data": dataclasses.asdict(dataset.info)})
        return
    record = folder.read("run.json")
    data_changed = record["data"]["fingerprint"] != dataset.info.fingerprint
    if data_changed and not folder.finished:
        raise InputError(
            f"The data has changed since the run in {folder.path} began. "
            "Restore it, or start over with --rerun."
        )
    if data_changed or record["code"] != code:
        warnings.warn(
            f"The {'data' if data_changed else 'code'} has changed since {folder.path} was "
            "trained. It is reused; --rerun trains it again.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _explain_exhaustion(config: ConfigDict) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)):
            raise
        raise InputError(
            "The device ran out of memory. Lower train.batch_size "
            f"(now {config.train.batch_size}), or use a smaller model or train.dtype=bfloat16."
        ) from error


def _describe(config: ConfigDict, dataset: Dataset, device_count: int) -> str:
    info = dataset.info
    return (
        f"Training {identity.run_name(config)}: {len(dataset.train):,} examples of "
        f"{'×'.join(map(str, info.shape))} in {len(info.class_names)} classes, "
        f"on {device_count} {jax.default_backend()} device{'s' * (device_count > 1)}."
    )


def _provenance(device_count: int, seconds: float) -> dict[str, Any]:
    packages = ("jax", "flax", "optax", "numpy", "scikit-learn")
    versions = {"camix": camix.__version__, "python": platform.python_version()}
    return {
        "format": FORMAT,
        "versions": versions | {name: importlib.metadata.version(name) for name in packages},
        "device": {
            "platform": jax.default_backend(),
            "kind": jax.local_devices()[0].device_kind,
            "count": device_count,
            "processes": jax.process_count(),
        },
        "seconds": seconds,
    }
