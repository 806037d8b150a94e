"""A data set for a pretrained model: split with copies kept together, as features or as images."""

import dataclasses
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from camix import plugins
from camix.data import copies, depth, image_files, images, limits, splits
from camix.data.dataset import Dataset, check_not_empty, describe, in_memory, read_source
from camix.data.encoder import Encoder, content_digests
from camix.data.source import EncodedImages, Source, Split
from camix.errors import InputError
from camix.models.pretrained.weights import Pretrained

Ids = dict[str, np.ndarray]  # For each split, its examples' places in the part that it comes from.


def load_for_model(
    model: Pretrained,
    is_frozen: bool,
    name: str,
    folds: int = 0,
    image_size: int = 0,
    stream: bool = False,
    pixel_range: tuple[int, int] | None = None,
    **keys: Any,
) -> Dataset:
    """As `load_dataset`. A frozen model's inputs are its features; another's are its images.

    With `folds`, a frozen model's validation examples are its training examples, each in a fold.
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
    parts = _parts(name, source, made, given)

    with images.naming_all_unreadable(*(split.inputs for split in parts.values())):
        if not pixel_range and isinstance(source.train.inputs, image_files.ImageFiles):
            pixel_range = images.find_pixel_range(parts["train"].inputs)  # type: ignore[arg-type]
        encoder = Encoder(model, image_size, pixel_range or depth.FULL_RANGE)
        pool = np.sort(np.concatenate([*made.values()]))
        found = _Found.of(encoder, {"": source.train.take(pool), **given}, is_frozen)
        ids = {part: np.searchsorted(pool, own) for part, own in made.items()}
        groups, labels = found.groups[""], source.train.labels[pool]
        ids = splits.keep_together(ids, groups, labels)
        tested = b"".join(own.tobytes() + b"," for own in ids.values())
        rest = ids["train"]
        inner = splits.choose(labels[rest], {"test", *given}, share)
        inner = splits.keep_together(inner, groups[rest], labels[rest])
        ids |= {part: rest[own] for part, own in inner.items()}
        parts = _parts(name, source, {part: pool[own] for part, own in ids.items()}, given)
        originals = parts["test"].inputs
        if is_frozen:
            rows = {part: found.features[""][own] for part, own in ids.items()} | found.features
            parts = {part: Split(rows[part], split.labels) for part, split in parts.items()}
            source = dataclasses.replace(source, mean=None, std=None)
        elif not stream:
            parts = in_memory(parts, encoder.framing)
        shape = found.features[""].shape[1:] if is_frozen else encoder.framing.shape
        framing = images.Framing(shape, pixel_range=encoder.pixel_range)
        info = describe(source, parts, framing)

    train, fold_of = parts.pop("train"), None
    if folds:
        fold_of = splits.deal_folds(groups[ids["train"]], train.labels, folds)
        _warn_of_lone_classes(fold_of, train.labels, info.class_names)
        parts = {"validation": train, **parts}
    fingerprint = hashlib.sha256(found.digest + tested).hexdigest()[:16]
    info = dataclasses.replace(info, fingerprint=fingerprint, contents="")
    reading = " ".join(
        filter(None, [source.reading, *_sentences(source, given, ids, folds, groups)])
    )
    return Dataset(train, parts, info, reading, originals, encoder.framing.resize, fold_of)


@dataclasses.dataclass(frozen=True)
class _Found:
    """Of each part that the user gave, with "" for what camix splits: features, and groups."""

    features: dict[str, np.ndarray]
    groups: dict[str, np.ndarray]
    digest: bytes  # Of the images themselves, since features round differently on each host.

    @classmethod
    def of(cls, encoder: Encoder, parts: Mapping[str, Split], needs_features: bool) -> "_Found":
        digests = {part: content_digests(split.inputs) for part, split in parts.items()}
        whole = hashlib.sha256()
        for part, split in parts.items():
            whole.update(b"".join(digests[part]) + split.labels.tobytes())
        sizes = [*map(len, parts.values())]
        searches, features = sum(sizes) <= copies.MOST_SEARCHED, {}
        if searches or needs_features:
            size = 2 * 4 * encoder.model.layout.features * sum(sizes)
            what = f"The features of {sum(sizes):,} images"
            limits.check_bytes(what, size, limits.ARRAY_BYTES, "Set data.train_limit.")
            features = {k: encoder.features(x.inputs, digests[k]) for k, x in parts.items()}
        if searches:
            counts = np.bincount(np.concatenate([split.labels for split in parts.values()]))
            class_size = int(np.median(counts[counts > 0]))
            numbers = copies.group_copies(np.concatenate([*features.values()]), class_size)
        else:
            numbers = np.unique(np.concatenate([*digests.values()]), return_inverse=True)[1]
        groups = dict(zip(parts, np.split(numbers, np.cumsum(sizes)), strict=False))
        _warn_of_shared(parts, groups)
        return cls(features, groups, whole.digest())


def _parts(name: str, source: Source, made: Ids, given: Mapping[str, Split]) -> dict[str, Split]:
    parts = {part: source.train.take(ids) for part, ids in made.items()} | dict(given)
    check_not_empty(name, parts)
    return parts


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


def _warn_of_shared(parts: Mapping[str, Split], groups: Ids) -> None:
    names = list(parts)
    for place, later in enumerate(names):
        for earlier in names[:place]:
            if (shared := np.isin(groups[later], groups[earlier])).any():
                row = int(shared.argmax())
                twin = int((groups[earlier] == groups[later][row]).argmax())
                ours, theirs = parts[later].inputs, parts[earlier].inputs
                example = ""
                if isinstance(ours, EncodedImages) and isinstance(theirs, EncodedImages):
                    example = f", as {ours.file(row)[1]} has in {theirs.file(twin)[1]}"
                warnings.warn(
                    f"{shared.sum():,} of the {len(shared):,} {later} images have a copy or "
                    f"near-copy in {earlier or 'train'}{example}. That flatters the figures; keep "
                    "each in one split.",
                    stacklevel=1,
                )


def _warn_of_lone_classes(folds: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> None:
    spread = np.bincount(np.unique([labels, folds], axis=1)[0])
    if lone := [names[label] for label in np.flatnonzero(spread == 1).tolist()]:
        warnings.warn(
            f"These classes have one training image each, copies aside: {', '.join(lone[:10])}"
            f"{', ...' * (len(lone) > 10)}. No fold can get them right, which lowers validation's "
            "accuracy and raises the temperature. Add images of them.",
            stacklevel=1,
        )


def _sentences(
    source: Source, given: Mapping[str, Split], made: Ids, folds: int, groups: np.ndarray
) -> list[str]:
    sizes, use = np.bincount(groups), "serve as the holdout" if "holdout" in given else "are unused"
    aside = " and ".join(part for part in made if part != "train")
    sentences = {
        f"Examples for {aside} are set aside from train.": aside,
        f"Validation is by {folds} folds of train.": folds,
        f"The validation images {use}.": folds and source.validation,
        f"{sizes[sizes > 1].sum():,} images are copies or near-copies of others; each stays in the "
        "same split as its like.": sizes.max() > 1,
    }
    return [sentence for sentence, holds in sentences.items() if holds]
