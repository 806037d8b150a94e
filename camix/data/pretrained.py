"""A data set for a pretrained model, as its features or as images.

The model's features also find near-duplicates, which are then kept in one split.
"""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from camix import plugins
from camix.data import arrays, example_hashes, images, splits
from camix.data.dataset import (
    Dataset,
    describe,
    held_out_of,
    is_published,
    pixel_range_of,
    read_source,
)
from camix.data.encoder import Encoder
from camix.data.source import EncodedImages
from camix.data.splits import Pool, check_not_empty
from camix.errors import InputError
from camix.models.pretrained.weights import Pretrained

MOST_SEARCHED = 100_000  # The search for near-duplicates compares every pair.
_SAME, _BURST, _NEAR = 0.01, 0.06, 0.15  # The distances of `group_copies`.
_VALUES_PER_CHUNK = 2**22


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
    arrays.check_bytes(what, size, arrays.ARRAY_BYTES, "Set data.train_limit.")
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
