"""When two configs are the same run, and whether the code behind a run has changed."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from camix import plugins
from camix.plugins import digests
from camix.runs import assemble, migrations, registry, schema
from camix.runs.registry import KIND, LOSS, MODEL, POLICY, START, Settings

# The files whose code can change a run's result: all that these match, but those below.
_TRAINING_CODE = (
    *(f"{x}/**/*.py" for x in ("augment", "data", "losses", "metrics", "models", "optim")),
    *(f"{x}/**/*.py" for x in ("posterior", "training", "runs/learners", "runtime/cpu")),
    *(
        f"runs/{x}.py"
        for x in ("assemble", "data", "run", "schema", "registry", "summary", "teacher")
    ),
    *("trainer.py", "trained.py", "posthoc/calibrator.py", "posthoc/temperature.py"),
    *("runtime/backend.py", "runtime/devices.py"),
)
_BYSTANDERS = (
    *(f"metrics/{x}.py" for x in ("arrays", "classes", "detection", "intervals", "selective")),
    *("data/sources/download.py", "models/pretrained/hub.py", "runtime/cpu/heap.py"),
    *("runs/learners/footprint.py", "runs/learners/arithmetic.py", "data/looks.py"),
)
# These say how to find the examples, or are for evaluation.
_NOT_THE_EXAMPLES = (
    *("dir", "layout", "weight_column"),
    *("corruptions", "corruption_limit", "ood", "try_adapting"),
)
PATH_KEYS = (*schema.METHOD_KEYS, *registry.EARLIER, "model.pretrained")


class _Noting(dict):
    """Settings that note each key that is read. `get` looks without noting."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)


def used_keys(settings: Settings, is_learner: bool = False) -> set[str]:
    """The keys that the run's data and methods are made from.

    A user's `model.name` counts as a backbone, unless it `is_learner`.
    """
    noting, fine_tunes = _Noting(settings), registry.fine_tunes(settings)
    if not fine_tunes and (is_learner or registry.is_learner(MODEL.table.get(settings[MODEL.key]))):
        MODEL.part(noting)
    else:
        assemble.blueprint(noting)
        noting.read.update(registry.EARLIER)
    keys = {"seed", "model.pretrained", *noting.read}
    keys |= {
        key for key in settings if key.startswith("data.") and key[5:] not in _NOT_THE_EXAMPLES
    }
    if fine_tunes or not settings["model.pretrained"]:
        return keys - {"data.folds", START if fine_tunes else ""}
    # A frozen model's features are held in memory, and folds replace the validation split.
    return keys - {"data.stream", "data.validation" if settings["data.folds"] else ""}


def effective_settings(config: ConfigDict) -> dict[str, Any]:
    """The used settings that differ from their defaults, less any folders.

    The defaults are those of format 1, so that a stored run keeps its name when one changes.
    """
    flat = schema.flatten(config)
    former = migrations.former_defaults(flat)
    for key in former.keys() - flat.keys():
        default = getattr(KIND.find(flat), key.removeprefix(KIND.options))
        flat[key] = former[key] if default is None else default
    used = used_keys(flat)
    flat |= {key: plugins.short_name(flat[key]) for key in PATH_KEYS} | registry.model_sizes(flat)
    defaults = {key: setting.default for key, setting in schema.SETTINGS.items()} | former
    return {
        key: value
        for key, value in flat.items()
        if key in used and (key not in defaults or value != defaults[key])
    }


def differing_keys(configs: Sequence[ConfigDict]) -> list[str]:
    """The keys, beside the seed, by which these configs are different runs."""
    settings = [*map(effective_settings, configs)]
    keys = {key for own in settings for key in own} - {"seed"}
    return sorted(key for key in keys if len({repr(own.get(key)) for own in settings}) > 1)


def run_key(config: ConfigDict) -> str:
    """A digest of `effective_settings`. Keys added by later releases do not change it."""
    text = json.dumps(effective_settings(config), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def run_name(config: ConfigDict) -> str:
    """A readable folder name, such as `digits-mlp-batch-camixup-seed0-0123456789`."""
    flat, settings = schema.flatten(config), effective_settings(config)
    used = used_keys(flat)
    words = {key: plugins.plain_name(flat[key]) for key in schema.METHOD_KEYS}
    shown = [words["data.name"]]
    if flat["model.pretrained"]:
        shown += [flat["model.pretrained"].rpartition("/")[2], flat["model.finetune"]]
    if MODEL.key in used:
        shown.append(words[MODEL.key])
    if "forest.trees" in used:
        shown.append(f"{flat['forest.trees']}trees")
    if KIND.key in used:
        augmix = ["augmix"] if flat["augment.augmix"] else []
        shown += [words[KIND.key], *augmix, words[POLICY.key]]
    if LOSS.key in settings:
        shown.append(words[LOSS.key])
    if "train.label_smoothing" in settings:
        shown.append(f"smooth{flat['train.label_smoothing']:g}")
    safe = ("".join(c if c.isalnum() or c == "." else "_" for c in word)[:30] for word in shown)
    return "-".join([*safe, f"seed{config.seed}", run_key(config)])


def titles(config: ConfigDict) -> dict[str, str]:
    """What tables call each method that the run uses, by its key."""
    flat = schema.flatten(config)
    used = used_keys(flat, registry.is_learner(MODEL.find(flat)))
    seams = (seam for seam in registry.MAIN_SEAMS if seam.key in used)
    return {seam.key: plugins.title_of(flat[seam.key], seam.table) for seam in seams}


def idle_keys(config: ConfigDict) -> list[str]:
    """Those of the kinds' shared keys, such as `ensemble.size`, that this kind does not take.

    A run's identity counts them for a user's kind, but no table should show them.
    """
    flat = schema.flatten(config)
    maker = KIND.find(flat)
    if isinstance(maker, KIND.types):
        return [key for key in KIND.shared if key.startswith("ensemble.")]
    return [key for key in KIND.shared if key not in KIND.keys_for(maker, flat).values()]


def code_fingerprint(config: ConfigDict) -> str:
    """A digest of the source that trains: camix's, and the user's that the config names."""
    names = [config[key] for key in schema.METHOD_KEYS]
    theirs = [plugins.code_digest(name) for name in names if plugins.is_reference(name)]
    return hashlib.sha256("".join([_own_code(), *theirs]).encode()).hexdigest()[:16]


@functools.cache
def _own_code() -> str:
    package = Path(__file__).parents[1]
    files = {file for pattern in _TRAINING_CODE for file in package.glob(pattern)}
    return digests.of_files(sorted(files - {package / name for name in _BYSTANDERS}))
