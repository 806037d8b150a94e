"""Several processes as one run, through `jax.distributed`."""

import contextlib
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from camix.errors import InputError, TrainingError


def is_writer() -> bool:
    """Whether this is the one process that writes files and prints."""
    return jax.process_index() == 0


def has_peers() -> bool:
    """Whether other processes share this run. On a TPU pod they do, even without `join`."""
    return jax.process_count() > 1


def join(coordinator: str | None, count: int | None, index: int | None, wait: int) -> None:
    """Connects to the other processes. On a TPU pod or under SLURM, JAX finds the arguments."""

    def give_up() -> None:
        message = (
            f"camix: error: not every process joined {coordinator or 'the coordinator'} within "
            f"{wait} s. Start the same command on each host, or raise --peer-wait.\n"
        )
        os.write(2, message.encode())
        os._exit(2)

    # JAX's own time-out aborts the process with a native stack trace, so this one comes first.
    watchdog = threading.Timer(wait, give_up)
    watchdog.daemon = True
    watchdog.start()
    on_loopback = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    # That service would take SIGTERM and do nothing until asked; `stop_requests` acts on it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=None if None in (coordinator, count, index) else "deactivate",
            initialization_timeout=wait + 60,
            heartbeat_timeout_seconds=max(wait, 10),
            coordinator_bind_address=coordinator if on_loopback else None,
        )
    except ValueError as error:
        raise InputError(
            f"Cannot tell which processes belong to this run ({error}). "
            "Give --coordinator=HOST:PORT, --num-processes and --process-id."
        ) from error
    finally:
        watchdog.cancel()


def leave(status: int) -> None:
    """After an error: ends this process at once if it has peers, so that they learn of it.

    An ordinary exit would wait minutes for peers that are themselves waiting for this process.
    """
    if jax.distributed.is_initialized():
        time.sleep(2)  # Peers that met the same error get to report it.
        sys.stderr.flush()
        os._exit(status)


@contextlib.contextmanager
def explain_lost_peer() -> Iterator[None]:
    """Turns the failure of a collective into a message that says how to go on."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("Gloo|NCCL|UNAVAILABLE", str(error)) or not has_peers():
            raise
        raise TrainingError(
            "Lost contact with another process. Repeat the command on every host, less any "
            f"--rerun, to go on from the last checkpoint. ({str(error)[:200]})"
        ) from error


def on_writer(action: Callable[[], int | None]) -> int:
    """Runs `action` on the writer. The others wait for it, and share its number or its failure."""
    if not has_peers():
        return action() or 0
    outcome = -1
    try:
        if is_writer():
            outcome = action() or 0
    finally:
        outcome = int(multihost_utils.broadcast_one_to_all(np.int32(outcome)))
    if outcome < 0:
        raise TrainingError("The first process stopped with an error; see its output.")
    return outcome


def in_shares(compute: Callable[[range], np.ndarray], count: int) -> np.ndarray:
    """An array `[count, ...]`, of which each host computes the rows in its own range.

    One host would take so long over a large data set that the others' wait would time out.
    """
    if not has_peers():
        return compute(range(count))
    size = math.ceil(count / jax.process_count())
    # The last shares are moved back to be whole, so that all have one shape.
    starts = [min(host * size, count - size) for host in range(jax.process_count())]
    start, own = starts[jax.process_index()], None
    try:
        own = compute(range(start, start + size))
    finally:
        failures = multihost_utils.process_allgather(np.int32(own is None))
    if failures.any():
        raise TrainingError(f"Process {failures.argmax()} stopped with an error; see its output.")
    whole = np.empty((count, *own.shape[1:]), own.dtype)
    for start, share in zip(starts, multihost_utils.process_allgather(own), strict=True):
        whole[start : start + size] = share
    return whole


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells all hosts alike whether any of them has had a SIGTERM.

    One host that died at once would leave the others waiting. A lone process just dies.
    """
    if not has_peers() or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    received = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield lambda: bool(multihost_utils.process_allgather(np.int32(received.is_set())).any())
    finally:
        signal.signal(signal.SIGTERM, before)


def check_agreement(digest: str) -> None:
    """Refuses processes whose hexadecimal digests of config and data differ."""
    if has_peers():
        digests = multihost_utils.process_allgather(np.frombuffer(bytes.fromhex(digest), np.uint8))
        if (digests != digests[0]).any():
            raise InputError("The processes differ in config or data. Give each the same command.")
