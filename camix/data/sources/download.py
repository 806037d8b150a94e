"""Fetches official files that are missing."""

import contextlib
import gzip
import hashlib
import os
import re
import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
from tqdm import tqdm

from camix.errors import InputError

if TYPE_CHECKING:
    import requests

CONNECT_SECONDS = 5  # For each of a host's addresses, so that no network is a quick error.
READ_SECONDS = 120  # Between two reads. CIFAR's server can take an hour over its file.
PAUSES = (1, 4, 15, 60)  # Seconds before each further try that follows one without progress.
_BUSY = (408, 429, 500, 502, 503, 504)


def data_directory(given: str) -> Path:
    """`data.dir`, else $CAMIX_DATA_DIR, else the user's cache."""
    if "://" in given:
        raise InputError(f"Only TFDS data is read from a bucket. Copy {given} to a local folder.")
    if given := given or os.environ.get("CAMIX_DATA_DIR", ""):
        return Path(given)
    import pooch

    return pooch.os_cache("camix")


def download(url: str, sha256: str, directory: Path) -> Path:
    """Downloads `url` into `directory`. Only a whole file with the right checksum gets its name.

    A broken transfer is taken up where it stopped, by this call or by a later one.
    """
    import urllib3

    path = directory / url.rpartition("/")[2]
    partial = path.with_name(f"{path.name}.partial")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():  # Or another process has just fetched it.
                _fetch_patiently(url, sha256, partial)
                partial.replace(path)
    except (OSError, ValueError, EOFError, urllib3.exceptions.HTTPError) as error:
        cause = str(error) if type(error) in (ValueError, EOFError) else type(error).__name__
        raise InputError(
            f"Could not download {url} ({cause}). Put that file at {path}, "
            "or set --config.data.dir to the folder that has it."
        ) from error
    return path


def _fetch_patiently(url: str, sha256: str, partial: Path) -> None:
    """Asks for the rest until the checksum is right, since a response need not say that it is cut.

    A whole file that is wrong is fetched once more, if it came in pieces.
    """
    import requests
    import urllib3

    pauses, most, has_answered, may_start_over = iter(PAUSES), _size(partial), False, True
    while True:
        headers = {"Range": f"bytes={_size(partial)}-", "Accept-Encoding": "identity"}
        timeout = CONNECT_SECONDS, READ_SECONDS
        try:
            with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
                has_answered = response.ok or response.status_code in (416, *_BUSY)
                start, total = _append(response, partial)
            if _size(partial) >= total and _is_right(partial, sha256):
                return
            if not 0 < total <= _size(partial):
                raise EOFError("it was cut short, or its checksum is wrong")
            partial.unlink()
            if not (start and may_start_over):
                raise ValueError("its checksum is wrong")
            most, may_start_over = 0, False
        except (requests.RequestException, urllib3.exceptions.HTTPError, EOFError):
            if _size(partial) > most:
                pauses, most = iter(PAUSES), _size(partial)
            elif has_answered and (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            else:
                raise


def _append(response: "requests.Response", partial: Path) -> tuple[int, int]:
    """Saves the bytes as they were sent. Returns where they start, and the whole length or 0."""
    if response.status_code == 416 and (held := _size(partial)):  # Nothing is left.
        return held, held
    response.raise_for_status()
    start, total = 0, int(response.headers.get("Content-Length", 0))
    if response.status_code == 206:
        span = re.match(r"bytes (\d+)-\d+/(\d*)", response.headers.get("Content-Range", ""))
        start, total = (int(span[1]), int(span[2] or 0)) if span else (_size(partial), 0)
    bar = tqdm(total=total, initial=start, unit="B", unit_scale=True, leave=False, disable=None)
    with partial.open("ab") as file, bar:
        file.truncate(start)
        for chunk in response.raw.stream(2**14, decode_content=False):
            bar.update(file.write(chunk))
    return start, total


def _is_right(partial: Path, sha256: str) -> bool:
    """Servers say "Content-Encoding: gzip" both of a .gz file and of one that they compress."""
    with partial.open("rb") as sent:
        if hashlib.file_digest(sent, "sha256").hexdigest() == sha256:
            return True
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(partial) as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
            partial.write_bytes(gzip.decompress(partial.read_bytes()))
            return True
    return False


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
