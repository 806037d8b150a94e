"""Where a run came from: the record in `run.json`, and whether it is still current."""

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

import camix
from camix import plugins
from camix.data.dataset import DataInfo
from camix.errors import InputError
from camix.metrics.predictions import is_same_model
from camix.models.pretrained.weights import Pretrained
from camix.plugins import digests
from camix.runs import migrations, registry, schema
from camix.runs.folder import RunFolder
from camix.runs.identity import Config, used_keys
from camix.runs.migrations import FORMAT
from camix.runs.registry import EARLIER, KIND

# The code behind every network's result is what these reach, and what its own methods do.
_ALGORITHM = [
    ("camix.trainer", "Trainer"),
    ("camix.training.recipe", "Recipe"),
    ("camix.data.dataset", "Dataset"),
    ("camix.runs.assemble", "blueprint"),
]
_ONLY_FINDING = ("camix.runs.registry", "camix.runs.schema", "camix.plugins")
_RESULTS = [("camix.runs.summary", "summarize")]
_SWITCHED_ON_BY = {
    "model.whiten": ("camix.models.backbones.airbench", "Whitened"),
    "model.identity_init": ("camix.models.backbones.airbench", "IdentityStart"),
    "model.pretrained": ("camix.models.pretrained.weights", "FineTuned"),
    "augment.augmix": ("camix.augment.augmix", "AugMix"),
    "augment.jensen_shannon": ("camix.losses.consistency", "Consistency"),
    "train.teacher": ("camix.runs.from_runs", "Teacher"),
    "data.folds": ("camix.runs.network", "FoldModels"),
}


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


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run was made from. A field that does not apply, or that an older run lacks, is None.

    Attributes:
        data: the description of its data.
        code: its `code_fingerprint`.
        format: that of its folder.
        key, titles, idle: those of its `Config`.
        files: a digest of each plug-in file and earlier run that the config names, by its key.
        pretrained: the fields of the `Pretrained` model that it began with.
        started_from, taught_by, combines: the `model_of` each run that it was made from.
        steered: whether a mixing policy of one of those has read the validation split.
    """

    data: DataInfo
    code: str
    format: int
    key: str | None = None
    titles: dict[str, str] | None = None
    idle: list[str] | None = None
    files: dict[str, str] | None = None
    pretrained: dict[str, Any] | None = None
    started_from: str | None = None
    taught_by: str | None = None
    combines: list[str] | None = None
    steered: bool | None = None

    @classmethod
    def new(cls, config: Config, data: DataInfo, pretrained: Pretrained | None) -> "Record":
        """That of a run of `config` which begins now."""
        earlier = earlier_runs(config)
        models: Any = {EARLIER[key]: model_of(run) for key, run in earlier.items()}
        return cls(
            data,
            code_fingerprint(config),
            FORMAT,
            config.key,
            config.titles,
            config.idle,
            file_digests(config),
            dataclasses.asdict(pretrained) if pretrained else None,
            steered=any(map(policy_used_validation, earlier.values())),
            **models,
        )

    @classmethod
    def of(cls, folder: RunFolder) -> "Record":
        """The one that `folder` holds."""
        saved = folder.read("run.json")
        with folder.reading("run.json"):
            return cls(
                **plugins.accepted_by(cls, saved | {"data": DataInfo.from_json(saved["data"])})
            )

    def write(self, folder: RunFolder, config: Config) -> None:
        """Saves this record, and the `config` beside it."""
        fields = dataclasses.asdict(self)
        folder.write("run.json", {name: x for name, x in fields.items() if x is not None})
        folder.write_config(config)

    def pretrained_at(self, name: str) -> Pretrained | None:
        """The pretrained model that the run began with, if any, which is now found at `name`."""
        if not (self.pretrained and name):
            return None
        return dataclasses.replace(Pretrained(**self.pretrained), name=name)

    def what_changed(self, config: Config, data: DataInfo) -> str:
        """The first thing that has changed since the run began, in a word or two; or nothing."""
        if not self.data.is_same_data(data):
            return "data"
        for key, run in earlier_runs(config).items():
            recorded = getattr(self, EARLIER[key])
            if recorded and run.finished and not is_same_model(model_of(run), recorded):
                return f"run of {key}"
        return "code" if self.code != code_fingerprint(config) else ""


def earlier_runs(config: Config) -> dict[str, RunFolder]:
    """The runs that a run of `config` starts from or is taught by, by the key that names each."""
    return {key: RunFolder(config[key]) for key in EARLIER if config[key]}


def policy_used_validation(folder: RunFolder) -> bool:
    """Whether a mixing policy has read validation: the run's own, or one behind its weights."""
    return folder.config().policy_reads_validation or bool(Record.of(folder).steered)


def model_of(folder: RunFolder) -> str:
    """The digest of a finished run's weights, by which calibrations and later runs know it."""
    result, record = folder.read("result.json"), Record.of(folder)
    return result.get("model") or migrations.former_model_digest(result, record.combines)


def used_settings(folder: RunFolder) -> dict[str, Any]:
    """The run's settings that could affect it, by dotted key. No user's file is run."""
    config, record = folder.config(), Record.of(folder)
    used = used_keys(config, is_learner=KIND.key not in (record.titles or [KIND.key]))
    return {key: x for key, x in config.items() if key in used and key not in (record.idle or [])}


def check_is_for(folder: RunFolder, config: Config, rerun: bool) -> Config | None:
    """Refuses a folder that holds other work than `config`'s run.

    Returns the config that is saved there, or None if that is absent or damaged.
    """
    folder.check_is_free_or_ours()
    if not folder.has_progress():
        return None
    recorded = Record.of(folder).key
    try:
        saved = folder.config()
    except InputError as error:
        is_vouched_for = rerun or folder.path.name.endswith(config.key)
        if recorded == config.key or (not recorded and is_vouched_for):
            return None
        # Without a key, nothing shows that the result is this config's.
        raise InputError(f"{error}{'' if recorded else ' Add --rerun to it.'}") from error
    if config.key in (saved.key, recorded):
        return saved if saved.key == config.key else None
    old, new = saved.effective, config.effective
    keys = sorted(key for key in old | new if old.get(key) != new.get(key))
    changes = "; ".join(f"{key} is {saved.get(key)!r}, not {config.get(key)!r}" for key in keys)
    start, advice = f"--config.train.init_from={folder.path}", ""
    if folder.finished and not registry.has_folds(config):
        if keys == ["train.epochs"]:
            advice = f" To train it further, add {start}."
        elif all(key.startswith("posterior.") for key in keys):
            advice = f" To fit a posterior to it, add {start} --config.train.epochs=0."
    raise InputError(
        f"{folder.path} holds another config's run: its {changes}. Choose another --workdir."
        + advice
    )


def check_name_collision(folder: RunFolder, saved: Config, config: Config, data: DataInfo) -> None:
    """Refuses data or a file that has the name of the run's, another folder and other contents.

    A run's key leaves folders out, so that a project can move.
    """
    record = Record.of(folder)
    old, new = record.files or file_digests(saved), file_digests(config)
    others = [key for key in new if old.get(key, new[key]) != new[key] and key != "data.name"]
    if not record.data.is_same_data(data):
        others += ["data.name", "data.dir"]
    for key in others:
        if saved[key] != config[key] and not saved[key].startswith("object:"):
            raise OtherRun(
                f"{folder.path} holds a run whose {key} is {saved[key]!r}, and {config[key]!r} has "
                "other contents. Choose another --workdir, or give one of them another name."
            )


def file_digests(config: Config) -> dict[str, Any]:
    """Of each file that the config names, if it is there: plug-ins, and an earlier run's result."""
    files = {key: Path(config[key].rpartition(":")[0]) for key in schema.METHOD_KEYS}
    files |= {key: Path(config[key], "result.json") for key in earlier_runs(config)}
    found = {key: file for key, file in files.items() if file.is_absolute() and file.is_file()}
    return {key: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for key, file in found.items()}


def code_fingerprint(config: Config) -> str:
    """A digest of the source that this run's training uses: camix's, and the user's that it names.

    The readers of data do not count, since the data has a fingerprint of its own. A user's method
    may build on any of ours, so then all of those count.
    """
    used, names = config.used, [config[key] for key in schema.METHOD_KEYS]
    theirs = [plugins.code_digest(name) for name in names if plugins.is_reference(name)]
    makers = (maker for seam in registry.SEAMS.values() for maker in seam.table.values())
    every = {*map(digests.place_of, makers), *_SWITCHED_ON_BY.values()}
    own = [place for key, place in _SWITCHED_ON_BY.items() if key in used and config[key]]
    for key in used & registry.SEAMS.keys():
        maker = registry.SEAMS[key].table.get(config[key])
        own += every if maker is None else [digests.place_of(maker)]
    common = [*_RESULTS, *(_ALGORITHM if KIND.key in used else [])]
    ours = digests.digest(common, {*every, *_ONLY_FINDING}), digests.digest(own, _ONLY_FINDING)
    defaults = sorted(item for item in schema.defaults().items() if item[0] in used)
    return digests.of_parts([*ours, repr(defaults), *theirs])


def provenance(device_count: int, seconds: float) -> dict[str, Any]:
    """The software and hardware in `result.json`, for a run that trained for so many `seconds`."""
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
