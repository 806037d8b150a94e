"""From columns of numbers and labels to `Predictions`, refusing what is not what it seems.

Tables that give each score's class beside it, as timm's and transformers' pipelines' do.
"""

import ast
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from camix.csv_text import is_number
from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.evaluator import SUM_TOLERANCE
from camix.metrics.reliability import YES_AND_NO
from camix.tools.files import tables
from camix.tools.files.columns import canonical, respelt
from camix.tools.files.reading import Labels, Reading, shortened

_SLACK = 1e-3  # How far outside 0 to 1 a probability may be, from arithmetic or printing.


def from_classes(
    reading: Reading, values: np.ndarray, classes: Sequence[str], labels: Labels, named_logits: bool
) -> Predictions:
    """From `values [M, N, K]`. `classes` names the K columns, or is empty if nothing does.

    They are logits if the file names them so, or else if the user says so and they can be.
    """
    if (unsound := ~np.isfinite(values.max(-1)).all(0)).any():  # A logit may be −∞.
        raise reading.fault(unsound, " holds NaN or infinity.")
    are_logits, total = named_logits or reading.logits, common_total(values)
    if are_logits and total and (values.shape[1] > 1 or not named_logits):
        raise InputError(
            f"Every row of {reading.path} sums to {total}, so these are probabilities"
            f"{' in percent' * (total == 100)} and not logits. "
            + ("Call them probs." if named_logits else "Leave out --logits.")
        )
    if not are_logits:
        values = _probabilities(reading, values, total)
    unit = "logits" if are_logits else "probabilities" + (" in percent" if total == 100 else "")
    members = f" from {len(values)} members" if len(values) > 1 else ""
    reading.notes[-1] += f" as {unit} of {values.shape[-1]} classes{members}"
    reading.names_classes = bool(classes)
    if reading.calibration:
        names, columns = [*map(canonical, classes)], labels.codes
    else:
        names, columns = _columns_of(reading, labels, classes, values.shape[-1])
    make = Predictions.from_logits if are_logits else Predictions.from_probs
    return make(values, columns, names)


def from_one_column(
    reading: Reading, values: np.ndarray, labels: Labels, are_logits: bool, of_class: str = ""
) -> Predictions:
    """Two classes, from the probability or log-odds `[N]` of one: `of_class`, if it is named."""
    spelt = {name.casefold(): name for name in labels.names}
    pairs = [[spelt.get(x, x) for x in pair] for pair in YES_AND_NO if set(spelt) <= set(pair)]
    if of_class:
        positive = spelt.get(canonical(of_class).casefold(), of_class)
        others = [name for name in labels.names if name != positive]
        pairs = [[*(others or ["other"]), positive]] if len(others) < 2 else []
    if len(labels.names) > 2:
        raise InputError(
            f"{reading.path} has one score for each row, but {len(labels.names)} classes. Add the "
            "predicted class as pred_label, or give a column for each class."
        )
    if not pairs:
        raise InputError(
            f"{reading.path} does not say whether its score is for {' or '.join(labels.names)}. "
            f"Name the column after that class, as in prob_{labels.names[-1]} or "
            f"prob_{labels.names[0]}."
        )
    reading.positive = pairs[0][1]
    if not (sound := np.isfinite(values)).all():
        raise reading.fault(~sound, " holds NaN or infinity.")
    reading.notes[-1] += f" as the {'logit' if are_logits else 'probability'} of {pairs[0][1]}"
    columns = (labels.text == pairs[0][1]).astype(np.int32)
    if are_logits:
        return Predictions.from_logits(np.stack([0 * values, values], -1), columns, pairs[0])
    advice = " If these are logits, pass --logits." if values.min() < 0 else ""
    values = _shares(reading, values, "the probability", advice)
    # Rounded, so that 1 − 0.2 is the 0.8 that a file with both columns would hold.
    rest = (1 - values).round(15 if values.dtype == np.float64 else 7)
    return Predictions.from_probs(np.stack([rest, values], -1), columns, pairs[0])


def from_top_labels(
    reading: Reading, predicted: Labels, confidence: np.ndarray, labels: Labels
) -> Predictions:
    """From each row's predicted class, and the `confidence [N]` in it."""
    if reading.logits:
        raise InputError(f"{reading.path} has only a confidence for each row. Leave out --logits.")
    confidence = _shares(reading, confidence, "confidence")
    if (expected := reading.calibration) and len(labels.names) == 2 and not expected.is_top_label:
        return _from_top_of_two(reading, predicted, confidence, labels)
    labels = predicted if expected else labels
    # Class numbers, as opposed to names, are whole and not negative, in both columns alike.
    are_numbers = any(all(map(str.isdigit, each.names)) for each in (labels, predicted))
    for each in (labels, predicted):
        looks_numeric = all(is_number(name) or name.lower() == "nan" for name in each.names)
        stray = np.array([not name.isdigit() for name in each.names])[each.codes]
        if (are_numbers or looks_numeric) and stray.any():
            raise reading.fault(
                stray,
                f": the label {str(each.text[stray][0])!r} is not a class number (0, 1, ...). Use "
                "class numbers throughout, or names throughout.",
            )
    unmatched = {name.casefold() for name in set(labels.names) - set(predicted.names)}
    for name in set(predicted.names) - set(labels.names):
        if name.casefold() in unmatched:
            raise InputError(f"{reading.path} spells the class {name!r} in two letter cases.")
    classes = sorted({*labels.names, *predicted.names})
    true, guesses = (np.searchsorted(classes, x.names)[x.codes] for x in (labels, predicted))
    return Predictions.from_top_labels(guesses, confidence, true, classes)


def _from_top_of_two(
    reading: Reading, predicted: Labels, confidence: np.ndarray, labels: Labels
) -> Predictions:
    """Of a calibration's two classes, the one that is not predicted has the rest."""
    if (stray := ~np.isin(predicted.text, labels.names)).any():
        found, known = str(predicted.text[stray][0]), " and ".join(labels.names)
        raise reading.fault(stray, f" predicts {found!r}, and the calibration knows {known}.")
    if (confidence < 0.5).any():
        remedy = f"If it is one class's probability, name it so, as in prob_{labels.names[1]}."
        raise reading.fault(confidence < 0.5, f" has a confidence under a half. {remedy}")
    is_predicted = predicted.text[:, None] == np.array(labels.names)
    probs = np.where(is_predicted, confidence[:, None], 1 - confidence[:, None])
    return Predictions.from_probs(probs, labels.codes, labels.names)


def common_total(values: np.ndarray) -> int:
    """1 or 100, if `values [M, N, K]` are shares whose every row has that sum; else 0."""
    fits = (total for total in (1, 100) if not _misses(values, total).any())
    return next(fits, 0) if values.min() >= -_SLACK else 0


def _misses(values: np.ndarray, total: int) -> np.ndarray:
    """The rows `[N]` whose sum is further from `total` than the digits written can explain."""
    excess = values.sum(-1, dtype=np.float64) - total
    if (np.abs(excess) <= total * SUM_TOLERANCE + 1e-6).all():
        return np.zeros(values.shape[1], bool)
    sample = values[:, :: max(values.size // 2**18, 1)].astype(np.float64)
    digits = range(1 if total == 1 else 0, 8)
    exact = (d for d in digits if np.allclose(sample, sample.round(d), rtol=1e-6, atol=0))
    half_unit = 10.0 ** -next(exact, 8) / 2
    # A value that is written as 0 can have been rounded down, but not up.
    rounded = np.where(excess > 0, np.count_nonzero(values, axis=-1), values.shape[-1])
    tolerance = np.clip(rounded * half_unit, total * SUM_TOLERANCE, total / 2)
    return (np.abs(excess) > tolerance + 1e-6).any(0)


def _probabilities(reading: Reading, values: np.ndarray, total: int) -> np.ndarray:
    if total:
        values = values / 100 if total == 100 else values
        return values.clip(0, 1) if values.max() > 1 or values.min() < 0 else values
    negative = (values.min(-1) < -_SLACK).any(0)
    for total in (1, 100):
        if (wrong := _misses(values, total) | negative).mean() <= 0.5:
            raise reading.fault(wrong, f" is not shares that sum to {total}. Mend or drop it.")
    if negative.any() or values.max() > 1 + _SLACK:
        advice = "If they are logits or log-probabilities, pass --logits."
        raise InputError(f"The rows of {reading.path} are not probabilities. {advice}")
    raise reading.fault(
        _misses(values, 1),
        " does not sum to 1, nor do most. Give every class's column and no other column of "
        "numbers. If the classes were scored one by one, divide each row by its sum.",
    )


def _shares(reading: Reading, values: np.ndarray, what: str, advice: str = "") -> np.ndarray:
    """One column `[N]` as fractions. It is in percent if most of it is above 1."""
    is_percent = not advice and np.mean(values > 1 + _SLACK) > 0.5 and what == "confidence"
    shares = values / 100 if is_percent else values
    if (outside := ~((shares >= -_SLACK) & (shares <= 1 + _SLACK))).any():
        advice = advice or " If the column is in percent, divide it by 100."
        raise reading.fault(
            outside, f": {what} is {values[outside][0]:g}, not from 0 to 1.{advice}"
        )
    reading.notes[-1] += ", in percent" if is_percent else ""
    return shares.clip(0, 1)


def _columns_of(
    reading: Reading, labels: Labels, classes: Sequence[str], count: int
) -> tuple[list[str], np.ndarray]:
    """The classes' names, and each row's column `[N]`: by name, or else by number."""
    names = [canonical(name) for name in classes]
    by_name = {name: index for index, name in enumerate(names)}
    loosely = {plain(name): index for index, name in enumerate(names) if not is_number(name)}
    loosely = loosely if len(loosely) == count else {}
    found = [by_name.get(name, loosely.get(plain(name), -1)) for name in labels.names]
    if max(found) < 0 and not any(map(str.isdigit, names)):
        numbers = _numbers_of(reading, labels, names, count)
        by_number = {str(number): index for index, number in enumerate(numbers)}
        found = [by_number.get(name, -1) for name in labels.names]
        names = names or [*by_number]
    if (unknown := np.array(found)[labels.codes] < 0).any():
        is_from_1 = "0" in names and "0" not in labels.names and str(count) in labels.names
        raise reading.fault(
            unknown,
            f": the label {str(labels.text[unknown][0])!r} is none of the classes "
            f"{shortened(names)}."
            + (" If the labels count from 1, subtract 1 from them." if is_from_1 else ""),
        )
    return [*respelt(names, labels.names)], np.array(found)[labels.codes]


def _numbers_of(reading: Reading, labels: Labels, names: list[str], count: int) -> Sequence[int]:
    """The label that each column stands for, where labels are numbers and columns are not."""
    endings = [re.fullmatch(r"(.*?)(\d+)", name) for name in names]
    if names and all(endings) and len({end[1] for end in endings if end}) == 1:
        numbers = [int(end[2]) for end in endings if end]  # As in class_0, class_1.
        if "0" not in labels.names or numbers != [*range(1, count + 1)]:  # R's V1 is a place.
            return numbers
    if "0" not in labels.names and {"1", str(count)} <= set(labels.names):
        reading.notes.append("labels count from 1")
        return range(1, count + 1)
    reading.notes.append("labels count from 0")
    return range(count)


_CLASS_WORDS, _SCORE_WORDS = ("index", "label", "class"), ("prob", "score", "confidence")
_RECORDS = re.compile(r"""\[?\s*\{\s*['"](label|score)['"]\s*:""")


def read(reading: Reading, frame: pd.DataFrame, labels: Labels) -> Predictions | None:
    """From `index_0, prob_0, index_1, ...`, or from cells of `{label, score}`; else None."""
    if nested := [name for name in frame if _RECORDS.match(str(frame[name].iloc[0]))]:
        columns = _unnested(reading, frame[nested])
        classes, values, used = [*columns][::2], [*columns][1::2], nested
    else:
        columns, sets = frame, _pairs([*frame])
        if not sets:
            return None
        # Of classes' numbers and their names, those in the labels' form are read.
        best = max(sets, key=lambda x: len({*map(str, frame[min(x)][:100])} & {*labels.names}))
        classes, values = [*best], [*best.values()]
        used = [*{name: None for pairs in sets for pair in pairs.items() for name in pair}]
    numbers = np.stack([tables.numbers(columns[name], reading.path) for name in values], -1)
    each = [reading.labels(columns[name]).spelt_as(labels.names) for name in classes]
    names = sorted({name for own in each for name in own.names}, key=lambda x: x.zfill(20))
    place_of = {name: place for place, name in enumerate(names)}
    places = np.stack([np.array([*map(place_of.get, x.names)])[x.codes] for x in each], -1)
    are_marks = names == ["0", "1"] and (np.diff(numbers) > 0).any() and not nested
    if are_marks or (np.diff(np.sort(places)) == 0).any():  # Such as labels that are one-hot.
        return None
    reading.scores += used
    reading.notes.append(f"{shortened(used)}, each score with its class,")
    if len(names) == len(classes) > 1:
        in_order = np.take_along_axis(numbers, places.argsort(-1), -1)
        return from_classes(reading, in_order[None], names, labels, False)
    reading.notes[-1] += " by the highest alone, since some classes are missing"
    top = np.take_along_axis(places, numbers.argmax(-1)[:, None], -1)[:, 0]
    return from_top_labels(reading, Labels(top, names), numbers.max(-1), labels)


def _pairs(names: list[str]) -> list[dict[str, str]]:
    """Each set of numbered columns of classes, with the column of each one's score."""
    sets: dict[tuple[str, str], dict[str, str]] = {}
    numbered = {plain(name): name for name in names if re.search(r"\d", name)}
    in_order = sorted(numbered, key=lambda key: key.zfill(40))
    for key, ours, theirs in itertools.product(in_order, _CLASS_WORDS, _SCORE_WORDS):
        if ours in key and (partner := numbered.get(key.replace(ours, theirs))):
            sets.setdefault((ours, theirs), {})[numbered[key]] = partner
    # A lone pair, as `class_1` and `prob_1` are, is a ranking only if it is a record's.
    return [x for x in sets.values() if len(x) > 1 or min(x).endswith(".label")]


def _unnested(reading: Reading, frame: pd.DataFrame) -> pd.DataFrame:
    """A label's column and a score's for each record of a row, from Python's text or JSON."""
    rows = []
    for line, *cells in frame.itertuples():
        try:
            found = [ast.literal_eval(cell) for cell in cells]
            records = [x for own in found for x in (own if isinstance(own, list) else [own])]
            rows.append([x[key] for x in records for key in ("label", "score")])
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError) as error:
            raise InputError(
                f"Line {line} of {reading.path} must hold a label and a score for each class, as "
                "the first row does."
            ) from error
    found = pd.DataFrame(rows, frame.index)
    return found.rename(columns=lambda i: f"{('label', 'score')[i % 2]} {i // 2 + 1}")
