"""Finds the studies in folders, and joins those of several machines."""

import collections
import dataclasses
from collections.abc import Sequence

from etils import epath

from camix.errors import InputError
from camix.report.loose import study_of_loose_runs
from camix.report.manifest import MANIFEST, Additions, read_study
from camix.report.results import Row, Run, Study
from camix.report.rows import grouped, merged, sameness
from camix.runs import identity, schema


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
    return identity.run_key(run.folder.config())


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
            row.settings = {**row.settings, **{k: schema.flatten(config).get(k) for k in varied}}
    return dataclasses.replace(
        first,
        rows=merged([*rows.values()]),
        shift=any(study.shift for study in studies),
        planned=[*dict.fromkeys(slot for study in studies for slot in study.planned)],
        notes=[note for study in studies for note in study.notes],
        tuning_failures={k: x for study in studies for k, x in study.tuning_failures.items()},
    )
