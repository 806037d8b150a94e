"""What every calibrator has."""

import abc
import dataclasses
import json
from typing import Any, ClassVar, Self

import numpy as np

from camix.metrics.predictions import Predictions


class Calibrator(abc.ABC):
    """Subclass this as a frozen dataclass whose fields are its settings and its fitted values.

    Fields are numbers, text or arrays, so that it can be saved as JSON.
    """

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
