"""Decodes, resizes and crops images with Pillow."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import joblib
import numpy as np
from PIL import Image, ImageOps

from camix.data import source
from camix.data.source import EncodedImages
from camix.errors import InputError

with contextlib.suppress(ImportError):  # The extra `heic`.
    import pillow_heif

    pillow_heif.register_heif_opener()

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
LARGEST_DEFAULT_SIDE = 64
CENTRAL_SHARE = 224 / 256  # Of the shorter side: ImageNet's crop for evaluation.
FULL_RANGE = (0, 65535)  # Black and white in a 16-bit file, unless its set uses fewer levels.
MOST_NAMED = 50  # Of a set's unreadable images.
_OUTLIERS = 1e-4  # The fraction of 16-bit pixels at each end that may be clipped, as hot ones are.
_LONGEST_SHAPE = 16  # Of a longer strip, only so many times its width is resized.


class Resize(NamedTuple):
    """A pretrained model's way to resize an image, before the centre is cut out of it."""

    side: int  # That the shorter side gets; 0 stretches the image to the input's shape.
    resample: int  # Pillow's filter.
    rounds_margin: bool = False  # An odd margin's half goes to the even number, and not down.


class Framing(NamedTuple):
    """How an image becomes a model's input."""

    shape: tuple[int, ...]
    share: float = 1.0  # Of an image of another size, the central part to keep.
    pixel_range: tuple[int, int] = FULL_RANGE  # Black and white, in a 16-bit file.
    resize: Resize | None = None  # In place of `share`. It applies to images of every size.


class UnreadableImage(InputError):
    """One image that cannot be decoded. `naming_all_unreadable` finds the others."""


class UnreadableImages(InputError):
    """All the images of a set that cannot be decoded."""


def decode(
    file: str | IO[bytes], name: str, pixel_range: tuple[int, int] = FULL_RANGE
) -> Image.Image:
    """The image upright and in RGB, with any transparency over white.

    Of a 16-bit image, the 256 levels divide `pixel_range` evenly.
    """
    with opened(file, name) as original:
        if (deep := _deep_pixels(original, file)) is None:
            image = ImageOps.exif_transpose(original)
        else:
            low, high = pixel_range
            levels = (deep.clip(low, high).astype(np.int32) - low) * 256 // (high - low + 1)
            image = Image.fromarray(levels.astype(np.uint8))
        if image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def _deep_pixels(image: Image.Image, file: str | IO[bytes]) -> np.ndarray | None:
    """The upright pixels, uint16 `[H, W]` or `[H, W, 3]`, of an image just opened from `file`.

    None if it is not a 16-bit image; then nothing has been decoded.
    """
    # Pillow opens a 16-bit PGM as "I".
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
    tiles = getattr(image, "tile", [])
    if not tiles or not _raw_mode(tiles[0]).startswith("RGB;16"):
        return None
    # Of 16-bit colour, Pillow keeps each high byte. Told the other byte order, it keeps the low.
    swapped = "RGB;16L" if _raw_mode(tiles[0]) == "RGB;16B" else "RGB;16B"
    high = np.asarray(ImageOps.exif_transpose(image)).astype(np.uint16)
    with Image.open(file) as again:
        again.tile = [_with_raw_mode(tile, swapped) for tile in again.tile]
        return high << 8 | np.asarray(ImageOps.exif_transpose(again))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


@contextlib.contextmanager
def opened(file: str | IO[bytes], name: str) -> Iterator[Image.Image]:
    """The image with only its header read. A fault in it, now or in decoding, is named."""
    with reading(name), Image.open(file) as image:
        if image.width * image.height > source.IMAGE_PIXELS:
            raise ValueError(f"it has over {source.IMAGE_PIXELS:,} pixels")
        yield image


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns a failure to read the image called `name` into `UnreadableImage`."""
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        message = f"Cannot read the image {name}: {error}. {remedy_for(name)}"
        raise UnreadableImage(message.rstrip()) from error


def remedy_for(name: str) -> str:
    """What to install for a file of this name, if anything."""
    lacks_heic = name.lower().endswith(HEIC_SUFFIXES) and "HEIF" not in Image.OPEN
    return "HEIC needs its extra: pip install 'camix[heic]'." if lacks_heic else ""


def unreadable(images: EncodedImages) -> dict[int, str]:
    """Decodes every image. For each that fails, its index and a sentence that names it."""

    def fault(index: int) -> str:
        try:
            decode(*images.file(index))
        except UnreadableImage as error:
            return str(error)
        return ""

    return {index: x for index, x in enumerate(on_every_core(fault, len(images))) if x}


@contextlib.contextmanager
def naming_all_unreadable(*inputs: EncodedImages | np.ndarray) -> Iterator[None]:
    """If an image among `inputs` turns out unreadable, the error names every such image."""
    try:
        yield
    except UnreadableImage as error:
        sets = (each for each in inputs if isinstance(each, EncodedImages))
        if not (faults := [message for each in sets for message in unreadable(each).values()]):
            raise
        lines = faults[:MOST_NAMED]
        if len(faults) > MOST_NAMED:
            lines.append(f"So it is with {len(faults) - MOST_NAMED:,} more.")
        lines.append(f"Replace or remove {'it' if len(faults) == 1 else f'these {len(faults):,}'}.")
        raise UnreadableImages("\n".join(lines)) from error


def on_every_core(function: Callable[[int], Any], count: int) -> Iterator[Any]:
    """`function` of each index below `count`, in order. Pillow works without the GIL."""
    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        for start in range(0, count, 1024):
            yield from pool.map(function, range(start, min(start + 1024, count)))


def find_pixel_range(images: EncodedImages) -> tuple[int, int]:
    """Black and white for the set's 16-bit files, from up to 500 evenly spaced images.

    Scans and microscopes use a narrow part of the full range, which would look black.
    """

    def count_levels(index: int) -> Any:
        file, name = images.file(sample[index])
        with opened(file, name) as image:
            deep = _deep_pixels(image, file)
        return 0 if deep is None else np.bincount(deep.ravel(), minlength=2**16)

    sample = _evenly_spaced(len(images), 500)
    counts = sum(on_every_core(count_levels, len(sample)))
    if not np.any(counts):
        return FULL_RANGE
    cumulative = np.cumsum(counts) / np.sum(counts)
    low, high = map(int, np.searchsorted(cumulative, [_OUTLIERS, 1 - _OUTLIERS]))
    if high <= 255:
        return 0, 255
    return FULL_RANGE if high - low >= 2**15 else (low, high)


def typical_shape(images: EncodedImages) -> tuple[int, int, int]:
    """The median height and width of a sample, shrunk to `LARGEST_DEFAULT_SIDE` if larger."""
    size = np.median(
        [decode(*images.file(i)).size for i in _evenly_spaced(len(images), 25)], axis=0
    )
    width, height = np.maximum(size * min(1, LARGEST_DEFAULT_SIDE / size.max()), 1).round()
    return int(height), int(width), 3


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def fit(image: Image.Image, shape: tuple[int, ...], share: float = 1.0) -> np.ndarray:
    """The largest central part with the proportions of `shape`, or a `share` of it, resized."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR, (1 - share) / 2)
    return np.asarray(image).reshape(shape)


def resize_and_crop(image: Image.Image, shape: tuple[int, ...], resize: Resize) -> np.ndarray:
    """The image as uint8 `[H, W, 3]`, to the pixel as a pretrained model's library gives it."""
    image, wanted = image.convert("RGB"), np.array(shape[1::-1])
    if not resize.side:
        return np.asarray(image.resize(wanted.tolist(), resize.resample))

    def centre(image: Image.Image, size: np.ndarray) -> Image.Image:
        corner = (np.round if resize.rounds_margin else np.floor)((image.size - size) / 2)
        return image.crop((*corner, *(corner + size)))

    if max(image.size) > _LONGEST_SHAPE * min(image.size):
        image = centre(image, np.minimum(image.size, _LONGEST_SHAPE * min(image.size)))
    size = [resize.side * length // min(image.size) for length in image.size]
    return np.asarray(centre(image.resize(size, resize.resample), wanted))


def random_resized_crop(
    image: Image.Image, shape: tuple[int, ...], generator: np.random.Generator
) -> np.ndarray:
    """8% to all of the area, at an aspect ratio from 3/4 to 4/3 (Szegedy et al., 2015)."""
    for _ in range(10):
        area = image.width * image.height * generator.uniform(0.08, 1)
        aspect = math.exp(generator.uniform(-1, 1) * math.log(4 / 3))
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= image.width and height <= image.height:
            left, top = generator.uniform(0, [image.width - width, image.height - height])
            box = (left, top, left + width, top + height)
            return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, box))
    return fit(image, shape)


def are_pictures(array: np.ndarray) -> bool:
    """Whether an array holds grey or RGB uint8 images, which Pillow can resize."""
    return array.dtype == np.uint8 and array.shape[-1] in (1, 3)


def framed(images: EncodedImages | np.ndarray, index: int, framing: Framing) -> np.ndarray:
    """One image of a set, or of uint8 `[N, H, W, 1 or 3]`, as uint8 in the framing's shape."""
    if isinstance(images, np.ndarray):
        pixels = images[index]
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    else:
        image = decode(*images.file(index), framing.pixel_range)
    return frame(image, framing)


def frame(image: Image.Image, framing: Framing) -> np.ndarray:
    """The image as uint8 in the framing's shape."""
    if framing.resize:
        return resize_and_crop(image, framing.shape, framing.resize)
    return fit(image, framing.shape, framing.share)


def to_array(images: EncodedImages | np.ndarray, framing: Framing) -> np.ndarray:
    """All the images as uint8 `[N, *shape]`, decoded and resized on every core."""
    shape = framing.shape
    if isinstance(images, np.ndarray) and images.shape[1:] == shape and not framing.resize:
        return images
    source.check_bytes(
        f"{len(images):,} images of {shape[0]}×{shape[1]}",
        len(images) * math.prod(shape),
        source.ARRAY_BYTES,
        "Lower data.image_size, or set data.stream=true.",
    )
    each = on_every_core(lambda index: framed(images, index, framing), len(images))
    return np.fromiter(each, np.dtype((np.uint8, shape)), len(images))
