"""Splits that depend on the data alone, so that every method and seed gets the same ones."""

from collections.abc import Container

import numpy as np

from camix.data.source import Split
from camix.errors import InputError

MOST_INPUTS = 5_000  # Enough for a summary of any set.


def choose(
    labels: np.ndarray,
    given: Container[str],
    validation: float = 0.05,
    holdout: float = 0.0,
    test: float = 0.2,
    train_limit: int = 0,
    stratify: bool = True,
    **_: object,
) -> dict[str, np.ndarray]:
    """The indices into `labels [N]` of "train", and of each wanted split that is not `given`."""
    fractions = {"validation": validation, "test": test, "holdout": holdout}
    fractions = {part: x for part, x in fractions.items() if x and part not in given}
    cut, rest = carve if stratify else carve_at_random, Split(np.arange(len(labels)), labels)
    parts = {}
    if "test" in fractions:
        parts["test"], rest = cut(rest, test)
    sizes = (fractions.get(part, 0) for part in ("validation", "holdout"))
    parts["validation"], parts["holdout"], parts["train"] = cut(rest, *sizes, limit=train_limit)
    return {part: np.asarray(parts[part].inputs) for part in ("train", *fractions)}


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


def keep_together(
    parts: dict[str, np.ndarray],
    groups: np.ndarray,
    labels: np.ndarray,
    must_train: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """`parts` of all N examples, drawn again by whole `groups [N]` if need be.

    That is if they divide a group, or hold out one that `must_train [N]`. They keep about their
    sizes, as far as the other groups reach, and each class keeps a group in "train".
    """
    names = [part for part in parts if part != "train"]
    must_train = np.zeros(len(groups), bool) if must_train is None else must_train
    is_whole = sum(len(np.unique(groups[ids])) for ids in parts.values()) == len(np.unique(groups))
    if is_whole and not any(must_train[parts[name]].any() for name in names):
        return dict(parts)
    _, firsts, group_of, sizes = np.unique_all(groups)
    order, is_bound = stratified_order(labels[firsts]), must_train[firsts]
    last = order[len(order) - len(np.unique(labels[firsts])) :]
    is_bound[last] |= ~np.isin(labels[firsts][last], labels[must_train])
    order, ends = order[~is_bound[order]], [0]
    reached, wanted = np.cumsum(sizes[order]), np.cumsum([len(parts[name]) for name in names])
    if must_train.any():
        wanted = wanted * min(sizes[order].sum() / wanted[-1], 1)
    for each in wanted:
        nearest = np.abs(reached - each).argmin() + 1 if len(order) else 0
        ends.append(min(max(nearest, ends[-1] + 1), len(order)))
    drawn = dict(zip(names, np.split(order, ends[1:]), strict=False))
    drawn["train"] = np.setdiff1d(group_of, order[: ends[-1]])
    return {part: np.flatnonzero(np.isin(group_of, drawn[part])) for part in parts}


def deal_folds(groups: np.ndarray, labels: np.ndarray, folds: int) -> np.ndarray:
    """Each example's fold `[N]`. The `groups [N]` of each class are dealt out in turn, whole."""
    _, firsts, group_of, _ = np.unique_all(groups)
    if len(firsts) < folds:
        raise InputError(
            f"data.folds={folds} needs as many different training images, and there are "
            f"{len(firsts)}. Add images."
        )
    order = stratified_order(labels[firsts])
    order = order[np.argsort(labels[firsts][order], kind="stable")]
    return (order.argsort() % folds)[group_of]


def some_rows(count: int, most: int = MOST_INPUTS, groups: np.ndarray | None = None) -> np.ndarray:
    """Up to `most` of so many rows, in a fixed random order, with one of any of the `groups`."""
    return one_of_each(np.random.RandomState(0).permutation(count), groups)[:most]


def one_of_each(rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Of `rows [n]`, the first of each of the `groups [N]`. A group without a name is none."""
    if groups is None:
        return rows
    is_kept = groups[rows].astype(str) == ""
    is_kept[np.unique(groups[rows], return_index=True)[1]] = True
    return rows[is_kept]
