"""What a model's training data looks like to it, to tell when an input is something else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.metrics import scores

MOST_EXAMPLES = 10_000  # Of each split.
_MOST_VALUES = 2**24


class Familiar(NamedTuple):
    """Features `[n, F]` of training examples, and the distances from them of unseen ones `[N]`."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, features: Callable[[Any], np.ndarray]) -> "Familiar":
        """From a run's data, and the function that gives the `features` of a split's inputs."""
        most = min(MOST_EXAMPLES, _MOST_VALUES // features(_first(dataset.train)).shape[1])

        def sample(split: Split) -> tuple[np.ndarray, np.ndarray]:
            rows = np.sort(np.random.RandomState(0).permutation(len(split))[:most])
            return rows, features(split.take(rows).inputs)

        rows, found = sample(dataset.train)
        training = scores.unit_length(found).astype(np.float16)
        if dataset.folds is None:
            pairs = [(sample(dataset.held_out["validation"])[1], training)]
        else:
            folds = dataset.folds[rows]
            pairs = [(found[folds == fold], training[folds != fold]) for fold in np.unique(folds)]
        validation = np.concatenate([scores.neighbour_distance(*pair) for pair in pairs])
        test = scores.neighbour_distance(sample(dataset.held_out["test"])[1], training)
        return cls(training, validation, test)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """How far `[N]` each of `features [N, F]` is from the training data."""
        return scores.neighbour_distance(features, self.training)


def separation(
    familiar: tuple[np.ndarray, np.ndarray], strangers: tuple[np.ndarray, np.ndarray]
) -> dict[str, dict[str, float]]:
    """AUROC and FPR95 of each score, from each side's logits `[M, N, K]` and distances."""
    ours, theirs = (
        scores.uncertainty_scores(logits) | {"distance": distances}
        for logits, distances in (familiar, strangers)
    )
    measures = {"auroc": scores.auroc, "fpr95": scores.fpr95}
    return {x: {name: f(ours[x], theirs[x]) for name, f in measures.items()} for x in ours}


def _first(split: Split) -> Any:
    return split.take(np.arange(1)).inputs
