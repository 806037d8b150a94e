"""Calibrators: maps from predictions to better calibrated ones, fitted after training."""

from camix import plugins
from camix.errors import InputError
from camix.posthoc.calibrator import Calibrator, Temperature, Unchanged
from camix.posthoc.isotonic import Isotonic
from camix.posthoc.linear import Matrix, Platt, Vector

__all__ = ["Calibrator", "Temperature"]

CALIBRATORS: dict[str, type[Calibrator]] = {
    "none": Unchanged,
    "temperature": Temperature,
    "vector": Vector,
    "matrix": Matrix,
    "isotonic": Isotonic,
    "platt": Platt,
}


def find_calibrator(name: str) -> Calibrator:
    """A built-in calibrator, or the one that `FILE.py:NAME` is or returns, not yet fitted."""
    return plugins.find_made("calibrator", name, CALIBRATORS, Calibrator)  # type: ignore[type-abstract]


def calibrator_class(name: str) -> type[Calibrator]:
    """The class of the calibrator `name`. That may come from a file, so nothing is called."""
    found = plugins.find("method", name, CALIBRATORS)
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Calibrator):
        raise InputError(f"{plugins.plain_name(name)} must be a camix.posthoc.Calibrator.")
    return kind
