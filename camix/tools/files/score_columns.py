"""Finds the scores among a file's columns and arrays. docs/scoring.md lists the forms."""

import ast
import itertools
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from camix.data.source import plain
from camix.errors import InputError
from camix.metrics import Predictions
from camix.report.formats import is_number
from camix.tools.calibration.from_arrays import MARKS, marked_classes
from camix.tools.files.columns import canonical, may_group, respelt, role_of, shortened
from camix.tools.files.score_values import (
    Reading,
    common_total,
    from_classes,
    from_one_column,
    from_top_labels,
)
from camix.tools.files.special_columns import check_length, drop_other_lengths, has_fractions
from camix.tools.files.table_files import Labels, holds_arrays, read_array

# Beside a mark such as `prob`, these name a score's source and no class, as in `oof_prob`.
_NO_CLASS = (
    r"(?:(?:oof|cv|val|valid|validation|test|holdout|y|pred|predicted|model|raw|mean|avg|ensemble"
    r"|final|calibrated|risk|pos|xgb|xgboost|lgb|lgbm|catboost|rf|lr|svm|nn)[\s_.-]*)+"
)
_CLASS_WORDS, _SCORE_WORDS = ("index", "label", "class"), ("prob", "score", "confidence")
_RECORDS = re.compile(r"""\[?\s*\{\s*['"](label|score)['"]\s*:""")


def read_scores(reading: Reading, labels: Labels | None, skips_unclear: bool) -> Predictions:
    """The predictions in a file whose true `labels` are known, or that has a calibration instead.

    With `skips_unclear`, weights and groups that cannot be read are left out.
    """
    classes, candidates = _take_class_names(reading), _score_candidates(reading)
    wide = [name for name in candidates if name in reading.others]
    values = _read_wide(reading, wide) if wide else None
    if labels is None:  # These stand in for them, and only say what the classes are.
        assert reading.calibration
        lengths = (len(reading.columns[name]) for name in candidates or reading.columns)
        rows = max(lengths, default=0) if values is None else values.shape[1]
        names = [*map(canonical, reading.calibration.class_names)]
        labels = Labels(np.zeros(rows, np.int32), names)
    if not len(labels.codes):
        raise InputError(f"{reading.path} has no rows, or no labels.")
    if reading.lines is not None:
        check_length(reading, len(reading.lines), labels)
    drop_other_lengths(reading, labels, [] if wide else candidates)
    for name in reading.extras.take_from(reading, labels, skips_unclear):
        is_groups = may_group(name) and not has_fractions(reading.columns[name])
        if reading.calibration and (is_groups or role_of(name) == "weight"):
            del reading.columns[name]  # Without labels, nothing else would tell these from scores.
    if values is not None:
        return _from_wide(reading, wide[0], values, classes, labels)
    if holds_arrays(reading.path) and any(map(role_of, candidates)):
        # An archive may hold anything beside the array that is named as its scores.
        reading.columns = {name: x for name, x in reading.columns.items() if role_of(name)}
    ranked = _from_ranking(reading, labels)
    return _ScoreColumns(reading, labels).read() if ranked is None else ranked


def is_top_score(reading: Reading, column: pd.Series) -> bool:
    """Whether a column scores the predicted class, which beside it may be called `label`.

    Of two classes, that one never has under a half. Nor does a class that always wins.
    """
    name, reference = str(column.name), reading.calibration and reading.calibration.reference
    if role_of(name) != "probability" or plain(name).startswith("y"):
        return role_of(name) == "confidence"
    always_wins = reference and not reference.predicted[0]
    return not always_wins and bool(pd.to_numeric(column, "coerce").between(0.5, 1).all())


def _score_candidates(reading: Reading) -> list[str]:
    """The names that say that they hold scores, best first; or else those that say nothing."""
    roles = [*["logit"] * reading.logits, "probability", "logit", "prediction", "confidence"]
    found = [name for role in roles for name in reading.names if role_of(name) == role]
    return found or [name for name in reading.names if role_of(name) is None]


def _take_class_names(reading: Reading) -> list[str]:
    """An archive's names for the columns of its scores, if it has them."""
    names = [name for name in reading.names if plain(name) in ("classnames", "classes")]
    if not (names and holds_arrays(reading.path)):
        return []
    reading.columns = {name: x for name, x in reading.columns.items() if name not in names}
    reading.scores += names
    return read_array(reading.path, names[0]).astype(str).tolist()


def _read_wide(reading: Reading, names: list[str]) -> np.ndarray:
    """The first of these arrays, as scores `[M, N, K]`."""
    if not role_of(name := names[0]) and len(names) > 1:
        raise InputError(
            f"{shortened(names)} in {reading.path} could each be the scores. Call one of them "
            "probs, or logits."
        )
    values = read_array(reading.path, name)
    if values.ndim > 3 or values.dtype.kind not in "fiu" or not values.size or values.shape[-1] < 2:
        raise InputError(
            f"{name} in {reading.path} must be numbers shaped [N, K] or [M, N, K], with a column "
            f"for each of two or more classes; it is {values.dtype} {list(values.shape)}."
        )
    return values.reshape(-1, *values.shape[-2:])


def _from_wide(
    reading: Reading, name: str, values: np.ndarray, classes: list[str], labels: Labels
) -> Predictions:
    """From the array `name`, whose `values` are `[M, N, K]`."""
    check_length(reading, values.shape[1], labels, f"rows of {name}")
    are_named = not (reading.calibration or any(map(is_number, labels.names)))
    if (classes or are_named) and len(classes) != values.shape[-1]:
        raise InputError(f"{reading.path} needs an array class_names, for the columns of {name}.")
    if classes and not (reading.calibration or {*labels.names} <= {*map(canonical, classes)}):
        places = {str(place): name for place, name in enumerate(classes)}
        if all(map(str.isdigit, classes)) and {*labels.names} <= places.keys():  # As in Python.
            labels = labels._replace(names=[canonical(places[name]) for name in labels.names])
    reading.note_scores([name])
    return from_classes(reading, values, classes, labels, role_of(name) == "logit")


def _from_ranking(reading: Reading, labels: Labels) -> Predictions | None:
    """From `index_0, prob_0, index_1, ...`, or from cells of `{label, score}`; else None."""
    columns = reading.columns
    if nested := {name: x for name, x in columns.items() if _RECORDS.match(str(x.iloc[0]))}:
        columns = _unnested(reading, pd.DataFrame(nested))
        classes, values, used = [*columns][::2], [*columns][1::2], [*nested]
    else:
        if not (sets := _pairs([*columns])):
            return None
        # Of classes' numbers and their names, those in the labels' form are read.
        best = max(sets, key=lambda x: len({*map(str, columns[min(x)][:100])} & {*labels.names}))
        classes, values = [*best], [*best.values()]
        used = [*{name: None for pairs in sets for pair in pairs.items() for name in pair}]
    numbers = _stacked(reading, map(columns.__getitem__, values))[0]
    each = [_predicted(reading, columns[name], labels) for name in classes]
    names = sorted({name for own in each for name in own.names}, key=lambda x: x.zfill(20))
    place_of = {name: place for place, name in enumerate(names)}
    places = np.stack([np.array([*map(place_of.get, x.names)])[x.codes] for x in each], -1)
    are_indicators = names == ["0", "1"] and (np.diff(numbers) > 0).any() and not nested
    if are_indicators or (np.diff(np.sort(places)) == 0).any():  # Such as labels that are one-hot.
        return None
    reading.note_scores(used)
    reading.notes[-1] += ", each score with its class,"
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


def _unnested(reading: Reading, frame: pd.DataFrame) -> dict[str, pd.Series]:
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
    return dict(found.rename(columns=lambda i: f"{('label', 'score')[i % 2]} {i // 2 + 1}").items())


class _ScoreColumns:
    """Columns that are neither true labels nor extras. Scores are taken out as they are read.

    Attributes:
        of_classes: the columns that are named as a class is.
        roles: of each of the others.
        unassigned: the columns of numbers that have no role.
    """

    def __init__(self, reading: Reading, labels: Labels) -> None:
        self.reading, self.labels, self.columns = reading, labels, reading.columns
        classes = set(map(plain, labels.names))
        self.of_classes = [name for name in self.columns if plain(canonical(name)) in classes]
        self.roles = {name: role_of(name) for name in self.columns if name not in self.of_classes}
        self.unassigned = [x for x in self._having(None) if _starts_as_number(self.columns[x])]

    def read(self) -> Predictions:
        """Tries a column for each class, and then one score a row."""
        marked, named_logits = self._marked()
        # Beside a predicted class and its confidence, `score_a` and `score_b` may be anything.
        has_top = self._having("confidence") and self._having("prediction")
        if len(marked) > 1 and (named_logits or not has_top or self._are_scores([*marked])):
            return self._from_classes(marked, named_logits)
        preferred = ["logit"] if self.reading.logits else []
        singles = self._having(*preferred, "confidence", "probability", "logit")
        if not singles:  # Keras's `y_pred` is a probability, unless another column is.
            singles = [x for x in self._having("prediction") if has_fractions(self.columns[x])]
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
        if numeric and (self.of_classes or len(self.columns) == 1):
            return self._from_binary(numeric[0], False, *self.of_classes)
        raise InputError(
            f"{self.reading.path} needs a column for each class, as prob_cat and prob_dog; or "
            "pred_label and confidence; or, for two classes, y_prob. Beside the labels it has: "
            f"{shortened(self.reading.names)}."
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
        names = [name for name in self.columns if name in found]
        has_strays = 1 < len(self.of_classes) < len(names) and not self.reading.logits
        if has_strays and self._are_scores(self.of_classes) and not self._are_scores(names):
            return self.of_classes
        return names

    def _are_scores(self, names: list[str]) -> bool:
        columns = (self.columns[name] for name in names)
        return self.reading.logits or bool(common_total(_stacked(self.reading, columns)))

    def _from_classes(self, classes: dict[str, str], named_logits: bool) -> Predictions:
        values = _stacked(self.reading, map(self.columns.pop, classes))
        self.reading.note_scores([*classes])
        return from_classes(self.reading, values, [*classes.values()], self.labels, named_logits)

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
        """One number a row is the confidence in a predicted class, or a class's probability."""
        reading, role, column = self.reading, self.roles[name], self.columns[name]
        named_logits = role == "logit"
        if str(column.iloc[0]).startswith("["):  # A list in each cell, as pandas writes one.
            lists = column.astype(str).str.strip("[] ").str.split(r"[,;\s]+", expand=True)
            reading.note_scores([name])
            values = _stacked(reading, (lists[i].rename(f"{name} {i}") for i in lists))
            return from_classes(reading, values, [], self.labels, named_logits)
        guesses = [x for x in self._having("prediction", "class", "label", "truth") if x != name]
        if role == "confidence" and not guesses:
            raise InputError(
                f"{reading.path} has {name} but no predicted class. Add that as pred_label; or, if "
                f"{name} is the probability of class 1, call it y_prob."
            )
        if role == "logit" or not guesses:
            return self._from_binary(name, named_logits)
        predicted = _predicted(reading, self.columns[guesses[0]], self.labels)
        values, expected = reading.as_numbers(column), reading.calibration
        if expected and not expected.is_top_label and not is_top_score(reading, column):
            return self._from_binary(name, named_logits)
        if not expected and len({*self.labels.names, *predicted.names}) == 2 and values.min() < 0.5:
            # The predicted one of two classes has at least half, so this may be one class's.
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
        reading.scores.append(name)
        if self.roles[guesses[0]] == "label":  # In a calibrated copy, it would pass for the truth.
            reading.scores.append(guesses[0])
        reading.notes.append(f"{guesses[0]} as the predicted class; {name} as its confidence")
        return from_top_labels(reading, predicted, values, self.labels)

    def _from_binary(self, name: str, named_logits: bool, of_class: str = "") -> Predictions:
        self.reading.note_scores([name])
        values = self.reading.as_numbers(self.columns.pop(name))
        are_logits = named_logits or self.reading.logits
        return from_one_column(self.reading, values, self.labels, are_logits, of_class)


def _starts_as_number(column: pd.Series) -> bool:
    cells = column[:100].astype(str)
    return cells.str.fullmatch(r"[\d\s.,%eE+\-\N{MINUS SIGN}]*\d[\s%]*|-inf", case=False).any()


def _stacked(reading: Reading, columns: Iterable[pd.Series]) -> np.ndarray:
    """K columns of numbers as `[1, N, K]`."""
    return np.stack([*map(reading.as_numbers, columns)], -1)[None]


def _predicted(reading: Reading, column: pd.Series, labels: Labels) -> Labels:
    """Predicted classes, spelt as the `labels` are: `POSITIVE` is positive, and `LABEL_1` is 1."""
    found = reading.as_labels(column)
    names = respelt(found.names, labels.names)
    bare = [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in names]
    return found._replace(names=[*names] if {*names} & {*labels.names} else bare)
