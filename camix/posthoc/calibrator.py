"""What every calibrator has."""

import abc
import dataclasses
import json
from typing import Any, ClassVar, Self

import numpy as np

from camix.metrics.predictions import Predictions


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
