"""A random forest on one-hot labels, with Mixup as folds appended to the training set."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from camix.augment.policies.camixup import decide
from camix.data.dataset import Dataset
from camix.errors import unknown
from camix.runs.journal import Journal
from camix.runs.learner import Learner, Predict

# A forest often gives a class no vote at all, which would make NLL infinite.
PROBABILITY_FLOOR = 1e-4
METHODS = ("none", "mixup", "camixup")


@dataclasses.dataclass(frozen=True)
class Forest(Learner):
    """scikit-learn's `RandomForestRegressor`, as one member. Fields are the `config_keys`."""

    trees: int = 10
    depth: int = 10
    folds: int = 0
    lambda_per: str = "fold"
    features: str = "all"
    method: str = "none"
    alpha: float = 1.0

    title = "Random forest"
    predicts_training_set = True

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise unknown("mixing.method for a forest:", self.method, METHODS)

    @classmethod
    def config_keys(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        """Its own keys and, if it makes folds, mixing's."""
        keys = "forest.trees", "forest.depth", "forest.features"
        if settings.get("mixing.method") == "none" or not settings.get("forest.folds"):
            return keys
        return *keys, "forest.folds", "forest.lambda_per", "mixing.method", "mixing.alpha"

    def fit(self, dataset: Dataset, seed: int, journal: Journal) -> Predict:
        """Fits the training set and its folds. The result maps `[N, ...]` to logits `[N, K]`."""
        rows, labels = _rows(dataset.train.inputs), dataset.train.labels
        targets = np.eye(len(dataset.info.class_names))[labels]
        folds = 0 if self.method == "none" else self.folds
        mixed = np.ones(len(labels), bool)
        if folds and self.method == "camixup":
            mixed = over_confident_classes(self._grow(rows, targets, seed), rows, labels)[labels]

        generator, per_example = np.random.RandomState(seed), self.lambda_per == "example"
        parts = [(rows, targets)] + [
            mixup_fold(generator, rows, targets, mixed, self.alpha, per_example)
            for _ in range(folds)
        ]
        rows, targets = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        forest = self._grow(rows, targets, seed)

        def predict(inputs: np.ndarray) -> np.ndarray:
            probs = np.maximum(forest.predict(_rows(inputs)), PROBABILITY_FLOOR)
            return np.log(probs, dtype=np.float32)

        return predict

    def _grow(self, rows: np.ndarray, targets: np.ndarray, seed: int) -> Any:
        from sklearn.ensemble import RandomForestRegressor  # Slow to import.

        forest = RandomForestRegressor(
            n_estimators=self.trees,
            max_depth=self.depth or None,
            max_features="sqrt" if self.features == "sqrt" else 1.0,
            random_state=seed,
            n_jobs=-1,
        )
        # Trees read one feature of many examples at a time, so columns are stored together.
        forest.fit(np.asfortranarray(rows), targets)
        return forest.set_params(n_jobs=1)  # Threads would add the trees' votes in any order.


def mixup_fold(
    generator: np.random.RandomState,
    rows: np.ndarray,
    targets: np.ndarray,
    mixed: np.ndarray,
    alpha: float,
    per_example: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The `mixed [N]` of `rows [N, F]` and `targets [N, K]`, each blended with a random partner."""
    partners = generator.permutation(len(rows))[mixed]
    lam = generator.beta(alpha, alpha, (len(partners) if per_example else 1, 1))
    lam = np.maximum(lam, 1 - lam)
    blend = lam.astype(np.float32)
    return (
        blend * rows[mixed] + (1 - blend) * rows[partners],
        lam * targets[mixed] + (1 - lam) * targets[partners],
    )


def over_confident_classes(forest: Any, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """CAMixup's decision `[K]`, from each example's prediction by the trees that never saw it."""
    votes = np.zeros((len(rows), forest.n_outputs_))
    for tree, in_bag in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        unseen = np.bincount(in_bag, minlength=len(rows)) == 0
        votes[unseen] += tree.predict(rows[unseen])
    judged = votes.sum(1) > 0  # With few trees, some examples are in every bag.
    probs = votes[judged] / votes[judged].sum(1, keepdims=True)
    return (
        np.asarray(decide(*jax.device_put((np.zeros(votes.shape[1]), probs, labels[judged])))) > 0
    )


def _rows(inputs: Any) -> np.ndarray:
    return np.asarray(inputs, np.float32).reshape(len(inputs), -1)
