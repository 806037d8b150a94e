"""A pretrained model's features of images, computed once and cached by each image's digest."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pooch
from tqdm import tqdm

from camix.data import batches, images
from camix.data.images import Framing, Resize
from camix.data.source import EncodedImages
from camix.models.pretrained.weights import Features, Pretrained
from camix.runtime import progress
from camix.runtime.devices import Devices

Images = EncodedImages | np.ndarray
_VERSION = 2  # Raise it with any change to the features of the same file, or to their cache.
_IMAGES_FOR_A_CORE, _IMAGES_FOR_AN_ACCELERATOR = 4, 64


class FeatureCache:
    """One SQLite file, which never changes a result or stops a run.

    Each row has a checksum, and one that fails it counts as absent.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._has_failed = path, False

    def read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """The features of those `keys` that it holds whole."""
        found = {}
        with contextlib.suppress(OSError, sqlite3.Error), self._opened() as cache:
            query = "SELECT CAST(features AS BLOB), checksum FROM features WHERE image = ?"
            for key in keys:
                for features, checksum in cache.execute(query, [key]):
                    if checksum == zlib.crc32(key + (features or b"")):
                        found[key] = features
        return found

    def write(self, features: dict[bytes, bytes]) -> None:
        """Keeps these `features`, or says once that it cannot."""
        rows = [(key, value, zlib.crc32(key + value)) for key, value in features.items()]
        if self._has_failed:
            return
        try:
            with self._opened() as cache, cache:
                cache.executemany("REPLACE INTO features VALUES (?, ?, ?)", rows)
        except (OSError, sqlite3.Error) as error:  # As on a disk that is full, or read-only.
            self._has_failed = True
            warnings.warn(f"Features are not cached in {self.path}: {error}.", stacklevel=1)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as cache:
                columns = "image PRIMARY KEY, features, checksum"
                cache.execute(f"CREATE TABLE IF NOT EXISTS features ({columns})")
                yield cache
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:  # The file is damaged, so it starts anew.
                self.path.unlink(missing_ok=True)
            raise


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The `model` at `image_size` pixels a side; 0 is its own size."""

    model: Pretrained
    image_size: int = 0
    pixel_range: tuple[int, int] = images.FULL_RANGE

    @property
    def framing(self) -> Framing:
        """How an image becomes the model's input."""
        own = self.model.layout.preparation
        side = self.image_size or own.side
        resize = Resize(own.shorter_side * side // own.side, own.resample, own.rounds_margin)
        return Framing((side, side, 3), pixel_range=self.pixel_range, resize=resize)

    def network(self) -> Callable[[Any, jax.Array], jax.Array]:
        """The function from its variables and framed images `[B, H, W, 3]` to `[B, F]`."""
        layout = self.model.layout
        module, own = Features(layout.backbone), layout.preparation

        def features(variables: Any, x: jax.Array) -> Any:
            with jax.default_matmul_precision("highest"):  # Accelerators would round to fewer bits.
                return module.apply(variables, (x - jnp.array(own.mean)) / jnp.array(own.std))

        return features

    def features(self, inputs: Images, digests: list[bytes] | None = None) -> np.ndarray:
        """Float32 `[N, F]`. Given the images' `content_digests`, it reads and fills the cache."""
        cache = self._cache() if digests else None
        keys = digests or [row.to_bytes(8) for row in range(len(inputs))]
        known = cache.read(keys) if cache else {}
        missing = {key: row for row, key in enumerate(keys) if key not in known}
        for rows, found in self._compute(inputs, [*missing.values()]) if missing else ():
            new = {keys[row]: each.tobytes() for row, each in zip(rows, found, strict=False)}
            known |= new
            if cache:
                cache.write(new)  # Each batch at once, so that an interruption loses little.
        return np.stack([np.frombuffer(known[key], np.float32) for key in keys])

    def _compute(self, inputs: Images, rows: list[int]) -> Iterator[tuple[list[int], np.ndarray]]:
        """Batches of one size, so that it compiles once. The next is decoded meanwhile."""
        devices, forward, variables = self._on_devices
        is_cpu = jax.default_backend() == "cpu"
        size = len(devices) * (_IMAGES_FOR_A_CORE if is_cpu else _IMAGES_FOR_AN_ACCELERATOR)
        ids = np.resize(rows, (math.ceil(len(rows) / size), size))
        decoded = batches.evaluation_batches(inputs, ids, self.framing)
        started = (forward(variables, devices.shard(batch, axis=0)) for batch in decoded)
        is_watched = progress.shows_bars()
        with tqdm(
            desc="Computing features",
            total=len(rows),
            unit="image",
            leave=False,
            delay=2,
            mininterval=0.1 if is_watched else progress.SECONDS_BETWEEN_LINES,
        ) as bar:
            following = next(started)
            for start in range(0, len(rows), size):
                found, following = following, next(started, None)
                yield (done := rows[start : start + size]), np.asarray(found).reshape(size, -1)
                bar.update(len(done))

    @functools.cached_property
    def _on_devices(self) -> tuple[Devices, Any, Any]:
        devices = Devices(tuple(jax.local_devices()))
        variables = devices.replicate(self.model.variables(self.framing.shape[0]))
        return devices, devices.map(self.network()), variables

    def _cache(self) -> FeatureCache:
        model = self.model
        what = repr((_VERSION, model.sha256, model.layout.backbone, model.layout.preparation))
        name = hashlib.sha256(f"{what} {self.framing}".encode()).hexdigest()[:24]
        return FeatureCache(Path(pooch.os_cache("camix"), "features", f"{name}.sqlite"))
