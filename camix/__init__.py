"""Calibrated ensembles in JAX: BatchEnsemble, Mixup and CAMixup.

docs/api.md lists the public names. They load on first use, so that `import camix` is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from camix.errors import InputError, TrainingError

if TYPE_CHECKING:
    from camix import augment, data, losses, metrics, models, optim, posterior, posthoc, report
    from camix.metrics import ece
    from camix.posthoc.calibration import Calibration
    from camix.posthoc.fitting import calibrate
    from camix.runs.adapt import adapt
    from camix.runs.combine import combine
    from camix.runs.config import default_config, load_config
    from camix.runs.learners.learner import Learner
    from camix.runs.load import load
    from camix.runs.run import train
    from camix.runtime.process import configure
    from camix.scoring.scorecard import score
    from camix.sweep.experiment import Experiment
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
    "Calibration": "posthoc.calibration",
    "Experiment": "sweep.experiment",
    "Learner": "runs.learners.learner",
    "Recipe": "training.recipe",
    "Trainer": "trainer",
    "adapt": "runs.adapt",
    "calibrate": "posthoc.fitting",
    "combine": "runs.combine",
    "configure": "runtime.process",
    "default_config": "runs.config",
    "ece": "metrics",
    "load": "runs.load",
    "load_config": "runs.config",
    "score": "scoring.scorecard",
    "train": "runs.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"camix.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"camix.{name}")
    raise AttributeError(f"module 'camix' has no attribute {name!r}")
