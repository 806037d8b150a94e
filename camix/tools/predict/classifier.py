"""A finished run as a classifier of new inputs, with or without a calibration."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from camix import metrics
from camix.data import example_hashes, images
from camix.data.image_statistics import FeatureSummary, statistics_of
from camix.data.source import EncodedImages
from camix.errors import InputError
from camix.metrics import Predictions
from camix.metrics.predictions import RAW, SCALED, Origin
from camix.plugins import sources
from camix.posthoc import Temperature
from camix.posthoc.calibrator import is_supported
from camix.runs import record
from camix.runs.exposure import dataset_of, uses_of
from camix.runs.folder import IMAGE_STATISTICS, RunFolder
from camix.runs.model import Model, load_model
from camix.runs.ood import TrainingFeatures, training_features_of
from camix.runs.registry import has_folds
from camix.runs.summary import saved_predictions, validation_statistics
from camix.tools.adaptation.batch_norm import Norms
from camix.tools.calibration import file_format
from camix.tools.calibration.calibration import Calibration
from camix.tools.calibration.from_arrays import noted
from camix.tools.calibration.guarantees import fewest_examples, upper_quantile
from camix.tools.calibration.shift_test import Reference, sample_rows
from camix.tools.files.columns import respelt
from camix.trained import Inputs


class Classified(NamedTuple):
    """One entry for each of N inputs."""

    inputs: list[str]  # File names, or row numbers.
    class_name: list[str]
    confidence: np.ndarray
    disagreement: np.ndarray  # The fraction of pairs of members that name different classes.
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
    unfamiliar: np.ndarray | None  # [N]: whether the input is out of distribution (OOD).


def load(
    workdir: str | os.PathLike[str],
    *,
    backbone: Any = None,
    kind: Any = None,
    trust_code: bool = False,
) -> "Classifier":
    """The classifier that the run in `workdir` trained, from inputs `[N, ...]` to `[N, K]`.

    If its `backbone` or `kind` was a Python object of another process, pass that again. If the run
    names code that you have never named, that is run only with `trust_code`.
    """
    folder = RunFolder.of_finished_run(workdir)
    with sources.trusting_all(trust_code):
        return Classifier(folder, load_model(folder, backbone, kind), trust_code)


class Classifier:
    """A trained ensemble. `camix.load` makes one.

    Attributes:
        class_names: the K classes, in the order of the logits.
        temperature: the one that was fitted on validation.
        scales_by_default: whether validation supports that temperature, so that `predict` uses it.
        trained: its weights, with pure functions from them to logits and to features.
    """

    def __init__(self, folder: RunFolder, model: Model, trust_code: bool) -> None:
        result = folder.read("result.json")
        self.class_names: Sequence[str] = model.info.class_names
        self.temperature: float = result["temperature"]
        self.scales_by_default = is_supported(self.temperature, result["validation"])
        self.folder, self.model, self.trained = folder, model, model.trained
        self._digest, self._validation_size = record.model_of(folder), result["validation"]["n"]
        self._trusts_code = trust_code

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
        logits, is_scaled = self.model.logits(examples), self.is_scaled(scaled)
        if scaled and (caveat := Temperature(self.temperature).caveat(self._validation_size)):
            warnings.warn(caveat, stacklevel=2)
        probs = noted(self.uncalibrated(logits, is_scaled).probs, self.origin(is_scaled))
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
        the fraction `calibration.false_alarms` of the run's validation examples are. `scaled` says
        whether the calibration was fitted to scaled probabilities, if it does not know.
        """
        if not isinstance(calibration, Calibration):
            calibration = Calibration.load(calibration)
        run, (names, examples) = self.calibrated(calibration, scaled), self.model.read(inputs)
        try:
            is_ood = self.ood_test(calibration.false_alarms)
        except InputError as error:
            warnings.warn(f"{error} So no input is flagged as unfamiliar.", stacklevel=2)
            is_ood = None
        logits, *features = run.model.outputs(examples, with_features=is_ood is not None)
        is_random = calibration.sets and calibration.sets.score != "lac"
        by_input = is_random and file_format.draws_sets_by_input(calibration)
        hashes = self._content_hashes(examples, by_pixels=False)[:, 0] if by_input else None
        calibrated = run.of_logits(logits)
        found = calibration.decide(calibrated, hashes)
        return Decided(
            names,
            [self.class_names[index] for index in run.order[calibrated.predicted]],
            found.confidence,
            metrics.disagreement(logits),
            noted(calibrated.probs[:, run.indices], run.origin),
            None if found.sets is None else found.sets[:, run.indices],
            found.abstain,
            is_ood(features[0]) if is_ood else None,
        )

    def calibrated(self, calibration: Calibration | None, scaled: bool | None) -> "CalibratedRun":
        """With `calibration`; or else with one that gives the probabilities of `predict`."""
        if not calibration:
            calibrator = Temperature(self.temperature if self.is_scaled(scaled) else 1.0)
            names, size, raw = tuple(self.class_names), self._validation_size, self.origin(False)
            own = Calibration(names, "temperature", calibrator, size, origin=raw)
            return CalibratedRun(self, own, False, np.arange(len(names)))
        if calibration.is_top_label:
            raise InputError(
                "This calibration is for top labels only. Run `camix calibrate` on the run."
            )
        order = calibration.order_of(respelt(self.class_names, calibration.class_names))
        calibration.check_origin(Origin(self._digest))
        return CalibratedRun(self, calibration, self.is_scaled(scaled, calibration), order)

    def uncalibrated(self, logits: Any, is_scaled: bool, labels: Any = None) -> Predictions:
        """The `logits [M, N, K]` as `predict` gives them, with any `labels [N]`."""
        labels = np.zeros(logits.shape[1], np.int32) if labels is None else labels
        raw = Predictions.from_logits(logits, labels, self.class_names)
        return Temperature(self.temperature).apply(raw) if is_scaled else raw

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
        return Origin(self._digest, SCALED if is_scaled else RAW)

    def ood_test(self, false_alarms: float) -> Callable[[np.ndarray], np.ndarray]:
        """From features `[N, F]` to whether each is OOD: a conformal test of the k-NN distance."""
        familiar, needed = self._familiar, fewest_examples(1 - false_alarms)
        if len(familiar.validation) < needed:
            raise InputError(
                f"False alarms of {false_alarms:g} need {needed:,} validation examples, and the "
                f"run has {len(familiar.validation):,}. Allow more, or raise data.validation."
            )
        limit = upper_quantile(familiar.validation, 1 - false_alarms)
        return lambda features: familiar.distances(features) > limit

    def identify(
        self, examples: Inputs, groups: np.ndarray | None, by_pixels: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The example hashes `[N, C]`; and a number `[N]` shared by each group and its copies."""
        contents = self._content_hashes(examples, by_pixels)
        of_groups = example_hashes.of_groups(groups, len(examples))
        units = example_hashes.group_numbers(contents, of_groups, self.folder.config().data.copies)
        return example_hashes.of_examples(contents, of_groups), units

    def image_statistics(self, encoded: Inputs) -> np.ndarray:
        """Those `[N, D]` of inputs as `Model.encoded` gives them."""
        with images.naming_all_unreadable(encoded):
            return statistics_of(encoded, self.trained.predictor.framing)

    def _content_hashes(self, examples: Inputs, by_pixels: bool) -> np.ndarray:
        """`[N, C]`: of the examples as given; and `by_pixels`, as training held them decoded."""
        with images.naming_all_unreadable(examples):
            found, framing = [example_hashes.of_inputs(examples)], self.model.framing
            is_held_decoded = framing.share == 1 and not framing.resize
            if by_pixels and is_held_decoded and isinstance(examples, EncodedImages):
                parts = np.array_split(np.arange(len(examples)), -(-len(examples) // 1024))
                decoded = (images.to_array(examples.take(rows), framing) for rows in parts)
                found.append(np.concatenate([*map(example_hashes.of_inputs, decoded)]))
        return np.column_stack(found)

    @functools.cached_property
    def norms(self) -> Norms:
        """Its BatchNorm layers."""
        return Norms(self.trained)

    @functools.cached_property
    def _familiar(self) -> TrainingFeatures:
        with sources.trusting_all(self._trusts_code):
            return training_features_of(self.folder, self.model)


@dataclasses.dataclass(frozen=True, eq=False)
class CalibratedRun:
    """A `classifier` with a `calibration` that suits it. `Classifier.calibrated` makes one.

    It takes logits and labels in the run's class order, and gives them in the calibration's.

    Attributes:
        is_scaled: whether the run's own temperature comes before the calibration.
        order: the run's index `[K]` of each of the calibration's classes.
    """

    classifier: Classifier
    calibration: Calibration
    is_scaled: bool
    order: np.ndarray

    @property
    def indices(self) -> np.ndarray:
        """The calibration's index `[K]` of each of the run's classes."""
        return self.order.argsort()

    @property
    def origin(self) -> Origin:
        """What a file of these predictions says made them."""
        return self.calibration.origin_after(self.classifier.origin(self.is_scaled))

    @functools.cached_property
    def model(self) -> Model:
        """The run's model, with any BatchNorm statistics that the calibration has re-estimated."""
        model, renewal = self.classifier.model, self.calibration.renewal
        if renewal is None:
            return model
        return dataclasses.replace(model, trained=self.classifier.norms.applied(renewal))

    def of_logits(self, logits: Any, labels: Any = None) -> Predictions:
        """The calibrated predictions for `logits [M, N, K]` of `model`, with any `labels [N]`."""
        labels = None if labels is None else self.indices[labels]
        given = self.classifier.uncalibrated(logits[..., self.order], self.is_scaled, labels)
        given = dataclasses.replace(given, class_names=self.calibration.class_names)
        return dataclasses.replace(self.calibration, renewal=None).calibrated(given)

    def was_fitted_to(self, hashes: np.ndarray, with_validation: bool) -> np.ndarray:
        """Whether training or the calibration used each example `[N]`, by its `hashes [N, C]`."""
        uses = uses_of(self.classifier.folder, hashes)
        by_run = uses.trained | uses.steered | (uses.validation & with_validation)
        return by_run | example_hashes.are_among(hashes, self.calibration.fitted)

    def validation_reference(self, reads_data: bool) -> Reference:
        """A summary of validation, as it predicts that. See `with_image_statistics`."""
        folder = self.classifier.folder
        saved = saved_predictions(folder, "validation")
        sample = saved.take(sample_rows(saved))
        reference = Reference.of(self.of_logits(sample.scores, sample.labels))
        return with_image_statistics(reference, folder, self.order, reads_data)


def with_image_statistics(
    reference: Reference, folder: RunFolder, order: Any = slice(None), reads_data: bool = False
) -> Reference:
    """The `reference` of a run's validation, with its image statistics, for classes in `order`.

    An old run kept none. They are then computed now, if it `reads_data`. With folds, the reference
    loses its confidence: their models have trained on less than the run's own, and are less sure.
    """
    names, arrays = [field.name for field in dataclasses.fields(FeatureSummary)], None
    if folder.has(IMAGE_STATISTICS):
        arrays = folder.predictions("looks", *names)
    elif reads_data:
        folder.cache("looks", arrays := validation_statistics(dataset_of(folder)))
    if arrays:
        sizes, class_means, *of_all = (arrays[name] for name in names)
        looks = FeatureSummary(sizes[order], class_means[order], *of_all)
        reference = dataclasses.replace(reference, looks=looks)
    if has_folds(folder.config()):
        reference = dataclasses.replace(reference, confidence=None)
    return reference
