"""A study of runs that no experiment lists, labelled by the settings in which they differ."""

from etils import epath

from camix.errors import InputError
from camix.report.manifest import Additions, analysis_of
from camix.report.results import Row, Run, Study
from camix.report.rows import merged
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
        folder: {k: x for k, x in used_settings(folder, config).items() if k not in untrue[folder]}
        for folder, config in configs.items()
    }
    effective = {key for config in configs.values() for key in identity.effective_settings(config)}
    varied = {
        key
        for key in effective
        if len({repr(each[key]) for each in used.values() if key in each}) > 1
        or (key.startswith(schema.OPTIONS) and key != START)
    }
    rows = []
    for folder, settings in used.items():
        always = [KIND.key if KIND.key in {*settings, *untrue[folder]} else MODEL.key, POLICY.key]
        always += [key for key in _NAMED if key in identity.effective_settings(configs[folder])]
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
        parts = [
            used_settings(part, part.config()) for part in folder.parts() and folder.trained_runs()
        ]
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
