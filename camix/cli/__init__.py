"""The `camix` command: parsing and printing only."""

import argparse
import ast
import contextlib
import gc
import io
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence

from camix.cli.parser import parse
from camix.errors import InputError, TrainingError

_INTERRUPTED = "repeat the command, less any --rerun, to resume."


def console() -> int:
    """`main`, in a process that is camix's own."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, stop_at_once)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.unraisablehook = _report_unless_late_write
    # Importing JAX makes a million lasting objects, which the collector would go through again and
    # again, and once more at exit.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:  # Python would complain of what is left in the buffer, again, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def stop_at_once(*_: object) -> None:
    """Ends the process on Ctrl-C. Every file is written whole or not at all, so nothing is lost.

    A `KeyboardInterrupt` is dropped if it arrives in JAX's garbage-collection callback.
    """
    with contextlib.suppress(OSError):
        os.write(2, f"\ncamix: interrupted: {_INTERRUPTED}\n".encode())
    os._exit(130)


def _report_unless_late_write(unraisable: "sys.UnraisableHookArgs") -> None:
    """After a save has failed, each of TensorStore's other writes finds Orbax's loop closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 2 for a user's mistake and 1 for a run that failed."""
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        # Imported only now, so that --help and a mistyped flag answer at once.
        from camix.plugins import sources

        with warnings.catch_warnings(), sources.trusting_all(args.trust_code):
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            status = pkgutil.resolve_name(args.handler)(args) or 0
        sys.stdout.flush()
        return status
    except (InputError, TrainingError) as error:
        _complain("error", error)
        status = 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE  # The reader has had enough, as `head` has.
    except OSError as error:
        _complain("error", f"{error.strerror or error}: {error.filename or 'the output'}")
        status = 2
    except MemoryError as error:
        _complain("error", f"Out of memory. {error} Use less data, or a larger machine.")
        status = 2
    except KeyboardInterrupt:
        _complain("interrupted", _INTERRUPTED)
        status = 130
    if hosts := sys.modules.get("camix.runtime.hosts"):
        hosts.leave(status)
    return status


def list_command(args: argparse.Namespace) -> None:
    """Prints each shipped config and experiment, with the first line of its docstring."""
    from camix.plugins.sources import shipped

    for title, package in [("Configs", "camix.configs"), ("Experiments", "camix.experiments")]:
        print(title)
        for name, file in shipped(package).items():
            summary = str(ast.get_docstring(ast.parse(file.read_bytes()))).partition("\n")[0]
            print(f"  {name:<20}{summary}")


def _complain(kind: str, message: object) -> None:
    from tqdm import tqdm  # It writes above any bar.

    with contextlib.suppress(OSError):
        tqdm.write(f"camix: {kind}: {message}", file=sys.stderr)
