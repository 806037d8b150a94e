"""A finished run's FLOPs, with those of the runs that it combines, starts from or is taught by."""

import functools
from collections.abc import Sequence

from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.report.results import Run
from camix.runs import record
from camix.runs.data import dataset_of
from camix.runs.folder import RunFolder
from camix.runs.run import RunJob


def charge(runs: Sequence[Run]) -> list[str]:
    """Puts the FLOPs into the results that lack some. Returns a note for each that it cannot.

    Counting traces a run's step, so it needs the data and any code of the user's.
    """
    datasets, notes = dict[str, Dataset](), []

    @functools.cache
    def count(path: str) -> dict[str, float]:
        folder = RunFolder(path)
        if (data := repr(record.data_of(folder))) not in datasets:
            datasets[data] = dataset_of(folder)
        if folder.config().train.epochs:
            return RunJob(folder.config(), folder).learner.count_flops(datasets[data])
        learner = RunJob(folder.config({"train.epochs": 1}), folder).learner  # It has a step.
        return learner.count_flops(datasets[data]) | {"training": 0.0}

    for run in (run for run in runs if run.result):
        try:
            if run.flops and not record.earlier_runs(run.folder.config()):
                continue
            run.result.update(training_flops=None, prediction_flops=None)
            behind = _behind(run.folder).values()
            if all(parts := [count(str(x.path)) for x in run.folder.trained_runs()]):
                sizes = (
                    x.read("result.json")["test"]["members"] for x in run.folder.trained_runs()
                )
                run.result["prediction_flops"] = sum(
                    own["member"] * len(members) for own, members in zip(parts, sizes, strict=True)
                )
                run.result["training_flops"] = sum(count(x)["training"] for x in behind)
        except InputError as error:
            notes.append(f"The FLOPs of {run.folder.path} are not all counted. {error}")
    return notes


def _behind(folder: RunFolder) -> dict[tuple[str, str], str]:
    """The folder of each run that was trained on the way to this one. A copy counts once."""
    found = {}
    for part in folder.trained_runs():
        config, saved = part.config(), part.read("run.json")
        found[record.model_of(part), saved.get("key", "")] = str(part.path)
        for key in record.earlier_runs(config):
            found |= _behind(RunFolder.of_finished_run(config[key]))
    return found
