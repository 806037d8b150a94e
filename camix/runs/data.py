"""A run's data, read again as the run read it: what the run has seen, and what is like that."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from camix.data import marks
from camix.data.dataset import Dataset
from camix.data.groups import NONE
from camix.errors import InputError
from camix.evaluation.classifier import Model
from camix.evaluation.novelty import Familiar
from camix.plugins.trust import UntrustedCode
from camix.runs import assemble, record
from camix.runs.folder import FAMILIAR, SEEN, STEERING, RunFolder
from camix.runs.registry import EARLIER
from camix.runtime import hosts


def keys_as_begun(folder: RunFolder, has_pretrained: bool) -> dict[str, Any]:
    """What `assemble.dataset` needs beside the config, to split the data as this run did."""
    if folder.read("run.json")["format"] == 1:  # It knew no groups, and few copies.
        copies = {"trusts_given": True} if has_pretrained else {"copies": "apart"}
        return {"group_column": NONE, "weight_column": NONE, **copies}
    has_earlier = folder.read("run.json").keys() & EARLIER.values() and folder.has(SEEN)
    return {"earlier": _saved(folder)["earlier"].tobytes()} if has_earlier else {}


def dataset_of(folder: RunFolder, overrides: dict[str, Any] | None = None) -> Dataset:
    """The data that the run was trained on. It is refused if it has changed."""
    config, info = folder.config(overrides), record.data_of(folder)
    pretrained = record.pretrained_of(folder, config.model.pretrained)
    keys = assemble.data_keys(config, pretrained) | keys_as_begun(folder, bool(pretrained))
    try:
        dataset = assemble.dataset(**keys, pixel_range=info.pixel_range)
    except UntrustedCode:
        raise
    except InputError as error:
        raise InputError(f"The run's training data is needed once more. {error}") from error
    if not info.is_same_data(dataset.info):
        raise InputError(f"The data has changed since {folder.path} was trained. Restore it.")
    return dataset


def seen_by(folder: RunFolder, overrides: dict[str, Any] | None = None) -> np.ndarray:
    """The marks of all that the run's model has trained on, in this run or one before it.

    A run of format 1 kept none, so its data is read again.
    """
    if folder.has(SEEN):
        return _saved(folder)["marks"]
    source = folder.config().train.init_from
    earlier = [seen_by(RunFolder.of_finished_run(source))] if source else []
    return marks.union(dataset_of(folder, overrides).seen, *earlier)


def steering_of(folder: RunFolder) -> np.ndarray:
    """The marks of all that a mixing policy has read, in this run or one before it."""
    if folder.has(STEERING):
        return folder.predictions("steering", "marks")["marks"]
    source = folder.config().train.init_from
    found = [steering_of(RunFolder.of_finished_run(source))] if source else []
    if record.is_steered(folder):
        found.append(dataset_of(folder).held_out_marks.get("validation", marks.NOTHING))
    return marks.union(*found)


def _saved(folder: RunFolder) -> dict[str, np.ndarray]:
    return folder.predictions("seen", "marks", "earlier")


def were_seen(
    folder: RunFolder, own: np.ndarray, overrides: dict[str, Any] | None = None
) -> np.ndarray:
    """Whether each example `[N]`, of the marks `own [N, C]`, is one that the run has trained on.

    Nothing can tell for a run of format 1 whose data is gone. It must still open, so that warns.
    """
    try:
        return marks.are_among(own, seen_by(folder, overrides))
    except InputError as error:
        if folder.has(SEEN) or isinstance(error, UntrustedCode):
            raise
        warnings.warn(f"{error} So its training examples cannot be recognised.", stacklevel=1)
        return np.zeros(len(own), bool)


def familiar_of(folder: RunFolder, model: Model, overrides: dict | None = None) -> Familiar:
    """What the training data looks like to `model`, which is the one that `folder` holds."""
    if folder.has(FAMILIAR):
        saved = folder.predictions("familiar", *Familiar._fields)
        return Familiar(*map(saved.__getitem__, Familiar._fields))
    dataset = dataset_of(folder, overrides)
    # Its images in memory are framed already.
    predictor = dataclasses.replace(model.trained.predictor, framing=dataset.framing)
    variables = predictor.devices.replicate(model.trained.variables)
    found = Familiar.of(
        dataset, np.asarray if model.encoder else lambda x: predictor.outputs(variables, x)[1]
    )
    keep(folder, "familiar", found._asdict())
    return found


def keep(folder: RunFolder, name: str, arrays: dict[str, np.ndarray]) -> None:
    """Saves what was computed from the run's data, unless its folder cannot be written."""
    try:
        hosts.on_writer(lambda: folder.write_predictions(name, **arrays))
    except InputError as error:
        warnings.warn(f"{error} Until then it is computed each time.", stacklevel=1)
