"""The order of an epoch, and batches of images that are decoded as they are needed."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from camix.data import decoding, images
from camix.data.images import Framing
from camix.data.source import EncodedImages


def epoch_order(seed: int, epoch: int, examples: int, streams: int, batch_size: int) -> np.ndarray:
    """Example ids `[steps, streams, B]`. Each stream is shuffled on its own.

    The examples left over after the last whole batch are others in every epoch.
    """
    steps = examples // batch_size
    shuffles = [
        np.random.RandomState([seed, epoch, s]).permutation(examples) for s in range(streams)
    ]
    order = np.stack(shuffles)[:, : steps * batch_size].astype(np.int32)
    return order.reshape(streams, steps, batch_size).swapaxes(0, 1)


def training_batches(
    encoded: EncodedImages, ids: np.ndarray, framing: Framing, seed: int, epoch: int
) -> Iterator[np.ndarray]:
    """Random resized crops `[streams, B, *shape]` for each step of `ids [steps, streams, B]`.

    A crop depends on the seed, epoch, stream and example, and not on the host that makes it.
    """

    def task(position: int) -> decoding.Task:
        step, stream, row = np.unravel_index(position, ids.shape)
        example = int(ids[step, stream, row])
        entropy = [seed, epoch, int(stream), example]
        return functools.partial(_cropped, *decoding.file(encoded, example), framing, entropy)

    for batch in decoding.ahead(task, ids.size, ids[0].size):
        yield batch.reshape(*ids.shape[1:], *framing.shape)


def evaluation_batches(
    inputs: EncodedImages | np.ndarray, ids: np.ndarray, framing: Framing
) -> Iterator[np.ndarray]:
    """Inputs `[B, *shape]` for each step of `ids [steps, B]`."""
    if isinstance(inputs, np.ndarray) and not framing.resize:
        return (inputs[batch] for batch in ids)

    def task(position: int) -> decoding.Task:
        index = ids.flat[position]
        if isinstance(inputs, np.ndarray):
            return functools.partial(images.framed, inputs[index : index + 1], 0, framing)
        return functools.partial(_framed, *decoding.file(inputs, index), framing)

    return decoding.ahead(task, ids.size, ids.shape[1])


def _cropped(file: Any, name: str, framing: Framing, entropy: list[int]) -> np.ndarray:
    image = images.decode(file, name, framing.pixel_range)
    return images.random_resized_crop(image, framing.shape, np.random.default_rng(entropy))


def _framed(file: Any, name: str, framing: Framing) -> np.ndarray:
    return images.frame(images.decode(file, name, framing.pixel_range), framing)
