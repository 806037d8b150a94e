"""What made a set of predictions, as a file that camix writes says in its column `made_by`."""

import re
import weakref
from typing import Any, NamedTuple

import numpy as np

import camix

COLUMN = "made_by"
RAW, SCALED = "none", "temperature"
_TEXT = re.compile(r"\s*camix\s+\S+\s+model=(\w*)\s+calibration=(\w*)\s*")


class Origin(NamedTuple):
    """Each field is empty where it is not known.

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
    """Whether two digests agree as far as both go. Format 2 knew the start of a combined run's."""
    return first.startswith(second) or second.startswith(first)


_of_arrays: dict[int, Origin] = {}  # By an array's id, for as long as it lives.


def noted(probs: np.ndarray, origin: Origin) -> np.ndarray:
    """A plain array of `probs` whose origin is known again if a caller hands it back to camix."""
    own = probs if probs.base is None else probs.copy()
    _of_arrays[id(own)] = origin
    weakref.finalize(own, _of_arrays.pop, id(own), None)
    return own


def origin_of(scores: Any) -> Origin:
    """That of an array which was `noted`, or of a slice of one. A copy's is unknown."""
    owner = scores.base if isinstance(scores, np.ndarray) and scores.base is not None else scores
    return _of_arrays.get(id(owner), Origin())
