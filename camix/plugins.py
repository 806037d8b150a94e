"""Finds a user's own function from `package.module:name` or `path/to/file.py:name`."""

import functools
import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from camix.errors import InputError, unknown


def is_reference(name: str) -> bool:
    """Whether `name` points to Python code. `tfds:NAME` is a data set, not a module."""
    return not name.startswith("tfds:") and bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name))


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    module, _, name = reference.rpartition(":")
    return f"{Path(module).expanduser().resolve()}:{name}" if module.endswith(".py") else reference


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


def module_of(reference: str) -> ModuleType:
    """The module that a reference points into."""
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


def find(what: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The built-in function called `name`, or the user's function that it refers to."""
    if name in built_in:
        return built_in[name]
    if not is_reference(name):
        raise unknown(what, name, [*built_in, "FILE.py:FUNCTION"])
    functions = {key: value for key, value in vars(module_of(name)).items() if callable(value)}
    module, _, function = name.rpartition(":")
    if function not in functions:
        raise unknown(f"function in {module}:", function, functions)
    return functions[function]
