"""From arrays of scores to `Predictions`, refusing numbers that are not what they seem."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.evaluator import SUM_TOLERANCE
from camix.metrics.metric import YES_AND_NO
from camix.report.formats import is_number
from camix.tools.calibration.calibration import Calibration
from camix.tools.files.columns import canonical, respelt, shortened
from camix.tools.files.special_columns import Extras
from camix.tools.files.table_files import Labels, TableFile

_SLACK = 1e-3  # How far outside 0 to 1 a probability may be, from arithmetic or printing.


@dataclasses.dataclass
class Reading(TableFile):
    """A file of predictions that is being read.

    Attributes:
        logits: whether the user says that scores are logits.
        calibration: the one that is to be applied, if the file's own labels are not to be read.
        extras: its weights and groups, and so on.
        scores: the columns or the arrays that held the scores.
        names_classes: whether the file says which class each score is for.
        positive: of two classes, the one whose score is all that the file holds.
        rivals: the labels in other orders that the rows' names suggest, for `check_labels`.
    """

    logits: bool = False
    calibration: Calibration | None = None
    extras: Extras = dataclasses.field(default_factory=Extras)
    scores: list[str] = dataclasses.field(default_factory=list)
    names_classes: bool = True
    positive: str = ""
    rivals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def note_scores(self, names: Sequence[str]) -> None:
        """Records where the scores are. The note is completed by whatever interprets them."""
        self.scores += names
        self.notes.append(shortened(names))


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
    values = _fractions(reading, values, "the probability", advice)
    # Rounded, so that 1 − 0.2 is the 0.8 that a file with both columns would hold.
    rest = (1 - values).round(15 if values.dtype == np.float64 else 7)
    return Predictions.from_probs(np.stack([rest, values], -1), columns, pairs[0])


def from_top_labels(
    reading: Reading, predicted: Labels, confidence: np.ndarray, labels: Labels
) -> Predictions:
    """From each row's predicted class, and the `confidence [N]` in it."""
    if reading.logits:
        raise InputError(f"{reading.path} has only a confidence for each row. Leave out --logits.")
    confidence = _fractions(reading, confidence, "confidence")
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
    """1 or 100, if `values [M, N, K]` are probabilities whose every row has that sum; else 0."""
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
            raise reading.fault(
                wrong, f" must hold probabilities that sum to {total}. Fix or drop it."
            )
    if negative.any() or values.max() > 1 + _SLACK:
        advice = "If they are logits or log-probabilities, pass --logits."
        raise InputError(f"The rows of {reading.path} are not probabilities. {advice}")
    raise reading.fault(
        _misses(values, 1),
        " does not sum to 1, nor do most. Give every class's column and no other column of "
        "numbers. If the classes were scored one by one, divide each row by its sum.",
    )


def _fractions(reading: Reading, values: np.ndarray, what: str, advice: str = "") -> np.ndarray:
    """One column `[N]` as fractions. It is in percent if most of it is above 1."""
    is_percent = not advice and np.mean(values > 1 + _SLACK) > 0.5 and what == "confidence"
    fractions = values / 100 if is_percent else values
    if (outside := ~((fractions >= -_SLACK) & (fractions <= 1 + _SLACK))).any():
        advice = advice or " If the column is in percent, divide it by 100."
        raise reading.fault(
            outside, f": {what} is {values[outside][0]:g}, not from 0 to 1.{advice}"
        )
    reading.notes[-1] += ", in percent" if is_percent else ""
    return fractions.clip(0, 1)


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
        if "0" not in labels.names or numbers != [*range(1, count + 1)]:  # R's V1 is column 0.
            return numbers
    if "0" not in labels.names and {"1", str(count)} <= set(labels.names):
        reading.notes.append("labels count from 1")
        return range(1, count + 1)
    reading.notes.append("labels count from 0")
    return range(count)
