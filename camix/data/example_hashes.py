"""Example hashes: 64-bit digests by which an example, or its group, is recognised later.

A run saves the hashes of the examples that it has used, and not the examples. An example has
several hashes, and counts as used if any of them was saved. A hash of 0 stands for none.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import scipy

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
        with images.reading(name):
            content = Path(file).read_bytes() if isinstance(file, str) else file.read()
        return hashlib.sha256(content).digest()

    return [*images.on_every_core(digest, len(inputs))]


def of_digests(digests: Iterable[bytes] | np.ndarray) -> np.ndarray:
    """A hash `[N]` for each digest."""
    return np.frombuffer(b"".join(bytes(digest[:8]) for digest in digests), "<u8")


def of_inputs(inputs: Inputs) -> np.ndarray:
    """The hash `[N]` of each file's bytes or array's values; 0 for the records of a TFDS set."""
    if isinstance(inputs, np.ndarray | ImageFiles):
        return of_digests(content_digests(inputs))
    return np.zeros(len(inputs), np.uint64)


def of_groups(groups: np.ndarray | None, count: int) -> np.ndarray:
    """The hash `[count]` of each example's group, by the group's name; 0 where it has none."""
    if groups is None:
        return np.zeros(count, np.uint64)
    names, codes = np.unique(np.asarray(groups).astype(str), return_inverse=True)
    texts = (f"group {name}".encode(errors="backslashreplace") for name in names)
    found = of_digests(hashlib.sha256(text).digest() for text in texts)
    return np.where(names == "", np.uint64(0), found)[codes]


def of_examples(contents: np.ndarray, group_hashes: np.ndarray) -> np.ndarray:
    """All the hashes `[N, C + 3]` of a file's examples.

    They are those of the `contents [N, C]`, one of the group, and two of the neighbouring rows.
    """
    own = np.column_stack([contents, group_hashes])
    return np.column_stack([own, in_context(own[:, 0])])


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


def to_keep(hashes: np.ndarray, copies: str) -> np.ndarray:
    """Those `of_examples` that identify an example. If `copies` is "apart", contents do not."""
    return union(hashes[:, -3:] if copies == "apart" else hashes[:, :-2])


def union(*hashes: np.ndarray) -> np.ndarray:
    """The distinct hashes among arrays of any shape, sorted."""
    found = np.unique(np.concatenate([NOTHING, *(each.ravel() for each in hashes)]))
    return found[found > 0]


def are_among(hashes: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Whether each example `[N]` has any of its `hashes [N, C]` in `seen`."""
    return np.isin(hashes, seen).sum(1) > 0


def connected(hashes: np.ndarray) -> np.ndarray:
    """A group's number `[N]`, shared by the rows of `hashes [N, C]` that equal hashes chain.

    Groups are numbered in the order of their first rows.
    """
    rows, columns = np.nonzero(hashes)
    distinct, codes = np.unique(hashes[rows, columns], return_inverse=True)
    size = len(hashes) + len(distinct)
    links = scipy.sparse.coo_array((np.ones(len(rows)), (rows, len(hashes) + codes)), (size, size))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][: len(hashes)]


def group_numbers(contents: np.ndarray, group_hashes: np.ndarray, copies: str) -> np.ndarray:
    """Each example's group `[N]`. If `copies` is "together", equal `contents` join groups too."""
    links = [group_hashes, contents] if copies == "together" else [group_hashes]
    return connected(np.column_stack(links))
