"""Data for a pretrained model: its features of images, and a data set split with their help.

Features are computed once, and cached by each image's digest. They also find near-duplicates,
which are then kept in one split.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pooch
import scipy
from tqdm import tqdm

from camix import plugins
from camix.data import batches, example_hashes, images, splits
from camix.data.dataset import (
    Dataset,
    describe,
    held_out_of,
    is_published,
    pixel_range_of,
    read_source,
)
from camix.data.images import Framing, Resize
from camix.data.source import ARRAY_BYTES, EncodedImages, check_bytes
from camix.data.splits import Pool, check_not_empty
from camix.errors import InputError
from camix.models.pretrained.weights import Features, Pretrained
from camix.runtime import progress
from camix.runtime.devices import Devices

Images = EncodedImages | np.ndarray
_VERSION = 2  # Raise it with any change to the features of the same file, or to their cache.
_IMAGES_FOR_A_CORE, _IMAGES_FOR_AN_ACCELERATOR = 4, 64
MOST_SEARCHED = 100_000  # The search for near-duplicates compares every pair.
_SAME, _BURST, _NEAR = 0.01, 0.06, 0.15  # The distances of `group_copies`.
_VALUES_PER_CHUNK = 2**22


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


def load_for_model(
    model: Pretrained,
    is_frozen: bool,
    name: str,
    folds: int = 0,
    image_size: int = 0,
    stream: bool = False,
    pixel_range: tuple[int, int] | None = None,
    copies: str = "together",
    earlier: bytes = b"",
    steered: bytes = b"",
    trusts_given: bool = False,
    **keys: Any,
) -> Dataset:
    """As `load_dataset`. A frozen model's inputs are its features; another's are its images.

    With `folds`, a frozen model's validation examples are its training examples, each in a fold.
    With `trusts_given`, the data's own splits are not searched for copies of training images.
    """
    source, folds = read_source(name, **keys), folds * is_frozen
    _check_are_images(source.train.inputs, plugins.short_name(name), stream and not is_frozen)
    given = held_out_of(source)
    if folds and (spare := given.pop("validation", None)) and not keys.get("holdout"):
        given["holdout"] = spare
    # Validation is drawn last, so that test and holdout are the same however the model is used.
    validation = 0 if folds else keys.get("validation", 0.05)
    pool = Pool(name, source.train, given, **keys | {"validation": 0})

    with images.naming_all_unreadable(*(part.inputs for part in pool.parts)):
        encoder = Encoder(model, image_size, pixel_range or pixel_range_of(pool))
        digests = [example_hashes.content_digests(part.inputs) for part in pool.parts]
        likeness = np.concatenate([*map(example_hashes.of_digests, digests)])
        hashes = example_hashes.of_examples(likeness, pool.group_hashes)
        searches = len(pool.labels) <= MOST_SEARCHED
        features = _features(encoder, pool, digests) if searches or is_frozen else []
        if searches:
            counts = np.bincount(pool.labels)
            class_size = int(np.median(counts[counts > 0]))
            likeness = group_copies(np.concatenate(features), class_size).astype(np.uint64) + 1
        if trusts_given or is_published(name):
            likeness[len(pool.parts[0]) :] = 0
        groups = example_hashes.group_numbers(likeness, pool.group_hashes, copies)
        pool.separate(groups, hashes, earlier, steered)
        fingerprint = _fingerprint(pool, digests)
        _draw_validation(pool, validation)
        ids = pool.made | pool.ids
        check_not_empty(name, ids)

        shape, inputs = encoder.framing.shape, None
        if is_frozen:
            shape, inputs = features[0].shape[1:], features
            source = dataclasses.replace(source, mean=None, std=None)
        elif not stream:
            inputs = [images.to_array(part.inputs, encoder.framing) for part in pool.parts]
        parts = {part: pool.split(part, inputs) for part in ids}
        info = describe(source, parts, images.Framing(shape, pixel_range=encoder.pixel_range))

    train, fold_of, notes = parts.pop("train"), None, [source.reading]
    if aside := " and ".join(part for part in pool.made if part != "train"):
        notes.append(f"Examples for {aside} are set aside from train.")
    if folds:
        fold_of = splits.deal_folds(groups[ids["train"]], train.labels, folds)
        _warn_of_lone_classes(fold_of, train.labels, info.class_names)
        parts = {"validation": train, **parts}
        notes.append(f"Validation is by {folds} folds of train.")
    if folds and source.validation:
        use = "serve as the holdout" if "holdout" in given else "are unused"
        notes.append(f"The validation images {use}.")
    return Dataset(
        train,
        parts,
        dataclasses.replace(info, fingerprint=fingerprint),
        reading=" ".join([*notes, *pool.notes]).strip(),
        originals=pool.split("test").inputs,
        resize=encoder.framing.resize,
        folds=fold_of,
        hashes={part: hashes[rows] for part, rows in ids.items()},
    )


def _features(encoder: Encoder, pool: Pool, digests: list[list[bytes]]) -> list[np.ndarray]:
    """Of each of the pool's parts, whose images have these `digests`."""
    count = len(pool.labels)
    size = 2 * 4 * encoder.model.layout.features * count
    what = f"The features of {count:,} images"
    check_bytes(what, size, ARRAY_BYTES, "Set data.train_limit.")
    return [encoder.features(x.inputs, own) for x, own in zip(pool.parts, digests, strict=True)]


def _fingerprint(pool: Pool, digests: list[list[bytes]]) -> str:
    """Of the images and their splits, and not of features, which round differently on each host."""
    examples = hashlib.sha256()
    for part, own in zip(pool.parts, digests, strict=True):
        examples.update(b"".join(own) + part.labels.tobytes())
    drawn = b"".join(ids.tobytes() + b"," for ids in pool.made.values())
    if pool.group_hashes.any():  # They decide the folds and the validation split too.
        drawn += pool.group_hashes.tobytes()
    return hashlib.sha256(examples.digest() + drawn).hexdigest()[:16]


def _draw_validation(pool: Pool, fraction: float) -> None:
    """From the training split, by whole groups, unless the data gives its own."""
    rest = pool.ids["train"]
    drawn = splits.choose(pool.labels[rest], {"test", *pool.given}, fraction)
    drawn = splits.keep_together(drawn, pool.groups[rest], pool.labels[rest], pool.is_seen[rest])
    pool.ids |= {part: rest[ids] for part, ids in drawn.items()}


def _check_are_images(inputs: Any, name: str, streams: bool) -> None:
    if isinstance(inputs, EncodedImages):
        return
    if not images.are_pictures(inputs):
        raise InputError(
            "A pretrained model takes image files, or grey or RGB images of whole numbers from 0 "
            f"to 255; {name} is {inputs.dtype} {list(inputs.shape)}. Convert it, or use another "
            "config, such as `digits` for rows of features."
        )
    if streams:
        raise InputError("data.stream is for image folders and TFDS. Set it to false for arrays.")


def _warn_of_lone_classes(folds: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> None:
    spread = np.bincount(np.unique([labels, folds], axis=1)[0])
    if lone := [names[label] for label in np.flatnonzero(spread == 1).tolist()]:
        warnings.warn(
            f"These classes have one training image each, copies aside: {', '.join(lone[:10])}"
            f"{', ...' * (len(lone) > 10)}. No fold can get them right, which lowers validation's "
            "accuracy and raises the temperature. Add images of them.",
            stacklevel=1,
        )


def group_copies(features: np.ndarray, class_size: int) -> np.ndarray:
    """A number `[N]` for each row of `features [N, F]`, which copies and near-copies share.

    Distance is one minus the cosine of the centred features. Two images are copies if they are all
    but the same; or are near, and four times nearer than either's tenth neighbour is; or are very
    near, as in a burst of shots, and four times nearer than the neighbour half a class away. So a
    class of `class_size` images that all look alike is not taken for one group.
    """
    count = len(features)
    points = features - features.mean(0, dtype=np.float64).astype(features.dtype)
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    distances, neighbours = _nearest(points, min(max(class_size // 2, 2), 100, count - 1))

    def quarter_of(usual: np.ndarray) -> np.ndarray:
        return np.minimum(usual[:, None], usual[neighbours]) / 4

    near = quarter_of(distances[:, :10].max(1)).clip(_SAME, _NEAR)
    limit = np.maximum(near, quarter_of(distances.max(1)).clip(0, _BURST))
    rows, places = np.nonzero((distances < limit) | ~points.any())
    pairs = rows, neighbours[rows, places]
    links = scipy.sparse.coo_array((np.ones(len(rows)), pairs), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def _nearest(points: np.ndarray, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and the rows, each `[N, wanted]`, of each point's nearest, nearest first."""
    step, parts = max(_VALUES_PER_CHUNK // len(points), 1), []
    for start in range(0, len(points), step):
        distances = 1 - points[start : start + step] @ points.T
        np.fill_diagonal(distances[:, start:], np.inf)
        rows = distances.argpartition(wanted - 1)[:, :wanted]
        rows = np.take_along_axis(rows, np.take_along_axis(distances, rows, 1).argsort(), 1)
        parts.append((np.take_along_axis(distances, rows, 1), rows))
    distances, rows = map(np.concatenate, zip(*parts, strict=True))
    return distances, rows
