"""What the readers of prediction files share: the user's flags, and what was understood.

Finds a table's true labels. It never chooses between two columns that could be them.

What the rows' names say of a file of labels, which is matched to predictions by its order.
"""

import dataclasses
import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from camix.csv_text import is_number
from camix.data.source import plain
from camix.errors import InputError, unknown
from camix.metrics import Predictions
from camix.tools.calibration.calibration import Calibration
from camix.tools.files import tables
from camix.tools.files.columns import NOT_NAMED, Columns, canonical, respelt, role_of


class Labels(NamedTuple):
    """A column of classes, as `codes [N]` into its distinct `names`."""

    codes: np.ndarray
    names: list[str]

    @property
    def text(self) -> np.ndarray:
        """Each row's name, `[N]`."""
        return np.array(self.names)[self.codes]

    def spelt_as(self, known: Sequence[str]) -> "Labels":
        """With the names as `known` has them, where `POSITIVE` is positive and `LABEL_1` is 1."""
        names = respelt(self.names, known)
        bare = [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in names]
        return self._replace(names=[*names] if {*names} & {*known} else bare)

    def means_the_same_as(self, other: "Labels") -> bool:
        """Whether the two are equal, or one numbers the classes that the other names."""
        if set(self.names) & set(other.names):
            return self.names == other.names and np.array_equal(self.codes, other.codes)
        pairs = np.unique(self.codes * len(other.names) + other.codes)
        return len(pairs) == len(self.names) == len(other.names)


@dataclasses.dataclass
class Reading:
    """One file being read.

    Attributes:
        lines: the line number of each of a table's rows.
        notes: what was understood; they become a line to show.
        calibration: the one that is to be applied, if the file's own labels are not to be read.
        scores: the columns or the array that held the scores.
        names_classes: whether the file says which class each score is for.
        is_header: what a table's header was found by.
        extras: its "weights", "groups", "seen" and "origin", as far as it has them.
        positive: of two classes, the one whose score is all that the file holds.
        rivals: the labels in other orders that the rows' names suggest, for `check_labels`.
        only_warns: whether weights and groups serve only a warning, so unclear ones are left out.
    """

    path: Path
    logits: bool = False
    columns: Columns = NOT_NAMED
    lines: Sequence[int] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    calibration: Calibration | None = None
    scores: list[str] = dataclasses.field(default_factory=list)
    names_classes: bool = True
    is_header: Callable[[list[str]], bool] | None = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    positive: str = ""
    rivals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    only_warns: bool = False

    @property
    def label_column(self) -> str:
        """The column of true labels, if the user has named it."""
        return self.columns.label

    def __str__(self) -> str:
        return f"Read {self.path}: {'; '.join(self.notes)}."

    def fault(self, rows: np.ndarray, message: str) -> InputError:
        """The error for the first of `rows [N]` that is true."""
        row = int(rows.argmax())
        if self.lines is None:
            return InputError(f"Row {row} of {self.path} (counting from 0){message}")
        return InputError(f"Line {self.lines[row]} of {self.path}{message}")

    def check_length(self, rows: int, labels: Labels | None, what: str = "rows") -> None:
        """Refuses another number of `rows` than there are `labels`, if those are given."""
        if labels and rows != len(labels.codes):
            raise InputError(f"{self.path} has {rows:,} {what} but {len(labels.codes):,} labels.")

    def labels(self, column: pd.Series) -> Labels:
        """A column of classes `[N]`, none of them empty."""
        return Labels(*tables.names(column, self.path))

    def stand_ins(self, rows: int) -> Labels:
        """Labels for so many `rows`, which only say what the calibration's classes are."""
        names = self.calibration.class_names if self.calibration else ()
        return Labels(np.zeros(rows, np.int32), [*map(canonical, names)])

    def ignored_truths(self, names: Sequence[str]) -> list[str]:
        """The columns to pass over as true labels. Beside a confidence, `label` is a prediction."""
        is_top_label = self.calibration and self.calibration.is_top_label
        roles = ["truth"] if is_top_label else ["truth", "label", "class"]
        return [x for x in names if role_of(x) in roles or plain(x) == plain(self.label_column)]

    def is_top_score(self, column: pd.Series) -> bool:
        """Whether a column scores the predicted class, which beside it may be called `label`.

        Of two classes, that one never has under a half. Nor does a class that always wins.
        """
        name, reference = str(column.name), self.calibration and self.calibration.reference
        if role_of(name) != "probability" or plain(name).startswith("y"):
            return role_of(name) == "confidence"
        always_wins = reference and not reference.predicted[0]
        return not always_wins and bool(pd.to_numeric(column, "coerce").between(0.5, 1).all())

    def is_text(self, name: str) -> bool:
        """Whether a column may hold classes, and so is to be read as it is written."""
        roles = ("truth", "label", "prediction", "class", "origin")
        return role_of(name) in roles or plain(name) == plain(self.label_column)

    def truth_candidates(self, names: Sequence[str]) -> list[str]:
        """Those of the columns or arrays whose name says that they could be the true labels."""
        if self.label_column:
            exact = [name for name in names if name == self.label_column]
            spellings = plain(self.label_column), plain(f"column {self.label_column}")
            if not (found := exact or [name for name in names if plain(name) in spellings]):
                raise unknown(f"--label-column in {self.path}:", self.label_column, names)
            return found[:1]
        roles = {name: role_of(name) for name in names}
        found = [name for role in ("truth", "label") for name in names if roles[name] == role]
        class_is_predicted = "confidence" in roles.values() and "prediction" not in roles.values()
        return found or [
            name for name in names if roles[name] == "class" and not class_is_predicted
        ]

    def one_truth(self, candidates: dict[str, Labels], names: Sequence[str]) -> str:
        """The true labels' column. Candidates that differ are refused, never chosen among."""
        if not candidates:
            raise InputError(
                f"{self.path} has nothing called true_label, y_true or label. It has: "
                f"{shortened(names)}. Name the true labels with --label-column=NAME, or give "
                "them in a file of their own with --labels=FILE."
            )
        first, *others = candidates
        for other in others:
            if not candidates[first].means_the_same_as(candidates[other]):
                raise self.two_truths(first, other)
        return first

    def two_truths(self, first: str, second: str) -> InputError:
        """The error for two columns that could each be the truth."""
        return InputError(
            f"In {self.path}, {first} and {second} could each be the true label. Say which, as in "
            f"--label-column={shlex.quote(first)} or --label-column={shlex.quote(second)}."
        )


def shortened(names: Sequence[str]) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= 12 else [*names[:6], "...", names[-1]])


def find_truth(reading: Reading, frame: pd.DataFrame) -> tuple[str, Labels]:
    """The name and the contents of the column of true labels."""
    named = reading.truth_candidates(list(frame))
    likely = [name for name in named if not has_fractions(frame[name])] or named[:1]
    candidates = {name: reading.labels(frame[name]) for name in likely[:1]}
    for name in likely[1:]:  # A class that is called "y" or "true" has a column of that name.
        if name not in candidates[likely[0]].names and frame[name].notna().any():
            candidates[name] = reading.labels(frame[name].astype(object).fillna(""))
    name = reading.one_truth(candidates, list(frame))
    return name, candidates[name]


def check_is_no_prediction(
    reading: Reading, truth: str, labels: Labels, predictions: Predictions, unread: pd.DataFrame
) -> None:
    """Refuses a `label` that may be the predicted class, as a pipeline of transformers calls it.

    It may if it goes with the only score; or if it is always right, and an unread column holds
    classes too, under a name that the table of roles lacks.
    """
    if reading.label_column or role_of(truth) == "truth":
        return
    is_unpredicted = predictions.predicted.all() and (predictions.labels == 0).sum() >= 5
    if reading.positive and is_unpredicted and reading.scores == ["score"]:
        raise InputError(
            f"In {reading.path}, score is never under a half, so {truth} seems to be the predicted "
            "class and score its own. Give the true labels with --labels=FILE; or, if these are "
            f"they, add --label-column={shlex.quote(truth)}."
        )
    if not predictions.right.all():
        return
    classes = {*predictions.class_names, *labels.names}
    for name, column in unread.items():
        if role_of(name) in (None, "class") and column.notna().all() and not has_fractions(column):
            other = reading.labels(column)
            if set(other.names) <= classes and not labels.means_the_same_as(other):
                raise reading.two_truths(truth, name)


def has_fractions(column: pd.Series) -> bool:
    """Whether a column begins with numbers that are not whole, and so holds no classes."""
    values = (canonical(str(value).rstrip("% ")) for value in column[:1000].dropna())
    return any(is_number(value) and not value.lstrip("-").isdigit() for value in values)


Ids = Mapping[str, np.ndarray]  # By its name, each column `[N]` that may name the rows.
_MANY_ROWS = 100_000  # Sorting more names takes a while, so it needs a reason.


def ids_in(columns: pd.DataFrame | Mapping[str, np.ndarray]) -> Ids:
    """The columns of text or whole numbers whose first values all differ."""
    found = {str(name): np.asarray(x) for name, x in columns.items() if np.ndim(x) == 1}
    found = {name: x for name, x in found.items() if x.dtype.kind in "iuOUS"}
    return {name: x for name, x in found.items() if pd.Index(x[:1000]).is_unique}


def check_same_order(ours: Ids, theirs: Ids, path: Path, labels: Path) -> None:
    """Refuses two columns with the same names in other orders. Bare numbers could be anything."""
    for (name, x), (other, y) in itertools.product(ours.items(), theirs.items()):
        is_comparable = plain(name) == plain(other) or {x.dtype.kind, y.dtype.kind} <= {*"OUS"}
        if is_comparable and not np.array_equal(x, y) and not plain(name).startswith("unnamed"):
            x, y = x.astype(str), y.astype(str)
            if x[0] in y and (x != y).any() and {*x} == {*y}:
                raise InputError(
                    f"{path} and {labels} have their rows in different orders, as {name} shows. "
                    "Sort both by that column, or join them into one table."
                )


def other_orders(
    ours: Ids, theirs: Ids, predictions: Predictions, labels: Path
) -> dict[str, np.ndarray]:
    """The labels `[N]` as they would lie had either file been sorted by its names, or both."""
    if len(predictions) > _MANY_ROWS and predictions.gaps.mean() < 0.1:
        return {}
    if any(
        x.dtype.kind in "OU" and np.array_equal(x, y)
        for x in ours.values()
        for y in theirs.values()
    ):
        return {}
    as_it_is, found = [("", np.arange(len(predictions)))], {}
    for (name, rows), (other, places) in itertools.product(
        [*_orders(ours), *as_it_is], [*_orders(theirs), *as_it_is]
    ):
        if not np.array_equal(rows, places):
            how = [f"the predictions were sorted by {name}"] * bool(name)
            how += [f"{labels} were sorted by {other}"] * bool(other)
            sentence = f"if {' and '.join(how)}. Put both files' rows in one order, or join them"
            found[sentence] = predictions.labels[places[rows.argsort()]]
    return found


def _orders(ids: Ids) -> Iterator[tuple[str, np.ndarray]]:
    """Each column's rows as numbers sort, with `img_2` before `img_10`, and as text does."""
    for name, column in ids.items():
        text = np.char.rpartition(np.char.replace(column.astype(str), "\\", "/"), "/")[:, 2]
        as_text = text.argsort(stable=True)
        yield f"{name}, as numbers", as_text[np.strings.str_len(text)[as_text].argsort(stable=True)]
        yield f"{name}, as text", as_text
