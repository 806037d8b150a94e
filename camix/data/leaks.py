"""Keeps held-out examples apart from all that a model trains on, or has trained on before."""

import dataclasses
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np

from camix.data import example_hashes, splits
from camix.data.source import NONE, Split
from camix.errors import InputError


class Pool:
    """All N examples that a run uses, numbered in one sequence while their splits are settled.

    First come the examples that camix splits itself, and then each split that the data gives.

    Attributes:
        parts: the examples, in that order.
        given: the names of the data's own splits.
        ids: each split's examples, by their numbers. `separate` makes them final.
        groups: each example's group `[N]`, which `separate` finds.
        is_seen: whether an earlier run has trained on each example's group `[N]`. Likewise.
        notes: sentences that tell the user what `separate` did.
    """

    def __init__(self, name: str, train: Split, given: Mapping[str, Split], **keys: Any) -> None:
        """Draws from `train` the splits that the `data` keys ask for, and that are not `given`."""
        made = splits.choose(train.labels, given, **keys)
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
        self.ids |= splits.keep_together(
            self.made, groups[own], self.labels[own], self.is_seen[own]
        )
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
