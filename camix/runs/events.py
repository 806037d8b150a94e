"""TensorBoard's records of scalars, by the field numbers of its `event.proto` and `summary.proto`.

The libraries that write these import PyTorch or TensorFlow wherever one is installed, which takes
longer than a short run trains, and their threads hang on a full disk.
"""

import struct
import time
from collections.abc import Mapping


def beginning(step: int) -> bytes:
    """What a file begins with. TensorBoard then forgets what earlier files have from `step` on."""
    session_starts = _message(7, _integer(1, 1))
    return _event(0, _message(3, b"brain.Event:2")) + _event(step, session_starts)


def scalars(step: int, values: Mapping[str, float]) -> bytes:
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
