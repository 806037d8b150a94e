"""The one type that all analysis takes, whether it came from a run or another framework's file."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import camix
from camix.errors import InputError
from camix.metrics.scores import average_logs, average_members, log_softmax

RAW, SCALED = "none", "temperature"
_VALUES_PER_CHUNK = 2**20
_TEXT = re.compile(r"\s*camix\s+\S+\s+model=(\w*)\s+calibration=(\w*)\s*")


class Origin(NamedTuple):
    """What made a set of predictions. Each field is empty where it is not known.

    Attributes:
        model: a digest of the run's weights.
        calibration: `RAW`; `SCALED`, by the run's own temperature; or a calibration's digest.
    """

    model: str = ""
    calibration: str = ""

    def __str__(self) -> str:
        return f"camix {camix.__version__} model={self.model} calibration={self.calibration}"

    @classmethod
    def parse(cls, text: str) -> "Origin | None":
        """The origin that `str` wrote; None for any other text."""
        return cls(*match.groups()) if (match := _TEXT.fullmatch(text)) else None

    @property
    def state(self) -> str:
        """How the probabilities have been treated, in words."""
        words = {
            RAW: "a model's raw probabilities",
            SCALED: "probabilities that the run's temperature has scaled",
            "": "probabilities that do not say whether they are scaled",
        }
        return words.get(self.calibration, "probabilities that a calibration has already changed")


def is_same_model(first: str, second: str) -> bool:
    """Whether two digests agree as far as both go, since a file may have only the start of one."""
    return first.startswith(second) or second.startswith(first)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """A model's predictions for N labelled examples, as NumPy arrays.

    Make one with `from_logits`, `from_probs` or `from_top_labels`. Any of them has `labels`,
    `predicted`, `confidence`, `right` and `gaps`, each `[N]`. The first two also have the
    ensemble's `probs` and `log_probs`, `[N, K]`.

    Attributes:
        labels: the true classes `[N]`, from 0 to K − 1.
        class_names: a name for each of the K classes.
        scores: each member's logits or probabilities `[M, N, K]`; None for top labels.
        are_logits: which of the two `scores` holds.
        top: for top labels, the predicted classes `[N]` and their confidences `[N]`.
        weights: how much each example counts `[N]`, above 0; None if all count alike.
        groups: a number `[N]` that related examples share, such as one patient's; None if all
            are independent.
        origin: the model and the calibration that made them, where that is known.

    >>> members = [[[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.4, 0.6]]]
    >>> predictions = Predictions.from_probs(members, labels=[0, 0])
    >>> predictions.confidence.round(2), predictions.right
    (array([0.8, 0.7]), array([ True, False]))
    """

    labels: np.ndarray
    class_names: tuple[str, ...]
    scores: np.ndarray | None = None
    are_logits: bool = False
    top: tuple[np.ndarray, np.ndarray] | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)

    @classmethod
    def from_logits(
        cls, logits: ArrayLike, labels: ArrayLike, class_names: Sequence[str] = ()
    ) -> "Predictions":
        """From one model's `logits [N, K]` or its members' `[M, N, K]`, and `labels [N]`."""
        return dataclasses.replace(cls.from_probs(logits, labels, class_names), are_logits=True)

    @classmethod
    def from_probs(
        cls, probs: ArrayLike, labels: ArrayLike, class_names: Sequence[str] = ()
    ) -> "Predictions":
        """From one model's `probs [N, K]` or its members' `[M, N, K]`, and `labels [N]`."""
        scores, labels = np.asarray(probs), np.asarray(labels)
        if scores.ndim not in (2, 3) or labels.shape != scores.shape[-2:-1] or not scores.size:
            raise InputError(
                "Predictions need scores [N, K] or [M, N, K] and labels [N]; "
                f"they are {list(scores.shape)} and {list(labels.shape)}."
            )
        names = tuple(class_names) or tuple(map(str, range(scores.shape[-1])))
        if len(names) != scores.shape[-1]:
            raise InputError(f"There are {len(names)} classes but {scores.shape[-1]} scores a row.")
        scores = scores.astype(np.promote_types(scores.dtype, np.float32), copy=False)
        return cls(
            checked_labels(labels, len(names)), names, scores.reshape(-1, *scores.shape[-2:])
        )

    @classmethod
    def from_top_labels(
        cls,
        predicted: ArrayLike,
        confidence: ArrayLike,
        labels: ArrayLike,
        class_names: Sequence[str] = (),
    ) -> "Predictions":
        """From the `predicted` classes, their `confidence` from 0 to 1 and `labels`, each `[N]`."""
        predicted, confidence, labels = map(np.asarray, (predicted, confidence, labels))
        if labels.ndim != 1 or not predicted.shape == confidence.shape == labels.shape:
            raise InputError("predicted, confidence and labels must each be shaped [N].")
        classes = max(predicted.max(), labels.max()) + 1
        names = tuple(class_names) or tuple(map(str, range(int(classes))))
        return cls(checked_labels(labels, len(names)), names, top=(predicted, confidence))

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """The examples of all `parts`, which have the same classes, with their members averaged."""

        def whole(name: str) -> Any:
            arrays = [getattr(part, name) for part in parts]
            return None if arrays[0] is None else np.concatenate(arrays)

        labels, names = whole("labels"), parts[0].class_names
        if parts[0].top:
            joined = cls(labels, names, top=(whole("predicted"), whole("confidence")))
        else:
            joined = cls.from_logits(whole("log_probs"), labels, names)
        return dataclasses.replace(joined, weights=whole("weights"), groups=whole("groups"))

    def take(self, rows: np.ndarray) -> "Predictions":
        """The examples at `rows [n]`."""
        return dataclasses.replace(
            self,
            labels=self.labels[rows],
            scores=None if self.scores is None else self.scores[:, rows],
            top=self.top and (self.top[0][rows], self.top[1][rows]),
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def sampled_as(self, other: "Predictions") -> "Predictions":
        """These predictions with the weights and groups of `other`, of the same N examples."""
        if self.weights is other.weights and self.groups is other.groups:
            return self
        return dataclasses.replace(self, weights=other.weights, groups=other.groups)

    def mean(self, values: np.ndarray) -> float:
        """The mean of `values [N]`, one for each example, by the examples' weights."""
        return float(np.average(np.asarray(values, np.float64), weights=self.weights))

    def totals(self, bins: np.ndarray, values: Any = 1.0, size: int = 0) -> np.ndarray:
        """The sum of `values [N]` in each of the `bins [N]`, by weights whose mean is 1."""
        weights = 1.0 if self.weights is None else self.weights / self.weights.mean()
        return np.bincount(bins, np.broadcast_to(values * weights, bins.shape), size)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def probs(self) -> np.ndarray:
        """The mean of the members' probabilities, `[N, K]`."""
        if self.are_logits:
            return np.exp(self.log_probs).clip(max=1)
        return average_members(self._scores)

    @functools.cached_property
    def log_probs(self) -> np.ndarray:
        """The log of `probs`, `[N, K]`. From logits it stays exact where `probs` rounds to 0."""
        return self.reduce_members(average_logs)

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        """The most probable class `[N]`; the first, in a tie."""
        return self.top[0] if self.top else self.probs.argmax(-1)

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability `[N]` of the predicted class."""
        return self.top[1] if self.top else self.probs.max(-1)

    @property
    def right(self) -> np.ndarray:
        """Whether each predicted class is the label, `[N]`."""
        return self.predicted == self.labels

    @property
    def gaps(self) -> np.ndarray:
        """Confidence minus being right, `[N]`. Its mean is positive if over-confident."""
        return self.confidence.astype(np.float64) - self.right

    @property
    def members(self) -> list["Predictions"]:
        """Each member's own predictions."""
        return [dataclasses.replace(self, scores=member[None]) for member in self._scores]

    def top_labels(self) -> "Predictions":
        """Only what ECE and accuracy need, in a K-th of the memory."""
        top = self.predicted, self.confidence
        return dataclasses.replace(self, scores=None, are_logits=False, top=top)

    def reduce_members(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Maps the members' log-probabilities `[M, n, K]` to `[n, ...]`, a few rows at a time."""
        step = max(_VALUES_PER_CHUNK // self._scores[:, 0].size, 1)
        chunks = (self._scores[:, start : start + step] for start in range(0, len(self), step))
        with np.errstate(divide="ignore"):
            logs = map(log_softmax if self.are_logits else np.log, chunks)
            return np.concatenate([function(chunk) for chunk in logs])

    @property
    def _scores(self) -> np.ndarray:
        if self.scores is None:
            raise InputError("This needs every class's probability, and has only top labels.")
        return self.scores


def checked_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    """`labels [N]` as integers, refused unless each is a whole number from 0 to `classes` − 1."""
    stray = ~np.isin(labels, np.arange(classes))
    if stray.any():
        raise InputError(
            f"Row {stray.argmax()} has the label {labels[stray.argmax()]}, and labels must be "
            f"from 0 to {classes - 1}. Drop unlabelled rows, and count classes from 0."
        )
    return labels if labels.dtype.kind in "iu" else labels.astype(np.int32)


def model_digest(text: str) -> str:
    """A model's digest, from a `text` that tells it from others."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
