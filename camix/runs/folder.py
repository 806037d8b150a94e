"""A run's folder, local or in a bucket. docs/run-folders.md describes the format."""

import contextlib
import io
import json
import os
import shlex
import warnings
import zlib
from collections.abc import Iterator
from typing import Any
from zipfile import BadZipFile

import filelock
import numpy as np
from etils import epath

from camix.errors import InputError
from camix.files import as_path, is_remote, write_atomically
from camix.runs import migrations, schema
from camix.runs.config import resolve_untrusted
from camix.runs.identity import Config
from camix.runs.journal import EVENTS, Checkpoints, Journal
from camix.runs.migrations import FORMAT, STEERING
from camix.runtime import hosts

SPLITS = ("train", "validation", "holdout", "test")
RERUN = ".rerun"
SHIFT_FILES = ("shift.json", "shift-progress.json")
TRAINING_FEATURES = "predictions/familiar.npz"
IMAGE_STATISTICS, MOMENTS = "predictions/looks.npz", "predictions/moments.npz"
OOD, ADAPTATION = "ood.json", "adaptation.json"
PARTS = "parts"  # In a combined run, this holds a copy of each run that it was made from.
# These are made from a finished run's model, and go with it.
DERIVED = (*SHIFT_FILES, TRAINING_FEATURES, MOMENTS, OOD, ADAPTATION)
SEEN = "predictions/seen.npz"
_FURTHER_ARRAYS = ("map", "mistakes", "probe", "posterior", "looks")
_OUTPUTS = ("metrics.jsonl", *(f"predictions/{x}.npz" for x in (*SPLITS, *_FURTHER_ARRAYS)))
_RECORDS = ("run.json", "config.json", SEEN)


class FolderInUse(InputError):
    """Another process holds the folder's lock."""


class RunFolder:
    """Reads and writes the files of one run, and touches no others.

    A rerun trains in the subfolder `.rerun`, and moves in only when it is whole.
    """

    def __init__(self, path: str | os.PathLike[str], checkpoints: epath.Path | None = None) -> None:
        self.path = as_path(path)
        self.checkpoints = Checkpoints(checkpoints or self.path / "checkpoints")
        self._configs: dict[str, Config] = {}  # By the file's contents, which a rerun replaces.

    @classmethod
    def of_finished_run(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """The folder at `path`, which must hold a whole run."""
        folder = cls(path)
        if not folder.is_ours():
            raise InputError(f"{folder.path} holds no run. Give the folder that has config.json.")
        folder.settle()
        if not folder.finished:
            raise InputError(f"The run in {folder.path} is unfinished. Resume it first.")
        return folder

    # What is there.

    def has(self, name: str) -> bool:
        """Whether the folder has this file or subfolder."""
        return (self.path / name).exists()

    @property
    def finished(self) -> bool:
        """Whether it has a result, which is written last."""
        return self.has("result.json")

    def has_progress(self) -> bool:
        """Whether it holds a result or a checkpoint."""
        return self.finished or bool(self.checkpoints.epochs())

    def is_ours(self) -> bool:
        """Whether camix wrote its `run.json`. Other tools use that name too."""
        try:
            record = json.loads((self.path / "run.json").read_bytes())
            return record["format"] > FORMAT or bool(
                record["code"] and record["data"]["fingerprint"]
            )
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def parts(self) -> list["RunFolder"]:
        """The runs that this one combines, if any."""
        count = len(self.read("run.json").get("combines", []))
        return [RunFolder(self.path / PARTS / str(number)) for number in range(count)]

    def trained_runs(self) -> list["RunFolder"]:
        """This run; or, if it is combined, all that it is made of at any depth."""
        return [run for part in self.parts() for run in part.trained_runs()] or [self]

    def is_part(self) -> bool:
        """Whether it is among the `parts` of another run."""
        return self.path.parent.name == PARTS and RunFolder(self.path.parent.parent).is_ours()

    def check_is_free_or_ours(self) -> None:
        """Refuses a folder that has files by a run's names, and is not a run's."""
        names = [*_RECORDS, "result.json", *SHIFT_FILES, OOD, ADAPTATION, "metrics.jsonl"]
        foreign = [name for name in names if self.has(name)]
        folders = [self.path / name for name in ("checkpoints", "predictions", "tensorboard")]
        foreign += [path.name for path in folders if path.exists() and not _is_empty(path)]
        if foreign and not self.is_ours():
            raise InputError(
                f"{self.path} holds {foreign[0]}, which is not from a camix run, or is damaged. "
                "Choose another --workdir, or move that folder away."
            )

    # Reading and writing.

    def config(self, overrides: dict[str, Any] | None = None) -> Config:
        """The run's config, with `overrides` by dotted key."""
        saved = self.read("config.json")
        content = repr(saved)
        with self.reading("config.json"):
            if not migrations.is_complete(saved):
                raise ValueError("it is incomplete")
            if content not in self._configs:
                self._configs[content] = resolve_untrusted(migrations.upgraded(saved), {})
        return resolve_untrusted(self._configs[content], overrides or {})

    def write_config(self, config: Config) -> None:
        """Saves `config` with its backbone's sizes spelt out."""
        self.write("config.json", {"format": FORMAT} | schema.nest(config.with_sizes))

    def read(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON files."""
        with self.reading(name):
            document = json.loads((self.path / name).read_bytes())
            is_newer = document.get("format", FORMAT) > FORMAT
        if is_newer:
            raise InputError(f"{self.path} was written by a newer camix. Upgrade to open it.")
        return document

    def evaluation(self, name: str) -> dict[str, Any]:
        """A file such as `shift.json`; or nothing if it is absent or damaged, to be made again."""
        try:
            return self.read(name)
        except InputError:
            return {}

    def write(self, name: str, document: dict[str, Any]) -> None:
        """Writes a JSON file, whole or not at all."""
        write_atomically(self.path / name, (json.dumps(document, indent=1) + "\n").encode())

    def journal(self) -> Journal:
        """The run's log and checkpoints."""
        return Journal(self.path, self.checkpoints)

    def history(self) -> list[dict[str, Any]]:
        """The line that each epoch logged."""
        return self.journal().history()

    def predictions(self, name: str, *needed: str) -> dict[str, np.ndarray]:
        """The arrays of a split, `logits [M, N, K]` and `labels [N]`, or else those `needed`."""
        with self.reading(file := f"predictions/{name}.npz"):
            arrays = dict(np.load(io.BytesIO((self.path / file).read_bytes())))
            return arrays | {key: arrays[key] for key in needed or ("logits", "labels")}

    def write_predictions(self, name: str, **arrays: Any) -> None:
        """Writes a split's arrays, whole or not at all."""
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(self.path / "predictions" / f"{name}.npz", buffer.getvalue())

    def cache(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        """Saves what was computed from the run's data, unless the folder cannot be written."""
        try:
            hosts.on_writer(lambda: self.write_predictions(name, **arrays))
        except InputError as error:
            warnings.warn(f"{error} Until then it is computed each time.", stacklevel=1)

    def advice(self, name: str) -> str:
        """How to repair this run, and no other, when its file `name` is damaged."""
        if name in (*SHIFT_FILES, OOD, ADAPTATION):
            return "Remove that file, and evaluate again."
        if name in (TRAINING_FEATURES, IMAGE_STATISTICS, MOMENTS, "predictions/mistakes.npz"):
            return "Remove that file."
        if self.has(f"{PARTS}/0/run.json") or self.is_part():
            return "Combine the runs again, with --rerun."
        if name in (SEEN, "predictions/probe.npz"):
            return "Remove that file, and it is made again from the run's data."
        if name == "config.json":
            return "Repeat the command that trained this run, which writes it again."
        words = ["camix", "train", f"--config={self.path}/config.json", f"--workdir={self.path}"]
        return f"To repair this run: {shlex.join(words)}"

    def discard(self) -> None:
        """Removes the run's results and checkpoints: first the result, which marks it finished."""
        self.remove("result.json", STEERING, *DERIVED, *_OUTPUTS, *self._events())
        self.checkpoints.keep_only([])

    # Training again.

    @property
    def rerun(self) -> "RunFolder":
        """Where a rerun trains. Its checkpoints are beside these, which may be on another disk."""
        return RunFolder(self.path / RERUN, self.checkpoints.directory / RERUN)

    @property
    def awaits_rerun(self) -> bool:
        """Whether a rerun was asked for and has not yet replaced this run."""
        return self.has(f"{RERUN}/asked") and not self.rerun.finished

    def ask_for_rerun(self) -> None:
        """Marks the run to be trained again from the start. The caller holds the lock."""
        self.settle(is_locked=True)
        if self.has_progress():
            self.rerun.write("asked", {})
            self.rerun.discard()

    def settle(self, is_locked: bool = False) -> None:
        """Moves a finished rerun in. Every reader calls this, so a kill here is never seen."""
        rerun = self.rerun
        with contextlib.nullcontext() if is_locked or not rerun.finished else self.lock(wait=60):
            if not rerun.finished:
                return
            if events := rerun._events():
                self.remove(*set(self._events()) - set(events))
            if rerun.has("asked") and rerun.parts():  # None of its files has moved yet.
                self.remove(*_OUTPUTS)
                self._remove_parts()
            rerun.remove("asked")
            if rerun.has(PARTS):
                _move(rerun.path / PARTS, self.path / PARTS)
            for name in filter(rerun.has, [*events, *_OUTPUTS, *_RECORDS]):
                _move(rerun.path / name, self.path / name)
            self.checkpoints.take_over(rerun.checkpoints)
            self.remove(STEERING, *DERIVED)
            _move(rerun.path / "result.json", self.path / "result.json")
            for leftover in (rerun.checkpoints.directory, rerun.path):
                if leftover.exists():
                    leftover.rmtree()

    @contextlib.contextmanager
    def lock(self, wait: float = 0) -> Iterator[None]:
        """Keeps other processes out, until this one ends in any way. Buckets have no locks.

        It waits for `wait` seconds, or without end if that is negative.
        """
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if not is_remote(self.path):
                    stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=wait))
            except filelock.Timeout:
                raise FolderInUse(
                    f"Another process is using {self.path}. Wait, or choose another --workdir."
                ) from None
            except OSError as error:
                raise InputError(f"Cannot use {self.path} as the workdir: {error}") from error
            yield

    def _remove_parts(self) -> None:
        """Removes camix's own files from `PARTS`, and the folders that this leaves empty."""
        for path in [*self.path.glob(f"{PARTS}/*")]:
            if path.name.isdigit() and path.is_dir():
                part = RunFolder(path)
                part._remove_parts()
                part.discard()
                part.remove(*_RECORDS, ".lock")
                for inner in (path / "predictions", path / "checkpoints", path / PARTS, path):
                    if _is_empty(inner):
                        inner.rmdir()

    def _events(self) -> list[str]:
        return [f"tensorboard/{path.name}" for path in self.path.glob(EVENTS)]

    def remove(self, *names: str) -> None:
        """Removes those of these files that are there."""
        for name in filter(self.has, names):
            (self.path / name).unlink()

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Reports any fault in reading or using the file `name` as damage to it."""
        faults = OSError, ValueError, EOFError, KeyError, TypeError, AttributeError, RuntimeError
        try:
            yield
        except (*faults, BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {self.path / name}: {error}. {self.advice(name)}"
            ) from error


def _is_empty(folder: epath.Path) -> bool:
    return folder.is_dir() and not any(folder.iterdir())


def _move(source: epath.Path, target: epath.Path) -> None:
    """Replaces a file in one step, even in a folder that is a link to another disk.

    A folder's files are moved one by one, among any others that are there.
    """
    if source.is_dir():
        for child in [*source.iterdir()]:
            _move(child, target / child.name)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError:
        write_atomically(target, source.read_bytes())
        source.unlink()
