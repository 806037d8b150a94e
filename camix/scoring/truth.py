"""Finds a table's true labels. It never chooses between two columns that could be them."""

import shlex

import pandas as pd

from camix.data.column_names import role_of
from camix.data.csv_text import canonical, is_number
from camix.errors import InputError
from camix.metrics import Predictions
from camix.scoring.reading import Labels, Reading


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
