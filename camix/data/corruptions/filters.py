"""The filters that corruptions are made of, on float32 images `[N, H, W, C]` in [0, 1]."""

import math
from collections.abc import Callable

import numpy as np
import scipy
from PIL import Image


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
