"""The order of an epoch, and batches of images that are decoded ahead of their use.

A worker process for each core decodes them. Threads would not do: each image takes about 0.4 ms of
Python, under one lock. The workers are loky's. Unlike grain's, they stay from one epoch to the
next, and do not run the user's script anew.
"""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

import joblib
import numpy as np
from joblib.externals import loky

from camix.data import images
from camix.data.images import Framing
from camix.data.source import EncodedImages

Task = Callable[[], np.ndarray]  # Gives one image. It is pickled.
FEWEST_FOR_WORKERS = 1000  # Fewer images are done in threads before the workers would have started.
_CHUNK = 16  # Images in one message.
_IDLE_SECONDS = 60  # Then a worker ends.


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

    def task(position: int) -> Task:
        step, stream, row = np.unravel_index(position, ids.shape)
        example = int(ids[step, stream, row])
        entropy = [seed, epoch, int(stream), example]
        return functools.partial(_cropped, *encoded.file(example), framing, entropy)

    for batch in ahead(task, ids.size, ids[0].size):
        yield batch.reshape(*ids.shape[1:], *framing.shape)


def evaluation_batches(
    inputs: EncodedImages | np.ndarray, ids: np.ndarray, framing: Framing
) -> Iterator[np.ndarray]:
    """Inputs `[B, *shape]` for each step of `ids [steps, B]`."""
    if isinstance(inputs, np.ndarray) and not framing.resize:
        return (inputs[batch] for batch in ids)

    def task(position: int) -> Task:
        index = ids.flat[position]
        if isinstance(inputs, np.ndarray):
            return functools.partial(images.framed, inputs[index : index + 1], 0, framing)
        return functools.partial(_framed, *inputs.file(index), framing)

    return ahead(task, ids.size, ids.shape[1])


def _cropped(file: Any, name: str, framing: Framing, entropy: list[int]) -> np.ndarray:
    image = images.decode(file, name, framing.pixel_range)
    return images.random_resized_crop(image, framing.shape, np.random.default_rng(entropy))


def _framed(file: Any, name: str, framing: Framing) -> np.ndarray:
    return images.frame(images.decode(file, name, framing.pixel_range), framing)


def ahead(task: Callable[[int], Task], count: int, batch_size: int) -> Iterator[np.ndarray]:
    """The images of `task(0)` to `task(count − 1)` in batches, which are made two ahead.

    `task` itself runs here, on threads, so that they share the open files of a set.
    """
    import grain

    cores = joblib.cpu_count()
    workers = _workers(cores) if cores > 1 and count >= FEWEST_FOR_WORKERS else None
    size = min(_CHUNK, math.ceil(batch_size / cores))

    def chunk(number: int) -> np.ndarray:
        tasks = [task(i) for i in range(number * size, min((number + 1) * size, count))]
        if workers:
            with contextlib.suppress(BrokenExecutor):
                return workers.submit(_do, tasks).result()
            _workers.cache_clear()  # One was killed. Threads finish, and the next call starts anew.
        return _do(tasks)

    threads = 2 * cores if workers else cores  # One fetches while the other waits for its worker.
    options = grain.ReadOptions(threads, max(2 * batch_size // size, threads))
    chunks = grain.MapDataset.range(math.ceil(count / size)).map(chunk).to_iter_dataset(options)
    each = (image for found in chunks for image in found)
    return (np.stack([next(each) for _ in range(batch_size)]) for _ in range(count // batch_size))


def _do(tasks: list[Task]) -> np.ndarray:
    return np.stack([task() for task in tasks])


@functools.cache
def _workers(count: int) -> loky.ProcessPoolExecutor:
    """A pool of camix's own. loky's reusable one belongs to the user's `joblib.Parallel`."""
    return loky.ProcessPoolExecutor(
        count, timeout=_IDLE_SECONDS, initializer=_follow, initargs=(os.getpid(),)
    )


def _follow(parent: int) -> None:
    """A worker ends with its parent, which after a signal may first finish and save its epoch."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
