"""Which examples a run has used, and for what; and its data, read again as the run read it."""

import contextlib
import warnings
from typing import Any, NamedTuple

import numpy as np

from camix.data import example_hashes
from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.plugins.sources import UntrustedCode
from camix.runs import assemble, migrations
from camix.runs.folder import SEEN, RunFolder
from camix.runs.identity import Config
from camix.runs.record import Record, policy_used_validation


class MissingData(InputError):
    """A run's training data is needed again, and is gone or has changed."""


class Exposure(NamedTuple):
    """The hashes of the examples that a model has met, by what it did with them.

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

    def continued(self, config: Config, dataset: Dataset) -> "Exposure":
        """After a run of `config` on `dataset`, whose earlier runs had this one."""
        trained, validation, holdout = (
            example_hashes.to_keep(dataset.hashes[part], config.data.copies)
            if part in dataset.hashes
            else example_hashes.NOTHING
            for part in ("train", "validation", "holdout")
        )
        steered = validation if config.policy_reads_validation else example_hashes.NOTHING
        found = Exposure(trained, steered, validation, holdout)
        return Exposure.joined(found, Exposure(self.trained, self.steered))

    def split_keys(self) -> dict[str, bytes]:
        """What `assemble.dataset` needs, to keep a later run's held-out examples new to it."""
        found = {"earlier": self.trained, "steered": self.steered}
        return {key: x.tobytes() for key, x in found.items() if len(x)}


def begin_exposure(folder: RunFolder, config: Config, dataset: Dataset, earlier: Exposure) -> None:
    """Records what a run of `config` will meet, after `earlier` runs."""
    held = dataset.hashes.get("holdout", np.empty((0, 1), np.uint64))
    rows = np.flatnonzero(example_hashes.are_among(held, earlier.steered))
    save_exposure(folder, earlier.continued(config, dataset), earlier, rows)


def save_exposure(
    folder: RunFolder, exposure: Exposure, earlier: Exposure, steered_rows: np.ndarray
) -> None:
    """Writes `SEEN`, with what the splits were kept from, and the holdout's `steered_rows`."""
    before = {"earlier": earlier.trained, "steered_earlier": earlier.steered}
    folder.write_predictions("seen", **exposure._asdict(), **before, in_holdout=steered_rows)


def _saved(folder: RunFolder) -> dict[str, np.ndarray]:
    """The arrays of `SEEN`, if the run has that file."""
    if not folder.has(SEEN):
        return {}
    steering = folder.predictions("steering", "marks") if folder.has(migrations.STEERING) else {}
    return migrations.upgraded_exposure(folder.predictions("seen", "earlier"), steering)


def exposure_of(
    folder: RunFolder, overrides: dict[str, Any] | None = None, reads_data: bool = False
) -> Exposure:
    """What the run's model has met.

    Where its record lacks the held-out examples, they are found from its data if it `reads_data`.
    Where it has no record, or one that takes equal inputs for the same, its data is always read.
    """
    saved, config = _saved(folder), folder.config()
    known = Exposure(**{name: saved[name] for name in Exposure._fields if name in saved})
    if "validation" in saved:
        return known
    if saved and config.data.copies != "apart":
        with contextlib.suppress(InputError):
            return known.continued(config, dataset_of(folder, overrides)) if reads_data else known
        return known
    source = config.train.init_from
    if source and not RunFolder(source).finished:
        raise MissingData(f"The run started from {source}, which is now gone or unfinished.")
    earlier = exposure_of(RunFolder(source)) if source else Exposure()
    found = earlier.continued(config, dataset_of(folder, overrides))
    steered = found.validation if policy_used_validation(folder) else example_hashes.NOTHING
    return Exposure.joined(found, Exposure(steered=steered))


def earlier_of(folder: RunFolder) -> Exposure:
    """What the run's earlier runs had met when it began, as far as that decided its splits."""
    saved = _saved(folder)
    return Exposure(*(saved.get(x, example_hashes.NOTHING) for x in ("earlier", "steered_earlier")))


def holdout_rows_read_by_policy(folder: RunFolder) -> np.ndarray:
    """The rows of the run's holdout that an earlier run's mixing policy read as its validation."""
    return _saved(folder).get("in_holdout", np.empty(0, int))


def uses_of(
    folder: RunFolder, own: np.ndarray, overrides: dict[str, Any] | None = None
) -> Exposure:
    """For each use, whether each of a file's examples `[N]` had it, by their `own` hashes.

    With `overrides`, `exposure_of` may read the run's data again. Nothing can tell for a run that
    needs its data and has lost it. It must still open, so that warns.
    """
    try:
        exposure = exposure_of(folder, overrides, reads_data=overrides is not None)
    except MissingData as error:
        warnings.warn(f"{error} So its training examples cannot be recognised.", stacklevel=1)
        exposure = Exposure()
    return Exposure(*(example_hashes.are_among(own, each) for each in exposure))


def keys_as_begun(folder: RunFolder) -> dict[str, Any]:
    """What `assemble.dataset` needs beside the config, to split the data as this run did."""
    record = Record.of(folder)
    earlier = earlier_of(folder) if record.started_from or record.taught_by else Exposure()
    return migrations.data_keys(record.format, bool(record.pretrained)) | earlier.split_keys()


def dataset_of(folder: RunFolder, overrides: dict[str, Any] | None = None) -> Dataset:
    """The data that the run was trained on. It is refused if it has changed."""
    config, record = folder.config(overrides), Record.of(folder)
    keys = assemble.data_keys(config, record.pretrained_at(config.model.pretrained))
    try:
        dataset = assemble.dataset(
            **keys | keys_as_begun(folder), pixel_range=record.data.pixel_range
        )
    except UntrustedCode:
        raise
    except InputError as error:
        raise MissingData(f"The run's training data is needed once more. {error}") from error
    if not record.data.is_same_data(dataset.info):
        raise MissingData(f"The data has changed since {folder.path} was trained. Restore it.")
    return dataset
