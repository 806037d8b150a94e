"""`Calibration`: a fitted calibrator with its guarantees, which turns scores into decisions."""

import dataclasses
import functools
import itertools
import json
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

import camix
from camix import plugins
from camix.data import example_hashes
from camix.data.example_hashes import in_context, scrambled
from camix.errors import InputError
from camix.files import as_path, write_file
from camix.metrics.metric import by_class
from camix.metrics.predictions import RAW, SCALED, Origin, Predictions, is_same_model
from camix.plugins import sources
from camix.posthoc.calibrator import Calibrator
from camix.tools.calibration import file_format
from camix.tools.calibration.from_arrays import checked_predictions, labels_from, listed, noted
from camix.tools.calibration.guarantees import Abstention, Sets, chunks, right_or_wrong
from camix.tools.calibration.label_check import check_not_sorted
from camix.tools.calibration.label_shift import Correction
from camix.tools.calibration.shift_test import Reference

LARGEST_FILE_BYTES = 2**28
ORIGIN_COLUMN = "made_by"  # In the files that camix writes, it holds their `Origin`.


class Decisions(NamedTuple):
    """What to do with each of N inputs. What the calibration was not asked for is None."""

    class_name: list[str]
    confidence: np.ndarray
    probs: np.ndarray | None  # [N, K]; None for top labels.
    sets: np.ndarray | None  # [N, K]: whether each class is in the input's set.
    abstain: np.ndarray | None  # [N]
    label: np.ndarray  # [N]: the predicted class, in the form of the labels that were fitted to.


def decision_columns(found: Any, class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """A table's columns for the decisions that `found` has. A set is a JSON list of its classes."""
    columns = {}
    if found.sets is not None:  # Each distinct set is written once, which is far quicker.
        packed = np.packbits(np.ascontiguousarray(found.sets), axis=1)
        _, firsts, codes, _ = np.unique_all(packed.view(f"V{packed.shape[1]}").ravel())
        members = ([*itertools.compress(class_names, found.sets[row])] for row in firsts)
        texts = [json.dumps(names, ensure_ascii=False) for names in members]
        columns = {"prediction_set": np.array(texts, object)[codes], "set_size": found.sets.sum(1)}
    flags = {name: getattr(found, name, None) for name in ("abstain", "unfamiliar")}
    return columns | {name: flag for name, flag in flags.items() if flag is not None}


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    """What `camix.calibrate` and `camix calibrate` make.

    Attributes:
        class_names: the K classes that it was fitted for.
        method: the calibrator's name.
        calibrator: the fitted one.
        examples: how many the calibrator was fitted to.
        sets: conformal prediction sets, if a coverage was asked for.
        abstention: a confidence threshold, if a risk was asked for.
        false_alarms: the fraction of in-distribution inputs that `decide` may flag as OOD.
        is_top_label: whether it calibrates only the confidence in the predicted class.
        origin: the model whose predictions it was fitted to, and whether they were scaled.
        labels: each class as the labels gave it, such as 3 or True; None if only by its name.
        data: what an older file has in place of `fitted`.
        camix: the version that fitted it.
        reference: a summary of its examples, to test new inputs for a shift.
        is_adapted: whether `camix.adapt` has changed it for other inputs.
        renewal: any re-estimated BatchNorm statistics, as factors and offsets `[2, C]`.
        correction: any that follows the calibrator, for new class priors or a new temperature.
        lapsed: the `guarantees` that it lost when it was adapted.
        fitted: the hashes of all the labelled examples that it was fitted to.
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
    fitted: np.ndarray = dataclasses.field(default_factory=example_hashes.union, repr=False)
    members: int = 0

    def apply(
        self, scores: ArrayLike, logits: bool = False, *, trust_labels: bool = False
    ) -> Decisions:
        """Decisions from probabilities or `logits`, `[N, K]` or `[M, N, K]`, in its class order.

        A data frame's columns are matched by name. For two classes, `[N]` is the second's score.
        Rows that seem to be sorted by score are refused, unless `trust_labels`.
        """
        given = self.unlabelled(scores, logits, trust_labels)
        found = self.decide(self.calibrated(given))
        if found.probs is None:
            return found
        return found._replace(probs=noted(found.probs.copy(), self.origin_after(given.origin)))

    def unlabelled(
        self, scores: ArrayLike, logits: bool, trust_labels: bool = False
    ) -> Predictions:
        """The arguments of `apply` as checked predictions, whose labels are placeholders."""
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

    def calibrated(self, predictions: Predictions) -> Predictions:
        """`predictions` after the calibrator, in its class order. Another model's are refused."""
        if self.renewal is not None:
            raise InputError(
                "This calibration re-estimates its run's BatchNorm statistics, so it cannot be "
                "applied to saved predictions. Give it to `camix predict`, `evaluate` or `export`, "
                "with the run."
            )
        self.check_origin(predictions.origin)
        if self.is_top_label:
            # A file of top labels names only the classes that occur in it, so some may be new.
            is_known = np.isin(predictions.class_names, self.class_names)
            if is_known[predictions.predicted].mean() <= 0.5:
                raise self._other_classes(predictions.class_names)
            confidence = self.calibrator.apply(right_or_wrong(predictions)).probs[:, 1]
            top = predictions.predicted, confidence
            return dataclasses.replace(predictions.top_labels(), top=top)
        if predictions.scores is None:
            raise InputError(
                "This calibration needs every class's probability, and these are top labels only."
            )
        in_order = self._in_order(predictions)
        try:
            calibrated = self.calibrator.apply(in_order)
        except (ValueError, IndexError) as error:
            if self.members in (0, count := len(predictions.scores)):
                raise
            raise InputError(
                f"{plugins.plain_name(self.method)} was fitted to {self.members} members, and "
                f"fails on these {count}: {error}. Give it each member's scores, as [M, N, K]."
            ) from error
        calibrated = self.correction.apply(calibrated) if self.correction else calibrated
        return dataclasses.replace(calibrated, class_names=self.class_names).sampled_as(predictions)

    def decide(self, calibrated: Predictions, input_hashes: np.ndarray | None = None) -> Decisions:
        """The decisions for `calibrated` predictions. `input_hashes [N]` are for `Sets.apply`."""
        if self.lapsed:
            warnings.warn(
                f"This calibration gives no {' or '.join(self.lapsed)}: their guarantee was lost "
                "when it was adapted. To renew it, adapt the original with enough --labels.",
                stacklevel=3,
            )
        has_labels = self.labels is not None and calibrated.class_names == self.class_names
        labels = np.array(self.labels) if has_labels else labels_from(calibrated.class_names)
        return Decisions(
            [calibrated.class_names[index] for index in calibrated.predicted.tolist()],
            calibrated.confidence,
            None if calibrated.scores is None else calibrated.probs,
            self.sets.apply(calibrated.probs, input_hashes) if self.sets else None,
            self.abstention.apply(calibrated.confidence) if self.abstention else None,
            labels[calibrated.predicted],
        )

    @property
    def guarantees(self) -> list[str]:
        """Which of "sets" and "abstentions" it gives."""
        both = {"sets": self.sets, "abstentions": self.abstention}
        return [name for name, guarantee in both.items() if guarantee]

    def warn_if_shifted(self, calibrated: Predictions, statistics: Any = None) -> None:
        """Warns if independent predictions, or their images' `statistics`, fail the shift test."""
        reference = self.reference
        if not reference or not reference.compare(calibrated, self.class_names, statistics).shifted:
            return
        harm = "their confidence may be wrong"
        if self.guarantees:
            harm = f"{' and '.join(self.guarantees)} no longer carry their guarantee"
        whose = "those it was adapted to" if self.is_adapted else "those it was calibrated on"
        message = f"The model's inputs differ from {whose}, so {harm}. See `camix adapt`."
        warnings.warn(message, stacklevel=2)

    def fitted_to(self, *hashes: np.ndarray) -> Self:
        """A copy that also knows the examples with these `hashes`, of predictions or of inputs."""
        return dataclasses.replace(self, fitted=example_hashes.union(self.fitted, *hashes))

    def was_fitted_to(self, predictions: Predictions) -> np.ndarray:
        """Whether each of these uncalibrated predictions `[N]` is of one of its own examples.

        Hashes of equal probabilities collide, so a few matches in a large file count as none.
        """
        if self.data and file_format.is_fitted_set(self.data, predictions):
            return np.ones(len(predictions), bool)
        hashes = _row_hashes(predictions.top_labels() if self.is_top_label else predictions)
        found = example_hashes.are_among(hashes, self.fitted)
        repeats = np.sum(np.unique_counts(hashes[:, 0])[1] == 2)
        by_chance = 2 * (repeats + 1) * len(self.fitted) / len(hashes)
        return found & (found.sum() >= min(3 + 3 * by_chance, len(hashes) / 20))

    def check_origin(self, theirs: Origin) -> None:
        """Refuses another model's predictions, and those that were scaled unlike its own."""
        ours = self.origin
        if not is_same_model(ours.model, theirs.model):
            raise InputError(
                "The calibration was fitted for another model, or for this run before it was "
                "trained again. Run `camix calibrate` on this one."
            )
        are_foreign_logits = theirs == Origin(calibration=RAW) and not ours.calibration
        if theirs.calibration not in ("", ours.calibration) and not are_foreign_logits:
            remedies = {
                RAW: "Predict with --no-scaled; in Python, scaled=False.",
                SCALED: "Predict with --scaled; in Python, scaled=True.",
                "": "Fit it to a file that keeps its column made_by, or to the run itself.",
            }
            raise InputError(
                f"The calibration was fitted to {ours.state}, and these are {theirs.state}. "
                + remedies.get(ours.calibration, "Apply the earlier calibration first.")
            )

    def origin_after(self, before: Origin) -> Origin:
        """The origin of predictions once it has calibrated them."""
        return Origin(before.model or self.origin.model, self.digest)

    def order_of(self, names: Sequence[str]) -> np.ndarray:
        """The index `[K]` of each of its classes among `names`, which must be the same classes."""
        if sorted(names) != sorted(self.class_names):
            raise self._other_classes(names)
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices[name] for name in self.class_names])

    @functools.cached_property
    def digest(self) -> str:
        """What identifies it in the column `made_by` of the files that it has calibrated."""
        return file_format.digest(self.to_json())

    def to_json(self) -> str:
        """The file's text. docs/decisions.md describes it."""
        attributes = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        is_users = plugins.is_reference(self.method)  # Its code is elsewhere, and may be edited.
        return file_format.encode(attributes, self._answers() if is_users else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file, whole or not at all."""
        write_file(path, f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str], trust_code: bool = False) -> Self:
        """The calibration that `save` or `camix calibrate` wrote.

        If its method is code that you have never named, that is run only with `trust_code`.
        """
        try:
            if as_path(path).stat().length > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over {LARGEST_FILE_BYTES // 2**20} MiB")
            with sources.trusting_all(trust_code):
                attributes, recorded = file_format.decode(as_path(path).read_bytes(), str(path))
            calibration = cls(**attributes)
            # A file or a calibrator that was edited fails here, and not on someone's predictions.
            name, answers = plugins.plain_name(calibration.method), calibration._answers()
            if not np.isfinite(answers).all():
                raise ValueError(f"its {name} gives no probabilities")
            if recorded is not None and not np.allclose(answers, recorded, atol=1e-4):
                raise InputError(
                    f"{name} gives other answers than when this calibration was fitted. Restore "
                    "its code, or calibrate anew."
                )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"Cannot read {path} as a calibration: {reason}. `camix calibrate` writes one."
            ) from error
        return calibration

    def _answers(self) -> np.ndarray:
        """The calibrated confidence `[8]` in fixed predictions, from unsure to nearly certain."""
        noise = np.random.RandomState(0).normal(size=(self.members or 1, 8, len(self.class_names)))
        labels, logits = np.zeros(8, int), noise * np.arange(8)[:, None]
        given = Predictions.from_logits(logits, labels, self.class_names)
        return dataclasses.replace(self, renewal=None).calibrated(given).confidence

    def _in_order(self, predictions: Predictions) -> Predictions:
        if predictions.class_names == self.class_names:
            return predictions
        order = self.order_of(predictions.class_names)
        scores, labels = np.asarray(predictions.scores), order.argsort()[predictions.labels]
        return dataclasses.replace(
            predictions, class_names=self.class_names, labels=labels, scores=scores[..., order]
        )

    def _other_classes(self, theirs: Sequence[str]) -> InputError:
        ours = self.class_names
        return InputError(
            f"The calibration is for {len(ours):,} classes ({listed(ours, 6)}), and these "
            f"predictions are of {len(theirs):,} classes ({listed(theirs, 6)}). Name their columns "
            "after the same classes, or calibrate anew."
        )


def decision_measures(calibration: Calibration, calibrated: Predictions) -> dict[str, Any]:
    """How its sets and abstentions do on `calibrated` predictions; None for what it has not."""
    found: dict[str, Any] = dict.fromkeys(["coverage", "set_size", "accepted", "risk"])
    if calibration.sets:
        sets = calibration.sets.apply(calibrated.probs)
        is_covered = sets[np.arange(len(sets)), calibrated.labels]
        found["coverage"], found["set_size"] = map(calibrated.mean, (is_covered, sets.sum(1)))
        found["classes"] = by_class(calibrated, is_covered)
    if calibration.abstention:
        accepted = ~calibration.abstention.apply(calibrated.confidence)
        found["accepted"] = calibrated.mean(accepted)
        found["risk"] = calibrated.mean(accepted & ~calibrated.right) / (found["accepted"] or 1)
    return found


def prediction_hashes(predictions: Predictions) -> np.ndarray:
    """The hashes by which `was_fitted_to` can tell these examples from the same model's others.

    A row's own hash serves if its probabilities are unique to it. Where chance repeats them, as it
    does when they are rounded, only the hash of a long run of rows identifies an example.
    """
    contents, *contexts = _row_hashes(predictions).T
    _, _, codes, counts = np.unique_all(contents)
    are_distinctive = 2 * np.sum(counts == 2) <= np.sum(counts == 1) / 100  # By Good-Turing.
    is_unique = are_distinctive & (counts[codes] == 1)
    return np.concatenate([contents[is_unique], *(x[~is_unique] for x in contexts)])


def _row_hashes(predictions: Predictions) -> np.ndarray:
    """`[N, 3]`: a hash of each row's probabilities, in any class order; and its `in_context`."""
    probs = predictions.confidence[:, None] if predictions.scores is None else predictions.probs
    bits = (part.astype(np.float32).view(np.uint32) for part in chunks(probs, probs.size))
    own = np.concatenate([scrambled(part).sum(1) for part in bits])
    return np.column_stack([own, in_context(own + predictions.right)])
