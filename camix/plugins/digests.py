"""Digests of Python source, which only an edit that could change its behaviour changes."""

import ast
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def of_module(module: ModuleType, name: str = "") -> str:
    """A digest of what `name` in `module` needs, or of all of it, and of what that imports.

    That follows imports anywhere in a file, and then theirs. Libraries are left out.
    """
    if not (own := getattr(module, "__file__", None)) or not own.endswith(".py"):
        return ""
    tree = _needed(parsed(Path(own).read_bytes()), name)
    parts, seen, pending = [dump(tree)], {own}, _used(tree, own, module.__package__ or "")
    while pending:
        file, package = pending.pop()
        if file not in seen:
            seen.add(file)
            tree = parsed(Path(file).read_bytes())
            parts.append(dump(tree))
            pending += _used(tree, file, package)
    return of_parts(sorted(parts))


def is_library(module: ModuleType) -> bool:
    """Whether `module` is Python's, an installed package's or camix's, and so not the user's."""
    if module.__name__.partition(".")[0] == "camix" or not getattr(module, "__file__", None):
        return module.__name__ != "__main__"
    return _is_installed(str(module.__file__))


def _is_installed(file: str) -> bool:
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return file.startswith(tuple(homes))


def of_parts(parts: list[str]) -> str:
    """One digest of these texts, in their order."""
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def parsed(source: bytes) -> ast.Module:
    """The syntax tree of a file's `source`."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # It is being edited, and so has changed.
        return ast.Module([ast.Return(ast.Constant(source))], [])


def dump(node: Any) -> str:
    """As `ast.dump`, less docstrings, errors' texts, and empty fields, which vary with Python."""
    if isinstance(node, list):
        return f"[{''.join(map(dump, node))}]"
    if isinstance(node, ast.Constant):
        return f"{node.value!a},"
    if not isinstance(node, ast.AST):
        return f"{node!a},"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Raise):
        return "Raise,"
    fields = "".join(f"{key}={dump(x)}" for key, x in ast.iter_fields(node) if x not in (None, []))
    return f"{type(node).__name__}({fields})"


def _needed(tree: ast.Module, name: str) -> ast.Module:
    """`tree` without the definitions that `name` cannot reach, such as a figure's beside a loss."""
    wanted = {name}.union(*(_names_in(each) for each in tree.body if not _defines(each)))
    while more := [x for x in tree.body if _defines(x) in wanted and _names_in(x) - wanted]:
        wanted = wanted.union(*map(_names_in, more))
    if not name or wanted & {"globals", "eval", "vars"}:
        return tree
    return ast.Module([each for each in tree.body if _defines(each) in (*wanted, "")], [])


def _defines(statement: ast.stmt) -> str:
    """The name that a statement binds, if it does nothing else. A decorator may register it."""
    if isinstance(statement, _DEFINITIONS):
        is_plain = all("dataclass" in ast.unparse(each) for each in statement.decorator_list)
        return statement.name if is_plain else ""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def _names_in(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _used(tree: ast.Module, file: str, package: str) -> list[tuple[str, str]]:
    """What `_imports` finds. One that imports by a computed name may use any file below it."""
    is_dynamic = package and re.search("import_module|__import__", dump(tree))
    below = Path(file).parent.rglob("*.py") if is_dynamic else ()
    return [*_imports(tree, package), *((str(each), "") for each in below)]


def _imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str]]:
    """The file and the package of each of the user's modules that `tree` imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            yield from _files_along(name, package.partition(".")[0])


def _files_along(name: str, own_package: str) -> Iterator[tuple[str, str]]:
    """Of `a`, then of `a.b`, and so on, for as long as they are modules of the user's."""
    parts = name.split(".")
    if parts[0] == "camix" or parts[0] in sys.stdlib_module_names:
        return
    for end in range(1, len(parts) + 1):
        try:
            spec = importlib.util.find_spec(".".join(parts[:end]))
        except (ImportError, ValueError):
            return
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or []), ""))
        if not (spec and place) or (_is_installed(place) and parts[0] != own_package):
            return
        if place.endswith(".py"):
            yield place, spec.parent or ""
