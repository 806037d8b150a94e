"""Finds an experiment by its name, and runs one from Python.

`camix sweep`: a grid from the command line, as an experiment that is ranked on the holdout.
"""

import dataclasses
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from camix import plugins
from camix.errors import InputError, unknown
from camix.metrics.metric import find_metric
from camix.runs import schema
from camix.runs.config import ConfigSource, resolve
from camix.sweep.design import Design, Overrides
from camix.sweep.trials import NEVER_SEARCHED

if TYPE_CHECKING:
    from camix.report.study import Study


@dataclasses.dataclass(frozen=True)
class Experiment(Design):
    """What `camix reproduce` runs. A script names it `EXPERIMENT`; a notebook calls `run`."""

    def run(
        self,
        workdir: str | os.PathLike[str] = "results",
        rerun: bool = False,
        *,
        reuse: bool = False,
        force: bool = False,
    ) -> "Study":
        """Trains what is missing in `workdir`, prints the table, and returns the study.

        The report goes into a folder that is named after the title. A run that fails does not stop
        the others: its `status` and `failure` say so. `rerun`, `reuse` and `force` are the flags of
        `camix reproduce`.
        """
        from camix.sweep.run import Flags, run_experiment  # It imports matplotlib.

        name = re.sub(r"\W+", "_", self.title.lower()).strip("_")[:60]
        name = "experiment" if name in ("", "runs") else name
        study, summary = run_experiment(
            name, self, Flags(workdir, rerun=rerun, reuse=reuse, force=force)
        )
        print(summary, end="")
        return study

    def main(self, script: str) -> None:
        """Runs `camix reproduce` on the file `script`, with this process's flags, and exits."""
        sys.argv[1:1] = ["reproduce", script]
        runpy.run_module("camix", run_name="__main__")


def find_experiment(name: str) -> tuple[str, Experiment]:
    """The name and definition of a shipped experiment, or of the one in a `.py` file."""
    files = plugins.shipped("camix.experiments")
    if not name.endswith(".py") and name not in files:
        raise unknown("experiment", name, [*files, "FILE.py"])
    file = files.get(name, Path(name))
    experiment = getattr(plugins.import_file(file), "EXPERIMENT", None)
    if not isinstance(experiment, Experiment):
        raise InputError(f"{file} must define EXPERIMENT = camix.Experiment(...).")
    if file.stem == "runs":
        raise InputError(f"Rename {file}: the workdir keeps its runs under that name.")
    return file.stem, experiment


DEFAULT_HOLDOUT = 0.1


def search_experiment(
    grid: Sequence[str], metric: str, source: ConfigSource, overrides: Overrides
) -> Experiment:
    """`grid` has items such as `mixing.alpha=0.2,1` or `train.decay_at=(0.5,0.8),(0.9,)`."""
    axes = {}
    for item in grid:
        key, _, values = item.removeprefix("config.").partition("=")
        if not values:
            raise InputError(f"--grid takes KEY=A,B, as in mixing.alpha=0.2,1; it got {item!r}.")
        if key in axes or key in overrides:
            raise InputError(f"{key} is given twice. Give all its values in one --grid {key}=A,B.")
        if key in NEVER_SEARCHED:
            raise InputError(
                f"{key} cannot be searched: rows are compared on the same seeds and examples."
            )
        axes[key] = [schema.checked(key, value) for value in re.split(r",(?![^(\[]*[)\]])", values)]
    _check_every_key_matters(axes, source, overrides)
    holdout = resolve(source, overrides).data.holdout
    if not holdout and "data.holdout" in overrides:
        raise InputError("A sweep ranks on data.holdout, never on test. Set it above 0.")
    return Experiment(
        title=f"Sweep over {', '.join(axes)}",
        rows=Experiment.grid(axes),
        figures=["error_and_ece"],
        settings={"data.holdout": holdout or DEFAULT_HOLDOUT},
        seeds=1,
        splits=["holdout"],
        rank_by=f"holdout.{find_metric(metric).name}",
        metrics=[metric],
    )


def _check_every_key_matters(
    axes: dict[str, list], source: ConfigSource, overrides: Overrides
) -> None:
    def runs(grid: dict[str, list]) -> set[str]:
        rows = Experiment.grid(grid)
        return {resolve(source, {**overrides, **row}).key for row in rows}

    every_run = runs(axes)
    for key, values in axes.items():
        if len(values) > 1 and runs(axes | {key: values[:1]}) == every_run:
            raise InputError(
                f"Every value of {key} gives the same run. Turn on what uses it, as "
                "--config.mixing.method=mixup does for mixing.alpha; files must differ in name."
            )
