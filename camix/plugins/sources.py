"""Runs the Python that a user names, as `path/to/file.py:NAME` or `module:NAME`, and no other.

A run folder, a calibration, a `runs.json` or a JSON config can name code too. Such a file may come
from anyone, so its code runs only if this user has named it, now or before.
"""

import contextlib
import contextvars
import functools
import hashlib
import importlib
import importlib.resources
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from camix.errors import InputError, unknown
from camix.files import state_directory

_named: set[str] = set()
_trusts_all = contextvars.ContextVar("trusts_all", default=False)


def is_reference(name: str) -> bool:
    """Whether `name` points into a file or a module. `tfds:NAME` is a data set, not a module."""
    return not name.startswith("tfds:") and bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name))


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    module, _, name = reference.rpartition(":")
    return f"{Path(module).expanduser().resolve()}:{name}" if module.endswith(".py") else reference


def shipped(package: str) -> dict[str, Path]:
    """The files of `camix.configs` or `camix.experiments`, by name."""
    files = sorted(Path(str(importlib.resources.files(package))).glob("[!_]*.py"))
    return {file.stem: file for file in files}


def import_file(path: Path) -> ModuleType:
    """Runs a Python file, once for each content that it has, and returns it as a module."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    return _import_source(path.resolve(), path.read_bytes())


@functools.cache
def _import_source(path: Path, source: bytes) -> ModuleType:
    name = "camix_plugin_" + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(f"{path} could not be run: {type(error).__name__}: {error}") from error
    return module


def resolve(reference: str) -> Any:
    """What `reference` points to."""
    module, _, name = reference.rpartition(":")
    contents = vars(module_of(reference))
    if name not in contents:
        raise unknown(f"name in {module}:", name, [key for key in contents if key[0] != "_"])
    return contents[name]


def module_of(reference: str) -> ModuleType:
    """The module that `reference` points into. It is run only if the user has named it."""
    check_may_run(absolute(reference))
    module = reference.rpartition(":")[0]
    if module.endswith(".py"):
        return import_file(Path(module))
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"Cannot import {reference!r}: {error}. Install the module, or give its file, "
            "as in path/to/file.py:name."
        ) from error


class UntrustedCode(InputError):
    """Code that a file names, and that the user has not."""


def allow(reference: str) -> None:
    """Notes that the user has named this absolute reference, for this process and later ones."""
    if reference not in _named:
        _named.add(reference)
        with contextlib.suppress(OSError):
            _record(reference).parent.mkdir(parents=True, exist_ok=True)
            _record(reference).write_bytes(os.fsencode(reference))


def check_may_run(reference: str) -> None:
    """Refuses an absolute reference that the user has never named."""
    if not (_trusts_all.get() or reference in _named or _record(reference).exists()):
        raise UntrustedCode(
            f"A file asks camix to run the Python code {reference}, which you have not named or "
            "trained with here. Read that code. If you trust it, add --trust-code, or in Python "
            "trust_code=True."
        )


@contextlib.contextmanager
def trusting_all(is_trusted: bool) -> Iterator[None]:
    """Meanwhile, if `is_trusted`, any code that a file names may run. Nothing is remembered."""
    token = _trusts_all.set(is_trusted or _trusts_all.get())
    try:
        yield
    finally:
        _trusts_all.reset(token)


def _record(reference: str) -> Path:
    return state_directory() / "trusted" / hashlib.sha256(os.fsencode(reference)).hexdigest()[:32]
