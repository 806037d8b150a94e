"""Decodes a stream of images ahead of its use, in a worker process for each core.

Threads would not do: each image takes about 0.4 ms of Python, under one lock. The workers are
loky's. Unlike grain's, they stay from one epoch to the next, and do not run the user's script anew.
"""

import io
import math
import signal
from collections.abc import Callable, Iterator

import joblib
import numpy as np
from joblib.externals import loky

from camix.data.source import EncodedImages

Task = Callable[[], np.ndarray]  # Gives one image. It is pickled.
FEWEST_FOR_WORKERS = 1000  # Fewer images are done in threads before the workers would have started.
_CHUNK = 16  # Images in one message.
_IDLE_SECONDS = 60  # Then a worker ends, as it does if its parent was killed.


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
        return workers.submit(_do, tasks).result() if workers else _do(tasks)

    threads = 2 * cores if workers else cores  # One fetches while the other waits for its worker.
    options = grain.ReadOptions(threads, max(2 * batch_size // size, threads))
    chunks = grain.MapDataset.range(math.ceil(count / size)).map(chunk).to_iter_dataset(options)
    each = (image for found in chunks for image in found)
    return (np.stack([next(each) for _ in range(batch_size)]) for _ in range(count // batch_size))


def file(images: EncodedImages, index: int) -> tuple[str | io.BytesIO, str]:
    """`images.file`, with a path or bytes that another process can be sent."""
    found, name = images.file(index)
    return found if isinstance(found, str | io.BytesIO) else io.BytesIO(found.read()), name


def _do(tasks: list[Task]) -> np.ndarray:
    return np.stack([task() for task in tasks])


def _workers(count: int) -> loky.ProcessPoolExecutor:
    """They leave Ctrl-C to their parent."""
    ignore = signal.SIGINT, signal.SIG_IGN
    return loky.get_reusable_executor(
        count, timeout=_IDLE_SECONDS, initializer=signal.signal, initargs=ignore
    )
