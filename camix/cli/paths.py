"""The check on a command's `--out`."""

from camix.errors import InputError
from camix.files import as_path


def check_output(out: str | None, *inputs: str | None) -> None:
    """Refuses to write over one of the command's `inputs`, a folder, or a file of a run."""
    if not out:
        return
    path = as_path(out)
    if path in [as_path(name) for name in inputs if name]:
        raise InputError("--out would overwrite the input. Name another file.")
    if path.is_dir():
        raise InputError(f"--out must name a file, and {out} is a folder.")
    is_a_runs = path.name in ("run.json", "config.json", "result.json", "shift.json")
    if is_a_runs and (path.parent / "run.json").exists():
        raise InputError(f"--out would overwrite a run's {path.name}. Name another file.")
