"""Paths, local or in a bucket, and writes that are whole or absent."""

import contextlib
import os
from pathlib import Path

from etils import epath

from camix.errors import InputError


def is_remote(path: epath.Path) -> bool:
    """Whether `path` is in a bucket, as `gs://bucket/run` is."""
    return "://" in os.fspath(path)


def as_path(path: str | os.PathLike[str]) -> epath.Path:
    """An absolute path, or a bucket's address as it is."""
    given = epath.Path(path)
    return given if is_remote(given) else epath.Path(Path(path).expanduser().resolve())


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader, or a run that was killed, finds all of it or none."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise InputError(
            f"Cannot write {path}: {error}. Check its space and permissions."
        ) from error
