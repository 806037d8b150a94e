"""Splits that depend on the data alone, so that every method and seed gets the same ones."""

import numpy as np

from camix.data.source import Split


def stratified_order(labels: np.ndarray) -> np.ndarray:
    """An order in which every prefix has each class in proportion.

    One example of each class comes at the very end, so that it always stays in training.
    """
    shuffled = np.random.RandomState(0).permutation(len(labels))  # A stream that NumPy has frozen.
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)[labels[by_class]]
    rank = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    position = np.empty(len(labels))
    position[by_class] = np.where(rank == sizes - 1, 1, (rank + 0.5) / sizes)
    return shuffled[np.argsort(position[shuffled], kind="stable")]


def carve(split: Split, *fractions: float, limit: int = 0) -> list[Split]:
    """Stratified parts of these fractions, then the rest, cut to `limit` examples if given."""
    order = stratified_order(split.labels)
    spare = len(split) - len(np.unique(split.labels))
    sizes = [max(round(fraction * len(split)), int(fraction > 0)) for fraction in fractions]
    *parts, rest = np.split(order, np.minimum(np.cumsum(sizes), spare))
    return [split.take(np.sort(indices)) for indices in (*parts, rest[-limit:])]


def carve_at_random(split: Split, *fractions: float, limit: int = 0) -> list[Split]:
    """As `carve`, in the order of scikit-learn's `train_test_split(random_state=1)`."""
    order = np.random.RandomState(1).permutation(len(split))
    sizes = np.ceil(np.multiply(fractions, len(split))).astype(int)
    *parts, rest = np.split(order, np.cumsum(sizes))
    return [split.take(indices) for indices in (*parts, rest[: limit or None])]
