"""A trained ensemble as a classifier."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix import metrics
from camix.data import groups, images, marks
from camix.data.csv_text import respelt
from camix.data.dataset import DataInfo
from camix.data.encoder import Encoder
from camix.data.image_files import ImageFiles
from camix.data.images import Framing, naming_all_unreadable
from camix.data.looks import looks_of
from camix.data.source import EncodedImages
from camix.errors import InputError, TrainingError
from camix.evaluation.inputs import read_inputs
from camix.evaluation.norms import Norms
from camix.evaluation.novelty import Familiar
from camix.metrics import Predictions
from camix.metrics.origin import RAW, SCALED, Origin, noted
from camix.posthoc import Temperature
from camix.posthoc.calibration import Calibration
from camix.posthoc.temperature import is_supported
from camix.trained import Inputs, Trained


class Classified(NamedTuple):
    """One entry for each of N inputs."""

    inputs: list[str]  # File names, or row numbers.
    class_name: list[str]
    confidence: np.ndarray
    disagreement: np.ndarray  # The share of pairs of members that name different classes.
    probs: np.ndarray  # [N, K], in the order of `Classifier.class_names`.


class Decided(NamedTuple):
    """`Classified`'s fields after a calibration, and its decisions; None for those it lacks."""

    inputs: list[str]
    class_name: list[str]
    confidence: np.ndarray
    disagreement: np.ndarray
    probs: np.ndarray
    sets: np.ndarray | None  # [N, K]: whether each class is in the input's set.
    abstain: np.ndarray | None  # [N]
    unfamiliar: np.ndarray | None  # [N]: whether the input is unlike the training data.


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A run's trained network, behind the frozen pretrained model that feeds it, if any."""

    trained: Trained
    info: DataInfo
    encoder: Encoder | None = None

    @property
    def framing(self) -> Framing:
        """How an image becomes its input."""
        return (self.encoder or self.trained.predictor).framing

    def read(self, inputs: Any) -> tuple[list[str], Inputs]:
        """A name for each of N inputs, and the inputs, from anything that `predict` takes."""
        dtype = "uint8" if self.encoder else self.info.dtype
        return read_inputs(inputs, dtype, self.framing)

    def marks(self, examples: Inputs, by_pixels: bool = True) -> np.ndarray:
        """The marks `[N, C]` by which a run knows examples: as given, and `by_pixels` as framed."""
        with naming_all_unreadable(examples):
            found, framing = [marks.of_inputs(examples)], self.framing
            is_held_framed = framing.share == 1 and not framing.resize
            if by_pixels and is_held_framed and isinstance(examples, EncodedImages):
                parts = np.array_split(np.arange(len(examples)), -(-len(examples) // 1024))
                framed = (images.to_array(examples.take(rows), framing) for rows in parts)
                found.append(np.concatenate([*map(marks.of_inputs, framed)]))
        return np.column_stack(found)

    def distinct(self, examples: Inputs, copies: str) -> np.ndarray:
        """The places of the `examples` that repeat no earlier one; all, if `copies` is "apart"."""
        if copies == "apart":
            return np.arange(len(examples))
        numbers = groups.connected(self.marks(examples, by_pixels=False))
        return np.sort(np.unique(numbers, return_index=True)[1])

    def logits(self, examples: Inputs) -> np.ndarray:
        """Each member's logits `[M, N, K]`, for examples as `read` gives them."""
        return self.outputs(examples, with_features=False)[0]

    def outputs(self, examples: Inputs, with_features: bool = True) -> list[np.ndarray]:
        """Logits `[M, N, K]`, and features `[N, F]`: a frozen model's, or else the network's."""
        trained, predictor, inputs = self.trained, self.trained.predictor, self.encoded(examples)
        if self.encoder:
            return [self.network_logits(inputs), np.asarray(inputs)]
        if not with_features:
            return [self.network_logits(inputs)]
        with naming_all_unreadable(inputs):
            logits, features = predictor.outputs(
                predictor.devices.replicate(trained.variables), inputs
            )
        has_more = trained.samples or trained.others
        return [
            self.network_logits(inputs) if has_more else checked_logits(logits, "input"),
            features,
        ]

    def encoded(self, examples: Inputs) -> Inputs:
        """What the trained network takes: a frozen model's features, or else the `examples`."""
        if not self.encoder:
            return examples
        with naming_all_unreadable(examples):
            digests = marks.content_digests(examples) if isinstance(examples, ImageFiles) else None
            return self.encoder.features(examples, digests)

    def network_logits(self, inputs: Inputs) -> np.ndarray:
        """Each member's logits `[M, N, K]`, for `inputs` that are `encoded`."""
        with naming_all_unreadable(inputs):
            return checked_logits(self.trained(inputs), "input")

    def looks(self, inputs: Inputs) -> np.ndarray:
        """The `looks_of` `inputs` that are `encoded`, `[N, D]`."""
        with naming_all_unreadable(inputs):
            return looks_of(inputs, self.trained.predictor.framing)


class Classifier:
    """A trained ensemble. `camix.load` makes one.

    Attributes:
        class_names: the K classes, in the order of the logits.
        temperature: the one that was fitted on validation.
        scales_by_default: whether validation supports that temperature, so that `predict` uses it.
        trained: its weights, with pure functions from them to logits and to features.
    """

    def __init__(
        self, model: Model, result: dict[str, Any], find_familiar: Callable[[], Familiar]
    ) -> None:
        self.class_names: Sequence[str] = model.info.class_names
        self.temperature: float = result["temperature"]
        self.scales_by_default = is_supported(self.temperature, result["validation"])
        self.model, self.trained, self._result = model, model.trained, result
        self._familiar = functools.cache(find_familiar)

    def logits(self, inputs: Any) -> np.ndarray:
        """Each member's float32 logits `[M, N, K]`, for anything that `predict` takes."""
        return self.model.logits(self.model.read(inputs)[1])

    def predict(self, inputs: Any, scaled: bool | None = None) -> Classified:
        """Classifies N inputs, giving their classes and confidences `[N]` and `probs [N, K]`.

        `inputs` is an array `[N, ...]` or one example, in the training data's units; or the path
        of an image, a folder of images, an `.npy` or an `.npz`; or a list of images' paths.
        The temperature is applied wherever validation supports it. `scaled=False` gives the raw
        model, and `scaled=True` insists.
        """
        names, examples = self.model.read(inputs)
        logits = self.model.logits(examples)
        size = self._result["validation"]["n"]
        if scaled and (caveat := Temperature(self.temperature).caveat(size)):
            warnings.warn(caveat, stacklevel=2)
        probs = self.uncalibrated(logits, self.is_scaled(scaled)).probs
        probs = noted(probs, self.origin(self.is_scaled(scaled)))
        classes = [self.class_names[index] for index in probs.argmax(-1)]
        return Classified(names, classes, probs.max(-1), metrics.disagreement(logits), probs)

    def decide(
        self,
        inputs: Any,
        calibration: Calibration | str | os.PathLike[str],
        scaled: bool | None = None,
    ) -> Decided:
        """As `predict`, with a `calibration` or its file: calibrated `probs [N, K]` and decisions.

        An input is `unfamiliar` if it is further from the training data's features than all but
        the share `calibration.false_alarms` of the run's validation examples are. `scaled` says
        whether the calibration was fitted to scaled probabilities, if it does not know.
        """
        if not isinstance(calibration, Calibration):
            calibration = Calibration.load(calibration)
        order, is_scaled = self.class_order(calibration), self.is_scaled(scaled, calibration)
        names, examples = self.model.read(inputs)
        try:
            familiar = self._familiar()
            limit = familiar.threshold(calibration.false_alarms)
        except InputError as error:
            warnings.warn(f"{error} So no input is tested for being unfamiliar.", stacklevel=2)
            familiar = None
        logits, *features = self.model_for(calibration).outputs(examples, bool(familiar))
        # The sets of a file of format 1, which names no data, stay those that it gave.
        is_later = calibration.data or calibration.fitted
        needs_marks = calibration.sets and calibration.sets.score != "lac" and is_later
        own = self.model.marks(examples, by_pixels=False)[:, 0] if needs_marks else None
        found = calibration.decide(self.calibrated(logits, calibration, scaled), own)
        back = order.argsort()
        origin = self.origin(is_scaled)._replace(calibration=calibration.digest)
        probs = noted(np.asarray(found.probs)[:, back], origin)
        return Decided(
            names,
            [self.class_names[index] for index in order[probs[:, order].argmax(-1)]],
            found.confidence,
            metrics.disagreement(logits),
            probs,
            None if found.sets is None else found.sets[:, back],
            found.abstain,
            familiar.distances(features[0]) > limit if familiar else None,
        )

    def model_for(self, calibration: Calibration | None) -> Model:
        """The model, with any statistics for its BatchNorm that `calibration` has."""
        if not calibration or calibration.renewal is None:
            return self.model
        self.class_order(calibration)  # It refuses another model's.
        return dataclasses.replace(self.model, trained=self.norms.applied(calibration.renewal))

    @functools.cached_property
    def norms(self) -> Norms:
        """Its BatchNorm layers."""
        return Norms(self.trained)

    def uncalibrated(self, logits: np.ndarray, is_scaled: bool) -> Predictions:
        """The `logits [M, N, K]` as `predict` gives them. Their labels mean nothing."""
        raw = Predictions.from_logits(logits, np.zeros(logits.shape[1], np.int32), self.class_names)
        return Temperature(self.temperature).apply(raw) if is_scaled else raw

    def calibrated(
        self, logits: np.ndarray, calibration: Calibration, scaled: bool | None
    ) -> Predictions:
        """The `logits [M, N, K]` of `model_for(calibration)`, calibrated and in its order."""
        order, unknown = self.class_order(calibration), np.zeros(logits.shape[1], np.int32)
        given = Predictions.from_logits(logits[..., order], unknown, calibration.class_names)
        if self.is_scaled(scaled, calibration):
            given = Temperature(self.temperature).apply(given)
        return calibration.after_renewal.calibrated(given)

    def own_calibration(self, scaled: bool | None = None) -> Calibration:
        """The calibration with which `decide` gives the probabilities of `predict`."""
        calibrator = Temperature(self.temperature if self.is_scaled(scaled) else 1.0)
        examples, origin = self._result["validation"]["n"], self.origin(is_scaled=False)
        return Calibration(
            tuple(self.class_names), "temperature", calibrator, examples, origin=origin
        )

    def is_scaled(self, scaled: bool | None, calibration: Calibration | None = None) -> bool:
        """Whether the temperature applies: as asked, by default, or as `calibration` was fitted."""
        if not calibration:
            return self.scales_by_default if scaled is None else scaled
        if not (known := calibration.origin.calibration):
            if scaled is None and self.scales_by_default:
                raise InputError(
                    "The calibration does not say whether it was fitted to this run's scaled "
                    "probabilities, which `predict` gives by default, or to its raw ones. Add "
                    "--scaled or --no-scaled; in Python, scaled=True or False."
                )
            return bool(scaled)
        is_scaled = known == SCALED if scaled is None else scaled
        calibration.check_origin(self.origin(is_scaled))
        return is_scaled

    def origin(self, is_scaled: bool) -> Origin:
        """What a file of this classifier's predictions says made them."""
        return Origin(self._result["model"], SCALED if is_scaled else RAW)

    def class_order(self, calibration: Calibration) -> np.ndarray:
        """The place `[K]` here of each of the calibration's classes. Another model's is refused."""
        if calibration.is_top_label:
            raise InputError(
                "This calibration is for top labels only. Run `camix calibrate` on the run."
            )
        order = calibration.order_of(respelt(self.class_names, calibration.class_names))
        calibration.check_origin(Origin(self._result["model"]))
        return order


def checked_logits(logits: np.ndarray, what: str) -> np.ndarray:
    """`logits [M, N, K]`, unless a row holds NaN or +∞, or has no finite value."""
    if not (sound := np.isfinite(logits.max(-1)).all(0)).all():
        raise TrainingError(
            f"The model's logits are not finite for {what} {sound.argmin()} (counting from 0). "
            "Check that it is on the scale of the training data."
        )
    return logits
