"""A fitted calibrator with its sets and thresholds, and the JSON file that holds them."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

import camix
from camix import plugins
from camix.errors import InputError
from camix.files import as_path, write_file
from camix.metrics.predictions import RAW, SCALED, Origin, Predictions, is_same_model, noted
from camix.plugins import sources
from camix.posthoc import calibrator_class
from camix.posthoc.calibrator import Calibrator, right_or_wrong
from camix.tools.calibration import file_format
from camix.tools.calibration.arrays import checked_predictions
from camix.tools.calibration.guarantees import Abstention, Sets
from camix.tools.calibration.label_check import check_not_sorted
from camix.tools.calibration.label_shift import Correction
from camix.tools.calibration.rare_classes import SkipRareClasses
from camix.tools.calibration.shift_test import Reference

LARGEST_FILE_BYTES = 2**28


class Decisions(NamedTuple):
    """What to do with each of N inputs. What the calibration was not asked for is None."""

    class_name: list[str]
    confidence: np.ndarray
    probs: np.ndarray | None  # [N, K]; None for top labels.
    sets: np.ndarray | None  # [N, K]: whether each class is in the input's set.
    abstain: np.ndarray | None  # [N]
    label: np.ndarray  # [N]: the predicted class, in the form of the labels that were fitted to.


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What `camix.calibrate` and `camix calibrate` make.

    Attributes:
        class_names: the K classes that it was fitted for.
        method: the calibrator's name.
        calibrator: the fitted one.
        examples: how many the calibrator was fitted to.
        sets: if a coverage was asked for.
        abstention: if a risk was asked for.
        false_alarms: the share of familiar inputs that a run's classifier may call unfamiliar.
        is_top_label: whether it calibrates only the confidence in a given class.
        origin: the model whose predictions it was fitted to, and whether they were scaled.
        labels: each class as the labels gave it, such as 3 or True; None if only by its name.
        data: in a file of format 2, a digest of the labelled examples that it was last fitted to.
        camix: the version that fitted it.
        reference: what its examples were like; None in a file of format 1.
        is_adapted: whether `camix.adapt` has changed it for other inputs.
        renewal: any new statistics for the run's BatchNorm, as factors and offsets `[2, C]`.
        correction: any that follows the calibrator, for new shares or a new temperature.
        lapsed: the guarantees, of "sets" and "abstentions", that it lost when it was adapted.
        fitted: the marks of all the labelled examples that it was fitted to, packed as text.
        members: how many its predictions had, if the calibrator is a user's, which may read them.
    """

    class_names: tuple[str, ...]
    method: str
    calibrator: Calibrator
    examples: int
    sets: Sets | None = None
    abstention: Abstention | None = None
    false_alarms: float = 0.05
    is_top_label: bool = False
    origin: Origin = dataclasses.field(default_factory=Origin)
    labels: Sequence[Any] | None = None
    data: str = ""
    camix: str = camix.__version__
    reference: Reference | None = None
    is_adapted: bool = False
    renewal: np.ndarray | None = None
    correction: Correction | None = None
    lapsed: Sequence[str] = ()
    fitted: str = dataclasses.field(default="", repr=False)
    members: int = 0

    @property
    def spared(self) -> list[str]:
        """The classes that keep their probabilities, because too few examples were of them."""
        places = self.calibrator.spared if isinstance(self.calibrator, SkipRareClasses) else ()
        return [self.class_names[place] for place in places]

    @property
    def after_renewal(self) -> Self:
        """What is left to apply to the predictions of a model that has taken its `renewal`."""
        return dataclasses.replace(self, renewal=None)

    @functools.cached_property
    def digest(self) -> str:
        """What a file that it has calibrated calls it."""
        text = json.dumps(file_format.as_format_2(json.loads(self.to_json())))
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def fitted_to(self, *marks: np.ndarray) -> Self:
        """With these `marks`, of predictions or of a run's inputs, among its examples' own."""
        return dataclasses.replace(
            self, fitted=file_format.packed(file_format.unpacked(self.fitted), *marks)
        )

    def was_fitted_to(self, predictions: Predictions, marks: Any = None) -> np.ndarray:
        """Whether each of the `predictions [N]` is of one of its own examples, which flatter it.

        They are known by their probabilities before it, or by their inputs' `marks [N, C]`.
        """
        known, found = file_format.unpacked(self.fitted), np.zeros(len(predictions), bool)
        if len(known):
            found = file_format.are_among(
                predictions.top_labels() if self.is_top_label else predictions, known
            )
            found |= False if marks is None else np.isin(marks, known).any(1)
        return found | bool(self.data and self.data == file_format.digest_of(predictions))

    def apply(
        self, scores: ArrayLike, logits: bool = False, *, trust_labels: bool = False
    ) -> Decisions:
        """Decisions from probabilities or `logits`, `[N, K]` or `[M, N, K]`, in its order.

        A data frame's columns are matched by name. For two classes, `[N]` is the second's.
        Rows that seem to be sorted by score are refused, unless `trust_labels`.
        """
        given = self.unlabelled(scores, logits, trust_labels)
        found = self.decide(self.calibrated(given))
        origin = Origin(given.origin.model or self.origin.model, self.digest)
        return (
            found
            if found.probs is None
            else found._replace(probs=noted(found.probs.copy(), origin))
        )

    def unlabelled(
        self, scores: ArrayLike, logits: bool, trust_labels: bool = False
    ) -> Predictions:
        """The arguments of `apply` as checked predictions, whose labels mean nothing."""
        shape, classes = np.shape(scores), len(self.class_names)
        is_one_column = classes == 2 and len(shape) > 0 and shape[1:] in ((), (1,))
        if not is_one_column and (len(shape) not in (2, 3) or shape[-1] != classes):
            raise InputError(
                f"This calibration takes scores [N, {classes}]; they are {list(shape)}."
            )
        unknown = np.zeros(shape[-2:][0], np.int32)
        predictions = checked_predictions(scores, unknown, logits, self.class_names)
        check_not_sorted(predictions, trust_labels)
        return predictions

    def check_origin(self, theirs: Origin) -> None:
        """Refuses another model's predictions, and those that were treated unlike its own."""
        ours = self.origin
        if not is_same_model(ours.model, theirs.model):
            raise InputError(
                "The calibration was fitted for another model, or for this run before it was "
                "trained again. Run `camix calibrate` on this one."
            )
        are_anothers_logits = theirs == Origin(calibration=RAW) and not ours.calibration
        if theirs.calibration not in ("", ours.calibration) and not are_anothers_logits:
            remedies = {
                RAW: "Predict with --no-scaled; in Python, scaled=False.",
                SCALED: "Predict with --scaled; in Python, scaled=True.",
                "": "Fit it to a file that keeps its column made_by, or to the run itself.",
            }
            raise InputError(
                f"The calibration was fitted to {ours.state}, and these are {theirs.state}. "
                + remedies.get(ours.calibration, "Apply the earlier calibration first.")
            )

    def calibrated(self, predictions: Predictions) -> Predictions:
        """`predictions` after the calibrator, in its order of classes. Others are refused."""
        if self.renewal is not None:
            raise InputError(
                "This calibration renews its run's BatchNorm, so it cannot be applied to saved "
                "predictions. Give it to `camix predict`, `evaluate` or `export`, with the run."
            )
        self.check_origin(predictions.origin)
        if self.is_top_label:
            self._check_is_mostly_known(predictions)
            confidence = self.calibrator.apply(right_or_wrong(predictions)).probs[:, 1]
            top = predictions.predicted, confidence
            return dataclasses.replace(predictions.top_labels(), top=top)
        if predictions.scores is None:
            raise InputError(
                "This calibration needs every class's probability, and these are top labels only."
            )
        calibrated = self._applied(self._in_order(predictions))
        calibrated = self.correction.apply(calibrated) if self.correction else calibrated
        return dataclasses.replace(calibrated, class_names=self.class_names).sampled_as(predictions)

    def decide(self, calibrated: Predictions, marks: np.ndarray | None = None) -> Decisions:
        """The decisions for predictions that are `calibrated` already. `marks` are for `Sets`."""
        if self.lapsed:
            warnings.warn(
                f"This calibration gives no {' or '.join(self.lapsed)}: their guarantee was lost "
                "when it was adapted. To renew it, adapt the original with enough --labels.",
                stacklevel=3,
            )
        has_labels = self.labels is not None and calibrated.class_names == self.class_names
        labels = np.array(self.labels) if has_labels else labels_from(calibrated.class_names)
        probs = None if calibrated.scores is None else calibrated.probs
        return Decisions(
            [*map(calibrated.class_names.__getitem__, calibrated.predicted.tolist())],
            calibrated.confidence,
            probs,
            self.sets.apply(calibrated.probs, marks) if self.sets else None,
            self.abstention.apply(calibrated.confidence) if self.abstention else None,
            labels[calibrated.predicted],
        )

    def order_of(self, names: Sequence[str]) -> np.ndarray:
        """The place `[K]` of each of its classes among `names`, which must be the same classes."""
        if sorted(names) != sorted(self.class_names):
            raise self._other_classes(names)
        return np.array([*map({name: i for i, name in enumerate(names)}.get, self.class_names)])

    def to_json(self) -> str:
        """The file's text. docs/decisions.md describes it."""
        own = self.calibrator
        inner, spared = (own.inner, own.spared) if isinstance(own, SkipRareClasses) else (own, ())
        fields: dict[str, Any] = {file_format.MARK: file_format.FORMAT}
        fields |= {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields |= {"calibrator": json.loads(inner.to_json()), "spared": spared}
        fields["origin"] = self.origin._asdict()
        if plugins.is_reference(self.method):  # Its code is elsewhere, and may be edited.
            fields["answers"] = self._answers().round(6)
        return json.dumps(
            fields, default=lambda x: vars(x) if dataclasses.is_dataclass(x) else x.tolist()
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file, whole or not at all."""
        write_file(path, (self.to_json() + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str], trust_code: bool = False) -> Self:
        """The calibration that `save` or `camix calibrate` wrote.

        If its method is code that you have never named, that is run only with `trust_code`.
        """
        try:
            if as_path(path).stat().length > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over {LARGEST_FILE_BYTES // 2**20} MiB")
            fields = json.loads(as_path(path).read_bytes())
            if (number := fields.pop(file_format.MARK)) > file_format.FORMAT:
                raise InputError(f"{path} was written by a newer camix. Upgrade to open it.")
            file_format.check(fields := file_format.upgraded(fields, number))
            answers = fields.pop("answers", None)
            with sources.everything(trust_code):
                calibration = cls._from_fields(**fields)
            calibration._try_out(answers)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            if isinstance(error, InputError):
                raise
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"Cannot read {path} as a calibration: {reason}. `camix calibrate` writes one."
            ) from error
        return calibration

    @classmethod
    def _from_fields(
        cls,
        class_names: list,
        method: str,
        calibrator: Any,
        sets: Any,
        abstention: Any,
        origin: dict[str, str],
        spared: list[int],
        reference: Any = None,
        renewal: list[float] | None = None,
        correction: Any = None,
        **rest: Any,
    ) -> Self:
        own: Any = calibrator_class(method).from_json(json.dumps(calibrator))
        if missing := json.loads(own.to_json()).keys() - calibrator.keys():
            raise ValueError(f"it lacks calibrator.{min(missing)}")
        return cls(
            tuple(class_names),
            method,
            SkipRareClasses(own, tuple(spared)) if spared else own,
            sets=sets and Sets(**sets),
            abstention=abstention and Abstention(**abstention),
            origin=Origin(**origin),
            reference=reference and Reference.from_fields(**reference),
            renewal=None if renewal is None else np.array(renewal, np.float32),
            correction=correction and Correction.from_json(json.dumps(correction)),
            **rest,
        )

    def _answers(self) -> np.ndarray:
        """The calibrated confidence `[8]` in fixed predictions, from unsure to nearly certain."""
        noise = np.random.RandomState(0).normal(size=(self.members or 1, 8, len(self.class_names)))
        labels, logits = np.zeros(8, int), noise * np.arange(8)[:, None]
        given = Predictions.from_logits(logits, labels, self.class_names)
        return self.after_renewal.calibrated(given).confidence

    def _try_out(self, recorded: list[float] | None) -> None:
        """A file or a calibrator that was edited fails here, and not on someone's predictions."""
        name, answers = plugins.plain_name(self.method), self._answers()
        if not np.isfinite(answers).all():
            raise ValueError(f"its {name} gives no probabilities")
        if recorded is not None and not np.allclose(answers, recorded, atol=1e-4):
            raise InputError(
                f"{name} gives other answers than when this calibration was fitted. Restore its "
                "code, or calibrate anew."
            )

    def _applied(self, predictions: Predictions) -> Predictions:
        try:
            return self.calibrator.apply(predictions)
        except (ValueError, IndexError) as error:
            if self.members in (0, count := len(np.asarray(predictions.scores))):
                raise
            raise InputError(
                f"{plugins.plain_name(self.method)} was fitted to {self.members} members, and "
                f"fails on these {count}: {error}. Give it each member's scores, as [M, N, K]."
            ) from error

    def _in_order(self, predictions: Predictions) -> Predictions:
        if predictions.class_names == self.class_names:
            return predictions
        order = self.order_of(predictions.class_names)
        scores, labels = np.asarray(predictions.scores), order.argsort()[predictions.labels]
        in_order: Any = {"labels": labels, "scores": scores[..., order]}
        return dataclasses.replace(predictions, class_names=self.class_names, **in_order)

    def _check_is_mostly_known(self, predictions: Predictions) -> None:
        """A file of top labels names only the classes that occur in it, so some may be new."""
        is_known = np.isin(predictions.class_names, self.class_names)
        if is_known[predictions.predicted].mean() <= 0.5:
            raise self._other_classes(predictions.class_names)

    def _other_classes(self, theirs: Sequence[str]) -> InputError:
        def listed(names: Sequence[str]) -> str:
            shown = [*names[:6], "..."] if len(names) > 6 else names
            return f"{len(names):,} classes ({', '.join(shown)})"

        return InputError(
            f"The calibration is for {listed(self.class_names)}, and these predictions are of "
            f"{listed(theirs)}. Name their columns after the same classes, or calibrate anew."
        )


def warning_about(calibration: Calibration) -> str:
    """The line for inputs that differ from those of the calibration's `reference`."""
    promises = {"sets": calibration.sets, "abstentions": calibration.abstention}
    harm = "their confidence may be wrong"
    if names := [name for name, promise in promises.items() if promise]:
        harm = f"{' and '.join(names)} no longer carry their guarantee"
    whose = "those it was adapted to" if calibration.is_adapted else "those it was calibrated on"
    return f"The model's inputs differ from {whose}, so {harm}. See `camix adapt`."


def labels_from(names: Sequence[str]) -> np.ndarray:
    """Classes `[K]` as pandas reads them from a file: whole numbers, truth values, or text."""
    if all(name.removeprefix("-").isdecimal() and len(name) < 19 for name in names):
        return np.array(names).astype(np.int64)
    return np.array(names) == "True" if {*names} == {"False", "True"} else np.array(names)
