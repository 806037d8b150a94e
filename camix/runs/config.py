"""Resolves a config: the ensemble kind, then that kind's recipe, then the user's overrides."""

import importlib.resources
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath
from ml_collections import ConfigDict

from camix import plugins
from camix.errors import InputError, unknown
from camix.runs import schema

ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]
BUILT_IN_DATA = ("digits", "fashion_mnist", "cifar10", "cifar100", "imagenet", "five_clusters")


def default_config(kind: str = "batch") -> ConfigDict:
    """Every key at its default, with `ensemble.method = kind`: what a config file starts from."""
    config = _locked({key: setting.default for key, setting in schema.SETTINGS.items()})
    config.ensemble.method = kind
    return config


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The checked config from a shipped name, a `.py` or `.json` file, or a mapping.

    `overrides` has dotted keys, as in `{"ensemble.method": "deep"}`.
    """
    changes = {key: schema.checked(key, value) for key, value in (overrides or {}).items()}
    given = schema.flatten(_read(source, changes.get("ensemble.method")))
    flat = {key: setting.default for key, setting in schema.SETTINGS.items()}
    flat |= {key: schema.checked(key, value) for key, value in given.items()}
    if changes.get("model.name", flat["model.name"]) != flat["model.name"]:
        # One backbone's sizes mean nothing to another.
        flat |= {"model.depth": 0, "model.width": 0}
    flat |= changes
    config = _locked(flat | _absolute_paths(flat))
    _check_combinations(config)
    return config


def shipped(package: str) -> dict[str, Path]:
    """The files of `camix.configs` or `camix.experiments`, by name."""
    files = sorted(Path(str(importlib.resources.files(package))).glob("[!_]*.py"))
    return {file.stem: file for file in files}


def _read(source: ConfigSource, kind: str | None) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    name = os.fspath(source)
    if name.endswith(".json"):
        return _read_json(epath.Path(name))
    configs = shipped("camix.configs")
    if not name.endswith(".py") and name not in configs:
        raise unknown("config", name, [*configs, "FILE.py", "FILE.json"])
    get_config = getattr(plugins.import_file(configs.get(name, Path(name))), "get_config", None)
    if get_config is None:
        raise InputError(f"{name} must define get_config(kind), which returns the config.")
    try:
        first = next(iter(inspect.signature(get_config).parameters.values()), None)
        takes_kind = first and (kind or first.default is first.empty)
        config = get_config(kind or "batch") if takes_kind else get_config()
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"In {name}: {error}") from error
    if not hasattr(config, "items"):
        raise InputError(f"get_config in {name} must return the config; it returned {config!r}.")
    return config


def _read_json(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from error


def _locked(flat: Mapping[str, Any]) -> ConfigDict:
    nested = schema.nest(flat)
    nested["mixing"].setdefault("options", {})
    config = ConfigDict(nested, type_safe=False).lock()
    config.mixing.options.unlock()
    return config


def _absolute_paths(flat: Mapping[str, Any]) -> dict[str, str]:
    """Paths made absolute, so that a saved config works from any folder."""
    paths = {}
    for key in ("data.name", "model.name", "mixing.method"):
        if plugins.is_reference(flat[key]):
            paths[key] = plugins.absolute(flat[key])
    name = flat["data.name"]
    is_named = name in BUILT_IN_DATA or name.startswith("tfds:") or "data.name" in paths
    for key in ["data.dir"] if is_named else ["data.dir", "data.name"]:
        if flat[key] and "://" not in flat[key]:
            paths[key] = str(Path(flat[key]).expanduser().resolve())
    return paths


def _check_combinations(config: ConfigDict) -> None:
    data, model, augment, mixing = config.data, config.model, config.augment, config.mixing
    rules = [
        (
            data.validation + data.holdout < 1,
            "data.validation and data.holdout leave nothing to train on. Lower them.",
        ),
        (
            model.name != "wide_resnet"
            or not model.depth
            or (model.depth >= 10 and model.depth % 6 == 4),
            f"A Wide ResNet's model.depth is 6n + 4 (10, 16, 22, 28, ...), not {model.depth}.",
        ),
        (
            model.name != "resnet50" or model.depth in (0, 50),
            f"resnet50 has 50 layers, not {model.depth}. Leave model.depth at 0.",
        ),
        (
            not augment.jensen_shannon or (augment.augmix and mixing.method == "none"),
            "augment.jensen_shannon needs augment.augmix=true and mixing.method=none: "
            "the loss is not defined with mixing.",
        ),
        (
            config.train.batch_size > 1 or mixing.method == "none",
            "Mixing needs a partner in the same batch. Raise train.batch_size to 2 or more.",
        ),
    ]
    for holds, message in rules:
        if not holds:
            raise InputError(message)
