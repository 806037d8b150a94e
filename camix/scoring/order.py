"""What the rows' names say of a file of labels, which is matched to predictions by its order."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from camix.data.column_names import plain
from camix.errors import InputError
from camix.metrics import Predictions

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
