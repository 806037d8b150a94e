"""The order of an epoch, and batches of images that are decoded as they are needed."""

from collections.abc import Callable, Iterator

import joblib
import numpy as np

from camix.data import images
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

    def load(position: int) -> np.ndarray:
        step, stream, row = np.unravel_index(position, ids.shape)
        example = int(ids[step, stream, row])
        generator = np.random.default_rng([seed, epoch, int(stream), example])
        image = images.decode(*encoded.file(example), framing.pixel_range)
        return images.random_resized_crop(image, framing.shape, generator)

    for batch in _decode_ahead(load, ids.size, ids[0].size):
        yield batch.reshape(*ids.shape[1:], *framing.shape)


def evaluation_batches(
    inputs: EncodedImages | np.ndarray, ids: np.ndarray, framing: Framing
) -> Iterator[np.ndarray]:
    """Inputs `[B, *shape]` for each step of `ids [steps, B]`."""
    if isinstance(inputs, np.ndarray) and not framing.resize:
        return (inputs[batch] for batch in ids)

    def load(position: int) -> np.ndarray:
        return images.framed(inputs, ids.flat[position], framing)

    return _decode_ahead(load, ids.size, ids.shape[1])


def _decode_ahead(
    load: Callable[[int], np.ndarray], count: int, batch_size: int
) -> Iterator[np.ndarray]:
    """Runs `load` two batches ahead, on threads: Pillow decodes and resizes without the GIL."""
    import grain

    threads = joblib.cpu_count()
    options = grain.ReadOptions(threads, prefetch_buffer_size=max(2 * batch_size, threads))
    examples = grain.MapDataset.range(count).map(load).to_iter_dataset(options)
    return iter(examples.batch(batch_size, batch_fn=np.stack))
