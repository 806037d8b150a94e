"""A run's data, read again as the run read it: which examples it has used, and their like."""

import contextlib
import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from camix.data import example_hashes
from camix.data.dataset import Dataset
from camix.data.source import NONE
from camix.errors import InputError
from camix.plugins.sources import UntrustedCode
from camix.runs import assemble, record
from camix.runs.folder import FAMILIAR, SEEN, STEERING, RunFolder
from camix.runs.model import Model
from camix.runs.novelty import Familiar
from camix.runs.registry import EARLIER
from camix.runtime import hosts


class Exposure(NamedTuple):
    """The marks of the examples that a model has met, by what it did with them.

    Attributes:
        trained: it has trained on these, in its own run or one before.
        steered: a mixing policy has read these, in its own run or one before.
        validation: its temperature is fitted to these, and so is a calibration of the run.
        holdout: such a calibration takes its guarantees from these.
    """

    trained: np.ndarray = example_hashes.NOTHING
    steered: np.ndarray = example_hashes.NOTHING
    validation: np.ndarray = example_hashes.NOTHING
    holdout: np.ndarray = example_hashes.NOTHING

    @classmethod
    def joined(cls, *each: "Exposure") -> "Exposure":
        """That of a model which is made of models with `each`."""
        return cls(*(example_hashes.union(*own) for own in zip(cls(), *each, strict=True)))

    def continued(self, config: ConfigDict, dataset: Dataset) -> "Exposure":
        """After a run of `config` on `dataset`, whose earlier runs had this one."""
        own = {k: example_hashes.to_keep(x, config.data.copies) for k, x in dataset.hashes.items()}
        trained, validation, holdout = (
            own.get(part, example_hashes.NOTHING) for part in ("train", "validation", "holdout")
        )
        steered = validation if record.policy_reads_validation(config) else example_hashes.NOTHING
        found = Exposure(trained, steered, validation, holdout)
        return Exposure.joined(found, Exposure(self.trained, self.steered))

    def split_keys(self) -> dict[str, bytes]:
        """What `assemble.dataset` needs, to keep a later run's held-out examples new to it."""
        found = {"earlier": self.trained, "steered": self.steered}
        return {key: x.tobytes() for key, x in found.items() if len(x)}


def begin_exposure(
    folder: RunFolder, config: ConfigDict, dataset: Dataset, earlier: Exposure
) -> None:
    """Records what a run of `config` will meet, after `earlier` runs."""
    held = dataset.hashes.get("holdout", np.empty((0, 1), np.uint64))
    rows = np.flatnonzero(example_hashes.are_among(held, earlier.steered))
    save_exposure(folder, earlier.continued(config, dataset), earlier, rows)


def save_exposure(
    folder: RunFolder, exposure: Exposure, earlier: Exposure, steered_rows: np.ndarray
) -> None:
    """Writes `SEEN`, with what the run's splits were kept from, and its `steered_in_holdout`."""
    before = {"earlier": earlier.trained, "steered_earlier": earlier.steered}
    folder.write_predictions("seen", **exposure._asdict(), **before, in_holdout=steered_rows)


def exposure_of(
    folder: RunFolder, overrides: dict[str, Any] | None = None, reads_data: bool = False
) -> Exposure:
    """What the run's model has met.

    Format 1 recorded nothing, so its data is read again. Format 2 recorded no held-out examples,
    and knew equal inputs for the same. Its data is read if that matters, or if it `reads_data`.
    """
    saved = folder.predictions("seen", "earlier") if folder.has(SEEN) else {}
    if "trained" in saved:
        return Exposure(*map(saved.__getitem__, Exposure._fields))
    config, known = folder.config(), Exposure()
    if saved and config.data.copies != "apart":
        steered = folder.predictions("steering", "marks")["marks"] if folder.has(STEERING) else ()
        known = Exposure(saved["marks"], np.array(steered, np.uint64))
        with contextlib.suppress(InputError):
            return known.continued(config, dataset_of(folder, overrides)) if reads_data else known
        return known
    if source := config.train.init_from:
        known = exposure_of(RunFolder.of_finished_run(source))
    found = known.continued(config, dataset_of(folder, overrides))
    steered = found.validation if record.policy_used_validation(folder) else example_hashes.NOTHING
    return Exposure.joined(found, Exposure(steered=steered))


def earlier_of(folder: RunFolder) -> Exposure:
    """What the run's earlier runs had met when it began, as far as that decided its splits."""
    saved = folder.predictions("seen", "earlier") if folder.has(SEEN) else {}
    return Exposure(
        *(saved.get(name, example_hashes.NOTHING) for name in ("earlier", "steered_earlier"))
    )


def steered_in_holdout(folder: RunFolder) -> np.ndarray:
    """The rows of the run's holdout that an earlier run's mixing policy read as its validation."""
    names = [name for name in ("seen", "steering") if folder.has(f"predictions/{name}.npz")]
    saved = (folder.predictions(x, "earlier" if x == "seen" else "marks") for x in names)
    return next((x["in_holdout"] for x in saved if "in_holdout" in x), np.empty(0, int))


def uses_of(
    folder: RunFolder, own: np.ndarray, overrides: dict[str, Any] | None = None
) -> Exposure:
    """For each use, whether each of a file's examples `[N]` had it, from `marks.of_examples`.

    With `overrides`, a run of format 2 has its data read again. Nothing can tell for a run that
    needs its data and has lost it. It must still open, so that warns.
    """
    try:
        exposure = exposure_of(folder, overrides, reads_data=overrides is not None)
    except InputError as error:
        if folder.has(SEEN):
            folder.predictions("seen", "earlier")  # Damage is an error.
        if isinstance(error, UntrustedCode):
            raise
        warnings.warn(f"{error} So its training examples cannot be recognised.", stacklevel=1)
        exposure = Exposure()
    return Exposure(*(example_hashes.are_among(own, each) for each in exposure))


def keys_as_begun(folder: RunFolder, has_pretrained: bool) -> dict[str, Any]:
    """What `assemble.dataset` needs beside the config, to split the data as this run did."""
    if folder.read("run.json")["format"] == 1:  # It knew no groups, and few copies.
        copies = {"trusts_given": True} if has_pretrained else {"copies": "apart"}
        return {"group_column": NONE, "weight_column": NONE, **copies}
    has_earlier = folder.read("run.json").keys() & EARLIER.values() and folder.has(SEEN)
    return {**earlier_of(folder).split_keys()} if has_earlier else {}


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
