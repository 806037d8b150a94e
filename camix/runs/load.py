"""From a finished run's folder to its trained model."""

import os
from typing import Any

from camix.data.dataset import framing_of
from camix.errors import InputError
from camix.evaluation.classifier import Classifier
from camix.runs import assemble, record, schema
from camix.runs.folder import RunFolder
from camix.runtime import process
from camix.training.checkpoints import DamagedCheckpoint
from camix.training.plan import Variables, check_fit


def load(workdir: str | os.PathLike[str], *, backbone: Any = None, kind: Any = None) -> Classifier:
    """The classifier that the run in `workdir` trained, from inputs `[N, ...]` to `[N, K]`.

    If its `backbone` or `kind` was a Python object of another process, pass that again.
    """
    folder = RunFolder.of_finished_run(workdir)
    settings, info = schema.flatten(folder.config()), record.data_of(folder)
    for key, method in {"model.name": backbone, "ensemble.method": kind}.items():
        settings[key] = settings[key] if method is None else schema.checked(key, method)
    process.drop_unshared_cache()
    architecture, result = assemble.architecture(settings), folder.read("result.json")
    variables = weights_of(folder)
    check_fit(architecture.shapes(info), variables, f"The weights in {folder.path}")
    framing = framing_of(info, settings["data.stream"])
    predictor = architecture.predictor(info, framing, settings["seed"])
    return Classifier(predictor, variables, info, result["temperature"], result["validation"]["n"])


def weights_of(folder: RunFolder) -> Variables:
    """A finished run's final Flax variables, on the host."""
    if not folder.checkpoints.folders():
        advice = f"{folder.advice('checkpoints')} --rerun"
        raise InputError(f"{folder.path} holds predictions, but no checkpoint. {advice}")
    try:
        return folder.checkpoints.variables(folder.config().train.epochs)
    except DamagedCheckpoint as error:
        raise InputError(f"{error} {folder.advice('checkpoints')}") from error
