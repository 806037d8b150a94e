"""Reads a study from an experiment's `runs.json`."""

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
from camix.report.results import Analysis, Row, Run, Study
from camix.report.rows import merged
from camix.runs.folder import RunFolder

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
