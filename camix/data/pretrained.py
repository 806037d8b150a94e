"""A data set for a pretrained model: split with copies kept together, as features or as images.

Finds copies and near-copies among images, from a pretrained model's features of them.
"""

import dataclasses
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from camix import plugins
from camix.data import arrays, example_hashes, image_files, images, leaks, splits
from camix.data.dataset import Dataset, check_not_empty, describe, is_published, read_source
from camix.data.encoder import Encoder
from camix.data.leaks import Ids, Pool
from camix.data.source import EncodedImages, Source, Split
from camix.errors import InputError
from camix.models.pretrained.weights import Pretrained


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
    given = {part: own for part in ("validation", "test") if (own := getattr(source, part))}
    if folds and (spare := given.pop("validation", None)) and not keys.get("holdout"):
        given["holdout"] = spare
    # Validation is drawn last, so that test and holdout are the same however the model is used.
    share = 0 if folds else keys.get("validation", 0.05)
    keys["validation"] = 0
    made = splits.choose(source.train.labels, given, **keys)
    check_not_empty(name, made)
    pool = Pool.of(source, made, given)
    trusts_given = trusts_given or is_published(name)

    with images.naming_all_unreadable(*(split.inputs for split in pool.parts)):
        if not pixel_range and isinstance(source.train.inputs, image_files.ImageFiles):
            pixel_range = images.find_pixel_range(source.train.take(made["train"]).inputs)  # type: ignore[arg-type]
        encoder = Encoder(model, image_size, pixel_range or images.FULL_RANGE)
        features, contents, likeness, digest = _look_at(encoder, pool, is_frozen)
        if trusts_given:
            likeness[len(pool.parts[0]) :] = 0
        known = example_hashes.of_examples(contents, pool.group_marks)
        is_seen = example_hashes.are_among(known, example_hashes.of_bytes(earlier))
        links = leaks.links_of(likeness, pool.group_marks, copies)
        found = pool.separate(links, known, earlier, steered)
        tested = b"".join(found.ids[part].tobytes() + b"," for part in made)
        rest = found.ids["train"]
        inner = splits.choose(pool.labels[rest], {"test", *given}, share)
        must_train = np.isin(found.groups[rest], found.groups[is_seen])
        inner = splits.keep_together(inner, found.groups[rest], pool.labels[rest], must_train)
        own = {part: found.ids[part] for part in made} | {k: rest[x] for k, x in inner.items()}
        ids = own | {part: found.ids[part] for part in given}
        check_not_empty(name, ids)
        originals = pool.splits({"test": ids["test"]}, found)["test"].inputs
        if is_frozen:
            pool, source = (
                pool.with_inputs(features),
                dataclasses.replace(source, mean=None, std=None),
            )
        elif not stream:
            pool = pool.in_memory(encoder.framing)
        parts = pool.splits(ids, found)
        shape = features[0].shape[1:] if is_frozen else encoder.framing.shape
        info = describe(source, parts, images.Framing(shape, pixel_range=encoder.pixel_range))

    train, fold_of = parts.pop("train"), None
    if folds:
        fold_of = splits.deal_folds(found.groups[ids["train"]], train.labels, folds)
        _warn_of_lone_classes(fold_of, train.labels, info.class_names)
        parts = {"validation": train, **parts}
    if pool.group_marks.any():  # They decide the folds and the validation split too.
        tested += pool.group_marks.tobytes()
    info = dataclasses.replace(info, fingerprint=hashlib.sha256(digest + tested).hexdigest()[:16])
    sentences = [source.reading, *_sentences(source, given, own, folds), *found.sentences]
    reading, resize = " ".join(filter(None, sentences)), encoder.framing.resize
    example_marks = {part: known[rows] for part, rows in ids.items()}
    return Dataset(train, parts, info, reading, originals, resize, fold_of, example_marks)


class _Looked(NamedTuple):
    """What the pretrained model makes of a pool's N images."""

    features: list[np.ndarray]  # Of each part, unless nothing needs them.
    contents: np.ndarray  # The marks [N] of the images themselves.
    likeness: np.ndarray  # A number [N] above 0, which copies and near-copies share.
    digest: bytes  # Of the images too, since features round differently on each host.


def _look_at(encoder: Encoder, pool: Pool, needs_features: bool) -> _Looked:
    digests = [example_hashes.content_digests(split.inputs) for split in pool.parts]
    whole = hashlib.sha256()
    for split, own in zip(pool.parts, digests, strict=True):
        whole.update(b"".join(own) + split.labels.tobytes())
    count, features = len(pool.labels), []
    contents = np.concatenate([*map(example_hashes.of_digests, digests)])
    searches = count <= MOST_SEARCHED
    if searches or needs_features:
        size = 2 * 4 * encoder.model.layout.features * count
        what = f"The features of {count:,} images"
        arrays.check_bytes(what, size, arrays.ARRAY_BYTES, "Set data.train_limit.")
        features = [
            encoder.features(x.inputs, own) for x, own in zip(pool.parts, digests, strict=True)
        ]
    likeness = contents.copy()
    if searches:
        counts = np.bincount(pool.labels)
        class_size = int(np.median(counts[counts > 0]))
        likeness = group_copies(np.concatenate(features), class_size).astype(np.uint64) + 1
    return _Looked(features, contents, likeness, whole.digest())


def _check_are_images(inputs: Any, name: str, streams: bool) -> None:
    if isinstance(inputs, EncodedImages):
        return
    if inputs.dtype != np.uint8 or inputs.shape[-1] not in (1, 3):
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


def _sentences(source: Source, given: Mapping[str, Split], made: Ids, folds: int) -> list[str]:
    use = "serve as the holdout" if "holdout" in given else "are unused"
    aside = " and ".join(part for part in made if part != "train")
    sentences = {
        f"Examples for {aside} are set aside from train.": aside,
        f"Validation is by {folds} folds of train.": folds,
        f"The validation images {use}.": folds and source.validation,
    }
    return [sentence for sentence, holds in sentences.items() if holds]


MOST_SEARCHED = 100_000  # The search compares every pair.
_SAME, _BURST, _NEAR = 0.01, 0.06, 0.15
_VALUES_PER_CHUNK = 2**22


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
