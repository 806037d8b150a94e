"""Finds the scores among a table's columns, by their roles."""

import re

import numpy as np
import pandas as pd

from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.tools.calibration.from_arrays import MARKS, marked_classes
from camix.tools.files import extras, scores, tables
from camix.tools.files.columns import canonical, role_of
from camix.tools.files.reading import (
    Labels,
    Reading,
    check_is_no_prediction,
    find_truth,
    has_fractions,
    shortened,
)
from camix.tools.files.scores import read

# Beside a mark such as `prob`, these name a score's source and no class, as in `oof_prob`.
_NO_CLASS = (
    r"(?:(?:oof|cv|val|valid|validation|test|holdout|y|pred|predicted|model|raw|mean|avg|ensemble"
    r"|final|calibrated|risk|pos|xgb|xgboost|lgb|lgbm|catboost|rf|lr|svm|nn)[\s_.-]*)+"
)


def interpret(reading: Reading, frame: pd.DataFrame, labels: Labels | None = None) -> Predictions:
    """The predictions in `frame`, whose true labels are in it unless they are given."""
    if labels is not None:
        extras.take(reading, frame, labels)
        return _Columns(reading, frame, labels).read()
    truth, labels = find_truth(reading, frame)
    reading.notes.append(f"{truth} as the true label")
    del frame[truth]
    extras.take(reading, frame, labels)
    predictions = _Columns(reading, frame, labels).read()
    check_is_no_prediction(reading, truth, labels, predictions, unread=frame)
    return predictions


class _Columns:
    """A table less its true labels. Scores are taken out of `frame` as they are read."""

    def __init__(self, reading: Reading, frame: pd.DataFrame, labels: Labels) -> None:
        self.reading, self.frame, self.labels = reading, frame, labels
        classes = set(map(plain, labels.names))
        self.of_classes = [name for name in frame if plain(canonical(name)) in classes]
        self.roles = {name: role_of(name) for name in frame if name not in self.of_classes}
        self.unassigned = [name for name in self._having(None) if _starts_as_number(frame[name])]

    def read(self) -> Predictions:
        """Tries scores beside their classes; a column for each class; and one score a row."""
        if (found := read(self.reading, self.frame, self.labels)) is not None:
            return found
        marked, named_logits = self._marked()
        # Beside a predicted class and its confidence, `score_a` and `score_b` may be anything.
        has_top = self._having("confidence") and self._having("prediction")
        if len(marked) > 1 and (named_logits or not has_top or self._are_scores([*marked])):
            return self._from_classes(marked, named_logits)
        singles = self._having(
            *["logit"] * self.reading.logits, "confidence", "probability", "logit"
        )
        # Keras's `y_pred` is a probability, unless another column is.
        singles = singles or [x for x in self._having("prediction") if has_fractions(self.frame[x])]
        numeric = self._numeric()
        is_complete = len(self.of_classes) >= max(len(self.labels.names), 2)
        if len(numeric) > 1 and (not singles or (is_complete and self._are_scores(numeric))):
            return self._from_unmarked(numeric)
        for name, of_class in marked.items() if len(marked) == 1 else ():
            if plain(of_class) in map(plain, self.labels.names):
                return self._from_binary(name, named_logits, of_class)
            if not singles:
                is_class = not re.fullmatch(_NO_CLASS, of_class, re.IGNORECASE)
                return self._from_binary(name, named_logits, of_class if is_class else "")
        if singles:
            return self._from_one_score(singles[0])
        if numeric and (self.of_classes or len(self.frame.columns) == 1):
            return self._from_binary(numeric[0], False, *self.of_classes)
        raise InputError(
            f"{self.reading.path} needs a column for each class, as prob_cat and prob_dog; or "
            "pred_label and confidence; or, for two classes, y_prob. Beside the labels it has: "
            f"{shortened(list(self.frame))}."
        )

    def _having(self, *roles: str | None) -> list[str]:
        return [name for role in roles for name in self.roles if self.roles[name] == role]

    def _marked(self) -> tuple[dict[str, str], bool]:
        """The class of each column in the best set of marked ones, and whether it says logit."""
        # Of several sets, the first mark's is read; with --logits, the last's.
        marks = MARKS[::-1] if self.reading.logits else MARKS
        sets = {mark: marked_classes(self.unassigned, mark) for mark in marks}
        mark = max(sets, key=lambda mark: min(len(sets[mark]), 2))
        return sets[mark], mark == MARKS[-1]

    def _numeric(self) -> list[str]:
        """The columns that could be classes'. Strays are left out if only the rest sum to 1."""
        found = {*self.of_classes, *self.unassigned}
        names = [name for name in self.frame if name in found]
        has_strays = 1 < len(self.of_classes) < len(names) and not self.reading.logits
        if has_strays and self._are_scores(self.of_classes) and not self._are_scores(names):
            return self.of_classes
        return names

    def _are_scores(self, names: list[str]) -> bool:
        return self.reading.logits or bool(scores.common_total(self._numbers(self.frame[names])))

    def _from_classes(self, classes: dict[str, str], named_logits: bool) -> Predictions:
        values = self._numbers({name: self.frame.pop(name) for name in classes})
        self.reading.notes.append(shortened(list(classes)))
        self.reading.scores += classes
        return scores.from_classes(
            self.reading, values, [*classes.values()], self.labels, named_logits
        )

    def _from_unmarked(self, names: list[str]) -> Predictions:
        classes = {name: re.sub(r"\s*\(?%\)?$", "", name) for name in names}
        predictions = self._from_classes(classes, False)
        # A stray column of numbers would break the sum of probabilities, but not of logits.
        unused = np.bincount(predictions.labels, minlength=len(names)) == 0
        are_numbered = names == [str(index) for index in range(len(names))]
        if self.reading.logits and unused.any() and not (are_numbered or self.reading.calibration):
            raise InputError(
                f"No row of {self.reading.path} has the label of the column "
                f"{names[unused.argmax()]!r}. Remove it if it is no class's; or else mark each "
                f"class's column, as in logit_{names[0]}."
            )
        return predictions

    def _from_one_score(self, name: str) -> Predictions:
        """One number a row is the confidence in a predicted class, or one of two classes' share."""
        reading, role, column = self.reading, self.roles[name], self.frame[name]
        named_logits = role == "logit"
        reading.scores.append(name)
        if str(column.iloc[0]).startswith("["):  # A list in each cell, as pandas writes one.
            lists = column.astype(str).str.strip("[] ").str.split(r"[,;\s]+", expand=True)
            reading.notes.append(name)
            values = self._numbers(lists.add_prefix(f"{name} "))
            return scores.from_classes(reading, values, [], self.labels, named_logits)
        guesses = [x for x in self._having("prediction", "class", "label", "truth") if x != name]
        if role == "confidence" and not guesses:
            raise InputError(
                f"{reading.path} has {name} but no predicted class. Add that as pred_label; or, if "
                f"{name} is the probability of class 1, call it y_prob."
            )
        if role == "logit" or not guesses:
            return self._from_binary(name, named_logits)
        predicted = reading.labels(self.frame[guesses[0]]).spelt_as(self.labels.names)
        values, expected = tables.numbers(column, reading.path), reading.calibration
        if expected and not expected.is_top_label and not reading.is_top_score(column):
            return self._from_binary(name, named_logits)
        if not expected and len({*self.labels.names, *predicted.names}) == 2 and values.min() < 0.5:
            # The predicted one of two classes has at least half, so this may be one class's share.
            favoured = str(predicted.text[values.argmax()]) if len(predicted.names) == 2 else ""
            is_favoured = predicted.text == favoured
            is_split = values[~is_favoured].max() <= values[is_favoured].min(initial=np.inf)
            if is_split and role != "confidence":
                return self._from_binary(name, named_logits, favoured)
            if role != "confidence" or np.array_equal(values > 0.5, predicted.text == "1"):
                raise reading.fault(
                    values < 0.5,
                    f": {name} is under a half, which the predicted one of two classes cannot be. "
                    "If it is the probability of class 1, call it prob_1.",
                )
        if self.roles[guesses[0]] == "label":  # In a calibrated copy, it would pass for the truth.
            reading.scores.append(guesses[0])
        reading.notes.append(f"{guesses[0]} as the predicted class; {name} as its confidence")
        return scores.from_top_labels(reading, predicted, values, self.labels)

    def _from_binary(self, name: str, named_logits: bool, of_class: str = "") -> Predictions:
        self.reading.notes.append(name)
        self.reading.scores.append(name)
        values = tables.numbers(self.frame.pop(name), self.reading.path)
        return scores.from_one_column(
            self.reading, values, self.labels, named_logits or self.reading.logits, of_class
        )

    def _numbers(self, columns: pd.DataFrame | dict[str, pd.Series]) -> np.ndarray:
        """The K columns as `[1, N, K]`."""
        return np.stack([tables.numbers(x, self.reading.path) for _, x in columns.items()], -1)[
            None
        ]


def _starts_as_number(column: pd.Series) -> bool:
    cells = column[:100].astype(str)
    return cells.str.fullmatch(r"[\d\s.,%eE+\-\N{MINUS SIGN}]*\d[\s%]*|-inf", case=False).any()
