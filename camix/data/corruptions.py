"""Corrupted test sets: the published files, or generated ones. Never one in place of the other.

Generated ones have the 15 corruptions of CIFAR-10-C (Hendrycks and Dietterich, 2019). Each takes a
generator, float32 images `[N, H, W, C]` in [0, 1] and the published constants for 32×32 pixels.
The published generator is unseeded and its frost is cut from photographs, so these follow its
definitions without equalling its files.
"""

import dataclasses
import functools
import io
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import joblib
import numpy as np
import scipy
from numpy.random import Generator
from PIL import Image

from camix.data.dataset import Dataset
from camix.data.image_files import read_class_folders
from camix.data.images import are_pictures
from camix.data.source import Split
from camix.data.sources.download import data_directory
from camix.data.splits import stratified_order
from camix.errors import InputError

_CHUNK = 500  # Images corrupted at once: few enough for the temporaries to stay small.
Choose = Callable[[np.ndarray], np.ndarray]  # From a set's labels [N], the rows [n] to take.
_Whole = Callable[[str, int], Split]  # From a corruption's name and severity.
PUBLISHED = {
    "cifar10": ("CIFAR-10-C", 2535967),
    "cifar100": ("CIFAR-100-C", 3555552),
    "imagenet": ("ImageNet-C", 2235448),
}
LARGEST_GENERATED_SIDE = 128


class Reader(Protocol):
    """Loads one corrupted set: the rows that are chosen, or else as many as its limit allows."""

    def __call__(self, name: str, severity: int, choose: Choose | None = None) -> Split: ...


def origin(name: str, choice: str) -> str:
    """Resolves `data.corruptions`: "auto" is "published" for the sets that have such files."""
    if choice == "published" and name not in PUBLISHED:
        raise InputError(f"{name} has no published corruptions. Use data.corruptions=generated.")
    return choice if choice != "auto" else "published" if name in PUBLISHED else "generated"


def corrupted_sets(
    name: str, directory: str, choice: str, dataset: Dataset, split: str = "test", limit: int = 0
) -> Reader:
    """Checks that all 75 sets can be had, and returns the function that loads one of them.

    They corrupt `split`, cut to a stratified `limit` images if that is not 0.
    """
    if split not in dataset.held_out:
        raise InputError(f"This run has no {split}. Train it with --config.data.{split}=0.1.")
    if split != "test" and dataset.resize:
        raise InputError("With a pretrained model, only the test split can be corrupted.")
    is_generated = origin(name, choice) == "generated"
    if split != "test" and not is_generated:
        raise InputError(
            f"The published corruptions are of the test split. For the {split}, pass "
            "--config.data.corruptions=generated."
        )
    whole = _to_corrupt(dataset, split) if is_generated else _published(name, directory, dataset)

    def read(name: str, severity: int, choose: Choose | None = None) -> Split:
        found = whole(name, severity)
        if choose:
            found = found.take(choose(found.labels))
        elif limit:
            found = found.take(np.sort(stratified_order(found.labels)[:limit]))
        if not is_generated:
            return found
        return dataclasses.replace(found, inputs=corrupt(np.asarray(found.inputs), name, severity))

    return read


def clean_set(dataset: Dataset, split: str) -> Split:
    """The examples that are corrupted, as they are."""
    own = dataset.held_out[split]
    return dataclasses.replace(own, inputs=_test_images(dataset)) if split == "test" else own


def _published(name: str, directory: str, dataset: Dataset) -> _Whole:
    title, record = PUBLISHED[name]
    home = data_directory(directory)
    roots = (parent / form for parent in (home, home.parent) for form in (title, title.lower()))
    root = next(filter(Path.is_dir, roots), home / title)
    try:
        return _class_folders(root, dataset) if name == "imagenet" else _arrays(root, dataset)
    except (OSError, ValueError, EOFError) as error:
        other = "" if name == "imagenet" else ", or pass --config.data.corruptions=generated"
        raise InputError(
            f"{error}. Unpack {title} from https://zenodo.org/records/{record} into {root}{other}."
        ) from error


def _test_images(dataset: Dataset) -> Any:
    """A pretrained model resizes its inputs itself, so it is given the originals corrupted."""
    return dataset.originals if dataset.resize else dataset.held_out["test"].inputs


def _to_corrupt(dataset: Dataset, split: str) -> _Whole:
    clean = clean_set(dataset, split)
    images: Any = clean.inputs
    is_array = isinstance(images, np.ndarray)
    if not (is_array and are_pictures(images)) or max(images.shape[1:]) > LARGEST_GENERATED_SIDE:
        found = f"{images.dtype} {list(images.shape[1:])}" if is_array else "read from its files"
        raise InputError(
            "Corruptions can be generated for grey or RGB uint8 images in memory, of up to "
            f"{LARGEST_GENERATED_SIDE} pixels a side. This data is {found}."
        )
    return lambda name, severity: clean


def _arrays(root: Path, dataset: Dataset) -> _Whole:
    """`NAME.npy` holds the five severities one after another."""

    def mapped(name: str) -> np.ndarray:
        try:
            return np.load(root / f"{name}.npy", mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"{root / name}.npy is missing or damaged ({error})") from error

    labels, classes = mapped("labels"), np.arange(len(dataset.info.class_names))
    if labels.ndim != 1 or not labels.size or labels.size % 5 or not np.isin(labels, classes).all():
        raise ValueError(f"{root / 'labels.npy'} must hold five equal runs of this data's labels")
    wanted = (len(labels), *_test_images(dataset).shape[1:])
    for name in TYPES:
        if (array := mapped(name)).shape != wanted or array.dtype != np.uint8:
            found = f"{array.dtype} {list(array.shape)}"
            raise ValueError(f"{root / name}.npy must be uint8 {list(wanted)}; it is {found}")

    def read(name: str, severity: int) -> Split:
        images, own = (np.split(x, len(SEVERITIES))[severity - 1] for x in (mapped(name), labels))
        return Split(images, own.astype(np.int32))

    return read


def _class_folders(root: Path, dataset: Dataset) -> _Whole:
    """`NAME/SEVERITY/CLASS/`, with or without the archives' groups (`blur/`, `noise/`) above."""

    @functools.cache
    def folder(name: str, severity: int) -> Path:
        direct = root / name / str(severity)
        found = next(filter(Path.is_dir, [direct, *root.glob(f"*/{name}/{severity}")]), None)
        if found is None:
            raise FileNotFoundError(f"{direct} is missing")
        return found

    for name in TYPES:
        for severity in SEVERITIES:
            folder(name, severity)
    return lambda name, severity: read_class_folders(
        folder(name, severity), dataset.info.class_names
    )


# The corruptions.


def gaussian_noise(rng: Generator, x: np.ndarray, sigma: float) -> np.ndarray:
    return x + sigma * rng.standard_normal(x.shape, np.float32)


def shot_noise(rng: Generator, x: np.ndarray, photons: float) -> np.ndarray:
    return rng.poisson(x * photons) / photons


def impulse_noise(rng: Generator, x: np.ndarray, fraction: float) -> np.ndarray:
    draw = rng.random(x.shape, np.float32)
    return np.where(draw < fraction, draw < fraction / 2, x)


def defocus_blur(rng: Generator, x: np.ndarray, radius: float, alias: float) -> np.ndarray:
    disc = (np.hypot(*np.mgrid[-2:3, -2:3]) <= radius).astype(float)
    kernel = scipy.ndimage.gaussian_filter(disc / disc.sum(), alias, radius=1, mode="constant")
    return scipy.ndimage.convolve(x, kernel[None, :, :, None], mode="mirror")


def glass_blur(rng: Generator, x: np.ndarray, sigma: float, shift: int, passes: int) -> np.ndarray:
    """Blurs, swaps each pixel with a random neighbour, and blurs again."""
    x, each = blur(x, sigma), np.arange(len(x))
    for _ in range(passes):
        for row in range(x.shape[1] - shift, shift, -1):
            for column in range(x.shape[2] - shift, shift, -1):
                down, right = rng.integers(-shift, shift, (2, len(x)))
                here, there = (each, row, column), (each, row + down, column + right)
                x[here], x[there] = x[there], x[here]
    return blur(x, sigma)


def motion_blur(rng: Generator, x: np.ndarray, radius: int, sigma: float) -> np.ndarray:
    return streak(x, radius, sigma, rng.uniform(-45, 45, len(x)))


def zoom_blur(rng: Generator, x: np.ndarray, largest: float) -> np.ndarray:
    """The mean of the image and its zooms from 1 to `largest`, in steps of 0.01."""
    zooms = np.arange(100, round(100 * largest) + 1) / 100
    return (x + sum(zoom_in(x, zoom) for zoom in zooms)) / (1 + len(zooms))


def snow(rng: Generator, x: np.ndarray, *constants: Any) -> np.ndarray:
    mean, spread, zoom, threshold, radius, sigma, blend = constants
    flakes = zoom_in(mean + spread * rng.standard_normal((*x.shape[:3], 1), np.float32), zoom)
    flakes = np.where(flakes < threshold, 0, flakes).clip(0, 1)
    flakes = streak(flakes, radius, sigma, rng.uniform(-135, -45, len(x)))
    grey = x @ np.array([[0.299], [0.587], [0.114]], np.float32) if x.shape[-1] == 3 else x
    whitened = blend * x + (1 - blend) * np.maximum(x, 1.5 * grey + 0.5)
    return whitened + flakes + flakes[:, ::-1, ::-1]


def frost(rng: Generator, x: np.ndarray, image_weight: float, frost_weight: float) -> np.ndarray:
    """Adds a pane of haze and bright crystals, drawn here instead of photographed."""
    crystals = (rng.random((*x.shape[:3], 1)) < 0.06).astype(np.float32)
    needles = sum(streak(crystals, 3, 3.0, rng.uniform(0, 360, len(x))) for _ in range(2))
    pane = np.clip(0.3 + 0.45 * plasma(rng, x.shape, decay=1.6) + needles, 0, 1)
    tint = np.array([0.85, 0.95, 1.0], np.float32) if x.shape[-1] == 3 else 0.93
    return image_weight * x + frost_weight * pane * tint


def fog(rng: Generator, x: np.ndarray, strength: float, decay: float) -> np.ndarray:
    peak = x.max((1, 2, 3), keepdims=True)
    return (x + strength * plasma(rng, x.shape, decay)) * peak / (peak + strength)


def brightness(rng: Generator, x: np.ndarray, added: float) -> np.ndarray:
    """Raises HSV's value, the largest channel, and keeps hue and saturation."""
    value = x.max(-1, keepdims=True)
    return np.minimum(value + added, 1) * np.where(value > 0, x / np.maximum(value, 1e-6), 1)


def contrast(rng: Generator, x: np.ndarray, factor: float) -> np.ndarray:
    mean = x.mean((1, 2), keepdims=True)
    return mean + factor * (x - mean)


def elastic_transform(rng: Generator, x: np.ndarray, *lengths: float) -> np.ndarray:
    """A random affine map after a smooth random displacement. `lengths` are in image sides."""
    count, height, width, _ = x.shape
    alpha, sigma, affine = np.multiply(lengths, min(height, width))
    noise = rng.uniform(-1, 1, (2, count, height, width))
    field = scipy.ndimage.gaussian_filter(noise, sigma, truncate=3, axes=(2, 3))
    points = np.mgrid[:height, :width][:, None] + alpha * field
    reach = max(min(height, width) // 3, 1)
    corners = [height // 2, width // 2] + reach * np.array([[1, 1], [-1, 1], [-1, -1]])
    moved = np.dstack([corners + rng.uniform(-affine, affine, (count, 3, 2)), np.ones((count, 3))])
    back = np.linalg.solve(moved, np.broadcast_to(corners, (count, 3, 2)))
    points = np.einsum("inhw,nij->jnhw", points, back[:, :2]) + back[:, 2].T[..., None, None]

    def resample(image: np.ndarray, at: np.ndarray) -> np.ndarray:
        planes = np.moveaxis(image, -1, 0)
        return np.dstack(
            [scipy.ndimage.map_coordinates(p, at, order=1, mode="mirror") for p in planes]
        )

    return np.stack(list(map(resample, x, points.swapaxes(0, 1))))


def pixelate(rng: Generator, x: np.ndarray, scale: float) -> np.ndarray:
    def coarsen(image: Image.Image) -> Image.Image:
        small = max(int(image.width * scale), 1), max(int(image.height * scale), 1)
        return image.resize(small, Image.Resampling.BOX).resize(image.size, Image.Resampling.BOX)

    return through_pillow(coarsen, x)


def jpeg_compression(rng: Generator, x: np.ndarray, quality: int) -> np.ndarray:
    def compress(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    return through_pillow(compress, x)


_CONSTANTS: dict[Callable[..., np.ndarray], list[Any]] = {
    gaussian_noise: [0.04, 0.06, 0.08, 0.09, 0.10],
    shot_noise: [500, 250, 100, 75, 50],
    impulse_noise: [0.01, 0.02, 0.03, 0.05, 0.07],
    defocus_blur: [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    glass_blur: [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    motion_blur: [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    zoom_blur: [1.06, 1.11, 1.15, 1.20, 1.25],
    snow: [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    frost: [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    fog: [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    brightness: [0.05, 0.1, 0.15, 0.2, 0.3],
    contrast: [0.75, 0.5, 0.4, 0.3, 0.15],
    elastic_transform: [
        (0, 0, 0.08),
        (0.05, 0.2, 0.07),
        (0.08, 0.06, 0.06),
        (0.1, 0.04, 0.05),
        (0.1, 0.03, 0.03),
    ],
    pixelate: [0.95, 0.9, 0.85, 0.75, 0.65],
    jpeg_compression: [80, 65, 58, 50, 40],
}
TYPES = tuple(function.__name__ for function in _CONSTANTS)
SEVERITIES = (1, 2, 3, 4, 5)


def corrupt(images: np.ndarray, name: str, severity: int) -> np.ndarray:
    """Grey or RGB uint8 `images`, corrupted. The same arguments give the same result."""
    function, levels = list(_CONSTANTS.items())[TYPES.index(name)]
    level = levels[severity - 1]
    constants = level if isinstance(level, tuple) else (level,)
    corrupted = np.empty_like(images)

    def fill(start: int) -> None:
        rng = np.random.default_rng([TYPES.index(name), severity, start])
        x = function(rng, images[start : start + _CHUNK] / np.float32(255), *constants)
        corrupted[start : start + _CHUNK] = np.rint(255 * np.clip(x, 0, 1))

    with ThreadPoolExecutor(min(joblib.cpu_count(), 8)) as pool:
        list(pool.map(fill, range(0, len(images), _CHUNK)))
    return corrupted


# The filters that the corruptions are made of.


def blur(x: np.ndarray, sigma: float) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(x, sigma, mode="nearest", axes=(1, 2))


def streak(x: np.ndarray, radius: int, sigma: float, degrees: np.ndarray) -> np.ndarray:
    """Smears each image in its own direction, with the weights of half a Gaussian."""
    distances = np.arange(2 * radius + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2, dtype=np.float32)
    weights, reach = weights[weights > 1e-3], 2 * radius
    padded = np.pad(x, [(0, 0), (reach, reach), (reach, reach), (0, 0)], mode="edge")
    shifted = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:], axis=(1, 2, 3))
    direction = np.stack([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    total = np.zeros_like(x)
    for distance, weight in enumerate(weights / weights.sum()):
        rows, columns = reach + np.rint(distance * direction).astype(int)
        total += weight * shifted[np.arange(len(x)), rows, columns, 0]
    return total


def zoom_in(x: np.ndarray, factor: float) -> np.ndarray:
    """Magnifies about the centre, bilinearly, keeping the size."""

    def interpolation(size: int) -> np.ndarray:
        source = (np.arange(size) - (size - 1) / 2) / factor + (size - 1) / 2
        return np.maximum(1 - np.abs(source[:, None] - np.arange(size)), 0).astype(np.float32)

    planes = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    return np.moveaxis(interpolation(x.shape[1]) @ planes @ interpolation(x.shape[2]).T, 1, -1)


def plasma(rng: np.random.Generator, shape: tuple[int, ...], decay: float) -> np.ndarray:
    """Clouds `[N, H, W, 1]` from 0 to 1, by midpoint displacement on a torus.

    Each halving of the grid adds noise that is weaker by `decay` squared.
    """
    count, height, width, _ = shape
    field = np.zeros((count, 1, 1))
    for level in range(math.ceil(math.log2(max(height, width, 2)))):
        noise = rng.uniform(-1, 1, (3, *field.shape)) / decay ** (2 * level)
        below, beside = field + np.roll(field, -1, 1), field + np.roll(field, -1, 2)
        centres = (below + np.roll(below, -1, 2)) / 4 + noise[0]
        finer = np.empty((count, 2 ** (level + 1), 2 ** (level + 1)))
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = field, centres
        finer[:, ::2, 1::2] = (beside + centres + np.roll(centres, 1, 1)) / 4 + noise[1]
        finer[:, 1::2, ::2] = (below + centres + np.roll(centres, 1, 2)) / 4 + noise[2]
        field = finer
    field -= field.min((1, 2), keepdims=True)
    field /= field.max((1, 2), keepdims=True)
    return field[:, :height, :width, None].astype(np.float32)


def through_pillow(function: Callable[[Image.Image], Image.Image], x: np.ndarray) -> np.ndarray:
    """Applies a function on Pillow images to each image."""
    pixels = np.rint(255 * (x[..., 0] if x.shape[-1] == 1 else x)).astype(np.uint8)
    results = [np.asarray(function(Image.fromarray(image))) for image in pixels]
    return np.reshape(results, x.shape) / np.float32(255)
