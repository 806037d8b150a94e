"""What every calibrator has, and the simplest: temperature scaling (Guo et al., 2017)."""

import abc
import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from camix.metrics.evaluator import fit_temperature, is_on_a_bound
from camix.metrics.predictions import Predictions
from camix.metrics.scores import log_softmax

# Accuracy on this many examples is uncertain by up to 7 points, which is more than most gaps.
FEWEST_EXAMPLES = 200
_SIGNIFICANT_GAIN = 1.92  # In nats: half the 95% point of χ² with one degree of freedom.
_FEWEST_MISTAKES = 5


class Calibrator(abc.ABC):
    """Subclass this as a frozen dataclass whose fields are its settings and its fitted values.

    Fields are numbers, text or arrays, so that it can be saved as JSON. One whose `fit` heeds
    `Predictions.weights` says so with `uses_weights = True`; others are refused weighted examples.
    """

    uses_weights: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @abc.abstractmethod
    def fit(self, predictions: Predictions) -> Self:
        """A copy that is fitted to `predictions`, which should be of examples held out."""

    @abc.abstractmethod
    def apply(self, predictions: Predictions) -> Predictions:
        """The calibrated predictions for the same N examples, as one member `[1, N, K]`."""

    def to_json(self) -> str:
        """The fields as a JSON object, with arrays as lists."""
        return json.dumps(dataclasses.asdict(self), default=lambda x: np.asarray(x).tolist())

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The calibrator that `to_json` saved. Lists become arrays."""
        fields = json.loads(text).items()
        return cls(**{key: np.array(x) if isinstance(x, list) else x for key, x in fields})


class Scaling(Calibrator):
    """A calibrator that is a function of the ensemble's log-probabilities. It can be exported."""

    uses_weights = True

    @abc.abstractmethod
    def scale(self, log_probs: Any) -> Any:
        """The calibrated logits `[N, K]` for `log_probs [N, K]`, as NumPy or JAX arrays."""

    def apply(self, predictions: Predictions) -> Predictions:
        """`predictions` with logits `[1, N, K]` that are scaled after averaging the members."""
        logits = self.scale(predictions.log_probs)
        return dataclasses.replace(predictions, scores=np.asarray(logits)[None], are_logits=True)


@dataclasses.dataclass(frozen=True)
class Unchanged(Scaling):
    """Leaves the ensemble's probabilities as they are."""

    def fit(self, predictions: Predictions) -> Self:
        """Itself."""
        return self

    def apply(self, predictions: Predictions) -> Predictions:
        """The members' mean `[1, N, K]`."""
        if predictions.are_logits:
            return super().apply(predictions)
        return dataclasses.replace(predictions, scores=predictions.probs[None])

    def scale(self, log_probs: Any) -> Any:
        """`log_probs [N, K]`."""
        return log_probs


@dataclasses.dataclass(frozen=True)
class Temperature(Scaling):
    """Divides the log of the ensemble's mean probabilities by one number, fitted to NLL.

    It gives softmax(log p / T), which changes confidence and never the predicted class (Guo et al.,
    2017, https://arxiv.org/abs/1706.04599). The mass `smoothing` is then spread evenly over the
    classes.

    >>> sharp = Predictions.from_probs([[0.9, 0.1]] * 4, labels=[0, 0, 0, 1])
    >>> Temperature().fit(sharp).apply(sharp).confidence.round(2)
    array([0.75, 0.75, 0.75, 0.75])
    """

    temperature: float = 1.0
    smoothing: float = 0.0

    def fit(self, predictions: Predictions) -> Self:
        """The temperature from 0.05 to 20 with the least NLL on `predictions`."""
        found = fit_temperature(predictions.log_probs, predictions.labels, predictions.weights)
        return dataclasses.replace(self, temperature=float(found))

    def scale(self, log_probs: Any) -> Any:
        """The calibrated logits `[N, K]` for an ensemble's `log_probs [N, K]`."""
        if not self.smoothing:
            return log_probs / self.temperature
        xp = log_probs.__array_namespace__()
        probs = xp.exp(log_softmax(log_probs / self.temperature))
        return xp.log((1 - self.smoothing) * probs + self.smoothing / log_probs.shape[-1])

    def caveat(self, examples: int) -> str:
        """Why not to trust this temperature, given on how many `examples` it was fitted; or ""."""
        if examples < FEWEST_EXAMPLES:
            return (
                f"The temperature was fitted on only {examples} examples, too few to trust: it can "
                f"raise ECE. Give validation {FEWEST_EXAMPLES} or more, through data.validation "
                "or more data."
            )
        if is_on_a_bound(self.temperature):
            return f"The temperature ended on its bound, {self.temperature:.3g}. Do not trust it."
        return ""


def is_supported(temperature: float, validation: Mapping[str, Any]) -> bool:
    """Whether a run's `validation` entry is evidence enough for the `temperature` fitted to it.

    On few examples it must pass a likelihood-ratio test at 5%, and one that raises confidence must
    also have met some mistakes. One on its lower bound only says that there were none.
    """
    count = validation.get("effective_n", validation["n"])
    if temperature < 1 and is_on_a_bound(temperature):
        return False
    if count >= FEWEST_EXAMPLES:
        return True
    gain = count * (validation["nll"] - validation["scaled"]["nll"])
    mistakes = round(count * (1 - validation["accuracy"]))
    return gain > _SIGNIFICANT_GAIN and (temperature > 1 or mistakes >= _FEWEST_MISTAKES)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences the warning of a temperature on its bound, for fits that are only intermediate."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The temperature ended on its bound")
        yield
