"""What every learner has."""

import abc
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from etils import epath

from camix.data.dataset import Dataset
from camix.errors import InputError
from camix.runtime import hosts
from camix.training.checkpoints import Checkpoints
from camix.training.folds import fold_datasets, pooled
from camix.training.journal import Journal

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

    def work(self, dataset: Dataset) -> float:
        """A number in proportion to its training time, for an experiment's estimate."""
        return len(dataset.train)

    @classmethod
    def ignores(cls, settings: Mapping[str, Any]) -> list[str]:
        """The beginnings of the config keys that cannot affect it, given the dotted `settings`."""
        return ["forest.", "ensemble.", "mixing.", "augment.", "train."]
