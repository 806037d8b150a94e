"""Calibrators: maps from predictions to better calibrated ones, fitted after training."""

from camix import plugins
from camix.errors import InputError
from camix.posthoc.calibrator import Calibrator
from camix.posthoc.temperature import Temperature

__all__ = ["Calibrator", "Temperature"]

CALIBRATORS = {"temperature": Temperature}


def find_calibrator(name: str) -> Calibrator:
    """A built-in calibrator, or the one that `FILE.py:NAME` is or returns, not yet fitted."""
    found = plugins.find("calibrator", name, CALIBRATORS)
    calibrator = found() if callable(found) and plugins.takes_nothing(found) else found
    if not isinstance(calibrator, Calibrator):
        raise InputError(
            f"{plugins.plain_name(name)} must be a camix.posthoc.Calibrator, with a default for "
            "each field."
        )
    return calibrator
