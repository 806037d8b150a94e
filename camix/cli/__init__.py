"""The `camix` command: parsing and printing only."""

import importlib
import sys
import warnings
from collections.abc import Sequence

from camix.cli.parser import parse
from camix.errors import InputError, TrainingError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 2 for a user's mistake and 1 for a run that failed."""
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        # Imported only now, so that --help and a mistyped flag answer at once.
        module, function = args.handler
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            return getattr(importlib.import_module(f"camix.cli.{module}"), function)(args) or 0
    except (InputError, TrainingError) as error:
        _complain("error", error)
        status = 2 if isinstance(error, InputError) else 1
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        _complain("error", f"{error.strerror}: {error.filename}")
        status = 2
    except KeyboardInterrupt:
        _complain("interrupted", "repeat the command, less any --rerun, to resume.")
        status = 130
    if hosts := sys.modules.get("camix.training.hosts"):
        hosts.leave(status)
    return status


def _complain(kind: str, message: object) -> None:
    print(f"camix: {kind}: {message}", file=sys.stderr)
