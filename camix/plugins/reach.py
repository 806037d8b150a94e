"""A digest of the part of camix's own source that some of its classes and functions can reach."""

import ast
import functools
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from camix.plugins import digests

HOME = Path(__file__).parents[2]  # The folder that holds the package.
Place = tuple[str, str]  # A module, and a name in it.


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
    return digests.of_parts(sorted(parts))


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
    return digests.dump(own), [*_named(own, module, imported)]


@functools.cache
def _parsed(source: bytes) -> tuple[dict[str, Place], list[tuple[ast.stmt, list[str]]]]:
    """A module's imported names; and its other statements, with the names that each binds."""
    body = digests.parsed(source).body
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
