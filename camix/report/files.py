"""Writes a report's files, and replaces none of the user's."""

import json
from collections.abc import Mapping

from etils import epath

from camix.errors import InputError
from camix.outputs import LARGE, Outputs
from camix.report.manifest import MANIFEST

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


def _outputs(directory: epath.Path, force: bool) -> Outputs:
    """A report of release 0.1.0 has no receipts. Its files are those written with its page."""
    outputs, page = Outputs("report", force, directory), directory / PAGE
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
