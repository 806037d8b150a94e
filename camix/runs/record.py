"""`run.json`: what a run was made from, to tell whether a later command means the same run.

The software and hardware that trained a run.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import camix
from camix.data.dataset import DataInfo, Dataset
from camix.errors import InputError
from camix.metrics.predictions import is_same_model, model_digest
from camix.models.pretrained.weights import Pretrained
from camix.runs import identity, registry, schema
from camix.runs.folder import FORMAT, RunFolder
from camix.runs.registry import EARLIER, KIND, POLICY

_BLIND_POLICIES = ("none", "mixup", "forgetting")  # These never look at validation.


class OtherRun(InputError):
    """A folder holds a run of the same key, which was made from other files."""


class StaleRun(InputError):
    """A folder holds this config's run, made from data or by code that has since changed."""

    def __init__(self, changed: str, runs: list[str]) -> None:
        super().__init__(
            f"{describe_change(changed, runs)} Add --rerun to train anew, or --reuse to keep that "
            "work as it is."
        )


def describe_change(changed: str, runs: list[str]) -> str:
    """A sentence on what `what_changed` found for these `runs`."""
    which = runs[0] if len(runs) == 1 else f"{runs[0]} and {len(runs) - 1} more"
    return f"The {changed} has changed since {which} began."


def start(
    folder: RunFolder,
    config: ConfigDict,
    dataset: Dataset,
    pretrained: Pretrained | None,
) -> None:
    """Begins a run of `config`, in place of one that has nothing to lose."""
    folder.discard()
    record = {
        "format": FORMAT,
        "key": identity.run_key(config),
        "code": identity.code_fingerprint(config),
        "data": dataclasses.asdict(dataset.info),
        "files": _file_digests(config),
        "titles": identity.titles(config),
    }
    record |= {"pretrained": dataclasses.asdict(pretrained)} if pretrained else {}
    record["idle"] = identity.idle_keys(config)
    for key, run in earlier_runs(config).items():
        record[EARLIER[key]] = model_of(run)
    record["steered"] = any(map(policy_used_validation, earlier_runs(config).values()))
    folder.write("run.json", record)
    write_config(folder, config)


def earlier_runs(config: ConfigDict) -> dict[str, RunFolder]:
    """The runs that a run of `config` starts from or is taught by, by the key that names each."""
    return {key: RunFolder(config[key]) for key in EARLIER if config[key]}


def policy_used_validation(folder: RunFolder) -> bool:
    """Whether a mixing policy has read validation: the run's own, or one behind its weights."""
    return policy_reads_validation(folder.config()) or folder.read("run.json").get("steered", False)


def policy_reads_validation(config: ConfigDict) -> bool:
    """Whether a run of `config` has a mixing policy that reads validation."""
    flat = schema.flatten(config)
    return POLICY.key in identity.used_keys(flat) and flat[POLICY.key] not in _BLIND_POLICIES


def write_config(folder: RunFolder, config: ConfigDict) -> None:
    """Saves `config` with its backbone's sizes spelt out."""
    flat = schema.flatten(config)
    folder.write("config.json", {"format": FORMAT} | schema.nest(flat | registry.model_sizes(flat)))


def data_of(folder: RunFolder) -> DataInfo:
    """The description of the data that the run was trained on."""
    return DataInfo.from_json(folder.read("run.json")["data"])


def model_of(folder: RunFolder) -> str:
    """The digest of a finished run's weights.

    Before format 3 a run was known by two of its NLLs, and calibrations still name it so. That
    missed the order of a combined run's parts, so their digest follows it.
    """
    result = folder.read("result.json")
    if "model" in result:
        return result["model"]
    former = model_digest(f"{result['validation']['nll']:.8g}/{result['test']['nll']:.8g}")
    parts = folder.read("run.json").get("combines")
    return former + model_digest(" ".join(parts)) if parts else former


def has_same_file(folder: RunFolder, config: ConfigDict, key: str) -> bool | None:
    """Whether the file that `key` names is as the run recorded it; None if it recorded none."""
    recorded = folder.read("run.json").get("files", {}).get(key)
    return recorded and recorded == _file_digests(config).get(key)


def pretrained_of(folder: RunFolder, name: str) -> Pretrained | None:
    """The pretrained model that the run began with, if any, which is now to be found at `name`."""
    saved = folder.read("run.json").get("pretrained")
    return Pretrained(**saved | {"name": name}) if saved and name else None


def check_is_for(folder: RunFolder, config: ConfigDict, rerun: bool) -> ConfigDict | None:
    """Refuses a folder that holds other work than `config`'s run.

    Returns the config that is saved there, or None if that is absent or damaged.
    """
    folder.check_is_free_or_ours()
    if not folder.has_progress():
        return None
    key, recorded = identity.run_key(config), folder.read("run.json").get("key")
    try:
        saved = folder.config()
    except InputError as error:
        if recorded == key or (not recorded and (rerun or folder.path.name.endswith(key))):
            return None
        # Release 0.1.0 recorded no key, so nothing shows that the result is this config's.
        raise InputError(f"{error}{'' if recorded else ' Add --rerun to it.'}") from error
    if identity.run_key(saved) == key or recorded == key:
        return saved if identity.run_key(saved) == key else None
    old, new = identity.effective_settings(saved), identity.effective_settings(config)
    keys = sorted(key for key in old | new if old.get(key) != new.get(key))
    was, now = schema.flatten(saved), schema.flatten(config)
    changes = "; ".join(f"{key} is {was.get(key)!r}, not {now.get(key)!r}" for key in keys)
    start, advice = f"--config.train.init_from={folder.path}", ""
    if folder.finished and not registry.has_folds(now):
        if keys == ["train.epochs"]:
            advice = f" To train it further, add {start}."
        elif all(key.startswith("posterior.") for key in keys):
            advice = f" To fit a posterior to it, add {start} --config.train.epochs=0."
    raise InputError(
        f"{folder.path} holds another config's run: its {changes}. Choose another --workdir."
        + advice
    )


def check_name_collision(
    folder: RunFolder, saved: ConfigDict, config: ConfigDict, info: DataInfo
) -> None:
    """Refuses data or a file that has the name of the run's, another folder and other contents.

    A run's key leaves folders out, so that a project can move.
    """
    old, new = folder.read("run.json").get("files") or _file_digests(saved), _file_digests(config)
    others = [key for key in new if old.get(key, new[key]) != new[key] and key != "data.name"]
    if not data_of(folder).is_same_data(info):
        others += ["data.name", "data.dir"]
    for key in others:
        if saved[key] != config[key] and not saved[key].startswith("object:"):
            raise OtherRun(
                f"{folder.path} holds a run whose {key} is {saved[key]!r}, and {config[key]!r} has "
                "other contents. Choose another --workdir, or give one of them another name."
            )


def what_changed(folder: RunFolder, config: ConfigDict, info: DataInfo) -> str:
    """The first thing that has changed since the run began, in a word or two; or nothing."""
    record = folder.read("run.json")
    if not data_of(folder).is_same_data(info):
        return "data"
    for key, run in earlier_runs(config).items():
        if (
            EARLIER[key] in record
            and run.finished
            and not is_same_model(model_of(run), record[EARLIER[key]])
        ):
            return f"run of {key}"
    return "code" if record["code"] != identity.code_fingerprint(config) else ""


def _file_digests(config: ConfigDict) -> dict[str, Any]:
    """Of each file that the config names, if it is there: plug-ins, and an earlier run's result."""
    files = {key: Path(config[key].rpartition(":")[0]) for key in schema.METHOD_KEYS}
    files |= {key: Path(config[key], "result.json") for key in earlier_runs(config)}
    found = {key: file for key, file in files.items() if file.is_absolute() and file.is_file()}
    return {key: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for key, file in found.items()}


def used_settings(folder: RunFolder, config: ConfigDict) -> dict[str, Any]:
    """The settings of the run's `config` that could affect it, by dotted key."""
    flat, record = schema.flatten(config), folder.read("run.json")
    titles = record.get("titles", {})
    used = identity.used_keys(flat, is_learner=bool(titles) and KIND.key not in titles)
    used -= set(record.get("idle", []))
    return {key: value for key, value in flat.items() if key in used}


def provenance(device_count: int, seconds: float) -> dict[str, Any]:
    """The first entries of `result.json`, for a run that trained for so many `seconds`."""
    versions = {"camix": camix.__version__} | ({"commit": commit()} if commit() else {})
    versions["python"] = platform.python_version()
    packages = ("jax", "flax", "optax", "numpy", "scikit-learn")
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


@functools.cache
def commit() -> str:
    """That of camix's checkout, with "-dirty" if it has edits; or the one that pip installed."""
    root = Path(camix.__file__).parents[1]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ImportError, KeyError):
        if (root / ".git").exists():
            words = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(
                words, cwd=root, stderr=subprocess.DEVNULL, text=True
            ).strip()
        source = importlib.metadata.distribution("camix").read_text("direct_url.json")
        return json.loads(source or "{}")["vcs_info"]["commit_id"]
    return ""
