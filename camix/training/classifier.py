"""A finished run as a classifier."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from camix import metrics
from camix.data.dataset import DataInfo
from camix.data.inputs import read_inputs
from camix.data.source import EncodedImages
from camix.errors import InputError
from camix.runs.folder import RunFolder
from camix.training.build import build_model
from camix.training.checkpoints import Checkpoints
from camix.training.devices import Devices
from camix.training.predict import Predictor
from camix.training.tuning import tuning_for


class Predictions(NamedTuple):
    """One entry for each of N inputs."""

    inputs: list[str]  # File names, or row numbers.
    class_name: list[str]
    confidence: np.ndarray
    disagreement: np.ndarray  # The share of pairs of members that name different classes.
    probs: np.ndarray  # [N, K], in the order of `Classifier.class_names`.


class Classifier:
    """A trained ensemble. `camix.load` makes one."""

    def __init__(self, folder: RunFolder) -> None:
        config, saved = folder.config(), folder.read("run.json")["data"]
        if config.model.name == "forest":
            raise InputError(f"{folder.path} holds a forest, of which only predictions are saved.")
        self._info = DataInfo.from_json(saved)
        self.class_names: Sequence[str] = self._info.class_names
        self.temperature: float = folder.read("result.json")["temperature"]
        tuning = tuning_for(config.model.name)
        devices = Devices.for_prediction(config.train.batch_size, tuning.most_cpu_devices)
        self._predictor = Predictor(
            config, build_model(config, self._info, tuning), self._info, devices
        )
        state = Checkpoints(folder.path / "checkpoints").read(config.train.epochs)
        self._variables = {name: state[name] for name in ("params", "batch_stats")}

    def logits(self, inputs: Any) -> np.ndarray:
        """Each member's logits `[M, N, K]`, for anything that `predict` takes."""
        return self._logits(read_inputs(inputs, self._info)[1])

    def predict(self, inputs: Any, scaled: bool = False) -> Predictions:
        """Classifies an array, or the path of an image, a folder of images, an `.npy` or an `.npz`.

        `scaled` applies the temperature that was fitted on validation.
        """
        names, examples = read_inputs(inputs, self._info)
        logits = self._logits(examples)
        temperature = self.temperature if scaled else 1.0
        probs = np.asarray(jax.nn.softmax(metrics.ensemble_log_probs(logits) / temperature))
        classes = [self.class_names[index] for index in probs.argmax(-1)]
        return Predictions(
            names, classes, probs.max(-1), np.asarray(metrics.disagreement(logits)), probs
        )

    def _logits(self, examples: np.ndarray | EncodedImages) -> Any:
        # The weights go to the devices for each call, so that many classifiers can be open.
        return self._predictor.logits(self._predictor.devices.replicate(self._variables), examples)


def load(workdir: str | os.PathLike[str]) -> Classifier:
    """The classifier that the run in `workdir` trained."""
    return Classifier(RunFolder.of_finished_run(workdir))
