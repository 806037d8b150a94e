"""Digests of Python source, which only an edit that could change its behaviour changes.

`of_module` covers a user's file and the modules that it imports. `digest` covers the part of camix
that some of its classes and functions can reach.
"""

import ast
import functools
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

HOME = Path(__file__).parents[2]  # The folder that holds the package.
Place = tuple[str, str]  # A module, and a name in it.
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


def place_of(definition: Any) -> Place:
    """Where a class or a function is defined. A lambda has no name to be found by."""
    return definition.__module__, definition.__name__


def digest(roots: Iterable[Place], left_out: Container[Place | str] = ()) -> str:
    """Of the definitions at `roots`, of all that those name, and so on.

    It does not follow a name to the places or the whole modules that are `left_out`.
    """
    pending, seen, parts = [*roots], set(), set()
    while pending:
        place = pending.pop()
        if not (place in seen or place in left_out or place[0] in left_out):
            seen.add(place)
            code, named = _definition(_source(place[0]), *place)
            parts.add(code)
            pending += named
    return of_parts(sorted(parts))


@functools.cache
def _source(module: str) -> bytes:
    """As it was when first asked for, which is nearest to the code that is running."""
    path = HOME.joinpath(*module.split("."))
    files = (file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file())
    return next((file.read_bytes() for file in files), b"") if module.startswith("camix") else b""


@functools.cache
def _definition(source: bytes, module: str, name: str) -> tuple[str, list[Place]]:
    """The code that binds `name`, with the module's loose statements, and what those name."""
    imported, statements = _parsed(source)
    if name in imported:
        return "", [imported[name]]
    own = [each for each, bound in statements if name in bound]
    own += [each for each, bound in statements if own and not bound]
    return dump(own), [*_named(own, module, imported)]


@functools.cache
def _parsed(source: bytes) -> tuple[dict[str, Place], list[tuple[ast.stmt, list[str]]]]:
    """A module's imported names; and its other statements, with the names that each binds."""
    body = parsed(source).body
    imported = {
        alias.asname or alias.name: (each.module or "", alias.name)
        for each in body
        if isinstance(each, ast.ImportFrom)
        for alias in each.names
    }
    others = (each for each in body if not isinstance(each, ast.Import | ast.ImportFrom))
    return imported, [(each, _bound(each)) for each in others]


def _bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


def _named(node: Any, module: str, imported: dict[str, Place]) -> Iterator[Place]:
    """What the code at `node` refers to. A type in an annotation does not run."""
    match node:
        case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in imported:
            yield ".".join(imported[owner]), name  # The owner may be a module.
            yield module, owner
        case ast.Name(id=name):
            yield module, name
        case ast.AST():
            parts = [x for key, x in ast.iter_fields(node) if key not in ("annotation", "returns")]
            yield from _named(parts, module, imported)
        case list():
            for each in node:
                yield from _named(each, module, imported)
