"""Every config key, with its default and the values it admits. docs/configuration.md explains them.

A run's identity is computed from the settings that differ from these. So a default that changes,
and a new key whose default is new behaviour, need an entry in `migrations.py`.
"""

import ast
import contextlib
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from camix import plugins
from camix.data.source import Source
from camix.errors import InputError, unknown
from camix.plugins import objects
from camix.runs.registry import OPTIMIZER, SEAMS
from camix.tool_table import tool


class Setting(NamedTuple):
    """A key's default, which also gives its type, and what else its values must be."""

    default: Any
    admits: Callable[[Any], bool] = lambda value: True
    wanted: str = ""
    choices: tuple[str, ...] = ()


def _one_of(*choices: str) -> Setting:
    return Setting(choices[0], choices=choices)


def _at_least(lowest: float, default: float) -> Setting:
    return Setting(default, lambda value: value >= lowest, f"at least {lowest}")


def _positive(default: float) -> Setting:
    return Setting(default, lambda value: value > 0, "above 0")


def _fraction(default: float) -> Setting:
    return Setting(default, lambda value: 0 <= value < 1, "a fraction, at least 0 and below 1")


def _positive_fraction(default: float) -> Setting:
    return Setting(default, lambda value: 0 < value < 1, "a fraction, above 0 and below 1")


SETTINGS = {
    "seed": Setting(0, lambda value: 0 <= value < 2**31, "from 0 to 2147483647"),
    "data.name": Setting("digits", bool, "a name or a path"),
    "data.dir": Setting(""),
    "data.corruptions": _one_of("auto", "published", "generated"),
    "data.corruption_limit": _at_least(0, 0),
    "data.ood": Setting(""),
    "data.try_adapting": Setting(False),
    "data.layout": _one_of("auto", "classes", "table"),
    "data.label_column": Setting(""),
    "data.group_column": Setting(""),
    "data.weight_column": Setting("", lambda value: value in ("", "none"), "none, or empty"),
    "data.copies": _one_of("together", "apart"),
    "data.train_limit": _at_least(0, 0),
    "data.validation": _positive_fraction(0.05),
    "data.folds": Setting(0, lambda value: value == 0 or 2 <= value <= 100, "0, or from 2 to 100"),
    "data.holdout": _fraction(0.0),
    "data.test": _positive_fraction(0.2),
    "data.stratify": Setting(True),
    "data.image_size": Setting(0, lambda value: 0 <= value <= 4096, "from 0 to 4096"),
    "data.stream": Setting(False),
    "model.name": Setting("mlp"),
    "model.depth": _at_least(0, 0),
    "model.width": _at_least(0, 0),
    "model.pretrained": Setting(""),
    "model.finetune": _one_of("frozen", "adapters", "all"),
    "model.whiten": Setting(False),
    "model.identity_init": Setting(False),
    "model.norm_group": _at_least(0, 0),
    "ensemble.method": Setting("batch"),
    "ensemble.size": _at_least(1, 4),
    "ensemble.dropout_rate": _fraction(0.1),
    "mixing.method": Setting("none"),
    "mixing.alpha": _positive(1.0),
    "mixing.blend": Setting("mixup"),
    "mixing.fold_cutmix": Setting(False),
    "mixing.decide_by": _one_of("member", "ensemble"),
    "augment.crop": _at_least(0, 0),
    "augment.crop_fill": _one_of("black", "reflect"),
    "augment.flip": Setting(False),
    "augment.alternate_flips": Setting(False),
    "augment.test_time": _one_of("none", "flip", "flip_and_shift"),
    "augment.method": Setting("none"),
    "augment.augmix": Setting(False),
    "augment.augmix_severity": Setting(3.0, lambda value: 0.1 <= value <= 10, "from 0.1 to 10"),
    "augment.augmix_alpha": _positive(0.5),
    "augment.jensen_shannon": _at_least(0, 0.0),
    "train.epochs": _at_least(0, 15),
    "train.batch_size": _at_least(1, 128),
    "train.accumulate": _at_least(1, 1),
    "train.label_smoothing": _fraction(0.0),
    "train.loss": Setting("cross_entropy"),
    "train.init_from": Setting(""),
    "train.teacher": Setting(""),
    "train.dtype": _one_of("float32", "bfloat16"),
    "train.optimizer": Setting("adamw"),
    "train.momentum": _fraction(0.9),
    "train.learning_rate": _positive(2e-3),
    "train.rank1_learning_rate_factor": _at_least(0, 1.0),
    "train.pretrained_rate_factor": _at_least(0, 0.02),
    "train.norm_bias_rate_factor": _at_least(0, 1.0),
    "train.warmup": _fraction(0.0),
    "train.schedule": Setting("cosine"),
    "train.first_rate_factor": _at_least(0, 0.0),
    "train.last_rate_factor": _at_least(0, 0.0),
    "train.decay_at": Setting((), lambda at: all(0 < x < 1 for x in at), "fractions of the run"),
    "train.decay_factor": _positive(0.2),
    "train.weight_decay": _at_least(0, 0.01),
    "train.decay_batch_norm": Setting(True),
    "train.lookahead": _at_least(0, 0),
    "train.refit_norm": Setting(False),
    "posterior.method": Setting("none"),
    "forest.trees": _at_least(1, 10),
    "forest.depth": _at_least(0, 10),
    "forest.folds": _at_least(0, 0),
    "forest.lambda_per": _one_of("fold", "example"),
    "forest.features": _one_of("all", "sqrt"),
}
METHOD_KEYS = ("data.name", *SEAMS)  # These take a name, a reference or a Python object.
OPTIONS = tuple(seam.options for seam in SEAMS.values())  # Any key below is a method's own.

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of numbers",
}


def defaults() -> dict[str, Any]:
    """Every key at its default."""
    return {key: setting.default for key, setting in SETTINGS.items()}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. Takes a ConfigDict too."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        is_group = hasattr(value, "items") and prefix + key not in METHOD_KEYS
        flat |= flatten(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        level = nested
        for group in groups:
            level = level.setdefault(group, {})
        level[name] = value
    return nested


def checked(key: str, value: Any) -> Any:
    """`value` in the type that `key` takes, parsed first if it is text from a command line."""
    if key.startswith(OPTIONS):
        try:
            return json.loads(json.dumps(_parse(value), default=_plain))
        except TypeError:
            raise InputError(
                f"{key} is saved in config.json, so it must be a number, text or a list of them. "
                "Pass the method itself as an object instead."
            ) from None
    if key not in SETTINGS:
        raise unknown("config key", key, SETTINGS)
    if key in METHOD_KEYS:
        value = _name_of(key, value)
    if key == "data.ood" and isinstance(value, list | tuple):
        value = ",".join(converted(key, each, str) for each in value)
    setting = SETTINGS[key]
    kind = type(setting.default)
    value = converted(key, value if kind is str else _parse(value), kind)
    if setting.choices and value not in setting.choices:
        raise unknown(key, value, setting.choices)
    if not setting.admits(value):
        raise InputError(f"{key} must be {setting.wanted}; it is {value!r}.")
    return value


def converted(key: str, value: Any, kind: Any) -> Any:
    """`value` as a bool, int, float, str or tuple, if `kind` is one of these or names one."""
    if not (kinds := [each for each in _KINDS if kind in (each, each.__name__)]):
        return _with_tuples(value)
    if kinds[0] is tuple and key.startswith(OPTIONS):
        return _with_tuples(value if isinstance(value, list | tuple) else [value])
    try:
        return _convert(value, kinds[0])
    except TypeError:
        raise InputError(f"{key} must be {_KINDS[kinds[0]]}; it is {value!r}.") from None


def _with_tuples(value: Any) -> Any:
    """Lists, at any depth, as tuples. Their items keep their types."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def _name_of(key: str, value: Any) -> str:
    """A method's name, checked if it is a built-in's. No user's file is run to find it."""
    is_text = isinstance(value, str | os.PathLike)
    if not (is_text or callable(value)) and key == "data.name":
        source = value if isinstance(value, Source) else tool("reading arrays from Python")(value)
        return objects.register(source, is_data=True)
    table = SEAMS[key].table if key in SEAMS else {}
    if not (is_text or callable(value) or isinstance(value, SEAMS[key].types)):
        method = "a function of `learning_rate`" if key == OPTIMIZER.key else "a method"
        raise InputError(f"{key} must be a name, FILE.py:NAME or {method}; it is {value!r:.80}.")
    name = plugins.name_of(value, table)
    if table and not plugins.is_reference(name):
        plugins.find(key, name, table)
    return name


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError


def _parse(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    return value


def _convert(value: Any, kind: type) -> Any:
    if kind is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(x, float) for x in values)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and value in (0, 1):
        return bool(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (int, float) and is_number and math.isfinite(value) and kind(value) == value:
        return kind(value)
    raise TypeError
