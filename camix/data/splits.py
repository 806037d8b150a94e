"""Splits that depend on the data alone, so that every method and seed gets the same ones.

A `Pool` keeps held-out examples apart from all that a model trains on, or has trained on before.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sized
from typing import Any

import numpy as np

from camix.data import example_hashes
from camix.data.source import NONE, Split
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


class Pool:
    """All N examples that a run uses, numbered in one sequence while their splits are settled.

    First come the examples that camix splits itself, and then each split that the data gives.

    Attributes:
        parts: the examples, in that order.
        given: the names of the data's own splits.
        ids: each split's examples, by their numbers. `separate` makes them final.
        groups: each example's group `[N]`. `separate` finds this and what follows.
        is_seen: whether an earlier run has trained on each example's group, `[N]`.
        notes: sentences that tell the user what was done.
    """

    def __init__(self, name: str, train: Split, given: Mapping[str, Split], **keys: Any) -> None:
        """Draws from `train` the splits that the `data` keys ask for, and that are not `given`."""
        made = choose(train.labels, given, **keys)
        check_not_empty(name, made)
        used = np.sort(np.concatenate([*made.values()]))
        self.parts = [train if len(used) == len(train) else train.take(used), *given.values()]
        self.given = [*given]
        self._starts = np.cumsum([0, *map(len, self.parts)])
        self.ids = {part: np.searchsorted(used, ids) for part, ids in made.items()}
        self.ids |= zip(given, map(np.arange, self._starts[1:], self._starts[2:]), strict=True)
        self.labels = np.concatenate([part.labels for part in self.parts])
        self.group_hashes = np.concatenate(
            [example_hashes.of_groups(part.groups, len(part)) for part in self.parts]
        )
        self.groups = np.arange(len(self.labels))
        self.is_seen = np.zeros(len(self.labels), bool)
        self.notes: list[str] = []

    @property
    def made(self) -> dict[str, np.ndarray]:
        """The `ids` of the splits that camix draws."""
        return {part: ids for part, ids in self.ids.items() if part not in self.given}

    def gather(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        """What `function` gives for each part's inputs, as one array `[N, ...]`."""
        return np.concatenate([function(part.inputs) for part in self.parts])

    def split(self, name: str, inputs: list[np.ndarray] | None = None) -> Split:
        """A split's examples, with other `inputs` for each part if those are given.

        It has `groups` if any of its examples belong together.
        """
        ids, part = self.ids[name], self.given.index(name) + 1 if name in self.given else 0
        split = self.parts[part]
        if inputs is not None:
            split = dataclasses.replace(split, inputs=inputs[part])
        if name not in self.given or len(ids) < len(split):
            split = split.take(ids - self._starts[part])
        groups = self.groups[ids]
        has_groups = len(np.unique(groups)) < len(groups)
        return dataclasses.replace(split, groups=groups if has_groups else None)

    def separate(
        self, groups: np.ndarray, hashes: np.ndarray, earlier: bytes, steered: bytes
    ) -> None:
        """Settles the splits, so that none of the `groups [N]` is divided and nothing leaks.

        The splits that camix made are drawn again if need be. A given split keeps its examples, so
        their groups leave the other splits. No held-out split keeps an example whose
        `hashes [N, C]` an `earlier` run has trained on, and the test split keeps none that has
        `steered` an earlier run's mixing policy. Both hold the bytes of an array of hashes.
        """

        def has_met(packed: bytes) -> np.ndarray:
            found = example_hashes.are_among(hashes, np.frombuffer(packed, np.uint64))
            return np.isin(groups, groups[found])

        self.groups, self.is_seen, has_steered = groups, has_met(earlier), has_met(steered)
        own = slice(len(self.parts[0]))
        self.ids |= keep_together(self.made, groups[own], self.labels[own], self.is_seen[own])
        if (sizes := np.bincount(groups[own])).max() > 1:
            self.notes.append(
                f"{sizes[sizes > 1].sum():,} examples have a copy or share a group; each stays in "
                "the same split as its like."
            )
        is_taken = np.zeros(len(groups), bool)  # By the given splits so far.
        for part in [*sorted(self.given, key=lambda part: part != "test"), *self.made]:
            reasons = {
                "a copy or a group of theirs is in a split that the data holds out": is_taken,
                "an earlier run has trained on them": self.is_seen & (part != "train"),
                "an earlier run's mixing policy has read them": has_steered & (part == "test"),
            }
            ids = self.ids[part]
            for reason, leaks in reasons.items():
                if count := leaks[ids].sum():
                    self.notes.append(f"{part.title()} loses {count:,} of its examples: {reason}.")
            self.ids[part] = ids[~np.any([*reasons.values()], axis=0)[ids]]
            if part in self.given:
                is_taken |= np.isin(groups, groups[self.ids[part]])
        self._check_none_is_emptied()

    def _check_none_is_emptied(self) -> None:
        for part in (part for part, ids in self.ids.items() if not len(ids)):
            remedy = (
                "Add examples that the earlier run has not trained on."
                if self.is_seen.any() and part != "train"
                else "If equal inputs are independent examples, add --config.data.copies=apart. If "
                f"no column groups them, add --config.data.group_column={NONE}."
            )
            raise InputError(
                " ".join([f"Nothing is left for the {part} split.", *self.notes, remedy])
            )


def check_not_empty(name: str, parts: Mapping[str, Sized]) -> None:
    """Refuses splits of the data called `name` that have no example."""
    for part, split in parts.items():
        if not len(split):
            raise InputError(f"{name} has too few examples to spare any for the {part} split.")
