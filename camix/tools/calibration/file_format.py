"""The fields of a calibration file: brought up to date, and checked one by one.

Knows a calibration's own examples again, by 64-bit marks of their predictions.
"""

import base64
import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from camix.data.example_hashes import in_context, scrambled
from camix.metrics.predictions import RAW, Predictions, model_digest
from camix.tools.calibration.guarantees import SCORES

FORMAT = 3
MARK = "camix_calibration"  # The key of the file's format.
Rule = tuple[Callable[[Any], Any], str]  # A test of a value, and what it asks for in words.


def upgraded(fields: dict[str, Any], number: int) -> dict[str, Any]:
    """The `fields` of a file of format `number`, as this one has them."""
    if number > 1:
        return fields
    # Format 1 was applied to a model's raw probabilities, and named its run by two of its NLLs.
    run = fields.pop("run", "")
    origin = {"model": run and model_digest(run), "calibration": RAW}
    return fields | {"origin": origin, "labels": None, "spared": [], "data": "", "camix": "0.1.0"}


def as_format_2(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields` without the later ones that are empty, so that an older file keeps its digest."""

    def pruned(part: dict[str, Any], last: str) -> dict[str, Any]:
        later = [*part][[*part].index(last) + 1 :]
        return {k: x for k, x in part.items() if x or k not in later or k == "spared"}

    reference = fields["reference"] and pruned(fields["reference"], "looks")
    return pruned(fields, "correction") | {MARK: 2, "reference": reference}


def check(fields: dict[str, Any]) -> None:
    """Raises `ValueError`, naming the field, for a value that `calibrate` cannot have written."""
    _check_part(fields, "", {"class_names": (_are_names, "a list of different names")})
    classes = len(fields["class_names"])
    rules: dict[str, Rule] = {
        "method": (lambda x: isinstance(x, str), "a name"),
        "calibrator": (lambda x: isinstance(x, dict), "an object"),
        "examples": (lambda x: _is_number(x) and x >= 1, "at least 1"),
        "false_alarms": _FRACTION,
        "is_top_label": _FLAG,
        "labels": (lambda x: x is None or len(x) == classes, "one value for each class"),
        "spared": (lambda x: {*x} < {*range(classes)}, "a list of some classes' places"),
    }
    later: dict[str, Rule] = {
        "fitted": (lambda x: unpacked(x) is not None, "marks in base 64"),
        "members": (lambda x: type(x) is int and 0 <= x <= 10_000, "a count"),
    }
    rules |= {name: rule for name, rule in later.items() if name in fields}
    _check_part(fields, "", rules)
    if (sets := fields["sets"]) is not None:
        _check_part(sets, "sets.", _OF_SETS)
        count = classes if sets["by_class"] else 1
        wanted = f"a list of {count} finite numbers, not below 0"
        _check_part(sets, "sets.", {"thresholds": (lambda x: _are_finite(x, (count,), 0), wanted)})
    if fields["abstention"] is not None:
        _check_part(fields["abstention"], "abstention.", _OF_ABSTENTION)
    _check_adaptation(fields, classes)
    fitted = 2 if fields["is_top_label"] else classes - len(fields["spared"])
    _check_part(fields["calibrator"], "calibrator.", _of_calibrator(fields, fitted))


def _check_adaptation(fields: dict[str, Any], classes: int) -> None:
    if "is_adapted" in fields:
        _check_part(fields, "", {"is_adapted": _FLAG})
    if fields.get("renewal") is not None:
        _check_part(fields, "", {"renewal": _RENEWAL})
    if "lapsed" in fields:
        _check_part(fields, "", {"lapsed": _GUARANTEES})
    of_correction = {"offsets": _array(classes), "temperature": _POSITIVE}
    if (correction := fields.get("correction")) is not None:
        _check_part(correction, "correction.", of_correction)
    if (reference := fields.get("reference")) is None:
        return
    rules: dict[str, Rule] = {
        "shares": (lambda x: _are_finite(x, (classes,), 1e-12), "above 0 for each class"),
        "predicted": (
            lambda x: _are_finite(x, (classes,), 0) and all(type(n) is int for n in x),
            "a count for each class",
        ),
    }
    optional = {"moments": _array(2, classes), "accuracy": _SHARE}
    rules |= {name: rule for name, rule in optional.items() if reference.get(name) is not None}
    _check_part(reference, "reference.", rules)
    for name in ("debias", "undo"):
        if reference.get(name) is not None:
            _check_part(reference[name], f"reference.{name}.", of_correction)
    for name in ("confidence", "looks"):
        if (signs := reference[name]) is not None:
            size = len(signs["mean"])
            rules = {"sizes": _array(classes), "class_means": _array(classes, size)}
            rules |= {"mean": _array(size), "covariance": _array(size, size)}
            _check_part(signs, f"reference.{name}.", rules)


def _array(*shape: int) -> Rule:
    return lambda x: _are_finite(x, shape), f"finite numbers shaped {list(shape)}"


def _of_calibrator(fields: dict[str, Any], classes: int) -> dict[str, Rule]:
    def are_corners(corners: Any) -> bool:
        return _are_finite(corners, (1 if classes == 2 else classes,), 1)

    def are_shares(values: Any) -> bool:
        return _are_finite(values, (sum(fields["calibrator"]["corners"]),), 0) and max(values) <= 1

    scaling: dict[str, Rule] = {
        "temperature": _POSITIVE,
        "smoothing": (lambda x: _is_number(x) and 0 <= x < 1, "at least 0 and below 1"),
    }
    shares: Rule = are_shares, "a number from 0 to 1 for each corner"
    methods: dict[str, dict[str, Rule]] = {
        "temperature": scaling,
        "vector": scaling | {"weights": _array(classes), "offsets": _array(classes)},
        "matrix": scaling | {"weights": _array(classes, classes), "offsets": _array(classes)},
        "platt": {"slope": _array(), "offset": _array()},
        "isotonic": {
            "corners": (are_corners, "a count for each function"),
            "inputs": shares,
            "outputs": shares,
        },
    }
    return methods.get(fields["method"], {})


def _check_part(part: Any, prefix: str, rules: dict[str, Rule]) -> None:
    for name, (holds, wanted) in rules.items():
        if not isinstance(part, dict) or name not in part:
            raise ValueError(f"it lacks {prefix}{name}")
        try:
            is_sound = holds(part[name])
        except (TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise ValueError(f"{prefix}{name} must be {wanted}, and is {str(part[name])[:40]}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _are_finite(values: Any, shape: tuple[int, ...], lowest: float = -math.inf) -> bool:
    array = np.array(values)
    is_numeric = array.shape == shape and array.dtype.kind in "if"
    return is_numeric and bool((np.isfinite(array) & (array >= lowest)).all())


def _are_names(names: Any) -> bool:
    are_text = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return are_text and len({*names}) == len(names) > 0


_FRACTION: Rule = lambda x: _is_number(x) and 0 < x < 1, "above 0 and below 1"
_SHARE: Rule = lambda x: _is_number(x) and 0 <= x <= 1, "from 0 to 1"
_GUARANTEES: Rule = lambda x: {*x} <= {"sets", "abstentions"}, "a list of sets or abstentions"
_POSITIVE: Rule = lambda x: _is_number(x) and x > 0, "above 0"
_RENEWAL: Rule = lambda x: _are_finite(x, (2, np.size(x) // 2)), "two lists of finite numbers"
_FLAG: Rule = lambda x: isinstance(x, bool), "true or false"
_NOT_NEGATIVE: Rule = lambda x: _is_number(x) and x >= 0, "at least 0"
_OF_SETS: dict[str, Rule] = {
    "coverage": _FRACTION,
    "score": (lambda x: x in SCORES, f"one of {', '.join(SCORES)}"),
    "by_class": _FLAG,
    "penalty": _NOT_NEGATIVE,
    "free_ranks": _NOT_NEGATIVE,
}
_OF_ABSTENTION: dict[str, Rule] = {
    "risk": _FRACTION,
    "threshold": (lambda x: x is None or (_is_number(x) and 0 <= x <= 1), "from 0 to 1, or null"),
}


_VALUES_PER_CHUNK = 2**20


def marks_of(predictions: Predictions) -> np.ndarray:
    """The marks by which these examples can be told from others with the same model's scores.

    A row's probabilities serve where they are its own. Where chance repeats them, as it does when
    they are rounded, only a long run of equal rows shows the same examples.
    """
    contents, *contexts = _marks(predictions).T
    _, _, codes, counts = np.unique_all(contents)
    are_telling = 2 * np.sum(counts == 2) <= np.sum(counts == 1) / 100  # Good and Turing's rule.
    is_own = are_telling & (counts[codes] == 1)
    return np.concatenate([contents[is_own], *(x[~is_own] for x in contexts)])


def are_among(predictions: Predictions, known: np.ndarray) -> np.ndarray:
    """Whether each example `[N]` has a mark in `known`. A few matches by chance count for none."""
    marks = _marks(predictions)
    found = np.isin(marks, known).any(1)
    repeats = np.sum(np.unique_counts(marks[:, 0])[1] == 2)
    by_chance = 2 * (repeats + 1) * len(known) / len(marks)
    return found & (found.sum() >= min(3 + 3 * by_chance, len(marks) / 20))


def packed(*marks: np.ndarray) -> str:
    """The different marks among arrays of any shape, as text. A mark of 0 is none."""
    found = np.unique(np.concatenate([each.ravel() for each in marks]))
    return base64.b64encode(found[found > 0].astype("<u8").tobytes()).decode()


def unpacked(text: str) -> np.ndarray:
    """The marks that were `packed`."""
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8")


def digest_of(predictions: Predictions) -> str:
    """All that a calibration of format 2 kept of its examples."""
    confidence = np.sort(predictions.confidence.astype(np.float32))
    return hashlib.sha256(confidence.tobytes()).hexdigest()[:12]


def _marks(predictions: Predictions) -> np.ndarray:
    """`[N, 3]`: of each row's probabilities, in any order of classes; and `in_context`."""
    probs = predictions.confidence[:, None] if predictions.scores is None else predictions.probs
    chunks = np.array_split(probs, -(-probs.size // _VALUES_PER_CHUNK))
    own = np.concatenate([scrambled(x.astype(np.float32).view(np.uint32)).sum(1) for x in chunks])
    return np.column_stack([own, in_context(own + predictions.right)])
