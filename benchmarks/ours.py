"""camix's side of the benchmark: the path that `camix train` takes."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from cases import DECODED, photographs, probabilities

import camix
from camix.data import batches as workers
from camix.data.batches import training_batches
from camix.data.dataset import load_dataset, read_source
from camix.data.encoder import Encoder
from camix.data.image_files import ImageFiles
from camix.data.images import Framing
from camix.losses import Batch, CrossEntropy, View
from camix.models.pretrained.weights import Pretrained
from camix.runs import assemble, schema

Work = Callable[[], object]


def epoch(config: str, overrides: dict[str, Any]) -> Work:
    return _epochs(trainer_for(config, overrides))


def epoch_step_by_step(config: str, overrides: dict[str, Any]) -> Work:
    trainer = trainer_for(config, overrides)
    trainer.feed.choices = trainer.feed.choices._replace(steps_per_dispatch=1)
    return _epochs(trainer)


def decoding(cores: int, in_processes: bool) -> Work:
    """On so many `cores`, or with 0 on all."""
    if cores:
        os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)
    workers.FEWEST_FOR_WORKERS = 0 if in_processes else DECODED + 1
    files = ImageFiles(Path(), photographs())
    ids = np.resize(np.arange(len(files)), (DECODED // 128, 1, 128))
    return lambda: sum(map(len, training_batches(files, ids, Framing((224, 224, 3)), 0, 1)))


def four_epochs(config: str, overrides: dict[str, Any]) -> Work:
    one = epoch(config, overrides)
    return lambda: [one() for _ in range(4)]


class _Unmixed(CrossEntropy):
    def views(self, key: jax.Array, batch: Batch) -> list[View]:
        return [batch.clean()]


def epoch_without_mixing(config: str, overrides: dict[str, Any]) -> Work:
    """With nothing drawn and no inputs blended; `mixing.method=none` would still do both."""
    return epoch(config, overrides | {"train.loss": _Unmixed()})


def ece() -> Work:
    probs, labels = probabilities()
    return lambda: float(camix.ece(probs, labels))


def features() -> Work:
    camix.configure()
    encoder, files = Encoder(Pretrained.find("facebook/dinov2-small")), photographs()
    return lambda: encoder.features(ImageFiles(Path(), files))


def fetch_cifar10() -> None:
    read_source("cifar10")


def peak_device_bytes() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def trainer_for(name: str, overrides: dict[str, Any]) -> camix.Trainer:
    camix.configure()
    config = camix.load_config(name, overrides)
    network: Any = assemble.learner(schema.flatten(config))
    return camix.Trainer(network.recipe, load_dataset(**config.data), config.seed)


def _epochs(trainer: camix.Trainer) -> Work:
    state = trainer.devices.replicate(trainer.initial_state())
    numbers = itertools.count(4)  # From which `model.whiten` has frozen its bias, as the peer has.

    def work() -> None:
        nonlocal state
        state, _ = trainer.train_epoch(state, next(numbers))

    return work
