"""What an experiment consists of: a grid of config overrides, and what to show of its runs."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from camix.runs.config import ConfigSource

Overrides = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Design:
    """The fields of an `Experiment`.

    Wherever a method, data, a metric, a calibrator, a figure or a table is wanted, give a built-in
    name, `FILE.py:NAME` or the Python object.

    Attributes:
        title: the heading of its report.
        rows: the overrides of each row of its table, with dotted keys. The key "label" gives a row
            its label. The key "tune" maps config keys to lists of values: the first seed is trained
            with each, and the row takes the one with the lowest scaled NLL on `data.holdout`. In
            place of a list, a function can make one from the config's own value.
        figures: functions from the `Study` to a matplotlib figure.
        config: the base config, unless `--config` gives another.
        settings: overrides for all rows, which the user's own replace.
        seeds: how many, counting up from the config's `seed`.
        shift: whether to evaluate each run on corrupted data too.
        splits: those that the table shows.
        rank_by: a `split.metric`; the best row by it is named.
        metrics: further columns of the table.
        calibrators: further ways of calibrating, each fitted on validation, to show beside scaling.
        tables: functions from the `Study` to a further `Table`.
        baseline: the label of the row that the others are compared with; by default, all pairs are.
        is_published: whether camix ships its results, so that `--compare` need not train its rows.
    """

    title: str
    rows: Sequence[Overrides]
    figures: Sequence[Any] = ()
    config: ConfigSource = "digits"
    settings: Overrides = dataclasses.field(default_factory=dict)
    seeds: int = 5
    shift: bool = False
    splits: Sequence[str] = ("test",)
    rank_by: str | None = None
    metrics: Sequence[Any] = ()
    calibrators: Sequence[Any] = ()
    tables: Sequence[Any] = ()
    baseline: str = ""
    is_published: bool = False

    @staticmethod
    def grid(axes: Mapping[str, Sequence[Any]]) -> list[Overrides]:
        """A row for each combination of the values, the last key changing fastest.

        >>> Design.grid({"a": [1, 2], "b": [3]})
        [{'a': 1, 'b': 3}, {'a': 2, 'b': 3}]
        """
        return [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        ]
