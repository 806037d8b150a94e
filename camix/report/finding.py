"""Makes studies of folders: from an experiment's `runs.json`, from loose runs, or from several."""

import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from camix import plugins
from camix.errors import InputError
from camix.files import LARGE
from camix.report.study import Analysis, Row, Run, Study, grouped, short_text
from camix.runs import identity, schema
from camix.runs.folder import FORMAT, RERUN, RunFolder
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
# A loose run's label names these methods, unless they are the usual ones.
_NAMED = (LOSS.key, OPTIMIZER.key, AUGMENTATION.key, "augment.augmix", BLEND.key, POSTERIOR.key)
_LONGEST_SUFFIX = 60  # In place of more characters, its folder's name tells a row from the others.


@dataclasses.dataclass(frozen=True)
class ListedRun:
    """One of a manifest's runs. Its fields become those of a `Run` and of its `Row`."""

    name: str
    row: Mapping[str, Any]
    seed: int
    failure: str | None = None
    changed: str = ""
    flops: Mapping[str, float] = dataclasses.field(default_factory=dict)
    slot: str = ""
    label: str = ""
    tuned: Sequence[str] = ()
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Manifest:
    """An experiment's `runs.json`: its runs, and what to show of them, by name.

    `plan` is a digest of all its runs, by which the tasks of one command know each other. The
    other fields are the `Experiment`'s or the `Study`'s. Older files lack some.
    """

    title: str
    splits: Sequence[str]
    runs: Sequence[ListedRun]
    figures: Sequence[str] = ()
    tables: Sequence[str] = ()
    metrics: Sequence[str] = ()
    calibrators: Sequence[str] = ()
    rank_by: str | None = None
    shift: bool = False
    baseline: str = ""
    command: str = ""
    plan: str = ""
    planned: Sequence[str] = ()
    tuning_failures: Mapping[str, str] = dataclasses.field(default_factory=dict)
    format: int = FORMAT

    def write(self, directory: epath.Path, is_task: bool) -> None:
        """Saves it. A task keeps the runs that the other tasks of the same plan have listed."""
        folder, own = RunFolder(directory), dataclasses.asdict(self)
        if not is_task:
            return folder.write(MANIFEST, own)
        with folder.lock(wait=-1):
            earlier = folder.read(MANIFEST) if folder.has(MANIFEST) else {}
            kept = earlier["runs"] if earlier.get("plan") == self.plan else []
            runs = {(run["name"], run["label"]): run for run in [*kept, *own["runs"]]}
            folder.write(MANIFEST, own | {"runs": [*runs.values()]})

    def study(self, directory: epath.Path, additions: Additions | None = None) -> Study:
        """Its study, if it is in `directory`, which is beside the folder `runs`."""
        names = {
            key: _available([*getattr(self, key), *(additions or {}).get(key, [])])
            for key in ("metrics", "calibrators", "figures", "tables")
        }
        analysis = Analysis.named(self.splits, names["metrics"], names["calibrators"])

        def row(x: ListedRun) -> Row:
            folder = RunFolder(directory.parent / "runs" / x.name)
            run = Run(folder, x.seed, analysis, x.failure, x.changed, x.flops, x.slot or x.name)
            settings = json.loads(json.dumps(x.row))  # As the file has them, with lists for tuples.
            return Row(settings, [run], x.titles, x.label, tuned=x.tuned)

        rows, shown = _merged(map(row, self.runs)), (names["figures"], names["tables"])
        same = "rank_by", "shift", "baseline", "planned", "tuning_failures"
        rest = {key: getattr(self, key) for key in same}
        return Study(directory, self.title, rows, analysis, *shown, **rest)


def check_manifest_is_free(directory: epath.Path) -> None:
    """Refuses a folder whose `runs.json` is someone else's. An empty file is no one's."""
    if not ((path := directory / MANIFEST).exists() and (size := path.stat().length)):
        return
    try:
        found = json.loads(path.read_bytes()) if size <= LARGE else {}
        is_ours = {"format", "title", "runs"} <= found.keys()
    except (ValueError, AttributeError):
        is_ours = False
    if not is_ours:
        raise InputError(
            f"{path} exists, and is not an experiment's, or is damaged. Move it or choose another "
            "--workdir; or add --force to replace it."
        )


def read_study(directory: epath.Path, additions: Additions | None = None) -> Study:
    """The study of the experiment whose manifest is in `directory`."""
    try:
        found = json.loads((directory / MANIFEST).read_bytes())
        runs = [ListedRun(**plugins.accepted_by(ListedRun, run)) for run in found["runs"]]
        manifest = Manifest(**plugins.accepted_by(Manifest, found | {"runs": runs}))
        return manifest.study(directory, additions)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{directory / MANIFEST} is damaged, or is not camix's ({error!r}). Repeat the "
            "experiment's command with --force, which writes it again."
        ) from error


def check_baseline(label: str, studies: Sequence[Study]) -> None:
    """Refuses a `label` that no row of these studies has."""
    known = [*dict.fromkeys(row.label() for study in studies for row in study.rows)]
    if label not in known:
        raise InputError(f"--baseline must be a row's label: {'; '.join(known)}. It is {label!r}.")


def _available(names: Iterable[str]) -> list[str]:
    """Leaves out, with a warning, a user's objects and files that this process cannot find."""

    def is_found(name: str) -> bool:
        try:
            return not plugins.is_reference(name) or plugins.find("A part of the report", name, {})
        except InputError as error:
            warnings.warn(f"{error} The report goes without it.", stacklevel=1)
            return False

    return [name for name in dict.fromkeys(names) if is_found(name)]


def study_of_loose_runs(directories: list[epath.Path], additions: Additions) -> Study:
    """All runs below the `directories`, labelled by the settings in which they differ.

    Its report goes into the first.
    """
    folders, notes = [], []
    for folder in (folder for directory in directories for folder in _runs_below(directory)):
        try:
            folder.config()
            folders.append(folder)
        except InputError as error:
            notes.append(f"Left out: {error}")
    if not folders:
        raise InputError(" ".join(notes))
    names = (additions.get(key, []) for key in ("metrics", "calibrators"))
    analysis = Analysis.named(["test"], *names)
    rows = _merged(
        Row(shown, [Run(x, x.config().seed, analysis)], x.read("run.json").get("titles", {}))
        for x, shown in zip(folders, _labelling_settings(folders), strict=True)
    )
    for name, (row, *others) in grouped(rows, lambda row: row.runs[0].folder.path.name).items():
        if len(row.suffix) > _LONGEST_SUFFIX and not others:
            row.suffix = f" ({name})"
    notes += [note for row in rows for note in _drop_copies(row)]
    figures = ["error_and_ece", "reliability", *additions.get("figures", [])]
    shift = any(folder.has("shift.json") for folder in folders)
    return Study(
        directories[0] / "report", "Runs", rows, analysis, figures, shift=shift, notes=notes
    )


def _labelling_settings(folders: list[RunFolder]) -> list[dict[str, Any]]:
    """For each run, its main methods, and the settings that vary among the runs."""
    unshared = {folder: _unshared_keys(folder) for folder in folders}
    used = {
        folder: {k: x for k, x in used_settings(folder).items() if k not in unshared[folder]}
        for folder in folders
    }
    varied = {
        key
        for key in {key for folder in folders for key in folder.config().effective}
        if len({repr(each[key]) for each in used.values() if key in each}) > 1
        or (key.startswith(schema.OPTIONS) and key != START)
    }

    def shown(folder: RunFolder) -> dict[str, Any]:
        own = used[folder]
        keys = [KIND.key if KIND.key in {*own, *unshared[folder]} else MODEL.key, POLICY.key]
        keys += [key for key in _NAMED if key in folder.config().effective]
        keys += [key for key in own if key in varied - {"seed", *_NAMED}]
        settings = schema.defaults() | own
        return {key: settings[key] for key in keys if key not in unshared[folder]}

    return [*map(shown, folders)]


def _unshared_keys(folder: RunFolder) -> set[str]:
    """The keys that a combined run's parts do not share. Its config has the first's values."""
    try:
        parts = [*map(used_settings, folder.trained_runs())]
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
    has_one_each = all(sum(not is_tuning(x) for x in own) == 1 for own in found)
    every = (study for own in found for study in own)
    groups = grouped(every, lambda x: is_tuning(x) if has_one_each else x.directory.name)
    studies = [_joined(group) if group[1:] else group[0] for group in groups.values()]
    for study in studies:
        if study.directory not in (each.directory for each in found[0]):
            study.directory = directories[0] / study.directory.name
        if study.split == "test" and any(not run.slot for run in study.runs) and _are_rivals(study):
            study.tables = [*dict.fromkeys([*study.tables, "leaderboard"])]
            study.figures = [*study.figures, "nll_against_cost"]
    return studies


def _are_rivals(study: Study) -> bool:
    """Whether it has several rows to rank, all of which were tested on the same examples."""
    data = {row.fingerprint for row in study.finished}
    is_several = len(study.finished) > 1 or bool(study.analysis.calibrators)
    return is_several and len(data) == 1 and all(data)


def is_tuning(study: Study) -> bool:
    """Whether it holds the trials by which an experiment chose its rows' settings."""
    return study.directory.name.endswith("_tuning")


def _run_key(run: Run) -> str:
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
            own, key = (
                dataclasses.replace(whole, runs=[anew], suffix=""),
                (whole.name, _run_key(run)),
            )
            if key not in rows or (own.finished and not rows[key].finished):
                rows[key] = own
    for group in grouped([row for row in rows.values() if row.finished], _row_key).values():
        configs = [row.runs[0].folder.config() for row in group]
        varied = identity.differing_keys(configs)
        for row, config in zip(group, configs, strict=True):
            row.settings = {**row.settings, **{k: config.get(k) for k in varied}}
    return dataclasses.replace(
        first,
        rows=_merged(rows.values()),
        shift=any(study.shift for study in studies),
        planned=[*dict.fromkeys(slot for study in studies for slot in study.planned)],
        notes=[note for study in studies for note in study.notes],
        tuning_failures={k: x for study in studies for k, x in study.tuning_failures.items()},
    )


def _merged(rows: Iterable[Row]) -> list[Row]:
    """Joins rows of the same settings, and tells apart those that would then share a label."""
    merged = [
        dataclasses.replace(group[0], runs=[run for row in group for run in row.runs])
        for group in grouped(rows, _row_key).values()
    ]
    for alike in grouped(merged, Row.label).values():
        for row, suffix in zip(alike, distinctions([x.settings for x in alike]), strict=True):
            row.suffix = suffix
    return merged


def _row_key(row: Row) -> str:
    """Equal for the seeds of one row."""
    return json.dumps([row.settings, row.name], sort_keys=True)


def distinctions(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """For rows that would share a label, what each adds: the settings in which they differ."""
    keys = dict.fromkeys(key for row in rows for key in row)
    differing = [key for key in keys if len({repr(row.get(key, ...)) for row in rows}) > 1]
    for spell in (short_text, str):
        found = [", ".join(f"{k}={spell(row[k])}" for k in differing if k in row) for row in rows]
        if len(set(found)) == len(rows):
            break
    return [f" ({each})" if each else "" for each in found]
