"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009): binary or Python form, archived or unpacked."""

import codecs
import io
import pickle
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from camix.data.source import Source, Split
from camix.data.sources.download import data_directory, download
from camix.errors import InputError

URL = "https://www.cs.toronto.edu/~kriz"
SHA256 = {
    10: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    100: "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
}
# The values of Wen et al.'s code, which uses them for both sets.
MEAN = [255 * x for x in (0.4914, 0.4822, 0.4465)]
STD = [255 * x for x in (0.2023, 0.1994, 0.2010)]
_PIXELS = 3 * 32 * 32


class _Form(NamedTuple):
    """The names in one of the published forms."""

    archive: str
    folder: str
    names: str  # The file of class names.
    train: list[str]
    test: str


def _forms(classes: int) -> list[_Form]:
    binary, python = (f"cifar-{classes}-{kind}.tar.gz" for kind in ("binary", "python"))
    if classes == 100:
        return [
            _Form(binary, "cifar-100-binary", "fine_label_names.txt", ["train.bin"], "test.bin"),
            _Form(python, "cifar-100-python", "meta", ["train"], "test"),
        ]
    batches = [f"data_batch_{i}" for i in range(1, 6)]
    bins = [f"{batch}.bin" for batch in batches]
    return [
        _Form(binary, "cifar-10-batches-bin", "batches.meta.txt", bins, "test_batch.bin"),
        _Form(python, "cifar-10-batches-py", "batches.meta", batches, "test_batch"),
    ]


def read(directory: str, classes: int) -> Source:
    """Reads whichever form `directory` holds or is; downloads the binary archive if none."""
    form, location = _locate(data_directory(directory), classes)
    files = _read_files(location, [form.names, *form.train, form.test])

    def parse(name: str, parser: Any) -> Any:
        try:
            return parser(name, files[name], classes)
        except (ValueError, KeyError, EOFError, TypeError, pickle.UnpicklingError) as error:
            raise _damaged(location / name, error) from error

    batches = {name: parse(name, _parse_batch) for name in [*form.train, form.test]}
    for name in form.train:
        if len(batches[name][1]) < max(len(batches[other][1]) for other in form.train):
            raise _damaged(location / name, "it is shorter than the other batches")

    def split(names: list[str]) -> Split:
        labels = np.concatenate([batches[name][1] for name in names])
        images = np.empty((len(labels), 32, 32, 3), np.uint8)
        planes = [batches[name][0].reshape(-1, 3, 32, 32) for name in names]
        with ThreadPoolExecutor() as pool:
            list(pool.map(_interleave, planes, np.split(images, len(planes))))
        return Split(images, labels)

    class_names = parse(form.names, _parse_names)
    return Source(split(form.train), class_names, split([form.test]), mean=MEAN, std=STD)


def _interleave(planes: np.ndarray, images: np.ndarray) -> None:
    for colour in range(3):  # A transposition would copy three bytes at a time.
        images[..., colour] = planes[:, colour]


def _locate(home: Path, classes: int) -> tuple[_Form, Path]:
    forms = _forms(classes)
    for form in forms:
        for folder in (home / form.folder, home):
            if any((folder / name).is_file() for name in [*form.train, form.test]):
                return form, folder
    for form in forms:
        for archive in (home / form.archive, home):
            if archive.name == form.archive and archive.is_file():
                return form, archive
    return forms[0], download(f"{URL}/{forms[0].archive}", SHA256[classes], home)


def _read_files(location: Path, names: list[str]) -> dict[str, Any]:
    """Each file's bytes. Those in a folder are mapped, which spares a copy."""
    files = {}
    try:
        if location.is_dir():
            return {name: np.memmap(location / name, mode="r").data for name in names}
        with tarfile.open(location) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and (file := archive.extractfile(member)):
                    files[name] = file.read()
        return {name: files[name] for name in names}
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
        raise _damaged(location, error) from error


def _parse_batch(name: str, content: bytes, classes: int) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        record = _PIXELS + (2 if classes == 100 else 1)  # CIFAR-100 has a coarse label first.
        records = np.frombuffer(content, np.uint8).reshape(-1, record)
        planes, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
    else:
        batch = _unpickle(content)
        planes, labels = batch["data"], batch["fine_labels" if classes == 100 else "labels"]
    if np.shape(planes) != (len(labels), _PIXELS) or np.max(labels) >= classes:
        raise ValueError("its labels do not fit its images")
    return np.asarray(planes, np.uint8), np.asarray(labels)


def _parse_names(name: str, content: bytes, classes: int) -> list[str]:
    if name.endswith(".txt"):
        names = bytes(content).decode().split()
    else:
        listed = _unpickle(content)["fine_label_names" if classes == 100 else "label_names"]
        names = np.array(listed, str).tolist()
    if len(names) != classes:
        raise ValueError(f"it names {len(names)} classes")
    return names


class _ArraysOnly(pickle.Unpickler):
    """Builds containers and NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            rebuild = {
                "_reconstruct": np.empty(0).__reduce__()[0],
                "_frombuffer": np.empty(0).__reduce_ex__(5)[0],
            }
            if found := (rebuild | {"ndarray": np.ndarray, "dtype": _plain_dtype}).get(name):
                return found
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are admitted")


def _plain_dtype(*arguments: Any) -> np.dtype:
    if np.dtype(arguments[0]).kind not in "iu":
        raise pickle.UnpicklingError("only arrays of integers are admitted")
    return np.dtype(arguments[0], copy=True)


def _unpickle(content: bytes) -> dict[str, Any]:
    loaded = dict(_ArraysOnly(io.BytesIO(content), encoding="latin1").load())
    return {key.decode() if isinstance(key, bytes) else key: item for key, item in loaded.items()}


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path} is truncated or damaged ({cause}). Replace it from {URL}/cifar.html."
    )
