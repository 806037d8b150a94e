"""Resolves a config: the ensemble kind, then that kind's recipe, then the user's overrides.

An optimiser that an override names brings its own rate and decay, where the config's would not do.
"""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from etils import epath
from ml_collections import ConfigDict

from camix import plugins
from camix.data.dataset import is_path
from camix.errors import InputError, unknown
from camix.models.kinds.batch_ensemble import DEFAULT_START
from camix.models.pretrained import hub
from camix.plugins.sources import import_file, shipped
from camix.runs import assemble, migrations, registry, schema
from camix.runs.identity import Config
from camix.runs.registry import KIND, LOSS, MODEL, OPTIMIZER, POSTERIOR, SEAMS, START

ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]


def default_config(kind: str = "batch") -> ConfigDict:
    """Every key at its default, with `ensemble.method = kind`: what a config file starts from.

    >>> default_config("deep").ensemble.size
    4
    """
    return _editable(_with_start(schema.defaults() | {KIND.key: kind}))


def load_config(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None, trust_code: bool = False
) -> ConfigDict:
    """The checked config from a shipped name, a `.py` or `.json` file, or a mapping.

    `overrides` has dotted keys, as in `{"ensemble.method": "deep"}`. A key that names a method
    or the data may also hold a Python object, in `overrides` or in `source`. A `.json` file that
    names code which you have never named is refused, unless you `trust_code`.

    >>> load_config("cifar10", {"ensemble.method": "dropout"}).train.learning_rate
    0.2
    """
    return _editable(resolve(source, overrides, trust_code))


def resolve(
    source: ConfigSource, overrides: Mapping[str, Any] | None = None, trust_code: bool = False
) -> Config:
    """As `load_config`, frozen. The code that it names counts as the user's choice, and may run."""
    overrides = {key: schema.checked(key, value) for key, value in (overrides or {}).items()}
    for key in overrides.keys() & schema.METHOD_KEYS:
        plugins.chosen(overrides[key], {})
    config = resolve_untrusted(source, overrides)
    is_json = isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".json")
    for key in schema.METHOD_KEYS:
        if is_json and not trust_code:
            plugins.check_trusted(config[key])
        plugins.chosen(config[key], {})
    return config


def resolve_untrusted(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """As `resolve`, for a config that may be someone else's."""
    if isinstance(source, Config) and not overrides:
        return source
    changes = {key: schema.checked(key, value) for key, value in overrides.items()}
    family = registry.family_of(changes[KIND.key]) if KIND.key in changes else None
    given = schema.flatten(_read(source, family))
    flat = schema.defaults() | {key: schema.checked(key, value) for key, value in given.items()}
    if changes.get("model.name", flat["model.name"]) != flat["model.name"]:
        # One backbone's sizes mean nothing to another.
        flat |= {"model.depth": 0, "model.width": 0}
    if family not in (None, flat[KIND.key]) and changes[KIND.key] != flat[KIND.key]:
        flat.pop(START, None)  # It was chosen for another kind.
    if changes.get(OPTIMIZER.key, flat[OPTIMIZER.key]) != flat[OPTIMIZER.key]:
        flat |= _optimizers_recipe(changes[OPTIMIZER.key], flat)
    flat = _with_start(flat | changes)
    _check_combinations(flat)
    return Config(flat | _absolute_paths(flat))


def _optimizers_recipe(name: str, flat: Mapping[str, Any]) -> dict[str, Any]:
    """What the optimiser of this `name` needs in place of a config's settings for another."""
    rate, decay, former = "train.learning_rate", "train.weight_decay", flat[OPTIMIZER.key]
    if name == "ivon":  # Shen et al. (2024), for CIFAR.
        posterior = {POSTERIOR.key: "ivon"} if flat[POSTERIOR.key] == "none" else {}
        return {rate: 0.2, decay: 2e-4} | posterior
    if former != "sgd":
        return {}
    adams = {key: schema.SETTINGS[key].default for key in (rate, decay)}
    return {"sam": {f"{OPTIMIZER.options}base": former}, "muon": adams}.get(name, {})


def _with_start(flat: dict[str, Any]) -> dict[str, Any]:
    """A BatchEnsemble's config spells out its start, which by default is not the published one."""
    is_default_kind = flat[KIND.key] == schema.SETTINGS[KIND.key].default
    return {START: DEFAULT_START} | flat if is_default_kind else flat


def _read(source: ConfigSource, kind: str | None) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    name = os.fspath(source)
    if name.endswith(".json"):
        return _read_json(epath.Path(name))
    configs = shipped("camix.configs")
    if not name.endswith(".py") and name not in configs:
        raise unknown("config", name, [*configs, "FILE.py", "FILE.json"])
    get_config = getattr(import_file(configs.get(name, Path(name))), "get_config", None)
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
        return migrations.upgraded(dict(json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from error


def _editable(flat: Mapping[str, Any]) -> ConfigDict:
    """A config that takes other values, and new keys only among the methods' options."""
    nested, groups = schema.nest(flat), [prefix.split(".")[:2] for prefix in schema.OPTIONS]
    for group, options in groups:
        nested[group].setdefault(options, {})
    config = ConfigDict(nested, type_safe=False).lock()
    for group, options in groups:
        config[group][options].unlock()
    return config


def _absolute_paths(flat: Mapping[str, Any]) -> dict[str, str]:
    """Paths made absolute, so that a saved config works from any folder."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().resolve()) if path and "://" not in path else path

    keys = ["data.dir", *registry.EARLIER, *(["data.name"] if is_path(flat["data.name"]) else [])]
    keys += ["model.pretrained"] if hub.is_folder(flat["model.pretrained"]) else []
    ood = (absolute(x) if is_path(x) else x for x in registry.ood_names(flat))
    return {key: absolute(flat[key]) for key in keys} | {"data.ood": ",".join(ood)}


def _check_combinations(flat: Mapping[str, Any]) -> None:
    if flat[MODEL.key] in MODEL.table:  # Its sizes are checked before any data is fetched.
        assemble.make(MODEL.part(flat), flat)
    assemble.blueprint(flat)
    rules = [
        (
            flat["data.validation"] + flat["data.holdout"] < 1,
            "data.validation and data.holdout leave nothing to train on. Lower them.",
        ),
        (
            flat["train.epochs"] or flat["train.init_from"],
            "train.epochs must be at least 1, unless train.init_from names a finished run.",
        ),
        (
            bool(flat["train.teacher"]) == (flat[LOSS.key] == "distillation"),
            "train.teacher and train.loss=distillation go together. `camix distill RUN` sets both.",
        ),
        (
            not (flat["train.teacher"] and registry.has_folds(flat)),
            "Every fold would learn from a teacher that has seen its images. Distil a run that was "
            "trained with data.folds=0.",
        ),
        (
            flat["train.batch_size"] > 1 or not registry.mixes(flat),
            "Mixing needs a partner in the same batch. Raise train.batch_size to 2 or more.",
        ),
        (
            flat["train.batch_size"] % (flat["model.norm_group"] or 1) == 0,
            f"model.norm_group={flat['model.norm_group']} must divide "
            f"train.batch_size={flat['train.batch_size']}.",
        ),
        (
            flat["train.batch_size"] % flat["train.accumulate"] == 0,
            f"train.accumulate={flat['train.accumulate']} must divide "
            f"train.batch_size={flat['train.batch_size']}.",
        ),
    ]
    if flat["model.pretrained"]:
        rules += _rules_for_pretrained(flat)
    elif flat["model.finetune"] != schema.SETTINGS["model.finetune"].default:
        raise InputError("model.finetune needs model.pretrained, such as facebook/dinov2-small.")
    for holds, message in rules:
        if not holds:
            raise InputError(message)


def _rules_for_pretrained(flat: Mapping[str, Any]) -> list[tuple[bool, str]]:
    """Found here, before any weights are fetched or features computed."""
    keys, why = ["model.whiten", "model.identity_init"], "A pretrained network has its own start."
    if not registry.fine_tunes(flat):
        keys += ["augment.crop", "augment.flip", "augment.augmix", "augment.test_time"]
        for seam in (MODEL, registry.BLEND):
            if getattr(seam.table.get(flat[seam.key]), "needs_images", False):
                keys.append(seam.key)
        why = (
            "A frozen model's heads see its features, not images. To train on images, set "
            "model.finetune to adapters or all."
        )
    defaults = {key: schema.SETTINGS[key].default for key in keys}
    flags = " ".join(f"--config.{key}={x}" for key, x in defaults.items() if flat[key] != x)
    return [
        (not flags, f"{why} Otherwise start from --config=photos, or add {flags}."),
        (
            not (flat["train.init_from"] and registry.has_folds(flat)),
            "With train.init_from, every fold would start from weights that may have seen its "
            "images. Leave it out: heads train anew in seconds.",
        ),
    ]


def unused_options(config: Config) -> dict[str, str]:
    """A warning for each option that the built-in method beside it does not take, by its key."""
    return {
        key: f"{key} is ignored: {seam.key}={config[seam.key]} has no such option."
        for seam in SEAMS.values()
        for key in seam.unused_options(config)
        if key != START  # The shipped configs set it, whichever kind is then put in them.
    }


def refuse_unused(messages: Mapping[str, str], flags: Mapping[str, Any]) -> None:
    """Of `unused_options`, refuses one that the user has set by a flag. It may be misspelt."""
    if keys := messages.keys() & flags.keys():
        raise InputError(f"{messages[min(keys)]} Check its spelling, or leave it out.")
