"""Writes a study's tables, figures and `report.html`.

Writes a report's files, and replaces none of the user's.
"""

import base64
import collections
import importlib.resources
import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jinja2
from etils import epath
from matplotlib.figure import Figure

from camix import plugins
from camix.errors import InputError
from camix.files import LARGE, OutputFiles
from camix.posthoc import Temperature
from camix.report import compounding, figures, leaderboard, mistakes, style
from camix.report.finding import MANIFEST
from camix.report.formats import Table
from camix.report.study import Study
from camix.report.tables import adaptation_table, all_tables, describe_setup, results_csv
from camix.runs.record import describe_change

FIGURES: dict[str, Callable[[Study], Figure | None]] = {
    "error_and_ece": figures.error_and_ece,
    "reliability": figures.reliability,
    "label_smoothing": figures.label_smoothing,
    "shift": figures.shift,
    "confidence_maps": figures.confidence_maps,
    "mixed_classes": figures.mixed_classes,
    "class_gaps": figures.class_gaps,
    "learning_curves": figures.learning_curves,
    "nll_against_cost": leaderboard.nll_against_cost,
    "swept": figures.swept,
    "confidence_gap": compounding.confidence_gap,
    "risk_coverage": mistakes.risk_coverage,
    "confusion": mistakes.confusion,
    "mistakes": mistakes.mistakes,
}
_IN_EVERY_REPORT = ("swept", "learning_curves", "risk_coverage", "confusion", "mistakes")
TABLES: dict[str, Callable[[Study], Table | None]] = {
    "mixup_effects": compounding.mixup_effects,
    "claims": compounding.claims,
    "leaderboard": leaderboard.leaderboard,
    "adaptation": adaptation_table,
}


def find_all(what: str, names: Iterable[str], table: Mapping[str, Any]) -> dict[str, Any]:
    """The function of each name, under a name for its files that no other has."""
    found: dict[str, Any] = {}
    for name in names:
        if not callable(function := plugins.find(what, name, table)):
            raise InputError(f"A {what} is a function of the study; {name} is {function!r}.")
        stem = "".join(c if c.isalnum() else "_" for c in plugins.plain_name(name))
        found[f"{stem}_{len(found)}" if stem in found else stem] = function
    return found


def write_report(study: Study, force: bool = False) -> str:
    """Writes every file, and returns the summary to print. `force` replaces others' files too.

    The page is made to be shared, so it has none of the user's pictures, file names or paths.
    """
    makers = find_all("table", study.tables, TABLES).values()
    own = [table for make in makers if study.by_kind() and (table := make(study))]
    main, *others = all_tables(study)
    others += [mistakes.classes(study)] if study.by_kind() else []
    tables, best, notes = [main, *own, *others], _describe_best(study), _notes(study)
    files = {"results.csv": results_csv(study)}
    for table in tables:
        files[f"{table.name}.md"] = table.markdown().encode()
        files[f"{table.name}.tex"] = table.latex(study.name).encode()

    pictures, names = [], dict.fromkeys([*study.figures, *_IN_EVERY_REPORT])
    with style.styled():
        for name, draw in find_all("figure", names, FIGURES).items():
            if study.by_kind() and (figure := draw(study)):
                files |= {f"{name}.{form}": style.render(figure, form) for form in ("png", "pdf")}
                caption = " ".join((draw.__doc__ or "").split())
                if draw is not mistakes.mistakes:
                    pictures.append((caption, base64.b64encode(files[f"{name}.png"]).decode()))

    template = (importlib.resources.files("camix.report") / "page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        study=study,
        setup=describe_setup(study),
        tables=tables,
        tables_before_figures=1 + len(own),
        best=_without_paths(best),
        figures=pictures,
        notes=[*map(_without_paths, _notes(study, in_full=False))],
        provenance=_provenance(study),
    )
    files[PAGE] = page.encode(errors="backslashreplace")
    write_files(study.directory, files, force)

    printed = [main, *own, *(table for table in others if table.name in ("shift", "ood"))]
    parts = [*(f"{table.text()}\n{table.note}" for table in printed), best, "\n".join(notes)]
    places = [f"Mistakes: {study.directory / 'mistakes.png'}"] if "mistakes.png" in files else []
    places.append(f"Report: {study.directory / PAGE}")
    return "\n\n".join(filter(None, [*parts, "\n".join(places)]))


def _without_paths(text: str) -> str:
    return re.sub(r"(?<![\w.])(?:\w+:/|[A-Z]:)?[/\\](?:[^/\\\n]+?[/\\])*[^\s']*", "…", text)


def _notes(study: Study, in_full: bool = True) -> list[str]:
    """What a reader must know before trusting the tables.

    Only `in_full` do they give a run's whole name and a failure's reason, which may name files.
    """

    def name_of(run: str) -> str:
        return run if in_full else f"the run …{run[-16:]}"

    notes = list(study.notes)
    for changed in dict.fromkeys(run.changed for run in study.runs if run.changed):
        names = [name_of(run.folder.path.name) for run in study.runs if run.changed == changed]
        notes.append(f"{describe_change(changed, names)} That work is reused.")
    for row in study.rows:
        if len({run.data["fingerprint"] for run in row.finished}) > 1:
            notes.append(f"The data has changed between the seeds of {row.label()}.")
    if any(run.status == "awaiting rerun" for run in study.runs):
        notes.append(
            "Some results are from before --rerun. Repeat the command without it to go on."
        )
    if missing := study.missing:
        note = f"The tables leave out the unfinished runs: {len(missing)}."
        note += " No row is named best until they finish." if study.rank_by else ""
        notes.append("\n  ".join([note, *missing]) if in_full else note)
    failures = {
        f"{name_of(run.folder.path.name)} failed": run.failure for run in study.runs if run.failure
    }
    failures |= {
        f"Tuning left out {name_of(k)}, which failed": x for k, x in study.tuning_failures.items()
    }
    notes += [f"{what}: {why}" if in_full else f"{what}." for what, why in failures.items()]
    if study.baseline and study.baseline not in (row.label() for row in study.rows if row.finished):
        notes.append(f"The baseline, {study.baseline}, has no results here to compare with.")
    fits = [
        (run.value("temperature"), run.value("validation.n")) for run in study.runs if run.result
    ]
    return notes + sorted({Temperature(fitted).caveat(n) for fitted, n in fits} - {""})


def _describe_best(study: Study) -> str:
    if (best := study.best()) is None:
        return ""
    flags = shlex.join(f"--config.{key}={value}" for key, value in best.settings.items())
    score = best.values(str(study.rank_by)).mean()
    return f"Best by {study.rank_by} ({score:.6f}): {flags}"


def _provenance(study: Study) -> list[str]:
    lines: collections.Counter[str] = collections.Counter()
    for run in study.runs:
        if run.result:
            device, versions = run.result["device"], run.result["versions"].items()
            software = ", ".join(f"{name} {version}" for name, version in versions)
            lines[f"{device['count']} × {device['kind']}; {software}"] += 1
    return [f"{count} of the runs: {line}" for line, count in lines.items()]


PAGE = "report.html"
_SAME_COMMAND_SECONDS = 60


def check_is_free(directory: epath.Path, force: bool) -> None:
    """Refuses, before an experiment trains, a folder that has others' files by its main names."""
    outputs = _outputs(directory, force)
    for name in (PAGE, "results.csv", "table.md", "table.tex"):
        outputs.check(directory / name)
    if (
        not force
        and (directory / MANIFEST).exists()
        and not _is_manifest_or_empty(directory / MANIFEST)
    ):
        raise InputError(
            f"{directory / MANIFEST} exists, and is not an experiment's, or is damaged. Move it or "
            "choose another --workdir; or add --force to replace it."
        )


def write_files(directory: epath.Path, files: Mapping[str, bytes], force: bool) -> None:
    """Writes all of these `files`, by name; or none, if one of them may not be replaced."""
    outputs = _outputs(directory, force)
    for name in files:
        outputs.check(directory / name)
    for name, content in files.items():
        outputs.write(directory / name, content)


def _outputs(directory: epath.Path, force: bool) -> OutputFiles:
    """A report of release 0.1.0 has no receipts. Its files are those written with its page."""
    outputs, page = OutputFiles("report", force, directory), directory / PAGE
    is_short = not outputs.has_receipts and page.exists() and page.stat().length <= LARGE
    if is_short and b"; camix 0.1.0, " in page.read_bytes():
        written = page.stat().mtime
        for path in directory.iterdir():
            if not path.is_dir() and abs(path.stat().mtime - written) <= _SAME_COMMAND_SECONDS:
                outputs.claim(path, path.read_bytes())
    return outputs


def _is_manifest_or_empty(path: epath.Path) -> bool:
    if not 0 < (size := path.stat().length) <= LARGE:
        return not size
    try:
        return {"format", "title", "runs"} <= json.loads(path.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False
