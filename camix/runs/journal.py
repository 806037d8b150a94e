"""What a run saves as it goes: Orbax checkpoints, a log in JSON, and TensorBoard's events.

A checkpoint is a folder for an epoch, and does not depend on the number of devices or hosts.
"""

import contextlib
import hashlib
import json
import logging
import re
import shutil
import struct
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from camix.errors import InputError, TrainingError
from camix.files import is_remote, write_atomically
from camix.models.layers import FROZEN
from camix.training.states import TrainState

KEPT = 2
LARGEST_SHARE_OF_TIME = 0.05
_ASSUMED_SECONDS = 0.1  # What a save is taken to cost until one has been timed.
_OUR_NAMES = re.compile(r"[1-9]\d*(\.orbax-checkpoint-tmp.*|\.damaged|\.replaced)?")
EVENTS = "tensorboard/events.out.tfevents.*"


class DamagedCheckpoint(InputError):
    """A checkpoint that cannot be read, or does not hold what was written."""


class Checkpoints:
    """The checkpoints of one run. Any host reads them; one writes. Other files are left alone."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        self.cost, self.last_saved = _ASSUMED_SECONDS, time.monotonic()

    def folders(self) -> list[epath.Path]:
        """Every folder that camix made here, whole or not."""
        paths = self.directory.iterdir() if self.directory.exists() else []
        return [path for path in paths if _OUR_NAMES.fullmatch(path.name) and _is_orbax(path)]

    def epochs(self) -> list[int]:
        """The epochs with a checkpoint. Orbax names a folder only once it is written."""
        named = (path for path in self.folders() if path.name.isdigit())
        return sorted(int(path.name) for path in named if ocp.utils.is_checkpoint_finalized(path))

    def last_good(self) -> int:
        """The last epoch whose checkpoint is sound, or 0. Damaged ones are set aside."""
        for epoch in reversed(self.epochs()):
            try:
                self._read(epoch)
            except DamagedCheckpoint as error:
                warnings.warn(f"{error} The run goes on from before it.", stacklevel=1)
                self._set_aside(epoch, "damaged")
            else:
                return epoch
        return 0

    def is_due(self) -> bool:
        """Whether a save now keeps saving within its share of the time."""
        return self.cost <= LARGEST_SHARE_OF_TIME * (time.monotonic() - self.last_saved)

    def save(self, epoch: int, state: TrainState) -> None:
        """Writes a state that is on the host, and only then removes older ones."""
        started = time.monotonic()
        # Plain lists of arrays, so that the files outlive optax's and the policies' classes.
        names = "optimizer", "policy", "posterior"
        lists = {name: jax.tree.leaves(getattr(state, name)) for name in names}
        tree = jax.tree.map(np.asarray, state._asdict() | lists)
        tree["collections"].pop(FROZEN, None)
        tree["batch_stats"] = tree["collections"].pop("batch_stats", {})
        for name in ("average", "posterior"):
            if not tree[name]:
                del tree[name]
        tree["digest"] = _digest(tree)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
            if not is_remote(self.directory) and shutil.disk_usage(self.directory).free < size:
                raise OSError(f"there is no space left for its {size / 1e6:,.1f} MB")
            with _without_orbax_logs():
                _checkpointer().save(self.directory / str(epoch), tree, force=True)
        except (OSError, ValueError) as error:
            raise TrainingError(
                f"Cannot write a checkpoint in {self.directory}: {_gist(error)}. Earlier "
                "checkpoints are intact. Free space or fix the permissions, then repeat the "
                "command, less any --rerun."
            ) from error
        self.keep_only(self.epochs()[-KEPT:])
        self.last_saved = time.monotonic()
        self.cost = self.last_saved - started

    def variables(self, epoch: int) -> dict[str, Any]:
        """The model's Flax variables after `epoch`."""
        return self._read(epoch).variables

    def step(self, epoch: int) -> int:
        """How many steps had been taken after `epoch`."""
        return int(self._read(epoch).step)

    def restore(self, epoch: int, like: TrainState) -> TrainState:
        """The saved state, in the structure of `like` and with its frozen weights."""
        saved = self._read(epoch)
        frozen = {k: x for k, x in like.collections.items() if k == FROZEN}
        leaves = jax.tree.leaves(saved.with_variables(saved.variables | frozen))
        if list(map(np.shape, leaves)) != list(map(np.shape, jax.tree.leaves(like))):
            raise InputError(
                f"The checkpoint in {self.directory} does not fit the methods as they are now "
                "written. Train again with --rerun."
            )
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def keep_only(self, epochs: list[int]) -> None:
        """Removes camix's other folders here. Each loses its name first, so none is left half."""
        for epoch in set(self.epochs()) - set(epochs):
            self._set_aside(epoch, "replaced")
        for path in self.folders():
            if not path.name.isdigit():
                path.rmtree()

    def take_over(self, newer: "Checkpoints") -> None:
        """Moves `newer`'s checkpoints here in place of these. It can be repeated after a kill."""
        old, new = self.epochs(), newer.epochs()
        for epoch in new:
            if epoch in old:
                self._set_aside(epoch, "replaced")
            (newer.directory / str(epoch)).rename(self.directory / str(epoch))
        if new:
            self.keep_only(new)

    def _set_aside(self, epoch: int, reason: str) -> None:
        if (aside := self.directory / f"{epoch}.{reason}").exists():
            aside.rmtree()
        (self.directory / str(epoch)).rename(aside)

    def _read(self, epoch: int) -> TrainState:
        path = self.directory / str(epoch)
        try:
            tree = _checkpointer().restore(path)
            digest = tree.pop("digest", None)
            if digest is not None and not np.array_equal(digest, _digest(tree)):
                raise ValueError("its contents do not match their checksum")
            collections = tree.pop("collections", {}) | {"batch_stats": tree.pop("batch_stats")}
            fields = {name: tree[name] for name in TrainState._fields if name in tree}
            return TrainState(collections={k: v for k, v in collections.items() if v}, **fields)
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
            raise DamagedCheckpoint(
                f"The checkpoint {path} is damaged ({_gist(error)})."
            ) from error


@contextlib.contextmanager
def _without_orbax_logs() -> Iterator[None]:
    """Each of its threads logs a traceback for an error that it then raises anyway."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _is_orbax(path: epath.Path) -> bool:
    """A folder named by a number alone could be the user's."""
    signs = ("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt")
    return not path.name.isdigit() or any((path / name).exists() for name in signs)


def _digest(tree: dict[str, Any]) -> np.ndarray:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        digest.update(jax.tree_util.keystr(path).encode() + np.asarray(leaf).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _gist(error: Exception) -> str:
    """TensorStore's messages run over many lines, and end in their source's places."""
    text = " ".join(str(error).split())
    return "No space left on device" if "No space left" in text else text.partition(" [")[0][:200]


def _checkpointer() -> ocp.Checkpointer:
    """One that works alone, without waiting for the other hosts."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class Journal:
    """`metrics.jsonl` and `tensorboard/` in `directory`, and the run's checkpoints."""

    def __init__(self, directory: epath.Path, checkpoints: Checkpoints) -> None:
        self.directory, self.checkpoints = directory, checkpoints
        self._lines: list[str] = []
        self._events, self._events_file = b"", ""

    def history(self) -> list[dict[str, Any]]:
        """The line that each epoch logged."""
        path = self.directory / "metrics.jsonl"
        try:
            return [*map(json.loads, path.read_bytes().splitlines())] if path.exists() else []
        except ValueError as error:
            raise InputError(
                f"{path} is damaged ({error}). It is only a log; remove it."
            ) from error

    def go_back_to(self, epoch: int) -> None:
        """Forgets what was logged after `epoch`, from which the run goes on."""
        self._lines = [json.dumps(line) for line in self.history() if line["epoch"] <= epoch]
        self._events = _first_events(step=epoch + 1)
        self._events_file = EVENTS.replace("*", f"{time.time():.6f}")

    def log(self, line: dict[str, Any]) -> None:
        """Logs an epoch's line, as docs/run-folders.md describes it."""
        scalars = {f"train/{key}": line[key] for key in ("loss", "learning_rate")}
        scalars |= {f"train/{key}": value for key, value in line.get("scalars", {}).items()}
        for group in ("validation", "policy"):
            scalars |= {f"{group}/{key}": np.mean(value) for key, value in line[group].items()}
        if not self._events:  # A learner that never resumes need not have called it.
            self.go_back_to(0)
        self._events += _scalars_event(line["epoch"], scalars)
        self._lines.append(json.dumps(line))
        # Both are rewritten whole: a bucket cannot append, and a full disk leaves no half line.
        text = "\n".join([*self._lines, ""])
        write_atomically(self.directory / "metrics.jsonl", text.encode())
        write_atomically(self.directory / self._events_file, self._events)


# TensorBoard's records, by the field numbers of its `event.proto` and `summary.proto`. The
# libraries that write these import PyTorch or TensorFlow wherever one is installed, which takes
# longer than a short run trains, and their threads hang on a full disk.


def _first_events(step: int) -> bytes:
    """What a file begins with. TensorBoard then forgets what earlier files have from `step` on."""
    session_starts = _message(7, _integer(1, 1))
    return _event(0, _message(3, b"brain.Event:2")) + _event(step, session_starts)


def _scalars_event(step: int, values: Mapping[str, float]) -> bytes:
    """The record of these values at `step`, by their tags."""
    each = (
        _message(1, tag.encode()) + struct.pack("<Bf", 2 << 3 | 5, x) for tag, x in values.items()
    )
    return _event(step, _message(5, b"".join(_message(1, value) for value in each)))


def _event(step: int, content: bytes) -> bytes:
    event = struct.pack("<Bd", 1 << 3 | 1, time.time()) + _integer(2, step) + content
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _message(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _integer(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, rotated and offset as a TFRecord has it."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
