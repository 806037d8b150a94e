"""What an experiment writes into its `runs.json`: its runs, and what to show of them."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from camix import plugins
from camix.errors import unknown
from camix.metrics.metric import METRICS
from camix.posthoc import CALIBRATORS
from camix.report.build import FIGURES, TABLES, find_all
from camix.report.finding import MANIFEST, analysis_of
from camix.runs.folder import FORMAT, SPLITS, RunFolder
from camix.sweep.design import Design
from camix.sweep.runner import Outcomes, Runner
from camix.sweep.trials import Trial

_BUILT_IN: dict[str, Mapping[str, Any]] = {
    "figures": FIGURES,
    "tables": TABLES,
    "metrics": METRICS,
    "calibrators": CALIBRATORS,
}


def presentation(experiment: Design) -> dict[str, Any]:
    """What the report is to show, by name. A name that leads nowhere is refused now."""
    names = {
        key: [plugins.chosen(each, table) for each in getattr(experiment, key)]
        for key, table in _BUILT_IN.items()
    }
    find_all("figure", names["figures"], FIGURES)
    find_all("table", names["tables"], TABLES)
    analysis_of(experiment.splits, names["metrics"], names["calibrators"])
    for split in set(experiment.splits) - set(SPLITS):
        raise unknown("split", split, SPLITS)
    return names | {
        key: getattr(experiment, key) for key in ("title", "splits", "rank_by", "shift", "baseline")
    }


def manifest_of(
    shown: dict[str, Any], trials: list[Trial], outcomes: Outcomes, flops: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The file's contents. `flops` are by row."""
    runs = [_entry(t, outcomes) | {"flops": flops.get(repr(t.row), {})} for t in trials]
    return json.loads(json.dumps({"format": FORMAT, **shown, "runs": runs}))


def slot_of(trial: Trial) -> str:
    """What a plan calls a run. A tuned row's have no names until its values are chosen."""
    if not trial.tune:
        return trial.name
    own = [f"{key}={x}" for key, x in trial.row.items() if key not in trial.tune]
    return " ".join(filter(None, [trial.label, *own, f"seed={trial.config.seed}"]))


def _entry(trial: Trial, outcomes: Outcomes) -> dict[str, Any]:
    return {
        "name": trial.name,
        "slot": slot_of(trial),
        "row": trial.row,
        "label": trial.label,
        "tuned": [key for key in trial.tune if key in trial.row],
        "titles": trial.config.titles,
        "seed": trial.config.seed,
        "failure": outcomes.failures.get(trial.name),
        "changed": outcomes.changes.get(trial.name, ""),
    }


def count_flops(runner: Runner, trials: list[Trial]) -> dict[str, Any]:
    """By row. A method that cannot be traced fails as its own run, and stops no other."""
    flops = {}
    for row, run in {repr(trial.row): runner.run(trial) for trial in trials}.items():
        with contextlib.suppress(Exception):
            flops[row] = run.learner.count_flops(run.dataset)
    return flops


def add_to_manifest(folder: RunFolder, own: dict[str, Any]) -> None:
    """Keeps the runs that the other tasks of the same plan have listed."""
    with folder.lock(wait=-1):
        earlier = folder.read(MANIFEST) if folder.has(MANIFEST) else {}
        kept = earlier["runs"] if earlier.get("plan") == own["plan"] else []
        runs = {(entry["name"], entry["label"]): entry for entry in [*kept, *own["runs"]]}
        folder.write(MANIFEST, own | {"runs": [*runs.values()]})
