"""A fitted calibrator with its sets and thresholds, and the JSON file that holds them."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from camix import plugins
from camix.errors import InputError
from camix.files import as_path, write_atomically
from camix.metrics.arrays import checked_predictions
from camix.metrics.predictions import Predictions
from camix.posthoc import calibrator_class
from camix.posthoc.abstention import Abstention
from camix.posthoc.calibrator import Calibrator, right_or_wrong
from camix.posthoc.conformal import Sets

FORMAT = 1
LARGEST_FILE_BYTES = 2**28
_MARK = "camix_calibration"  # The key of the file's format.


class Decisions(NamedTuple):
    """What to do with each of N inputs. What the calibration was not asked for is None."""

    class_name: list[str]
    confidence: np.ndarray
    probs: np.ndarray | None  # [N, K]; None for top labels.
    sets: np.ndarray | None  # [N, K]: whether each class is in the input's set.
    abstain: np.ndarray | None  # [N]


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
        run: a digest of the run that it was fitted for, if any.
    """

    class_names: tuple[str, ...]
    method: str
    calibrator: Calibrator
    examples: int
    sets: Sets | None = None
    abstention: Abstention | None = None
    false_alarms: float = 0.05
    is_top_label: bool = False
    run: str = ""

    def apply(self, scores: ArrayLike, logits: bool = False) -> Decisions:
        """Decisions from probabilities or `logits`, `[N, K]` or `[M, N, K]`, in its order."""
        values = np.asarray(scores)
        if values.ndim not in (2, 3) or values.shape[-1] != len(self.class_names):
            raise InputError(
                f"This calibration takes scores [N, {len(self.class_names)}]; "
                f"they are {list(values.shape)}."
            )
        unknown = np.zeros(values.shape[-2], np.int32)
        return self.decide(
            self.calibrated(checked_predictions(values, unknown, logits, self.class_names))
        )

    def calibrated(self, predictions: Predictions) -> Predictions:
        """`predictions` after the calibrator, in its order of classes. Others are refused."""
        if self.is_top_label:
            self._check_is_mostly_known(predictions)
            confidence = self.calibrator.apply(right_or_wrong(predictions)).probs[:, 1]
            top = predictions.predicted, confidence
            return Predictions(predictions.labels, predictions.class_names, top=top)
        if predictions.scores is None:
            raise InputError(
                "This calibration needs every class's probability, and these are top labels only."
            )
        calibrated = self.calibrator.apply(self._in_order(predictions))
        return dataclasses.replace(calibrated, class_names=self.class_names)

    def decide(self, calibrated: Predictions) -> Decisions:
        """The sets and abstentions for predictions that are `calibrated` already."""
        probs = None if calibrated.scores is None else calibrated.probs
        return Decisions(
            [*map(calibrated.class_names.__getitem__, calibrated.predicted.tolist())],
            calibrated.confidence,
            probs,
            self.sets.apply(calibrated.probs) if self.sets else None,
            self.abstention.apply(calibrated.confidence) if self.abstention else None,
        )

    def order_of(self, names: Sequence[str]) -> np.ndarray:
        """The place `[K]` of each of its classes among `names`, which must be the same classes."""
        if sorted(names) != sorted(self.class_names):
            raise self._other_classes(names)
        return np.array([*map({name: i for i, name in enumerate(names)}.get, self.class_names)])

    def to_json(self) -> str:
        """The file's text. docs/decisions.md describes it."""
        fields = (
            {_MARK: FORMAT} | vars(self) | {"calibrator": json.loads(self.calibrator.to_json())}
        )
        return json.dumps(
            fields, default=lambda x: vars(x) if dataclasses.is_dataclass(x) else x.tolist()
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file, whole or not at all."""
        write_atomically(as_path(path), (self.to_json() + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The calibration that `save` or `camix calibrate` wrote."""
        try:
            if as_path(path).stat().length > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over {LARGEST_FILE_BYTES // 2**20} MiB")
            fields = json.loads(as_path(path).read_bytes())
            if fields.pop(_MARK) > FORMAT:
                raise InputError(f"{path} was written by a newer camix. Upgrade to open it.")
            calibration = cls._from_fields(**fields)
            calibration._try_out()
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
        **rest: Any,
    ) -> Self:
        fitted = calibrator_class(method).from_json(json.dumps(calibrator))
        return cls(
            tuple(class_names),
            method,
            fitted,
            sets=sets and Sets(**sets),
            abstention=abstention and Abstention(**abstention),
            **rest,
        )

    def _try_out(self) -> None:
        """A file that was edited into nonsense fails here, and not on someone's predictions."""
        uniform = np.full((1, len(self.class_names)), 1 / len(self.class_names))
        calibrated = self.calibrated(Predictions.from_probs(uniform, [0], self.class_names))
        if not np.isfinite(self.decide(calibrated).confidence).all():
            raise ValueError(f"its {plugins.plain_name(self.method)} gives no probabilities")

    def _in_order(self, predictions: Predictions) -> Predictions:
        if predictions.class_names == self.class_names:
            return predictions
        order = self.order_of(predictions.class_names)
        scores, labels = np.asarray(predictions.scores), order.argsort()[predictions.labels]
        return Predictions(labels, self.class_names, scores[..., order], predictions.are_logits)

    def _check_is_mostly_known(self, predictions: Predictions) -> None:
        """A file of top labels names only the classes that occur in it, so some may be new."""
        is_known = np.isin(predictions.class_names, self.class_names)
        if is_known[predictions.predicted].mean() <= 0.5:
            raise self._other_classes(predictions.class_names)

    def _other_classes(self, theirs: Sequence[str]) -> InputError:
        def listed(names: Sequence[str]) -> str:
            return (
                f"{len(names):,} classes ({', '.join([*names[:6], *['...'] * (len(names) > 6)])})"
            )

        return InputError(
            f"The calibration is for {listed(self.class_names)}, and these predictions are of "
            f"{listed(theirs)}. Name their columns after the same classes, or calibrate anew."
        )
