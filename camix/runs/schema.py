"""Every config key, with its default and the values it admits. docs/configuration.md explains them.

A released default never changes, and a new key's default is the behaviour from before it:
a run's identity is computed from the settings that differ from these.
"""

import ast
import contextlib
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from camix.errors import InputError, unknown


class Setting(NamedTuple):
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
    "data.train_limit": _at_least(0, 0),
    "data.validation": _positive_fraction(0.05),
    "data.holdout": _fraction(0.0),
    "data.test": _positive_fraction(0.2),
    "data.stratify": Setting(True),
    "data.image_size": Setting(0, lambda value: 0 <= value <= 4096, "from 0 to 4096"),
    "data.stream": Setting(False),
    "model.name": Setting("mlp"),
    "model.depth": _at_least(0, 0),
    "model.width": _at_least(0, 0),
    "ensemble.method": _one_of("batch", "single", "dropout", "deep"),
    "ensemble.size": _at_least(1, 4),
    "ensemble.dropout_rate": _fraction(0.1),
    "mixing.method": Setting("none"),
    "mixing.alpha": _positive(1.0),
    "mixing.blend": _one_of("mixup", "cutmix"),
    "mixing.decide_by": _one_of("member", "ensemble"),
    "augment.crop": _at_least(0, 0),
    "augment.flip": Setting(False),
    "augment.augmix": Setting(False),
    "augment.augmix_severity": Setting(3.0, lambda value: 0.1 <= value <= 10, "from 0.1 to 10"),
    "augment.augmix_alpha": _positive(0.5),
    "augment.jensen_shannon": _at_least(0, 0.0),
    "train.epochs": _at_least(1, 15),
    "train.batch_size": _at_least(1, 128),
    "train.label_smoothing": _fraction(0.0),
    "train.dtype": _one_of("float32", "bfloat16"),
    "train.optimizer": _one_of("adamw", "sgd"),
    "train.learning_rate": _positive(2e-3),
    "train.rank1_learning_rate_factor": _at_least(0, 1.0),
    "train.warmup": _fraction(0.0),
    "train.schedule": _one_of("cosine", "steps"),
    "train.decay_at": Setting((), lambda at: all(0 < x < 1 for x in at), "fractions of the run"),
    "train.decay_factor": _positive(0.2),
    "train.weight_decay": _at_least(0, 0.01),
    "train.decay_batch_norm": Setting(True),
    "forest.trees": _at_least(1, 10),
    "forest.depth": _at_least(0, 10),
    "forest.folds": _at_least(0, 0),
    "forest.lambda_per": _one_of("fold", "example"),
    "forest.features": _one_of("all", "sqrt"),
}
OPTIONS = "mixing.options."  # Any key below this goes to a user's own policy.

# What `model.depth` and `model.width` are when left at 0.
_MODEL_SIZES = {"mlp": (2, 256), "convnet": (3, 32), "wide_resnet": (28, 10), "resnet50": (0, 64)}

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of numbers",
}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. Takes a ConfigDict too."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if hasattr(value, "items") else {prefix + key: value}
        )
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
        option = _parse(value)
        return list(option) if isinstance(option, tuple) else option
    if key not in SETTINGS:
        raise unknown("config key", key, SETTINGS)
    setting = SETTINGS[key]
    kind = type(setting.default)
    try:
        converted = _convert(value if kind is str else _parse(value), kind)
    except TypeError:
        raise InputError(f"{key} must be {_KINDS[kind]}; it is {value!r}.") from None
    if setting.choices and converted not in setting.choices:
        raise unknown(key, converted, setting.choices)
    if not setting.admits(converted):
        raise InputError(f"{key} must be {setting.wanted}; it is {converted!r}.")
    return converted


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


def model_sizes(config: Any) -> dict[str, int]:
    """`model.depth` and `model.width`, with a built-in backbone's own in place of 0.

    A config keeps the zeros, so that one which changes `model.name` gets the new backbone's sizes.
    """
    depth, width = _MODEL_SIZES.get(config.model.name, (0, 0))
    return {"model.depth": config.model.depth or depth, "model.width": config.model.width or width}
