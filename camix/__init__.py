"""Calibrated ensembles in JAX: BatchEnsemble, Mixup and CAMixup.

docs/api.md lists the public names. They load on first use, so that `import camix` is quick and the
research core needs nothing of `tools/`. Type checkers find them in `__init__.pyi`.
"""

import importlib
from typing import Any

__version__ = "0.3.0"

_PACKAGES = (
    "augment",
    "data",
    "losses",
    "metrics",
    "models",
    "optim",
    "posterior",
    "posthoc",
    "report",
)
_HOMES = {
    "Calibration": "tools.calibration.calibration",
    "Experiment": "sweep.experiment",
    "InputError": "errors",
    "Learner": "runs.learner",
    "Recipe": "training.recipe",
    "Trainer": "trainer",
    "TrainingError": "errors",
    "adapt": "tools.adaptation.adapt",
    "calibrate": "tools.calibration.fitting",
    "combine": "runs.from_runs",
    "configure": "runtime.process",
    "default_config": "runs.config",
    "ece": "metrics",
    "load": "tools.predict.classifier",
    "load_config": "runs.config",
    "score": "tools.calibration.scorecard",
    "train": "runs.run",
}
__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"camix.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"camix.{name}")
    raise AttributeError(f"module 'camix' has no attribute {name!r}")
