"""Names for objects that are passed from Python, so that a config stays plain JSON.

A name such as `object:MIMO(size=3)@1a2b3c4d#5e6f7a8b` holds a title, a digest of the object's
settings and a digest of its code. The settings are part of a run's identity. The code is not: as
with an edited file, a function that is defined anew is the same method, changed. Only the process
that named an object can find it again.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from camix.errors import InputError
from camix.plugins.sources import is_library

PREFIX = "object:"
_PLAIN = str | bytes | int | float | complex | None
_named: dict[str, Any] = {}
# A function may append to a list that it closes over, and stay the same function.
_first_settings: dict[int, tuple[Any, str]] = {}


def is_reference(name: str) -> bool:
    """Whether `name` was made by `register`."""
    return bool(re.fullmatch(rf"{PREFIX}.*@\w{{8}}#\w{{8}}", name, re.DOTALL))


def register(value: Any, is_data: bool = False) -> str:
    """A name by which `resolve` finds `value`. Data is hashed whole each time, as it may change."""
    if is_data or id(value) not in _first_settings:
        _first_settings[id(value)] = value, _digest(value, with_code=False)
    settings = _first_settings[id(value)][1]
    title, code = ("arrays", settings) if is_data else (_title(value), _digest(value, True))
    _named[name := f"{PREFIX}{title}@{settings}#{code}"] = value
    return name


def title_in(name: str) -> str:
    """The readable part of an object's name."""
    return name.removeprefix(PREFIX).rpartition("@")[0]


def resolve(what: str, name: str) -> Any:
    """The object that this process registered as `name`."""
    if name not in _named:
        raise InputError(
            f"{what} is {title_in(name)}, a Python object of another process. Pass it again to "
            "camix.train, camix.load or the Experiment. For use from anywhere, put it in a file "
            "and name it as FILE.py:NAME."
        )
    return _named[name]


def _title(value: Any) -> str:
    """Such as `my_backbone`, `ramp` for a policy that `ramp` made, or `MIMO(size=3)`."""
    if isinstance(value, functools.partial):
        return _title(value.func) + _arguments(value.keywords)
    if inspect.isroutine(value) or inspect.isclass(value):
        return vars(value).get("title") or value.__name__.strip("<>")
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    settings = {f.name: v for f in fields if (v := getattr(value, f.name)) is not f.default}
    makers = [v.__qualname__ for v in settings.values() if isinstance(v, FunctionType)]
    if makers and is_library(sys.modules[type(value).__module__]):
        return makers[0].split(".<locals>.")[-2:][0].strip("<>")
    changed = {f.name: settings[f.name] for f in fields if _differs(settings.get(f.name), f)}
    return _title(type(value)) + _arguments(changed)


def _differs(value: Any, field: dataclasses.Field) -> bool:
    return value is not None and isinstance(value, _PLAIN) and value != field.default


def _arguments(settings: Mapping[str, Any]) -> str:
    shown = [f"{key}={value!s}" for key, value in settings.items() if isinstance(value, _PLAIN)]
    return f"({', '.join(shown)})" if shown else ""


def _digest(value: Any, with_code: bool) -> str:
    digest = hashlib.sha256()
    for part in _parts(value, with_code, {}):
        digest.update(part.encode(errors="backslashreplace") if isinstance(part, str) else part)
    return digest.hexdigest()[:8]


def _parts(value: Any, with_code: bool, seen: dict[int, Any]) -> Iterator[Any]:
    """What `value` is made of, the same in every process. Code leaves out its file and lines."""
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif hasattr(value, "__array_namespace__") and not inspect.isclass(value):
        yield f"{value.dtype}{value.shape}"
        yield np.ascontiguousarray(value).ravel().view(np.uint8).data
    elif id(value) not in seen:
        seen[id(value)] = value
        yield getattr(value, "__qualname__", type(value).__qualname__)
        for part in _contents(value, with_code):
            yield from _parts(part, with_code, seen)


def _contents(value: Any, with_code: bool) -> list[Any]:
    match value:
        case list() | dict() if with_code:
            return []  # Settings, or a log that a function keeps.
        case tuple() | list():
            return list(value)
        case Mapping():
            return list(value.items())
        case set() | frozenset():
            return sorted(map(repr, value))
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            settings = [value.__defaults__, value.__kwdefaults__, *cells]
            if not _is_users(value):
                return settings
            if with_code:
                used = [value.__globals__.get(name) for name in _names(value.__code__)]
                return [value.__code__, *settings, *used]
            # A lambda has no name to be told by.
            return settings + [value.__code__] * (value.__name__ == "<lambda>")
        case type():
            bodies = [vars(base).items() for base in value.__mro__ if _is_users(base)]
            own = [x for body in bodies for key, x in body if key[0] != "_" or callable(x)]
            return own if with_code else []
        case _ if inspect.ismethod(value):
            return [value.__self__, value.__func__]
        case _ if hasattr(value, "__wrapped__"):  # As `jax.jit` leaves it.
            return [value.__wrapped__]
        case _ if dataclasses.is_dataclass(value):
            return [type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))]
        case _ if _is_users(type(value)) or type(value).__module__.startswith("camix."):
            return [type(value), *getattr(value, "__dict__", {}).values()]
    return [] if inspect.ismodule(value) else [re.sub(r"0x\w+", "", repr(value))]


def _is_users(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    return module is None or not is_library(module)


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
