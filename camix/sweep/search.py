"""`camix sweep`: a grid from the command line, as an experiment that is ranked on the holdout."""

import re
from collections.abc import Sequence

from camix.errors import InputError
from camix.runs import schema
from camix.runs.config import ConfigSource, load_config
from camix.sweep.experiment import Experiment, Row

DEFAULT_HOLDOUT = 0.1


def search_experiment(
    grid: Sequence[str], metric: str, source: ConfigSource, overrides: Row
) -> Experiment:
    """`grid` has items such as `mixing.alpha=0.2,1` or `train.decay_at=(0.5,0.8),(0.9,)`."""
    axes = {}
    for item in grid:
        key, _, values = item.removeprefix("config.").partition("=")
        if not values:
            raise InputError(f"--grid takes KEY=A,B, as in mixing.alpha=0.2,1; it got {item!r}.")
        if key in axes or key in overrides:
            raise InputError(f"{key} is given twice. Give all its values in one --grid {key}=A,B.")
        if key in ("seed", "data.holdout", "data.validation", "data.test"):
            raise InputError(
                f"{key} cannot be searched: rows are compared on the same seeds and examples."
            )
        axes[key] = [schema.checked(key, value) for value in re.split(r",(?![^(\[]*[)\]])", values)]
    holdout = load_config(source, overrides).data.holdout
    if not holdout and "data.holdout" in overrides:
        raise InputError("A sweep ranks on data.holdout, never on test. Set it above 0.")
    return Experiment(
        title=f"Sweep over {', '.join(axes)}",
        rows=Experiment.grid(axes),
        figures=["error_and_ece"],
        settings={"data.holdout": holdout or DEFAULT_HOLDOUT},
        seeds=1,
        splits=["holdout"],
        rank_by=f"holdout.{metric}",
    )
