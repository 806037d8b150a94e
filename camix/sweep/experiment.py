"""An experiment is a grid of config overrides, and what to draw from its runs."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from camix import plugins
from camix.errors import InputError, unknown
from camix.runs import identity, schema
from camix.runs.config import ConfigSource, load_config, shipped

Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What `camix reproduce` runs. A script names it `EXPERIMENT`.

    Attributes:
        title: the heading of its report.
        rows: the overrides of each row of its table, with dotted keys.
        figures: names from docs/experiments.md.
        config: the base config, unless `--config` gives another.
        settings: overrides for all rows, which the user's own replace.
        seeds: how many, counting up from the config's `seed`.
        shift: whether to evaluate each run on corrupted data too.
        splits: those that the table shows.
        rank_by: a `split.metric`; the best row by it is named.
    """

    title: str
    rows: Sequence[Row]
    figures: Sequence[str] = ()
    config: str = "digits"
    settings: Row = dataclasses.field(default_factory=dict)
    seeds: int = 5
    shift: bool = False
    splits: Sequence[str] = ("test",)
    rank_by: str | None = None

    @staticmethod
    def grid(axes: Mapping[str, Sequence[Any]]) -> list[Row]:
        """A row for each combination of the values, the last key changing fastest."""
        return [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        ]

    def main(self, script: str) -> None:
        """Runs `camix reproduce` on the file `script`, with this process's flags, and exits."""
        from camix.cli import main

        sys.exit(main(["reproduce", script, *sys.argv[1:]]))


class Trial(NamedTuple):
    """One run of an experiment: a row at a seed."""

    name: str
    row: Row
    config: ConfigDict


def find_experiment(name: str) -> tuple[str, Experiment]:
    """The name and definition of a shipped experiment, or of the one in a `.py` file."""
    files = shipped("camix.experiments")
    if not name.endswith(".py") and name not in files:
        raise unknown("experiment", name, [*files, "FILE.py"])
    file = files.get(name, Path(name))
    experiment = getattr(plugins.import_file(file), "EXPERIMENT", None)
    if not isinstance(experiment, Experiment):
        raise InputError(f"{file} must define EXPERIMENT = camix.Experiment(...).")
    if file.stem == "runs":
        raise InputError(f"Rename {file}: the workdir keeps its runs under that name.")
    return file.stem, experiment


def expand(
    experiment: Experiment, source: ConfigSource | None, overrides: Row, seeds: int | None
) -> list[Trial]:
    """Every run, a seed at a time, so that a stopped sweep has all rows for its first seeds."""
    source = experiment.config if source is None else source
    overrides = {key: schema.checked(key, value) for key, value in overrides.items()}
    settings = {**experiment.settings, **overrides}
    base = load_config(source, settings)
    rows = _with_own_policy(experiment.rows, base.mixing.method)
    for key, value in overrides.items():
        is_added = value not in (*_PAPERS_POLICIES, *(row.get(key) for row in experiment.rows))
        if not (key == "mixing.method" and is_added):
            rows = _narrowed(rows, key, value)

    trials: dict[str, Trial] = {}
    for offset, row in itertools.product(range(seeds or experiment.seeds), rows):
        config = load_config(source, {**settings, **row})
        config.seed += offset
        name = identity.run_name(config)
        trials.setdefault(name, Trial(name, {key: config[key] for key in row}, config))
    return list(trials.values())


_PAPERS_POLICIES = ("none", "mixup", "camixup")


def _with_own_policy(rows: Sequence[Row], method: str) -> list[Row]:
    """Adds rows for a policy that the config names, beside those of the last policy compared."""
    compared = [row["mixing.method"] for row in rows if "mixing.method" in row]
    if method in (*_PAPERS_POLICIES, *compared) or not compared:
        return list(rows)
    last = list(dict.fromkeys(compared))[-1]
    extended = []
    for row in rows:
        extended += [row, *[{**row, "mixing.method": method}] * (row.get("mixing.method") == last)]
    return extended


def _narrowed(rows: list[Row], key: str, value: Any) -> list[Row]:
    """The rows that agree with a user's override; if none does, all rows with it applied."""
    agreeing = [row for row in rows if row.get(key, value) == value]
    return agreeing or [{**row, key: value} for row in rows]
