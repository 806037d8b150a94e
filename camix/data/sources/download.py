"""Fetches official files that are missing."""

import os
import sys
from pathlib import Path

import pooch

from camix.errors import InputError

TIMEOUT = 5  # Seconds without an answer, for each of a host's addresses.


def data_directory(given: str) -> Path:
    """`data.dir`, else $CAMIX_DATA_DIR, else the user's cache."""
    if "://" in given:
        raise InputError(f"Only TFDS data is read from a bucket. Copy {given} to a local folder.")
    return Path(given or os.environ.get("CAMIX_DATA_DIR") or pooch.os_cache("camix"))


def download(url: str, sha256: str, directory: Path) -> Path:
    """Downloads `url` into `directory`. Only a whole file with the right checksum is kept."""
    name = url.rpartition("/")[2]
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=TIMEOUT)
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", name, directory, downloader=downloader))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise InputError(
            f"Could not download {url} ({cause}). Put that file at {directory / name}, "
            "or set --config.data.dir to the folder that has it."
        ) from error
