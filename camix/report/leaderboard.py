"""Methods in order of their NLL, beside what each costs and any published results."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.errors import InputError
from camix.report.formats import Table
from camix.report.metric_tables import COSTS, Column, Result, column, tabulate, values_at
from camix.report.results_csv import read_published
from camix.report.study import Study
from camix.report.study_tables import member_columns
from camix.runs import record
from camix.runs.folder import RunFolder
from camix.runs.record import Record
from camix.runs.registry import KIND
from camix.runs.run import RunJob

SHOW_FLOPS = {"leaderboard", "nll_against_cost"}  # The table and the figure that need a count.
PUBLISHED = " [published]"  # It ends the label of each row that `--compare` adds.
_OTHER_SETS = "other corrupted sets"


class RankedRow(NamedTuple):
    """A row of the ranking, with the settings that tuning chose, and its seeds' results."""

    label: str
    chosen: str
    results: Sequence[Result]
    is_users: bool = False  # Whether the user has added it, and neither an experiment nor a file.


def ranked_rows(study: Study) -> list[RankedRow]:
    """Its rows, each also with every calibrator, and the published ones; by their scaled NLL."""
    rows, split = [], study.split
    for row in study.finished:
        unlike = {*study.unlike.get(label := row.label(), ())}
        remark = " [other recipe]" if unlike - {_OTHER_SETS} else ""
        clean: list[Any] = [{**result, "shift": None} for result in row.results]
        results = clean if _OTHER_SETS in unlike else row.results
        rows.append(RankedRow(label + remark, row.chosen, results, not row.name))
        for name in study.analysis.calibrators:  # It takes the temperature's place, raw or scaled.
            results = [
                x | {split: x[split][name] | {"scaled": x[split][name]}, "ood": None} for x in clean
            ]
            rows.append(RankedRow(f"{label}, {name}{remark}", row.chosen, results))
    for label, runs in study.published.items():
        rows.append(RankedRow(label + PUBLISHED, runs[0].get("chosen", ""), runs))
    return sorted(rows, key=lambda row: values_at(row.results, f"{split}.scaled.nll").mean())


def leaderboard(study: Study) -> Table:
    """Every row's means, raw and scaled, clean and corrupted, from the lowest scaled NLL."""

    def measures(prefix: str, before: str) -> list[Column]:
        raw = [column(metric, prefix, before) for metric in ("accuracy", "nll", "ece")]
        after = f"{before} scaled".strip().capitalize()
        return raw + [column(metric, f"{prefix}scaled.", after) for metric in ("nll", "ece")]

    rows = ranked_rows(study)
    every = [result for row in rows for result in row.results]
    columns = [*measures(f"{study.split}.", ""), column("aurc", f"{study.split}.")]
    columns += member_columns(study)
    columns += measures("shift.mean.", "Corrupted") if study.shift else []
    on_test = every if study.split == "test" else []
    for name in dict.fromkeys(name for result in on_test for name in result.get("ood") or ()):
        path = f"ood.{name}.max_probability.auroc"
        columns.append(Column(f"OOD AUROC %, {name}", path, cost=operator.neg))
    columns = [
        x._replace(shows_spread=x.path.endswith(("test.accuracy", "scaled.nll")))
        for x in columns + COSTS
        if values_at(every, x.path).size
    ]
    nlls = [values_at(row.results, f"{study.split}.scaled.nll") for row in rows]
    lines = []
    for rank, (row, own) in enumerate(zip(rows, nlls, strict=True), 1):
        ties, chosen = _not_told_apart(own, nlls), row.chosen or "not tuned"
        lines.append(([row.label, str(rank), ties, chosen, str(len(own))], row.results))
    header = ["Method", "Rank", "Not told apart from", "Chosen", "Seeds"]
    note = (
        f"Means over seeds on the {study.split} split, in order of scaled NLL; ± is their standard "
        "deviation."
    )
    if study.analysis.calibrators:
        note += " In a calibrator's row, that replaces the temperature, raw or scaled."
    for label, differences in study.unlike.items():
        note += f" {label} has {', '.join(differences)}."
    if study.published:
        note += f" Rows marked{PUBLISHED} are read from a file, and were not trained here."
    if study.shift and (sizes := sorted({*values_at(every, "shift.n")})):
        note += f" Each corrupted set has {' or '.join(f'{n:,.0f}' for n in sizes)} test images."
    return tabulate("leaderboard", "Ranking", header, columns, lines, note)


def _not_told_apart(own: np.ndarray, every: list[np.ndarray]) -> str:
    """The ranks in `every` that were tested against `own` and do not differ, as in "2–4, 7"."""
    others = {rank: x for rank, x in enumerate(every, 1) if x is not own and len(x) > 1}
    if len(own) < 2 or not others:
        return "too few seeds to test"

    def differs(other: np.ndarray) -> bool:
        summaries = ((x.mean(), x.std(ddof=1), len(x)) for x in (own, other))
        test = scipy.stats.ttest_ind_from_stats(*next(summaries), *next(summaries), equal_var=False)
        return test.pvalue <= 0.05

    ranks = np.array([rank for rank, x in others.items() if not differs(x)], int)
    spans = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1) if ranks.size else []
    return ", ".join(f"{x[0]}–{x[-1]}" if len(x) > 1 else f"{x[0]}" for x in spans) or "none"


def compare(study: Study, source: str) -> None:
    """Adds the rows of `source` to the study's leaderboard, unless they had other data."""
    published, unlike = read_published(source), dict[str, list[str]]()
    for row in study.finished:
        label, found = row.label(), []
        for run in row.finished:
            for part in run.folder.trained_runs():
                found += published.check(
                    label, run.data["fingerprint"], part.config(), row.settings
                )
            try:
                if study.shift and (shift := run.value("shift")):
                    published.check_shift(label, shift["source"], shift["n"])
            except InputError:
                found.append(_OTHER_SETS)
        if found:
            unlike[label] = [*dict.fromkeys(found)]
    study.published, study.unlike = published.results(), unlike
    study.tables = [*dict.fromkeys([*study.tables, "leaderboard"])]


def add_flops(study: Study) -> list[str]:
    """Charges each run the FLOPs of all runs that it is made from, unless its manifest has them.

    That is for loose runs, and for an experiment that shows FLOPs. It traces a run's step, so it
    needs a checkpoint and any code of the user's, but no data. It returns a note for each run that
    it cannot count.
    """
    counts, notes = dict[str, dict[str, float]](), []

    def count(folder: RunFolder) -> dict[str, float]:
        key = repr(({**folder.config(), "seed": 0}, Record.of(folder).data.fingerprint))
        if key not in counts:
            counts[key] = _count_flops(folder)
        return counts[key]

    is_shown = SHOW_FLOPS & {*study.tables, *study.figures}
    for run in (run for run in study.runs if run.result and (is_shown or not run.slot)):
        try:
            if run.flops and not record.earlier_runs(run.folder.config()):
                continue
            run.result.update(training_flops=None, prediction_flops=None)
            ancestors, parts = _ancestors(run.folder).values(), run.folder.trained_runs()
            if all(map(count, ancestors)):
                run.result["training_flops"] = sum(count(x)["training"] for x in ancestors)
                run.result["prediction_flops"] = sum(
                    count(x)["member"] * len(x.read("result.json")["test"]["members"])
                    for x in parts
                )
        except Exception as error:  # A user's method may have been edited since, in any way.
            notes.append(f"The FLOPs of {run.folder.path} are not counted. {error}")
    return notes


def _count_flops(folder: RunFolder) -> dict[str, float]:
    """Those of a run's own steps. Its checkpoint says how many, and blank examples fill them."""
    config, info = folder.config(), Record.of(folder).data
    if KIND.key not in record.used_settings(folder):  # It is no network.
        return {}
    epochs = max(config.train.epochs, 1)
    if epochs not in folder.checkpoints.epochs():
        raise InputError("Its last checkpoint is gone.")
    size = config.train.batch_size * max(folder.checkpoints.step(epochs) // epochs, 1)
    inputs = np.broadcast_to(np.zeros((), info.dtype), (size, *info.shape))
    blank = Dataset(Split(inputs, np.zeros(size, np.int32)), {}, info)
    return RunJob(config, folder).count_flops(blank)


def _ancestors(folder: RunFolder) -> dict[tuple[str, str], RunFolder]:
    """The folder of each run that was trained on the way to this one. A copy counts once."""
    found = {}
    for part in folder.trained_runs():
        config, saved = part.config(), part.read("run.json")
        found[record.model_of(part), saved.get("key", "")] = part
        for key in record.earlier_runs(config):
            found |= _ancestors(RunFolder.of_finished_run(config[key]))
    return found
