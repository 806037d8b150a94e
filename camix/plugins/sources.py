"""Python files and modules that a user names, as `path/to/file.py:name` or `module:name`."""

import functools
import hashlib
import importlib
import importlib.resources
import inspect
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from camix.errors import InputError, unknown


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
    contents = vars(_module_of(reference))
    if name not in contents:
        raise unknown(f"name in {module}:", name, [key for key in contents if key[0] != "_"])
    return contents[name]


def code_digest(reference: str) -> str:
    """A digest of the file that `reference` points into, and of the user's code that it uses.

    That is each package which it belongs to or imports from, and so on through their imports.
    Libraries that are only imported are left out.
    """
    files: set[Path] = set()
    modules, seen = [_module_of(reference)], set()
    while modules:
        if (module := modules.pop()) in seen:
            continue
        seen.add(module)
        package = sys.modules.get(module.__name__.partition(".")[0], module)
        files |= {file for root in vars(package).get("__path__", []) for file in _below(root)}
        files |= {Path(module.__file__)} if module.__file__ else set()
        used = map(inspect.getmodule, vars(module).values())
        modules += [other for other in used if other and not is_library(other)]
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def is_library(module: ModuleType) -> bool:
    """Whether `module` is Python's, an installed package's or camix's, and so not the user's."""
    if module.__name__.partition(".")[0] == "camix" or not getattr(module, "__file__", None):
        return module.__name__ != "__main__"
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return str(module.__file__).startswith(tuple(homes))


def _below(folder: str) -> list[Path]:
    return list(Path(folder).rglob("*.py"))


def _module_of(reference: str) -> ModuleType:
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
