"""Cross-validation: each training example is predicted by a model that trained on the others."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from camix.data.dataset import Dataset
from camix.data.splits import stratified_order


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
