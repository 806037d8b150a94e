"""Starts a private Ray on this machine, or joins a cluster."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from camix.errors import InputError

CONNECT_SECONDS = 20
_TOKEN = secrets.token_hex(32)  # One for the process: Ray keeps its first, and tuning starts two.


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected to `address`. "local" starts a Ray and stops it after."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    private = {
        # Ray reads this at import. Despite its name, it binds Ray to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",  # Not the default before Ray 2.59.
        "RAY_AUTH_TOKEN": _TOKEN,  # Or Ray would keep one in the home folder.
    }
    variables = quiet | (private if address == "local" else {})
    with _environment(**variables), tempfile.TemporaryDirectory() as scratch:
        import ray

        try:
            _start(ray, Path(scratch)) if address == "local" else _join(ray, address)
        except ray.exceptions.RayError as error:  # Such as a missing or wrong token.
            raise InputError(f"Ray at {address} refused the connection: {error}") from error
        except (ConnectionError, TimeoutError, ValueError, RuntimeError) as error:
            raise InputError(
                f"No Ray answers at {address} ({str(error) or 'timed out'}). Start one with "
                "`ray start --head` and give its HOST:PORT, or use --ray=local."
            ) from error
        try:
            yield ray
        finally:
            ray.shutdown()


def _start(ray: Any, scratch: Path) -> None:
    # Even with usage statistics off, Ray's head asks cloud metadata servers where it is, unless
    # its home folder has this file. Ray's own processes get such a home; trials get the real one.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    for_trials = {"env_vars": {"HOME": str(Path.home())}}
    with _environment(HOME=str(scratch), PYTHONUSERBASE=site.getuserbase()):
        ray.init(
            "local", include_dashboard=False, runtime_env=for_trials, logging_level=logging.ERROR
        )


def _join(ray: Any, address: str) -> None:
    """Ray itself would go on trying a dead address for minutes."""
    if address != "auto":
        target = urlsplit(address if "://" in address else f"//{address}")
        if not target.port:
            raise ValueError("the address has no port")
        try:
            socket.create_connection((target.hostname, target.port), CONNECT_SECONDS / 2).close()
        except OSError as error:
            raise ConnectionError(error) from error
    joined: Future[Any] = Future()

    def join() -> None:
        try:
            joined.set_result(ray.init(address, logging_level=logging.ERROR))
        except Exception as error:
            joined.set_exception(error)

    Thread(target=join, daemon=True).start()
    joined.result(CONNECT_SECONDS)


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
