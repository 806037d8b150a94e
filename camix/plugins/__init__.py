"""Finds a method, ours or a user's, from its name, from `FILE.py:NAME`, or as an object."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from camix.errors import InputError, unknown
from camix.plugins import digests, objects, sources

Maker = TypeVar("Maker", bound=Callable[..., Any])
Method = TypeVar("Method")


class Configured(functools.partial):
    """A function with its settings. Equal ones compare equal, and so share their compilation."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Configured) and (self.func, self.args, self.keywords) == (
            other.func,
            other.args,
            other.keywords,
        )

    def __hash__(self) -> int:
        return hash(self.func)


def titled(title: str) -> Callable[[Maker], Maker]:
    """Gives a function the title that tables show. A class has an attribute `title` instead."""

    def decorate(function: Maker) -> Maker:
        vars(function)["title"] = title
        return function

    return decorate


def is_reference(name: str) -> bool:
    """Whether `name` points to a user's code or object, and not to something built in."""
    return objects.is_reference(name) or sources.is_reference(name)


def find(what: str, name: str, table: Mapping[str, Any]) -> Any:
    """The entry of `table` called `name`, or the user's that it refers to. Errors say `what`."""
    if name in table:
        return table[name]
    if objects.is_reference(name):
        return objects.resolve(what, name)
    if not sources.is_reference(name):
        raise unknown(what, name, [*table, "FILE.py:NAME"])
    return sources.resolve(name)


def find_made(what: str, name: str, table: Mapping[str, Any], kind: type[Method]) -> Method:
    """As `find`, for a method that has no options: it is a `kind`, or makes one from nothing."""
    found = find(what, name, table)
    method = found() if callable(found) and takes_nothing(found) else found
    if not isinstance(method, kind):
        raise InputError(
            f"{plain_name(name)} must be a {kind.__name__}, or make one without arguments. "
            f"docs/api.md shows how to write a {what}."
        )
    return method


def chosen(method: Any, table: Mapping[str, Any]) -> str:
    """`name_of` a method that the user has given, and whose code may therefore run."""
    if sources.is_reference(name := name_of(method, table)):
        sources.allow(name)
    return name


def check_trusted(name: str) -> None:
    """Refuses a name, read from a file, of code that the user has not chosen."""
    if sources.is_reference(name):
        sources.check_may_run(sources.absolute(name))


def name_of(method: Any, table: Mapping[str, Any]) -> str:
    """The inverse of `find`: a name for `method` that holds in any working directory."""
    if isinstance(method, str | os.PathLike):
        name = os.fspath(method)
        return sources.absolute(name) if sources.is_reference(name) else name
    if names := [name for name, entry in table.items() if entry is method]:
        return names[0]
    return objects.register(method)


def short_name(name: str) -> str:
    """What a run's identity takes of a name: not a file's folder, nor an object's code."""
    if objects.is_reference(name):
        return name.rpartition("#")[0]
    return PurePath(name).name if PurePath(name).is_absolute() else name


def plain_name(name: str) -> str:
    """A name as people would say it: `ramp` for `/code/mine.py:ramp`. Imports nothing."""
    if objects.is_reference(name):
        return objects.title_in(name)
    return short_name(name).rpartition(":")[2]


def title_of(name: str, table: Mapping[str, Any]) -> str:
    """What tables call the method of this name: its own `title`, or else its plain name."""
    is_object = objects.is_reference(name)
    attributes = {} if is_object else getattr(find("method", name, table), "__dict__", {})
    return attributes.get("title") or plain_name(name)


def code_digest(reference: str) -> str:
    """A digest of the user's code behind a reference, and of the global values that it reads."""
    if objects.is_reference(reference):
        return reference.rpartition("#")[2]
    module, name = sources.module_of(reference), reference.rpartition(":")[2]
    return digests.of_module(module, name) + objects.globals_digest(sources.resolve(reference))


def accepted_by(function: Callable[..., Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those `settings` for which a function or a dataclass has a parameter."""
    return {key: settings[key] for key in inspect.signature(function).parameters if key in settings}


def takes_nothing(function: Callable[..., Any]) -> bool:
    """Whether a function or a class can be called without arguments."""
    parameters = inspect.signature(function).parameters.values()
    return all(parameter.default is not parameter.empty for parameter in parameters)
