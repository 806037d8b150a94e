"""Finds a table's true labels, groups and weights. It never guesses between two columns."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from camix.data import source
from camix.data.source import NONE, plain
from camix.errors import InputError, unknown
from camix.metrics.predictions import Origin
from camix.report.formats import is_number
from camix.tools.files.columns import (
    canonical,
    could_be_extra,
    is_called,
    may_group,
    may_weigh,
    role_of,
    shortened,
    surely_groups,
)
from camix.tools.files.table_files import Labels, TableFile, as_column, read_array

if TYPE_CHECKING:
    import pandas as pd

FEWEST_GROUPS = 10  # Fewer may as well be the values of a property, such as a treatment.


def truth_candidates(table: TableFile) -> list[str]:
    """The columns or arrays whose name says that they could be the true labels, best first."""
    names = table.names
    if asked := table.named.label:
        found = [name for name in names if plain(name) in (plain(asked), plain(f"column {asked}"))]
        if not found:
            raise unknown(f"label column of {table.path}:", asked, names)
        return [asked] if asked in found else found[:1]
    roles = {name: role_of(name) for name in names}
    found = [name for role in ("truth", "label") for name in names if roles[name] == role]
    class_is_predicted = "confidence" in roles.values() and "prediction" not in roles.values()
    return found or [name for name in names if roles[name] == "class" and not class_is_predicted]


def take_truth(table: TableFile, is_of_labels: bool = False) -> pd.Series:
    """Takes out the column of true labels. Candidates that differ are refused.

    If the file `is_of_labels`, its only column is that one, whatever it is called.
    """
    candidates = table.names if is_of_labels and len(table.names) == 1 else truth_candidates(table)
    if not candidates:
        other = "" if is_of_labels else ", or give them in a file of their own with --labels=FILE"
        raise InputError(
            f"{table.path} has nothing called true_label, y_true or label. It has: "
            f"{shortened(table.names)}. Name the true labels with --label-column=NAME{other}."
            + (" If it has no header, add one, separated by commas." if table.text_format else "")
        )
    for name in {*candidates} & {*table.others}:  # As one-hot labels are, which this refuses.
        array = source.as_labels(read_array(table.path, name).squeeze(), f"{name} in {table.path}")
        table.columns[name] = as_column(array, name)
        table.others.remove(name)
    first, *others = [x for x in candidates if not has_fractions(table.columns[x])] or candidates[
        :1
    ]
    truth = table.columns.pop(first)
    for name in others:
        labels, column = Labels.of(truth), table.columns[name]
        # A class that is called "y" or "true" has a column of that name.
        if name in labels.names or column.isna().all():
            continue
        if len(column) != len(truth) or not labels.means_the_same_as(Labels.of(column)):
            raise two_truths(table, first, name)
    return truth


def two_truths(table: TableFile, *names: str) -> InputError:
    """The error for columns that could each be the truth."""
    flags = " or ".join(table.named.flag("label", name) for name in names)
    return InputError(
        f"In {table.path}, {' and '.join(names)} could each be the true label. Say which, as in "
        f"{flags}."
    )


def has_fractions(column: pd.Series) -> bool:
    """Whether a column begins with numbers that are not whole, and so holds no classes."""
    values = (canonical(str(value).rstrip("% ")) for value in column[:1000].dropna())
    return any(is_number(value) and not value.lstrip("-").isdigit() for value in values)


def find_groups(table: TableFile, names: Sequence[str], labels: Labels | None) -> str:
    """Which of the columns `names` groups the rows, or "" if none does.

    One that names people comes first. Of the others, a handful of groups may mean something else,
    and two columns may cut across each other. The user settles those.
    """
    if table.named.group:
        return next((name for name in names if is_called(name, table.named.group)), "")
    counts, rows = {}, max((len(table.columns[name]) for name in names), default=0)
    for name in filter(may_group, names):
        codes = group_numbers(table.columns[name])
        count = int(codes.max(initial=-1)) + 1
        is_the_class = labels and labels.count_pairs(codes) == count == len(labels.names)
        if count > 1 and not is_the_class:
            counts[name] = count
    if people := [*filter(surely_groups, counts)]:
        return min(people, key=counts.__getitem__)
    grouping = [name for name in counts if counts[name] < rows]
    name = max(grouping, key=counts.__getitem__, default="")
    if len(grouping) > 1 or (name and counts[name] < FEWEST_GROUPS):
        raise unclear_groups(table, name, counts[name])
    return name


def group_numbers(column: pd.Series) -> np.ndarray:
    """A number `[N]` for each group, from 0. A row that has none is alone in its own."""
    codes, distinct = column.factorize()
    return np.where(codes < 0, len(distinct) + np.cumsum(codes < 0) - 1, codes)


def unclear_groups(table: TableFile, name: str, count: int) -> InputError:
    """The error for a column that may or may not group the examples."""
    return InputError(
        f"{name} in {table.path} puts the rows into {count:,} groups. If the examples of a group "
        f"belong together, as one patient's do, add {table.named.flag('group', name)}. If not, add "
        f"{table.named.flag('group', NONE)}."
    )


def take_groups(table: TableFile, names: Sequence[str], labels: Labels) -> np.ndarray | None:
    """Takes out the rows' groups `[N]`, if one of the columns `names` has them."""
    names = [x for x in names if table.named.group or not has_fractions(table.columns[x])]
    if not (name := find_groups(table, names, labels)):
        return None
    table.notes.append(f"{name} as {table.columns[name].nunique():,} groups")
    return group_numbers(table.columns.pop(name))


def _take_weights(table: TableFile, names: Sequence[str]) -> np.ndarray | None:
    sure = [name for name in names if role_of(name) == "weight"]
    if table.named.weight:
        sure = [name for name in names if is_called(name, table.named.weight)][:1]
    elif len(sure) != 1:
        for name in sure or filter(may_weigh, names):
            if table.columns[name].nunique() > 1:
                raise InputError(
                    f"{name} in {table.path} may say how much each row counts. If it does, add "
                    f"{table.named.flag('weight', name)}. If none does, add "
                    f"{table.named.flag('weight', NONE)}."
                )
    if len(sure) != 1:
        return None
    weights = table.as_numbers(table.columns.pop(name := sure[0]))
    if (unsound := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise table.fault(unsound, f": the weight {name} must be finite, and at least 0.")
    if not weights.any():
        raise InputError(f"The weights {name} in {table.path} are all 0.")
    table.notes.append(f"{name} as the weights")
    return weights


@dataclasses.dataclass
class Extras:
    """What files say of N rows beside their scores and labels, as far as they do.

    Attributes:
        weights: how much each row counts, `[N]`.
        groups: a number `[N]` for each row's group.
        seen: whether the model was fitted to each row, `[N]`.
        origin: the model and the calibration that made the predictions.
    """

    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    seen: np.ndarray | None = None
    origin: Origin | None = None

    def take_from(self, table: TableFile, labels: Labels, skips_unclear: bool = False) -> list[str]:
        """Takes those that a table has out of it. Returns the candidates that it left there."""
        classes = {*map(plain, labels.names)}
        names = [x for x in table.columns if could_be_extra(x, table.named)]
        names = [name for name in names if plain(canonical(name)) not in classes]
        for name in names:
            if role_of(name) == "seen":
                cells = table.columns.pop(name).astype(str).str.casefold()
                self.seen = cells.isin(["true", "1"]).to_numpy()
            elif role_of(name) == "origin":
                self.origin = _origin(table, table.columns.pop(name)) or self.origin

        def left() -> list[str]:
            return [name for name in names if name in table.columns]

        skipped = [InputError] if skips_unclear else []
        with contextlib.suppress(*skipped):
            if (weights := _take_weights(table, left())) is not None:
                self.weights = weights
        with contextlib.suppress(*skipped):
            if (groups := take_groups(table, left(), labels)) is not None:
                self.groups = groups
        return left()


def _origin(table: TableFile, column: pd.Series) -> Origin | None:
    origins = {Origin.parse(str(text)) for text in column.unique()}
    if len(origins) > 1 and any(origins):
        raise InputError(
            f"The rows of {table.path} come from different models or calibrations, as its column "
            f"{column.name} shows. Keep the rows of one."
        )
    return origins.pop()


def check_length(table: TableFile, count: int, labels: Labels, what: str = "rows") -> None:
    """Refuses another `count` of rows than there are `labels`."""
    if count != len(labels.codes):
        raise InputError(f"{table.path} has {count:,} {what} but {len(labels.codes):,} labels.")


def drop_other_lengths(table: TableFile, labels: Labels, needed: Sequence[str] = ()) -> None:
    """Leaves out an archive's arrays that are not of its rows. Those that must be are refused."""
    for name, column in [*table.columns.items()]:
        is_named = is_called(name, table.named.group) or is_called(name, table.named.weight)
        if is_named or name in needed or role_of(name) == "weight":
            check_length(table, len(column), labels, f"values of {name}")
        elif len(column) != len(labels.codes) and role_of(name) != "origin":  # One is for all.
            del table.columns[name]
