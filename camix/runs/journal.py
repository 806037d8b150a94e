"""What a run logs as it goes: a line of JSON for each epoch, and TensorBoard's events."""

import json
import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from camix.errors import InputError
from camix.files import write_atomically
from camix.runs.checkpoints import Checkpoints

EVENTS = "tensorboard/events.out.tfevents.*"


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
