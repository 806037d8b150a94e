"""Any image classification set of tensorflow-datasets.

Data prepared as `array_record` is read without TensorFlow, and can stream. Preparing a set and
reading TFRecord need TensorFlow.
"""

import functools
import importlib.util
import io
from collections.abc import Sequence
from typing import Any

import joblib
import numpy as np
import pooch
from tqdm import tqdm

from camix.data import source
from camix.data.source import EncodedImages, Source, Split
from camix.errors import InputError
from camix.runtime import hosts

CACHE_LABELS_ABOVE_BYTES = 2**30
_OPEN_FILES = 8192  # Many systems allow 1,024 unless a process asks. ImageNet has as many shards.


class Shards:
    """The records of a split's `array_record` files. TFDS's own reader keeps every file open."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        self.starts = np.cumsum([0, *(each.examples_in_shard for each in instructions)])
        # A reader that leaves this cache closes its file once no thread is using it.
        self.shard = functools.lru_cache(most_open_shards())(
            lambda index: ArrayRecordDataSource([instructions[index]])
        )

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, position: int) -> bytes:
        index = int(np.searchsorted(self.starts, position, side="right")) - 1
        return self.shard(index)[position - self.starts[index]]


class Records(EncodedImages):
    """The images of a TFDS data source, or of a list of its examples, still encoded."""

    def __init__(self, examples: Any, feature: str, positions: np.ndarray) -> None:
        self.examples, self.feature, self.positions = examples, feature, positions

    def __len__(self) -> int:
        return len(self.positions)

    def file(self, index: int) -> tuple[io.BytesIO, str]:
        """A record's encoded image, and its place."""
        position = int(self.positions[index])
        return io.BytesIO(self.examples[position][self.feature]), f"in TFDS record {position}"

    def take(self, indices: np.ndarray) -> "Records":
        """The records at `indices [n]`."""
        return Records(self.examples, self.feature, self.positions[indices])


def read(name: str, directory: str) -> Source:
    """Reads the splits `train`, `validation` and `test`, preparing the set first if need be."""
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise _needs("tfds", f"Reading tfds:{name}")
    import tensorflow_datasets as tfds

    builder = _prepared_builder(tfds, name, directory or None)
    features = builder.info.features
    image, label = (
        _feature(builder, kind) for kind in (tfds.features.Image, tfds.features.ClassLabel)
    )
    decoders = {image: tfds.decode.SkipDecoding()}

    def split(part: str) -> Split | None:
        if part not in builder.info.splits:
            return None
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            examples = builder.as_data_source(part, decoders=decoders)
            examples.data_source = Shards(builder.info.splits[part].file_instructions)
        else:
            _require_tensorflow(f"Reading tfds:{name}, which is stored as TFRecord,")
            remedy = "Prepare it with `tfds build --file_format=array_record`, which streams."
            size = builder.info.splits[part].num_bytes
            source.check_bytes(f"tfds:{name} as TFRecord", size, source.ARRAY_BYTES, remedy)
            importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")
            examples = list(tfds.as_numpy(builder.as_dataset(part, decoders=decoders)))
        is_large = builder.info.splits[part].num_bytes > CACHE_LABELS_ABOVE_BYTES
        cache = joblib.Memory(pooch.os_cache("camix") if is_large else None, verbose=0)
        identity = f"{builder.data_dir} {builder.info.splits[part].to_proto()}"
        read_labels = cache.cache(_labels, ignore=["examples"])
        labels = hosts.in_shares(
            functools.partial(read_labels, examples, label, identity), len(examples)
        )
        is_labelled = labels.min() >= 0  # TFDS gives a hidden test set the label -1.
        return (
            Split(Records(examples, image, np.arange(len(labels))), labels) if is_labelled else None
        )

    train, validation = split("train"), split("validation")
    test = None if name.startswith("imagenet2012") else split("test")
    if train is None:
        raise InputError(f"tfds:{name} has no labelled split called train.")
    if test is None:
        validation, test = None, validation
    return Source(train, features[label].names, test, validation)


def _labels(examples: Any, feature: str, identity: str, rows: range) -> np.ndarray:
    """Reads each record, image and all, which is why it is cached by the split's `identity`."""
    shown = tqdm(rows, "Reading labels", unit="record", leave=False, delay=5, mininterval=5)
    return np.fromiter((examples[row][feature] for row in shown), np.int32, len(rows))


def most_open_shards() -> int:
    """Of one split: a quarter of the files that this process may open, once that is raised.

    Under a shuffle, a read that has to open its shard again takes 14 times as long.
    """
    import resource  # Windows lacks it, and array_record too.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted // 4


def _prepared_builder(tfds: Any, name: str, directory: str | None) -> Any:
    try:
        builder = tfds.builder(name, data_dir=directory)
    except tfds.core.DatasetNotFoundError as error:
        hints = [line.strip() for line in str(error).splitlines() if "Did you mean" in line]
        raise InputError(" ".join([f"TFDS has no data set {name!r}.", *hints])) from error
    if builder.is_prepared():
        return builder
    _require_tensorflow(f"tfds:{name} is not prepared in {builder.data_dir_root}. Preparing it")
    try:
        builder.download_and_prepare(file_format="array_record")
    except (OSError, AssertionError, tfds.download.DownloadError) as error:
        raise InputError(f"TFDS could not prepare {name}: {error}") from error
    return builder


def _feature(builder: Any, kind: type) -> str:
    """The supervised feature of this kind, or else the only one."""
    found = [key for key, feature in builder.info.features.items() if isinstance(feature, kind)]
    preferred = [key for key in found if key in (builder.info.supervised_keys or ())] or found
    if len(preferred) != 1:
        raise InputError(
            f"tfds:{builder.name} is not an image classification set: "
            f"it has {len(preferred)} features of the type {kind.__name__}."
        )
    return preferred[0]


def _require_tensorflow(purpose: str) -> None:
    if not importlib.util.find_spec("tensorflow"):
        raise _needs("tf", purpose)


def _needs(extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs the [{extra}] extra. In the checkout: pip install '.[{extra}]'"
    )
