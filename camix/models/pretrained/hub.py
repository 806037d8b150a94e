"""Finds a pretrained model's files. One that is in the user's cache needs no network."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from camix.errors import InputError

WEIGHTS = "model.safetensors"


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
        cached = hub.try_to_load_from_cache(repository, file, revision=revision)
        if not isinstance(cached, str):
            # Asked first, since a download would go on trying an unreachable host.
            address = hub.hf_hub_url(repository, file, revision=revision)
            hub.get_hf_file_metadata(address, timeout=10)
            cached = hub.hf_hub_download(repository, file, revision=revision)
    except hub.errors.RemoteEntryNotFoundError:
        raise _lacks(name, file) from None
    except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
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
    return Path(cached)


def read_json(path: Path) -> dict[str, Any]:
    """A model's settings, less the names of the classes that it was trained on."""
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Download it again.") from error
    return {key: value for key, value in settings.items() if "label" not in key}


def sha256(path: Path) -> str:
    """The digest of a file, which is read once unless it changes."""
    status = path.stat()
    return _sha256(path, status.st_size, status.st_ctime_ns)


@functools.cache
def _sha256(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _lacks(name: str, file: str) -> InputError:
    if file != WEIGHTS:
        return InputError(f"{name} has no {file}. Give a model as transformers or timm saves one.")
    return InputError(
        f"{name} has no {WEIGHTS}. camix does not open pickles such as pytorch_model.bin, which "
        "can run code. Load the model in its own library, and save it as one safetensors file."
    )
