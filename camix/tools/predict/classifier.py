"""A trained ensemble as a classifier."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix import metrics
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.predictions import RAW, SCALED, Origin, noted
from camix.plugins import sources
from camix.posthoc import Temperature
from camix.posthoc.temperature import is_supported
from camix.runs import record
from camix.runs.folder import RunFolder
from camix.runs.load import load_model
from camix.runs.model import Model
from camix.runs.novelty import Familiar
from camix.runs.ood import familiar_of
from camix.tools.adaptation.batch_norm import Norms
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.guarantees import ood_threshold
from camix.tools.files.columns import respelt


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
            limit = ood_threshold(familiar.validation, calibration.false_alarms)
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


def load(
    workdir: str | os.PathLike[str],
    *,
    backbone: Any = None,
    kind: Any = None,
    trust_code: bool = False,
) -> Classifier:
    """The classifier that the run in `workdir` trained, from inputs `[N, ...]` to `[N, K]`.

    If its `backbone` or `kind` was a Python object of another process, pass that again. If the run
    names code that you have never named, that is run only with `trust_code`.
    """
    folder = RunFolder.of_finished_run(workdir)
    with sources.everything(trust_code):
        model = load_model(folder, backbone, kind)

    def find_familiar() -> Familiar:
        with sources.everything(trust_code):
            return familiar_of(folder, model)

    result = folder.read("result.json") | {"model": record.model_of(folder)}
    return Classifier(model, result, find_familiar)
