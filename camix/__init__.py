"""Calibrated ensembles in JAX: BatchEnsemble, Mixup and CAMixup.

docs/api.md lists the public names. They load on first use, so that `import camix` is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from camix.errors import InputError, TrainingError

if TYPE_CHECKING:
    from camix import augment, data, losses, metrics, models, optim, posterior, posthoc, report
    from camix.metrics import ece
    from camix.runs.combine import combine
    from camix.runs.config import default_config, load_config
    from camix.runs.learner import Learner
    from camix.runs.run import train
    from camix.runtime.process import configure
    from camix.sweep.experiment import Experiment
    from camix.tools.adaptation.adapt import adapt
    from camix.tools.calibration.calibration import Calibration
    from camix.tools.calibration.fitting import calibrate
    from camix.tools.calibration.scorecard import score
    from camix.tools.predict.classifier import load
    from camix.trainer import Trainer
    from camix.training.recipe import Recipe

__version__ = "0.3.0"
__all__ = [
    "Calibration",
    "Experiment",
    "InputError",
    "Learner",
    "Recipe",
    "Trainer",
    "TrainingError",
    "adapt",
    "augment",
    "calibrate",
    "combine",
    "configure",
    "data",
    "default_config",
    "ece",
    "load",
    "load_config",
    "losses",
    "metrics",
    "models",
    "optim",
    "posterior",
    "posthoc",
    "report",
    "score",
    "train",
]

_HOMES = {
    "Calibration": "tools.calibration.calibration",
    "Experiment": "sweep.experiment",
    "Learner": "runs.learner",
    "Recipe": "training.recipe",
    "Trainer": "trainer",
    "adapt": "tools.adaptation.adapt",
    "calibrate": "tools.calibration.fitting",
    "combine": "runs.combine",
    "configure": "runtime.process",
    "default_config": "runs.config",
    "ece": "metrics",
    "load": "tools.predict.classifier",
    "load_config": "runs.config",
    "score": "tools.calibration.scorecard",
    "train": "runs.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"camix.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"camix.{name}")
    raise AttributeError(f"module 'camix' has no attribute {name!r}")
