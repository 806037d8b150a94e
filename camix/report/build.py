"""Writes a study's tables, figures and `report.html`."""

import base64
import collections
import importlib.resources
import shlex
from collections.abc import Callable, Iterable

import jinja2
from matplotlib.figure import Figure

from camix.errors import unknown
from camix.report import figures, maps, style
from camix.report.study import Study
from camix.report.tables import all_tables, results_csv
from camix.runs.folder import write_atomically

FIGURES: dict[str, Callable[[Study], Figure | None]] = {
    "error_and_ece": figures.error_and_ece,
    "reliability": figures.reliability,
    "label_smoothing": figures.label_smoothing,
    "shift": figures.shift,
    "confidence_maps": maps.confidence_maps,
    "mixed_classes": maps.mixed_classes,
}


def check_figures(names: Iterable[str]) -> None:
    for name in names:
        if name not in FIGURES:
            raise unknown("figure", name, FIGURES)


def write_report(study: Study) -> str:
    """Writes every file, and returns the summary to print."""
    tables, best = all_tables(study), _describe_best(study)
    files = {"results.csv": results_csv(study)}
    for table in tables:
        files[f"{table.name}.md"] = table.markdown().encode()
        files[f"{table.name}.tex"] = table.latex().encode()

    pictures = []
    check_figures(study.figures)
    with style.styled():
        for name in study.figures:
            if study.by_kind() and (figure := FIGURES[name](study)):
                files |= {f"{name}.{form}": style.render(figure, form) for form in ("png", "pdf")}
                caption = " ".join((FIGURES[name].__doc__ or "").split())
                pictures.append((caption, base64.b64encode(files[f"{name}.png"]).decode()))

    template = (importlib.resources.files("camix.report") / "page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        study=study,
        tables=tables,
        best=best,
        figures=pictures,
        problems=[run for run in study.runs if not run.result],
        provenance=_provenance(study),
    )
    files["report.html"] = page.encode(errors="backslashreplace")
    for name, content in files.items():
        write_atomically(study.directory / name, content)

    printed = [f"{t.text()}\n{t.note}" for t in tables if t.name in ("table", "shift")]
    return "\n\n".join(filter(None, [*printed, best, f"Report: {study.directory / 'report.html'}"]))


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
