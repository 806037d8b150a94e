"""Writes a study's tables, figures and `report.html`, and replaces no file of the user's.

The figures are imported only when they are needed, as matplotlib is slow to load.
"""

import base64
import collections
import contextlib
import importlib.resources
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jinja2
from etils import epath

from camix import plugins
from camix.data.dataset import is_path
from camix.errors import InputError
from camix.files import OutputFiles
from camix.metrics.metric import METRICS
from camix.posthoc import CALIBRATORS, Temperature
from camix.report import differences, leaderboard, study_tables
from camix.report.finding import check_manifest_is_free
from camix.report.formats import Table, printable
from camix.report.results_csv import results_csv
from camix.report.selection import Selection
from camix.report.study import Analysis, Study, grouped
from camix.runs import migrations
from camix.runs.record import describe_change, used_settings
from camix.tool_table import tool

PAGE = "report.html"
_EVERYTHING = Selection()
TABLES: dict[str, Callable[[Study], Table | None]] = {
    "mixup_effects": differences.mixup_effects,
    "claims": differences.claims,
    "leaderboard": leaderboard.leaderboard,
    "adaptation": lambda study: tool("the table of adaptation")(study),
}
_IN_EVERY_REPORT = ("swept", "learning_curves", "risk_coverage", "confusion", "mistakes")
_SETUP = {
    "data.name": "Data",
    "data.train_limit": "Training examples, at most",
    "model.pretrained": "Pretrained model",
    "model.name": "Model",
    "model.depth": "Depth",
    "model.width": "Width",
    "ensemble.size": "Members",
    "ensemble.options.start": "Members' start",
    "mixing.alpha": "Mixing's α",
    "mixing.blend": "Blend",
    "train.loss": "Loss",
    "train.epochs": "Epochs",
    "train.batch_size": "Batch",
    "train.optimizer": "Optimiser",
    "train.learning_rate": "Learning rate",
}


def checked_names(
    figures: Sequence[Any],
    metrics: Sequence[Any],
    calibrators: Sequence[Any],
    tables: Sequence[Any] = (),
) -> dict[str, Any]:
    """The names of what a user asks a report to show. One that leads nowhere is refused now."""
    from camix.report.figures import FIGURES

    names = {
        "figures": [plugins.chosen(x, FIGURES) for x in figures],
        "tables": [plugins.chosen(x, TABLES) for x in tables],
        "metrics": [plugins.chosen(x, METRICS) for x in metrics],
        "calibrators": [plugins.chosen(x, CALIBRATORS) for x in calibrators],
    }
    _find_all("figure", names["figures"], FIGURES)
    _find_all("table", names["tables"], TABLES)
    Analysis.named([], names["metrics"], names["calibrators"])
    return names


def _find_all(what: str, names: Iterable[str], table: Mapping[str, Any]) -> dict[str, Any]:
    """The function of each name, under a name for its files that no other has."""
    found: dict[str, Any] = {}
    for name in names:
        if not callable(function := plugins.find(what, name, table)):
            raise InputError(f"A {what} is a function of the study; {name} is {function!r}.")
        stem = "".join(c if c.isalnum() else "_" for c in plugins.plain_name(name))
        found[f"{stem}_{len(found)}" if stem in found else stem] = function
    return found


def write_report(whole: Study, force: bool = False, selection: Selection = _EVERYTHING) -> str:
    """Writes every file, and returns the summary to print. `force` replaces others' files too.

    The page is made to be shared, so it has none of the user's pictures, file names or paths.
    `results.csv` has every run, whatever the `selection`.
    """
    whole.notes = [*whole.notes, *leaderboard.add_flops(whole)]
    study = selection.of_study(whole)
    makers = _find_all("table", study.tables, TABLES).values() if study.finished else ()
    first = [study_tables.main_table(study), *filter(None, (make(study) for make in makers))]
    others = [*study_tables.shift_tables(study), study_tables.ood_table(study)]
    others += [*differences.interval_tables(study), study_tables.details_table(study)]
    every = [*first, *filter(None, [*others, study_tables.classes_table(study)])]
    every = selection.of_tables(every, whole)
    files, best = {"results.csv": results_csv(whole)}, _describe_best(whole)
    for table in every:
        files[f"{table.name}.md"] = table.markdown().encode()
        files[f"{table.name}.tex"] = table.latex(study.name).encode()
    pictures, shown = _draw_figures(study, selection.width) if study.finished else ({}, [])

    template = (importlib.resources.files("camix.report") / "page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        study=study,
        setup=_setup(study),
        tables=every,
        tables_before_figures=len(first),
        best=_without_paths(best),
        figures=shown,
        notes=[*map(_without_paths, _notes(whole, in_full=False))],
        provenance=_provenance(study),
    )
    files |= pictures | {PAGE: page.encode(errors="backslashreplace")}
    outputs = _checked_outputs(study.directory, files, force)
    for name, content in files.items():
        outputs.write(study.directory / name, content)

    printed = [x for i, x in enumerate(every) if i < len(first) or x.name in ("shift", "ood")]
    texts = [f"{table.text()}\n{table.note}" for table in printed]
    places = [f"Mistakes: {study.directory / 'mistakes.png'}"] if "mistakes.png" in files else []
    places.append(f"Report: {study.directory / PAGE}")
    return "\n\n".join(filter(None, [*texts, best, "\n".join(_notes(whole)), "\n".join(places)]))


def _draw_figures(
    study: Study, width: float | None
) -> tuple[dict[str, bytes], list[tuple[str, str]]]:
    """Their files by name; and, for the page, each one's caption and its PNG in base 64."""
    from camix.report import style
    from camix.report.figures import FIGURES

    files: dict[str, bytes] = {}
    shown, names = [], dict.fromkeys([*study.figures, *_IN_EVERY_REPORT])
    with style.styled(width):
        for name, draw in _find_all("figure", names, FIGURES).items():
            if figure := draw(study):
                if width:
                    style.set_width(figure, width)
                png, pdf = style.render(figure, "png", "pdf")
                files |= {f"{name}.png": png, f"{name}.pdf": pdf}
                if draw is not FIGURES["mistakes"]:  # It has the user's pictures.
                    caption = " ".join((draw.__doc__ or "").split())
                    shown.append((caption, base64.b64encode(png).decode()))
    return files, shown


def _without_paths(text: str) -> str:
    return re.sub(r"(?<![\w.])(?:\w+:/|[A-Z]:)?[/\\](?:[^/\\\n]+?[/\\])*[^\s']*", "…", text)


def _notes(study: Study, in_full: bool = True) -> list[str]:
    """What a reader must know before trusting the tables.

    Only `in_full` do they give a run's whole name and a failure's reason, which may name files.
    """

    def name_of(run: str) -> str:
        return run if in_full else f"the run …{run[-16:]}"

    notes = list(study.notes)
    for changed, runs in grouped((x for x in study.runs if x.changed), lambda x: x.changed).items():
        names = [name_of(run.folder.path.name) for run in runs]
        notes.append(f"{describe_change(changed, names)} That work is reused.")
    for row in study.finished:
        if not row.fingerprint:
            notes.append(f"The data has changed between the seeds of {row.label()}.")
    if any(run.status == "awaiting rerun" for run in study.runs):
        notes.append(
            "Some results are from before --rerun. Repeat the command without it to go on."
        )
    if missing := study.missing:
        note = f"The tables leave out the unfinished runs: {len(missing)}."
        note += " No row is named best until they finish." if study.rank_by else ""
        notes.append("\n  ".join([note, *missing]) if in_full else note)
    failures = {f"{name_of(x.folder.path.name)} failed": x.failure for x in study.runs if x.failure}
    for name, reason in study.tuning_failures.items():
        failures[f"Tuning left out {name_of(name)}, which failed"] = reason
    notes += [f"{what}: {why}" if in_full else f"{what}." for what, why in failures.items()]
    if study.baseline and study.baseline not in (row.label() for row in study.finished):
        notes.append(f"The baseline, {study.baseline}, has no results here to compare with.")
    caveats = {Temperature(x["temperature"]).caveat(x["validation"]["n"]) for x in study.results}
    return notes + sorted(caveats - {""})


def _describe_best(study: Study) -> str:
    if (best := study.best()) is None:
        return ""
    flags = shlex.join(f"--config.{key}={value}" for key, value in best.settings.items())
    score = best.values(str(study.rank_by)).mean()
    return f"Best by {study.rank_by} ({score:.6f}): {flags}"


def _provenance(study: Study) -> list[str]:
    lines: collections.Counter[str] = collections.Counter()
    for result in study.results:
        software = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
        lines[f"{result['device']['count']} × {result['device']['kind']}; {software}"] += 1
    return [f"{count} of the runs: {line}" for line, count in lines.items()]


def _setup(study: Study) -> dict[str, str]:
    """The main settings by what the page calls them, each with every value that a row uses."""
    rows = []
    for folder in (row.finished[0].folder for row in study.finished):
        with contextlib.suppress(InputError):  # The results do not need their config.
            rows.append({key: folder.config().with_sizes[key] for key in used_settings(folder)})
    values = {
        term: [_setting_text(key, row[key]) for row in rows if row.get(key)]
        for key, term in _SETUP.items()
    }
    return {term: ", ".join(dict.fromkeys(shown)) for term, shown in values.items() if shown}


def _setting_text(key: str, value: Any) -> str:
    if key == "data.name" and is_path(value):
        return "your own"  # Even a folder's name can be private.
    return printable(plugins.plain_name(value)) if isinstance(value, str) else f"{value:,.10g}"


def check_is_free(directory: epath.Path, force: bool) -> None:
    """Refuses, before an experiment trains, a folder that has others' files by its main names."""
    _checked_outputs(directory, [PAGE, "results.csv", "table.md", "table.tex"], force)
    if not force:
        check_manifest_is_free(directory)


def _checked_outputs(directory: epath.Path, names: Iterable[str], force: bool) -> OutputFiles:
    """Refuses before any is written, if one of these files may not be replaced."""
    outputs = OutputFiles("report", force, directory)
    for path in [] if outputs.has_receipts else migrations.former_report(directory / PAGE):
        outputs.claim(path, path.read_bytes())
    for name in names:
        outputs.check(directory / name)
    return outputs
