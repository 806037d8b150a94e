"""What every learner has, and cross-validation for any of them."""

import abc
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from etils import epath

from camix.data.dataset import Dataset
from camix.data.splits import stratified_order
from camix.errors import InputError
from camix.runs.journal import Checkpoints, Journal
from camix.runtime import hosts

Predict = Callable[[Any], np.ndarray]


class Learner(abc.ABC):
    """Data in, predictions out. Subclass this as a frozen dataclass, set by `model.options.NAME`.

    `model.name` names a learner in place of a backbone. Its run keeps predictions and no model.
    """

    predicts_training_set: ClassVar[bool] = False

    @abc.abstractmethod
    def fit(self, dataset: Dataset, seed: int, journal: Journal) -> Predict:
        """Learns from `dataset.train`, and returns a function from inputs to logits.

        That maps a split's `inputs [N, ...]` to `[M, N, K]`, or to `[N, K]` for one member.
        `journal` keeps the log and checkpoints of a learner that can resume.
        """

    def cross_validate(
        self, dataset: Dataset, seed: int, journal: Journal
    ) -> tuple[Predict, np.ndarray]:
        """As `fit`, for data in folds; with each training example's logits from the other folds."""
        logits = []
        for fold in fold_datasets(dataset):
            with tempfile.TemporaryDirectory() as name:
                scratch = Journal(epath.Path(name), Checkpoints(epath.Path(name, "checkpoints")))
                logits.append(self.fit(fold, seed, scratch)(fold.held_out["validation"].inputs))
        return self.fit(dataset, seed, journal), pooled(dataset, logits)

    def check(self, dataset: Dataset) -> None:
        """Raises `InputError` for data that it cannot learn from."""
        if not isinstance(dataset.train.inputs, np.ndarray):
            raise InputError(f"{type(self).__name__} needs data in memory (data.stream=false).")

    def count_devices(self, dataset: Dataset) -> int:
        """How many devices it will use. It raises `InputError` if these ones will not do."""
        if hosts.has_peers():
            raise InputError(f"{type(self).__name__} trains in one process, not on several hosts.")
        return 1

    def count_parameters(self, dataset: Dataset) -> int | None:
        """How many numbers it learns, if it can tell."""
        return None

    def count_flops(self, dataset: Dataset) -> dict[str, float]:
        """The operations of its "training", and of a "member" on one input, if it can tell."""
        return {}

    def work(self, dataset: Dataset) -> float:
        """A number in proportion to its training time, for an experiment's estimate."""
        return len(dataset.train)

    @classmethod
    def config_keys(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        """The config keys that set its fields of the same names, beside `model.options`."""
        return ()


def fold_datasets(dataset: Dataset) -> Iterator[Dataset]:
    """For each fold, the other folds to train on and itself as validation.

    All are cut to one size, which costs a few examples and lets them share their compilation.
    """
    folds, train = np.asarray(dataset.folds), dataset.train
    size = len(train) - np.bincount(folds).max()
    for fold in range(folds.max() + 1):
        rest = np.flatnonzero(folds != fold)
        rest = np.sort(rest[stratified_order(train.labels[rest])[-size:]])
        held_out = {"validation": train.take(np.flatnonzero(folds == fold))}
        yield dataclasses.replace(dataset, train=train.take(rest), held_out=held_out, folds=None)


def pooled(dataset: Dataset, logits: list[np.ndarray]) -> np.ndarray:
    """The folds' logits, each `[..., n, K]`, as `[..., N, K]` in the training set's order."""
    places = np.argsort(np.asarray(dataset.folds), kind="stable").argsort()
    return np.concatenate(logits, axis=-2)[..., places, :]
