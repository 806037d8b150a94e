"""Finds a pretrained model's files. One that is in the user's cache needs no network."""

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from camix.errors import InputError

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"  # It lists the files of weights that are saved in several.
_BUSY = (429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8, 16)  # In seconds, before each further try.


class MissingFile(InputError):
    """A model that lacks a file."""


def is_folder(name: str) -> bool:
    """Whether `model.pretrained` means a folder, and not a name on Hugging Face."""
    return name.startswith((".", "~")) or Path(name).is_absolute() or Path(name).is_dir()


def fetch(name: str, file: str, revision: str = "") -> Path:
    """A file of the model `name`, which may end in @REVISION. `revision` replaces that."""
    if is_folder(name):
        if not Path(name).is_dir():
            raise InputError(
                f"There is no folder {name}, which model.pretrained names. If a finished run's "
                "weights have moved, put their new path in its config.json."
            )
        if not (Path(name) / file).is_file():
            raise _lacks(name, file)
        return Path(name) / file

    import huggingface_hub as hub  # Slow to import.

    repository, _, named = name.partition("@")
    revision = revision or named or "main"
    try:
        if cached := _cached(name, file, revision):
            return cached
        # Asked first, since a download would go on trying an unreachable host.
        address = hub.hf_hub_url(repository, file, revision=revision)
        _with_retries(lambda: hub.get_hf_file_metadata(address, timeout=10))
        return Path(_with_retries(lambda: hub.hf_hub_download(repository, file, revision=revision)))
    except hub.errors.RemoteEntryNotFoundError:
        raise _lacks(name, file) from None
    except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
        if _is_busy(error):
            raise InputError(
                f"Hugging Face is busy or down, and did not give {file} of {name} in "
                f"{len(_WAITS) + 1} tries ({str(error).strip().splitlines()[0]}). Try again later."
            ) from error
        raise InputError(
            f"{name} is no folder, and Hugging Face does not give a model of that name "
            f"({str(error).strip().splitlines()[0]}). Check its spelling; for a gated model, run "
            "`hf auth login`."
        ) from error
    except Exception as error:  # Its HTTP library's errors share no base with the others.
        raise InputError(
            f"{file} of {name} is not in the cache, and cannot be downloaded ({error}). Connect "
            f"to the network; or run `hf download {repository} --local-dir FOLDER` elsewhere, copy "
            "that here and set model.pretrained=FOLDER, for a finished run in its config.json."
        ) from error


def fetch_weights(name: str, revision: str = "") -> list[Path]:
    """The model's safetensors files: its one, or the shards that its index lists."""
    if is_folder(name) or not _cached(name, INDEX, revision):  # Cached shards need no network.
        with contextlib.suppress(MissingFile):
            return [fetch(name, WEIGHTS, revision)]
    index = fetch(name, INDEX, revision)
    try:
        shards = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        if not shards or any(Path(shard).name != shard for shard in shards):
            raise ValueError("its files must be beside it")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {index}: {error}. Download it again.") from error
    return [fetch(name, shard, revision) for shard in shards]


def _cached(name: str, file: str, revision: str) -> Path | None:
    """A file of a model on Hugging Face, if it has been downloaded."""
    import huggingface_hub as hub

    repository, _, named = name.partition("@")
    found = hub.try_to_load_from_cache(repository, file, revision=revision or named or "main")
    return Path(found) if isinstance(found, str) else None


def _with_retries(request: Callable[[], Any]) -> Any:
    for seconds in _WAITS:
        try:
            return request()
        except Exception as error:
            if not _is_busy(error):
                raise
        time.sleep(seconds)
    return request()


def _is_busy(error: BaseException) -> bool:
    """A download reports such an answer as the cause of its own error."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", 0) in _BUSY for response in responses)


def read_json(path: Path) -> dict[str, Any]:
    """A model's settings, less the names of the classes that it was trained on."""
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Download it again.") from error
    return {key: value for key, value in settings.items() if "label" not in key}


def sha256(paths: list[Path]) -> str:
    """The digest of one file, or of several files' digests. Each is read once unless it changes."""
    digests = [_sha256(path, path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@functools.cache
def _sha256(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _lacks(name: str, file: str) -> InputError:
    if file not in (WEIGHTS, INDEX):
        return MissingFile(f"{name} has no {file}. Give a model as transformers or timm saves one.")
    return MissingFile(
        f"{name} has no {WEIGHTS}. camix does not open pickles such as pytorch_model.bin, which "
        "can run code. Load the model in its own library, and save it as safetensors."
    )
