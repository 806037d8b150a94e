"""A run's folder, local or in a bucket. docs/run-folders.md describes the format."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import filelock
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from camix.errors import InputError
from camix.runs import schema
from camix.runs.config import load_config
from camix.runs.identity import effective_settings

FORMAT = 1
# In the order of deletion: a folder that has lost part of a run must not look finished.
_CONTENTS = (
    "result.json",
    "shift.json",
    "shift-progress.json",
    "checkpoints",
    "predictions",
    "tensorboard",
    "metrics.jsonl",
    "run.json",
    "config.json",
)


def is_remote(path: epath.Path) -> bool:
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
        raise InputError(
            f"Cannot write {path}: {error}. Check its space and permissions."
        ) from error


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path)

    @classmethod
    def of_finished_run(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(path)
        if not folder.has("config.json"):
            raise InputError(f"{folder.path} holds no run. Give the folder that has config.json.")
        if not folder.finished:
            raise InputError(f"The run in {folder.path} is unfinished. Resume it first.")
        return folder

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def finished(self) -> bool:
        return self.has("result.json")

    def config(self, overrides: dict[str, Any] | None = None) -> ConfigDict:
        return load_config(self.read("config.json"), overrides)

    def read(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files."""
        with self._reading(name) as content:
            document = json.loads(content)
        if document.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.path} was written by a newer camix. Upgrade to open it.")
        return document

    def write(self, name: str, document: dict[str, Any]) -> None:
        write_atomically(self.path / name, (json.dumps(document, indent=1) + "\n").encode())

    def history(self) -> list[dict[str, Any]]:
        """The line that each epoch logged."""
        if not self.has("metrics.jsonl"):
            return []
        with self._reading("metrics.jsonl") as content:
            return [json.loads(line) for line in content.splitlines()]

    def write_history(self, lines: list[str]) -> None:
        # Rewritten whole: a bucket cannot append, and a resumed run drops its last lines.
        write_atomically(self.path / "metrics.jsonl", "\n".join([*lines, ""]).encode())

    def predictions(self, name: str) -> dict[str, np.ndarray]:
        with self._reading(f"predictions/{name}.npz") as content:
            return dict(np.load(io.BytesIO(content)))

    def write_predictions(self, name: str, **arrays: Any) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(self.path / "predictions" / f"{name}.npz", buffer.getvalue())

    def has_progress(self) -> bool:
        """Whether the folder holds a result or a checkpoint."""
        checkpoints = (self.path / "checkpoints").glob("*") if self.has("checkpoints") else []
        return self.finished or any(path.name.isdigit() for path in checkpoints)

    def check_is_for(self, config: ConfigDict) -> None:
        """Refuses a folder in which `config`'s run would overwrite something of value."""
        if not self.has("run.json"):
            if foreign := [name for name in _CONTENTS if self.has(name)]:
                raise InputError(
                    f"{self.path} holds {foreign[0]}, which is not from a camix run. "
                    "Choose another --workdir."
                )
        elif self.has_progress():
            saved = self.config()
            old, new = effective_settings(saved), effective_settings(config)
            if keys := sorted(key for key in old | new if old.get(key) != new.get(key)):
                changes = [f"{key} is {saved.get(key)!r}, not {config.get(key)!r}" for key in keys]
                raise InputError(
                    f"{self.path} holds another config's run: its {'; '.join(changes)}. "
                    "Choose another --workdir."
                )

    def discard(self) -> None:
        """Removes a run's results and checkpoints, and no other files."""
        for path in (self.path / name for name in _CONTENTS[:-2]):
            if path.is_dir():
                path.rmtree()
            elif path.exists():
                path.unlink()

    def start(self, config: ConfigDict, record: dict[str, Any]) -> None:
        """Begins a run of `config`, in place of any earlier one."""
        self.discard()
        self.write("run.json", {"format": FORMAT, **record})
        self.write("config.json", schema.nest(schema.flatten(config) | schema.model_sizes(config)))

    @contextlib.contextmanager
    def lock(self, wait: float = 0) -> Iterator[None]:
        """Keeps other processes out, until this one ends in any way. Buckets have no locks."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if not is_remote(self.path):
                    stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=wait))
            except filelock.Timeout:
                raise InputError(
                    f"Another process is using {self.path}. Wait, or choose another --workdir."
                ) from None
            except OSError as error:
                raise InputError(f"Cannot use {self.path} as the workdir: {error}") from error
            yield

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[bytes]:
        try:
            yield (self.path / name).read_bytes()
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InputError(
                f"Cannot read {self.path / name}: {error}. Restore it, or train again with --rerun."
            ) from error
