"""Reads a study from an experiment's `runs.json`.

A study of runs that no experiment lists, labelled by the settings in which they differ.

Finds the studies in folders, and joins those of several machines.
"""

import collections
import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from camix import plugins
from camix.errors import InputError
from camix.metrics.metric import find_metric
from camix.posthoc import find_calibrator
from camix.report.study import Analysis, Row, Run, Study, grouped, merged, sameness
from camix.runs import identity, schema
from camix.runs.folder import RERUN, RunFolder
from camix.runs.record import used_settings
from camix.runs.registry import (
    AUGMENTATION,
    BLEND,
    KIND,
    LOSS,
    MODEL,
    OPTIMIZER,
    POLICY,
    POSTERIOR,
    START,
)

MANIFEST = "runs.json"
Additions = Mapping[str, Sequence[str]]  # Further "metrics", "calibrators" and "figures", by name.


def read_study(directory: epath.Path, additions: Additions | None = None) -> Study:
    """The study whose manifest is in `directory`, beside the folder `runs`."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        return study_of(directory, manifest, additions)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{directory / MANIFEST} is damaged, or is not camix's ({error!r}). Repeat the "
            "experiment's command with --force, which writes it again."
        ) from error


def study_of(
    directory: epath.Path, manifest: Mapping[str, Any], additions: Additions | None = None
) -> Study:
    """The study that the contents of a `runs.json` in `directory` describe."""
    names = {
        key: [*dict.fromkeys([*manifest.get(key, []), *(additions or {}).get(key, [])])]
        for key in ("metrics", "calibrators", "figures", "tables")
    }
    analysis = analysis_of(
        manifest["splits"], *(_at_hand(names[k]) for k in ("metrics", "calibrators"))
    )

    def row(entry: Mapping[str, Any]) -> Row:
        folder = RunFolder(directory.parent / "runs" / entry["name"])
        notes = entry["failure"], entry.get("changed", ""), entry.get("flops", {})
        run = Run(folder, entry["seed"], analysis, *notes, entry.get("slot", entry["name"]))
        naming = entry.get("titles", {}), entry.get("label", "")
        return Row(entry["row"], [run], *naming, tuned=entry.get("tuned", ()))

    rows = merged([*map(row, manifest["runs"])])
    shown = _at_hand(names["figures"]), _at_hand(names["tables"])
    rest = (manifest[key] for key in ("rank_by", "shift", "command"))
    study = Study(directory, manifest["title"], rows, analysis, *shown, *rest)
    later = manifest.keys() & {"baseline", "tuning_failures", "planned"}
    return dataclasses.replace(study, **{key: manifest[key] for key in later})


def check_baseline(label: str, studies: Sequence[Study]) -> None:
    """Refuses a `label` that no row of these studies has."""
    known = [*dict.fromkeys(row.label() for study in studies for row in study.rows)]
    if label not in known:
        raise InputError(f"--baseline must be a row's label: {'; '.join(known)}. It is {label!r}.")


def analysis_of(
    splits: Sequence[str], metrics: Iterable[str], calibrators: Iterable[str]
) -> Analysis:
    """The analysis with the metrics and calibrators of these names."""
    fitted = {
        plugins.plain_name(name).replace(".", ","): find_calibrator(name) for name in calibrators
    }
    return Analysis(splits, [*map(find_metric, metrics)], fitted)


def _at_hand(names: Iterable[str]) -> list[str]:
    """Leaves out, with a warning, a user's objects and files that this process cannot find."""

    def is_found(name: str) -> bool:
        try:
            return not plugins.is_reference(name) or plugins.find("A part of the report", name, {})
        except InputError as error:
            warnings.warn(f"{error} The report goes without it.", stacklevel=1)
            return False

    return [name for name in names if is_found(name)]


# A loose run's label names these methods, unless they are the usual ones.
_NAMED = (LOSS.key, OPTIMIZER.key, AUGMENTATION.key, "augment.augmix", BLEND.key, POSTERIOR.key)
_LONGEST_SUFFIX = 60  # In place of more characters, its folder's name tells a row from the others.


def study_of_loose_runs(directories: list[epath.Path], additions: Additions) -> Study:
    """All runs below the `directories`. Its report goes into the first."""
    folders = [folder for directory in directories for folder in _runs_below(directory)]
    analysis = analysis_of(["test"], additions.get("metrics", []), additions.get("calibrators", []))
    configs, notes = {}, []
    for folder in folders:
        try:
            configs[folder] = folder.config()
        except InputError as error:
            notes.append(f"Left out: {error}")
    if not configs:
        raise InputError(" ".join(notes))

    untrue = {folder: _unshared(folder) for folder in configs}
    used = {
        folder: {k: x for k, x in used_settings(folder).items() if k not in untrue[folder]}
        for folder, config in configs.items()
    }
    effective = {key for config in configs.values() for key in config.effective}
    varied = {
        key
        for key in effective
        if len({repr(each[key]) for each in used.values() if key in each}) > 1
        or (key.startswith(schema.OPTIONS) and key != START)
    }
    rows = []
    for folder, settings in used.items():
        always = [KIND.key if KIND.key in {*settings, *untrue[folder]} else MODEL.key, POLICY.key]
        always += [key for key in _NAMED if key in configs[folder].effective]
        keys = dict.fromkeys(
            [*always, *(key for key in settings if key in varied - {"seed", *_NAMED})]
        )
        shown = {
            key: settings.get(key, schema.SETTINGS.get(key, [None])[0])
            for key in keys
            if key not in untrue[folder]
        }
        titles = folder.read("run.json").get("titles", {})
        rows.append(Row(shown, [Run(folder, settings["seed"], analysis)], titles))
    rows = merged(rows)
    names = [row.runs[0].folder.path.name for row in rows]
    for row, name in zip(rows, names, strict=True):
        if len(row.suffix) > _LONGEST_SUFFIX and names.count(name) == 1:
            row.suffix = f" ({name})"
    notes += [note for row in rows for note in _drop_copies(row)]
    figures = ["error_and_ece", "reliability", *additions.get("figures", [])]
    shift = any(folder.has("shift.json") for folder in configs)
    home = directories[0] / "report"
    return Study(home, "Runs", rows, analysis, figures, shift=shift, notes=notes)


def _unshared(folder: RunFolder) -> set[str]:
    """The keys that a combined run's parts do not share. Its config has the first's values."""
    try:
        parts = [used_settings(part) for part in folder.parts() and folder.trained_runs()]
    except InputError:
        return set()
    keys = {key for own in parts for key in own if any(x.get(key) != own[key] for x in parts)}
    return {key for key in keys if key != "seed" and not key.startswith("posterior.")}


def _runs_below(directory: epath.Path) -> list[RunFolder]:
    found = (
        path for depth in range(4) for path in sorted(directory.glob("*/" * depth + "run.json"))
    )
    folders = (RunFolder(path.parent) for path in found if path.parent.name != RERUN)
    if not (runs := [x for x in folders if x.is_ours() and not x.is_part()]):
        raise InputError(f"There are no runs in {directory}. Give a --workdir.")
    return runs


def _drop_copies(row: Row) -> list[str]:
    """Keeps one run of each seed, a finished one if possible. A backup is not a second seed.

    Nor is a combined run that shares a part with another.
    """
    owners, kept, notes = dict[int, Run](), [], []
    for run in sorted(row.runs, key=lambda run: not run.result):
        parts = run.folder.trained_runs() if run.result else []
        seeds = {run.seed, *(part.config().seed for part in parts)}
        if shared := seeds & owners.keys():
            other = owners[min(shared)].folder.path
            notes.append(f"Left out: {run.folder.path} has the settings and a seed of {other}.")
        else:
            owners |= dict.fromkeys(seeds, run)
            kept.append(run)
    row.runs = kept
    return notes


def find_studies(directories: Sequence[epath.Path], additions: Additions) -> list[Study]:
    """The experiments in or just below each directory; where it has none, all runs below it.

    Several directories' experiments are joined by name. If each has one, they are joined whatever
    their names. Every report goes into the first directory.
    """
    found, loose = [], []
    for directory in dict.fromkeys(directories):
        if not directory.is_dir():
            raise InputError(f"There is no folder {directory}.")
        manifests = [*directory.glob(MANIFEST), *sorted(directory.glob(f"*/{MANIFEST}"))]
        if manifests:
            found.append([read_study(path.parent, additions) for path in manifests])
        else:
            loose.append(directory)
    if loose:
        place = 0 if loose[0] == directories[0] else len(found)
        found.insert(place, [study_of_loose_runs(loose, additions)])
    has_one_each = all(sum(not _is_tuning(x) for x in own) == 1 for own in found)
    groups = collections.defaultdict(list)
    for study in (study for own in found for study in own):
        groups[_is_tuning(study) if has_one_each else study.directory.name].append(study)
    studies = [_joined(group) if group[1:] else group[0] for group in groups.values()]
    for study in studies:
        if study.directory not in (each.directory for each in found[0]):
            study.directory = directories[0] / study.directory.name
    return studies


def _is_tuning(study: Study) -> bool:
    return study.directory.name.endswith("_tuning")


def _key(run: Run) -> str:
    """Copies of a run have one key, and so has a run that an experiment only plans."""
    if not run.result:
        return run.folder.path.name.rpartition("-")[2]
    return run.folder.config().key


def _joined(studies: list[Study]) -> Study:
    """Rows of one label are seeds of one row only if their runs' settings agree in all else."""
    first, rows = studies[0], dict[tuple[str, str], Row]()
    for whole in (row for study in studies for row in study.rows):
        for run in whole.runs:
            anew = dataclasses.replace(run, analysis=first.analysis)
            own, key = dataclasses.replace(whole, runs=[anew], suffix=""), (whole.name, _key(run))
            if key not in rows or (own.finished and not rows[key].finished):
                rows[key] = own
    for group in grouped([row for row in rows.values() if row.finished], sameness):
        configs = [row.runs[0].folder.config() for row in group]
        varied = identity.differing_keys(configs)
        for row, config in zip(group, configs, strict=True):
            row.settings = {**row.settings, **{k: config.get(k) for k in varied}}
    return dataclasses.replace(
        first,
        rows=merged([*rows.values()]),
        shift=any(study.shift for study in studies),
        planned=[*dict.fromkeys(slot for study in studies for slot in study.planned)],
        notes=[note for study in studies for note in study.notes],
        tuning_failures={k: x for study in studies for k, x in study.tuning_failures.items()},
    )
