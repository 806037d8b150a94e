"""A random forest on one-hot labels, with Mixup as folds appended to the training set."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from camix.augment.camixup import decide
from camix.data.dataset import Dataset
from camix.data.source import Split
from camix.errors import InputError, unknown

# A forest often gives a class no vote at all, which would make NLL infinite.
PROBABILITY_FLOOR = 1e-4
METHODS = ("none", "mixup", "camixup")


def check(config: ConfigDict, dataset: Dataset) -> None:
    if config.mixing.method not in METHODS:
        raise unknown("mixing.method for a forest:", config.mixing.method, METHODS)
    if config.data.stream or jax.distributed.is_initialized():
        raise InputError("A forest trains in one process, on data in memory (data.stream=false).")


def fit_forest(config: ConfigDict, dataset: Dataset) -> dict[str, dict[str, np.ndarray]]:
    """Returns each split's predictions, the training set's too, as those of a single member."""
    rows, labels = _rows(dataset.train), dataset.train.labels
    targets = np.eye(len(dataset.info.class_names))[labels]
    folds = 0 if config.mixing.method == "none" else config.forest.folds
    mixed = np.ones(len(labels), bool)
    if folds and config.mixing.method == "camixup":
        mixed = over_confident_classes(_fit(config, rows, targets), rows, labels)[labels]

    generator = np.random.RandomState(config.seed)
    per_example = config.forest.lambda_per == "example"
    parts = [(rows, targets)] + [
        mixup_fold(generator, rows, targets, mixed, config.mixing.alpha, per_example)
        for _ in range(folds)
    ]
    forest = _fit(config, *(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def predict(split: Split) -> dict[str, np.ndarray]:
        probs = np.maximum(forest.predict(_rows(split)), PROBABILITY_FLOOR)
        return {"logits": np.log(probs, dtype=np.float32)[None], "labels": split.labels}

    return {
        name: predict(split)
        for name, split in (dataset.held_out | {"train": dataset.train}).items()
    }


def mixup_fold(
    generator: np.random.RandomState,
    rows: np.ndarray,
    targets: np.ndarray,
    mixed: np.ndarray,
    alpha: float,
    per_example: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The `mixed` examples, each blended with its partner in a permutation of all examples."""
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


def _fit(config: ConfigDict, rows: np.ndarray, targets: np.ndarray) -> Any:
    from sklearn.ensemble import RandomForestRegressor  # Slow to import.

    forest = RandomForestRegressor(
        n_estimators=config.forest.trees,
        max_depth=config.forest.depth or None,
        max_features="sqrt" if config.forest.features == "sqrt" else 1.0,
        random_state=config.seed,
        n_jobs=-1,
    )
    # Trees read one feature of many examples at a time, so columns are stored together.
    forest.fit(np.asfortranarray(rows), targets)
    return forest.set_params(n_jobs=1)  # Threads would add the trees' votes in any order.


def _rows(split: Split) -> np.ndarray:
    return np.asarray(split.inputs, np.float32).reshape(len(split), -1)
