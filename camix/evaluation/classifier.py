"""A trained ensemble as a classifier."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from camix import metrics
from camix.data.dataset import DataInfo
from camix.data.images import naming_all_unreadable
from camix.data.source import EncodedImages
from camix.errors import TrainingError
from camix.evaluation.inputs import read_inputs
from camix.posthoc import Temperature
from camix.training.predict import Predictor


class Classified(NamedTuple):
    """One entry for each of N inputs."""

    inputs: list[str]  # File names, or row numbers.
    class_name: list[str]
    confidence: np.ndarray
    disagreement: np.ndarray  # The share of pairs of members that name different classes.
    probs: np.ndarray  # [N, K], in the order of `Classifier.class_names`.


class Classifier:
    """A trained ensemble. `camix.load` makes one.

    Attributes:
        class_names: the K classes, in the order of the logits.
        temperature: the one that was fitted on validation.
    """

    def __init__(
        self,
        predictor: Predictor,
        variables: dict[str, Any],
        info: DataInfo,
        temperature: float,
        validation_size: int,
    ) -> None:
        self.class_names: Sequence[str] = info.class_names
        self.temperature = temperature
        self._predictor, self._variables, self._info = predictor, variables, info
        self._validation_size = validation_size

    def logits(self, inputs: Any) -> np.ndarray:
        """Each member's float32 logits `[M, N, K]`, for anything that `predict` takes."""
        return self._logits(read_inputs(inputs, self._info, self._predictor.framing)[1])

    def predict(self, inputs: Any, scaled: bool = False) -> Classified:
        """Classifies N inputs, giving their classes and confidences `[N]` and `probs [N, K]`.

        `inputs` is an array `[N, ...]` or one example, in the training data's units; or the path
        of an image, a folder of images, an `.npy` or an `.npz`; or a list of images' paths.
        `scaled` applies the temperature, and warns if that rests on too few examples.
        """
        names, examples = read_inputs(inputs, self._info, self._predictor.framing)
        logits = self._logits(examples)
        calibrator = Temperature(self.temperature if scaled else 1.0)
        if scaled and (caveat := calibrator.caveat(self._validation_size)):
            warnings.warn(caveat, stacklevel=2)
        probs = np.asarray(jax.nn.softmax(calibrator.scale(metrics.ensemble_log_probs(logits))))
        classes = [self.class_names[index] for index in probs.argmax(-1)]
        return Classified(names, classes, probs.max(-1), metrics.disagreement(logits), probs)

    def _logits(self, examples: np.ndarray | EncodedImages) -> np.ndarray:
        # The weights go to the devices for each call, so that many classifiers can be open.
        variables = self._predictor.devices.replicate(self._variables)
        with naming_all_unreadable(examples):
            return checked_logits(self._predictor.logits(variables, examples), "input")


def checked_logits(logits: np.ndarray, what: str) -> np.ndarray:
    """`logits [M, N, K]`, unless a row holds NaN or +∞, or has no finite value."""
    if not (sound := np.isfinite(logits.max(-1)).all(0)).all():
        raise TrainingError(
            f"The model's logits are not finite for {what} {sound.argmin()} (counting from 0). "
            "Check that it is on the scale of the training data."
        )
    return logits
