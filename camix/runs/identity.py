"""When two configs are the same run, and whether the code behind a run has changed."""

import functools
import hashlib
import json
from pathlib import Path, PurePath
from typing import Any

from ml_collections import ConfigDict

from camix import plugins
from camix.runs import schema

_NAMES = ("data.name", "model.name", "mixing.method")
_TRAINING_CODE = ("augment", "data", "metrics", "models", "training")


def effective_settings(config: ConfigDict) -> dict[str, Any]:
    """The settings that affect a run's result and differ from their defaults, less any folders."""
    flat, unused = schema.flatten(config), tuple(_unused_prefixes(config))
    flat |= {key: short_name(flat[key]) for key in _NAMES} | schema.model_sizes(config)
    return {
        key: value
        for key, value in flat.items()
        if not key.startswith(unused)
        and (key not in schema.SETTINGS or value != schema.SETTINGS[key].default)
    }


def _unused_prefixes(config: ConfigDict) -> list[str]:
    kind, method = config.ensemble.method, config.mixing.method
    is_forest, is_own_policy = config.model.name == "forest", plugins.is_reference(method)
    when_unused = {
        "data.dir data.corruptions": True,
        "ensemble.size": kind == "single",
        "ensemble.dropout_rate": kind != "dropout",
        "mixing.alpha mixing.blend": method == "none",
        "mixing.decide_by": method != "camixup" and not is_own_policy,
        "mixing.options": not is_own_policy,
        "augment.augmix_": not config.augment.augmix,
        "train.rank1_": kind != "batch",
        "train.decay_at train.decay_factor": config.train.schedule != "steps",
        "forest.": not is_forest,
        "ensemble. augment. train. model.depth model.width": is_forest,
        "mixing. forest.folds forest.lambda_per": is_forest
        and (method == "none" or not config.forest.folds),
    }
    return [prefix for keys, unused in when_unused.items() if unused for prefix in keys.split()]


def short_name(name: str) -> str:
    """A data set, backbone or policy's name without the folders that lead to it."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def run_key(config: ConfigDict) -> str:
    """A digest of `effective_settings`. Keys added by later releases do not change it."""
    text = json.dumps(effective_settings(config), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def run_name(config: ConfigDict) -> str:
    """A readable folder name, such as `digits-mlp-batch-camixup-seed0-0123456789`."""
    settings = effective_settings(config)
    data, model, method = (short_name(config[key]).rpartition(":")[2] for key in _NAMES)
    if model == "forest":
        words = [data, model, f"{config.forest.trees}trees"]
    else:
        words = [data, model, config.ensemble.method, *["augmix"] * config.augment.augmix, method]
    if "train.label_smoothing" in settings:
        words.append(f"smooth{config.train.label_smoothing:g}")
    safe = ("".join(c if c.isalnum() or c == "." else "_" for c in word)[:30] for word in words)
    return "-".join([*safe, f"seed{config.seed}", run_key(config)])


def code_fingerprint(config: ConfigDict) -> str:
    """A digest of the source that trains: camix's, and the user's files that the config names."""
    references = [config[key] for key in _NAMES if plugins.is_reference(config[key])]
    files = [Path(plugins.module_of(reference).__file__ or "") for reference in references]
    source = _own_source() + b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(source).hexdigest()[:16]


@functools.cache
def _own_source() -> bytes:
    package = Path(__file__).parents[1]
    files = [file for name in _TRAINING_CODE for file in sorted((package / name).glob("*.py"))]
    return b"".join(file.read_bytes() for file in files)
