"""Posteriors: which weights predict, when those of the last step are not the only choice."""

from camix.posterior.ivon_samples import IvonSamples
from camix.posterior.laplace import Laplace
from camix.posterior.posterior import Clock, Combined, Posterior, refit_norm
from camix.posterior.snapshots import Snapshots
from camix.posterior.swa import SWA, SWAG
from camix.trained import Trained

__all__ = [
    "SWA",
    "SWAG",
    "Clock",
    "IvonSamples",
    "Laplace",
    "Posterior",
    "Snapshots",
    "Trained",
    "refit_norm",
]

POSTERIORS = {
    "none": Posterior,
    "swa": SWA,
    "swag": SWAG,
    "snapshots": Snapshots,
    "laplace": Laplace,
    "ivon": IvonSamples,
    "combined": Combined,
}
