"""Decodes and resizes images with Pillow."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import joblib
import numpy as np
from PIL import Image, ImageOps

from camix.data import limits
from camix.data.source import EncodedImages
from camix.errors import InputError

LARGEST_DEFAULT_SIDE = 64
CENTRAL_SHARE = 224 / 256  # Of the shorter side: ImageNet's crop for evaluation.


def decode(file: str | IO[bytes], name: str) -> Image.Image:
    """The image upright and in RGB, with any transparency over white."""
    try:
        with Image.open(file) as opened:
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise ValueError(f"it has over {limits.IMAGE_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(opened)
        # Pillow's own conversion would clip deep pixels to white. It opens a 16-bit PGM as "I".
        if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {name}: {error}. Replace or remove it.") from error


def typical_shape(images: EncodedImages) -> tuple[int, int, int]:
    """The median height and width of a sample, shrunk to `LARGEST_DEFAULT_SIDE` if larger."""
    sample = np.unique(np.linspace(0, len(images) - 1, 25).astype(int))
    size = np.median([images.open(index).size for index in sample], axis=0)
    width, height = np.maximum(size * min(1, LARGEST_DEFAULT_SIDE / size.max()), 1).round()
    return int(height), int(width), 3


def fit(image: Image.Image, shape: tuple[int, ...], share: float = 1.0) -> np.ndarray:
    """The largest central part with the proportions of `shape`, or a `share` of it, resized."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR, (1 - share) / 2)
    return np.asarray(image).reshape(shape)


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


def to_array(
    images: EncodedImages | np.ndarray, shape: tuple[int, ...], share: float = 1.0
) -> np.ndarray:
    """All the images as uint8 `[N, *shape]`, decoded and resized on every core."""
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        return images
    limits.check_bytes(
        f"{len(images):,} images of {shape[0]}×{shape[1]}",
        len(images) * math.prod(shape),
        limits.ARRAY_BYTES,
        "Lower data.image_size, or set data.stream=true.",
    )
    array = np.empty((len(images), *shape), np.uint8)

    def fill(index: int) -> None:
        if isinstance(images, np.ndarray):
            pixels = images[index]
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        else:
            image = images.open(index)
        array[index] = fit(image, shape, share)

    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        list(pool.map(fill, range(len(images))))
    return array
