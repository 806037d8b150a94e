"""Marks: 64-bit digests by which an example, or its group, is known again without being kept.

A run keeps the marks of the examples that it has used. One that has any of them is among those.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from camix.data import images
from camix.data.image_files import ImageFiles
from camix.data.source import EncodedImages

Inputs = EncodedImages | np.ndarray
NOTHING = np.empty(0, np.uint64)


def content_digests(inputs: Inputs) -> list[bytes]:
    """The SHA-256 of each image's file, or of each array's shape and values."""
    if isinstance(inputs, np.ndarray):
        shape = f"{inputs.shape[1:]}".encode()
        return [hashlib.sha256(shape + row.tobytes()).digest() for row in inputs]

    def digest(index: int) -> bytes:
        file, name = inputs.file(index)
        with images.reading(name), Path(file).open("rb") if isinstance(file, str) else file as data:
            return hashlib.file_digest(data, "sha256").digest()  # type: ignore[call-overload]

    return [*images.on_every_core(digest, len(inputs))]


def of_digests(digests: Iterable[bytes] | np.ndarray) -> np.ndarray:
    """A mark `[N]` for each digest."""
    return np.frombuffer(b"".join(bytes(digest[:8]) for digest in digests), "<u8")


def of_inputs(inputs: Inputs) -> np.ndarray:
    """The mark `[N]` of each file's bytes or array's values; 0 for the records of a TFDS set."""
    if isinstance(inputs, np.ndarray | ImageFiles):
        return of_digests(content_digests(inputs))
    return np.zeros(len(inputs), np.uint64)


def of_bytes(packed: bytes) -> np.ndarray:
    """The marks that `tobytes` packed, as they are passed where a value must be hashable."""
    return np.frombuffer(packed, np.uint64)


def of_groups(groups: np.ndarray | None, count: int) -> np.ndarray:
    """The mark `[count]` of each example's group, by the group's name; 0 where it has none."""
    if groups is None:
        return np.zeros(count, np.uint64)
    names, codes = np.unique(np.asarray(groups).astype(str), return_inverse=True)
    texts = (f"group {name}".encode(errors="backslashreplace") for name in names)
    found = of_digests(hashlib.sha256(text).digest() for text in texts)
    return np.where(names == "", np.uint64(0), found)[codes]


def of_examples(contents: np.ndarray, group_marks: np.ndarray) -> np.ndarray:
    """All the marks `[N, C + 3]` of a file's examples: `contents`, their group, their context."""
    own = np.column_stack([contents, group_marks])
    return np.column_stack([own, in_context(own[:, 0])])


def to_keep(of_all: np.ndarray, copies: str) -> np.ndarray:
    """Those `of_examples` that mean the same example. Under "apart", equal contents do not."""
    return union(of_all[:, -3:] if copies == "apart" else of_all[:, :-2])


def union(*marks: np.ndarray) -> np.ndarray:
    """The different marks among arrays of any shape, in order."""
    found = np.unique(np.concatenate([NOTHING, *(each.ravel() for each in marks)]))
    return found[found > 0]


def are_among(marks: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Whether each example `[N]` has any of its `marks [N, C]` in `seen`."""
    return np.isin(marks, seen).sum(1) > 0


def in_context(hashes: np.ndarray) -> np.ndarray:
    """Hashes `[N, 2]` of each row with the 63 after it, and with those before, from `hashes [N]`.

    Where independent examples can be equal, these tell the same examples from their like: in a
    file that has grown or lost a row, too. A run of rows that occurs twice gets 0, for no hash.
    """
    after = scrambled(hashes)
    for step in (1, 2, 4, 8, 16, 32):
        after = scrambled(after) + np.roll(after, -step)
    _, _, codes, counts = np.unique_all(after)
    after[counts[codes] > 1] = 0
    return np.column_stack([after, np.roll(after * np.uint64(3), 63)])


def scrambled(values: np.ndarray) -> np.ndarray:
    """Whole numbers as 64 bits that look random, by SplitMix64 (Steele et al., 2014)."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
