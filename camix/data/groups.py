"""Examples that belong together: copies of one input, or those of one patient, place or session."""

from collections.abc import Iterable, Mapping

import numpy as np
import scipy

from camix.errors import InputError
from camix.tools.files.columns import may_weigh, plain, role_of, surely_groups

NONE = "none"  # In place of a column's name: there is no such column.
FEWEST_GROUPS = 10
MOST_INPUTS = 5_000  # Enough for a summary of any set.
GROUP_FLAG, WEIGHT_FLAG = "--config.data.group_column", "--config.data.weight_column"


def choose_column(distinct: Mapping[str, int], rows: int, where: str, flag: str) -> str:
    """The column that groups a table's `rows`, or "" if none does.

    `distinct` has each candidate's number of different values. One that names people comes first.
    Of the others, a handful of groups may as well be a property such as a treatment, and two
    columns may cut across each other. The user settles those with `flag`.
    """
    grouping = [name for name, count in distinct.items() if 1 < count < rows]
    people = [name for name, count in distinct.items() if count > 1 and surely_groups(name)]
    if people:
        return min(people, key=distinct.__getitem__)
    if len(grouping) > 1 or (grouping and distinct[grouping[0]] < FEWEST_GROUPS):
        name = max(grouping, key=distinct.__getitem__)
        raise unclear_column(name, distinct[name], where, flag)
    return grouping[0] if grouping else ""


def unclear_column(name: str, count: int, where: str, flag: str) -> InputError:
    """The error for a column that may or may not group the examples."""
    return InputError(
        f"{name} in {where} puts the rows into {count:,} groups. If the examples of a group belong "
        f"together, as one patient's do, add {flag}={name}. If not, add {flag}={NONE}."
    )


def check_has_no_weights(
    names: Iterable[str], where: str, weight_column: str | None, flag: str = WEIGHT_FLAG
) -> None:
    """Refuses data with a column or an array of weights, where all examples would count alike.

    `weight_column` is None for arrays from Python, which are read before any config is.
    """
    remedy = "leave them out" if weight_column is None else f"add {flag}={NONE}"
    for name in names:
        is_named = weight_column and plain(name) == plain(weight_column)
        if (role_of(name) == "weight" or may_weigh(name) or is_named) and weight_column != NONE:
            raise InputError(
                f"{where} may have weights in {name}, and here all examples count alike. "
                f"To go on without them, {remedy}."
            )


def connected(marks: np.ndarray) -> np.ndarray:
    """A number `[N]`, shared by all rows of `marks [N, C]` that a chain of equal marks links.

    A mark of 0 links nothing. Groups are numbered in the order of their first rows.
    """
    rows, columns = np.nonzero(marks)
    distinct, codes = np.unique(marks[rows, columns], return_inverse=True)
    size = len(marks) + len(distinct)
    links = scipy.sparse.coo_array((np.ones(len(rows)), (rows, len(marks) + codes)), (size, size))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][: len(marks)]


def some_rows(count: int, most: int = MOST_INPUTS, groups: np.ndarray | None = None) -> np.ndarray:
    """Up to `most` of so many rows, in a fixed random order, with one of any of the `groups`."""
    return one_of_each(np.random.RandomState(0).permutation(count), groups)[:most]


def one_of_each(rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Of `rows [n]`, the first of each of the `groups [N]`. A group without a name is none."""
    if groups is None:
        return rows
    is_kept = groups[rows].astype(str) == ""
    is_kept[np.unique(groups[rows], return_index=True)[1]] = True
    return rows[is_kept]
