"""Reads and writes the JSON of a calibration. No other file knows its older formats.

The file's fields are the attributes of `Calibration`, which docs/decisions.md describes. Each is
checked as it is read, so that an edited value is refused by its name.
"""

import base64
import dataclasses
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camix.data.image_statistics import FeatureSummary
from camix.errors import InputError
from camix.metrics.predictions import RAW, Origin, Predictions, model_digest
from camix.posthoc import calibrator_class
from camix.tools.calibration.guarantees import SCORES, Abstention, Sets
from camix.tools.calibration.label_shift import Correction
from camix.tools.calibration.rare_classes import SkipRareClasses, unwrapped
from camix.tools.calibration.shift_test import Reference

Fields = dict[str, Any]
Rule = tuple[Callable[[Any], Any], str]  # A test of a value, and what it asks for in words.

FORMAT, FORMAT_KEY = 3, "camix_calibration"
# The fields that each format added, with the values that they have for an older file.
_ADDED_IN_2: Fields = {"reference": None, "is_adapted": False, "renewal": None, "correction": None}
_ADDED_IN_3: Fields = {"lapsed": [], "fitted": "", "members": 0}
_ADDED_TO_REFERENCE: Fields = dict.fromkeys(["moments", "accuracy", "debias", "undo"])
# The class of each field that is a JSON object, at any depth.
_CLASSES = {
    "sets": Sets,
    "abstention": Abstention,
    "origin": Origin,
    "reference": Reference,
    **dict.fromkeys(["confidence", "looks"], FeatureSummary),
    **dict.fromkeys(["correction", "debias", "undo"], Correction),
}


def encode(attributes: Fields, answers: np.ndarray | None) -> str:
    """The file's text, for a calibration's `attributes` and any `answers` of a user's method."""
    calibrator, spared = unwrapped(attributes["calibrator"])
    fields = {FORMAT_KEY: FORMAT, **attributes, "spared": spared}
    fields["calibrator"] = json.loads(calibrator.to_json())
    fields["origin"] = attributes["origin"]._asdict()
    fields["fitted"] = base64.b64encode(attributes["fitted"].astype("<u8").tobytes()).decode()
    if answers is not None:
        fields["answers"] = answers.round(6)
    return json.dumps(
        fields, default=lambda x: vars(x) if dataclasses.is_dataclass(x) else x.tolist()
    )


def decode(text: bytes, name: str) -> tuple[Fields, list[float] | None]:
    """What `encode` was given. A `ValueError` names any field that camix cannot have written."""
    fields = json.loads(text)
    if (number := fields.pop(FORMAT_KEY)) > FORMAT:
        raise InputError(f"{name} was written by a newer camix. Upgrade to open it.")
    fields = _upgraded(fields, number)
    _check(fields, {"class_names": (_are_names, "a list of different names")})
    _check(fields, _rules(len(fields["class_names"])))
    _check(fields["calibrator"], _calibrator_rules(fields), "calibrator.")

    calibrator: Any = calibrator_class(fields["method"]).from_json(json.dumps(fields["calibrator"]))
    if missing := json.loads(calibrator.to_json()).keys() - fields["calibrator"].keys():
        raise ValueError(f"it lacks calibrator.{min(missing)}")
    spared, answers = tuple(fields.pop("spared")), fields.pop("answers", None)
    fields["calibrator"] = SkipRareClasses(calibrator, spared) if spared else calibrator
    fields["class_names"] = tuple(fields["class_names"])
    fields["fitted"] = _hashes_in(fields["fitted"])
    if fields["renewal"] is not None:
        fields["renewal"] = np.array(fields["renewal"], np.float32)
    return fields | {key: _built(key, fields[key]) for key in fields.keys() & _CLASSES}, answers


def digest(text: str) -> str:
    """Of a file's `text`. It is taken as format 2 would write it, so older files keep theirs."""

    def without_empty(part: Fields, added: Fields) -> Fields:
        return {key: value for key, value in part.items() if value or key not in added}

    fields: Fields = without_empty(json.loads(text), _ADDED_IN_3) | {FORMAT_KEY: 2}
    if fields["reference"]:
        fields["reference"] = without_empty(fields["reference"], _ADDED_TO_REFERENCE)
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:12]


def is_fitted_set(data: str, predictions: Predictions) -> bool:
    """Whether a file's `data` is the digest of all these predictions: format 2 kept no more."""
    confidence = np.sort(predictions.confidence.astype(np.float32))
    return data == hashlib.sha256(confidence.tobytes()).hexdigest()[:12]


def draws_sets_by_input(calibration: Any) -> bool:
    """False for format 1, which knows no examples: it drew adaptive sets by probabilities."""
    return bool(calibration.data or len(calibration.fitted))


def _upgraded(fields: Fields, number: int) -> Fields:
    """The `fields` of a file of format `number`, as the present format has them."""
    if number <= 1:  # It was applied to raw probabilities, and named its run by two of its NLLs.
        run = fields.pop("run", "")
        origin = {"model": run and model_digest(run), "calibration": RAW}
        fields |= {"origin": origin, "labels": None, "spared": [], "data": "", "camix": "0.1.0"}
    if isinstance(fields.get("reference"), dict):
        fields["reference"] = _ADDED_TO_REFERENCE | fields["reference"]
    return _ADDED_IN_2 | _ADDED_IN_3 | fields


def _built(key: str, value: Any) -> Any:
    """A JSON object as an instance of its class, with its lists as arrays."""
    if isinstance(value, dict):
        return _CLASSES[key](**{name: _built(name, each) for name, each in value.items()})
    return np.array(value) if isinstance(value, list) else value


def _hashes_in(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8")


def _check(part: Any, rules: Fields, prefix: str = "") -> None:
    """`rules` has a `Rule` for each field; or, for an object or null, a function to its rules."""
    for name, rule in rules.items():
        if not isinstance(part, dict) or name not in part:
            raise ValueError(f"it lacks {prefix}{name}")
        value = part[name]
        if callable(rule):
            if value is not None:
                _check(value, rule(value), f"{prefix}{name}.")
            continue
        holds, wanted = rule
        try:
            is_sound = holds(value)
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise ValueError(f"{prefix}{name} must be {wanted}, and is {str(value)[:40]}")


def _number(holds: Callable[[float], bool], wanted: str) -> Rule:
    return lambda x: type(x) in (int, float) and math.isfinite(x) and holds(x), wanted


def _array(*shape: int, low: float = -math.inf, high: float = math.inf, kinds: str = "if") -> Rule:
    def holds(values: Any) -> bool:
        array = np.array(values)
        is_numeric = array.shape == shape and array.dtype.kind in kinds
        return is_numeric and bool((np.isfinite(array) & (array >= low) & (array <= high)).all())

    wanted = f"{'whole' if kinds == 'i' else 'finite'} numbers shaped {list(shape)}"
    return holds, wanted if low == -math.inf else f"{wanted}, from {low:g} to {high:g}"


def _or_null(rule: Rule) -> Rule:
    return lambda x: x is None or rule[0](x), f"{rule[1]}, or null"


def _are_names(names: Any) -> bool:
    are_text = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return are_text and len({*names}) == len(names) > 0


_FLAG: Rule = lambda x: isinstance(x, bool), "true or false"
_LEVEL = _number(lambda x: 0 < x < 1, "above 0 and below 1")
_FRACTION = _number(lambda x: 0 <= x <= 1, "from 0 to 1")
_POSITIVE = _number(lambda x: x > 0, "above 0")
_NOT_NEGATIVE = _number(lambda x: x >= 0, "at least 0")


def _rules(classes: int) -> Fields:
    def correction(_: Fields) -> Fields:
        return {"offsets": _array(classes), "temperature": _POSITIVE}

    def summary(part: Fields) -> Fields:
        size = len(part["mean"])
        of_classes = {"sizes": _array(classes), "class_means": _array(classes, size)}
        return of_classes | {"mean": _array(size), "covariance": _array(size, size)}

    return {
        "method": (lambda x: isinstance(x, str), "a name"),
        "calibrator": (lambda x: isinstance(x, dict), "an object"),
        "examples": _number(lambda x: x >= 1, "at least 1"),
        "false_alarms": _LEVEL,
        "is_top_label": _FLAG,
        "labels": _or_null((lambda x: len(x) == classes, "one value for each class")),
        "spared": (lambda x: {*x} < {*range(classes)}, "a list of some classes' indices"),
        "fitted": (lambda x: _hashes_in(x) is not None, "hashes in base 64"),
        "members": (lambda x: type(x) is int and 0 <= x <= 10_000, "a count"),
        "sets": lambda sets: {
            "coverage": _LEVEL,
            "score": (lambda x: x in SCORES, f"one of {', '.join(SCORES)}"),
            "by_class": _FLAG,
            "penalty": _NOT_NEGATIVE,
            "free_ranks": _NOT_NEGATIVE,
            "thresholds": _array(classes if sets["by_class"] else 1, low=0),
        },
        "abstention": lambda _: {"risk": _LEVEL, "threshold": _or_null(_FRACTION)},
        "is_adapted": _FLAG,
        "renewal": _or_null((lambda x: _array(2, np.size(x) // 2)[0](x), "two lists of numbers")),
        "lapsed": (lambda x: {*x} <= {"sets", "abstentions"}, "a list of sets or abstentions"),
        "correction": correction,
        "reference": lambda _: {
            "shares": _array(classes, low=1e-12),
            "predicted": _array(classes, low=0, kinds="i"),
            "moments": _or_null(_array(2, classes)),
            "accuracy": _or_null(_FRACTION),
            **dict.fromkeys(["debias", "undo"], correction),
            **dict.fromkeys(["confidence", "looks"], summary),
        },
    }


def _calibrator_rules(fields: Fields) -> Fields:
    """There are none for a user's own method."""
    classes = 2 if fields["is_top_label"] else len(fields["class_names"]) - len(fields["spared"])
    if fields["method"] == "isotonic":
        corners = _array(1 if classes == 2 else classes, low=1)
        _check(fields["calibrator"], {"corners": corners}, "calibrator.")
        count = sum(fields["calibrator"]["corners"])
        return dict.fromkeys(["inputs", "outputs"], _array(count, low=0, high=1))
    smoothing = _number(lambda x: 0 <= x < 1, "at least 0 and below 1")
    scaling = {"temperature": _POSITIVE, "smoothing": smoothing}
    return {
        "temperature": scaling,
        "vector": scaling | {"weights": _array(classes), "offsets": _array(classes)},
        "matrix": scaling | {"weights": _array(classes, classes), "offsets": _array(classes)},
        "platt": {"slope": _array(), "offset": _array()},
    }.get(fields["method"], {})
