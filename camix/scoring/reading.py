"""What the readers of prediction files share: the user's flags, and what was understood."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from camix.data.column_names import NOT_NAMED, Columns, plain, role_of
from camix.data.csv_text import canonical, respelt
from camix.errors import InputError, unknown
from camix.posthoc.calibration import Calibration
from camix.scoring import table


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
        return Labels(*table.names(column, self.path))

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
