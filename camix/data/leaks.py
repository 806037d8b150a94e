"""Keeps held-out examples apart from all that a model trains on, or has trained on before.

All the examples that a run uses, numbered in one sequence, before their splits are final.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from camix.data import example_hashes, groups, images, splits
from camix.data.images import Framing
from camix.data.source import Source, Split
from camix.errors import InputError

Ids = dict[str, np.ndarray]  # For each split, its examples' places among all.


class Separated(NamedTuple):
    """The splits, each example's group `[N]`, and sentences on what was done."""

    ids: Ids
    groups: np.ndarray
    sentences: list[str]


def separate(
    made: Ids,
    given: Ids,
    labels: np.ndarray,
    links: np.ndarray,
    is_seen: np.ndarray,
    is_read: np.ndarray,
) -> Separated:
    """Splits in which no group is divided, and nothing that `is_seen [N]` is held out.

    Examples that share any of their `links [N, C]` are one group. The splits that camix `made` hold
    the first examples, and are drawn again if need be. A `given` split keeps its examples, so their
    groups leave the other splits; it loses only what an earlier run has trained on. The test split
    also loses what `is_read [N]` by an earlier run's mixing policy.
    """
    group_of, size = groups.connected(links), sum(map(len, made.values()))
    is_seen, is_read = (np.isin(group_of, group_of[x]) for x in (is_seen, is_read))
    ids = splits.keep_together(made, group_of[:size], labels[:size], is_seen[:size])
    sizes, sentences = np.bincount(group_of[:size]), []
    if sizes.max() > 1:
        sentences.append(
            f"{sizes[sizes > 1].sum():,} examples have a copy or share a group; each stays in the "
            "same split as its like."
        )
    taken = np.empty(0, int)  # The groups of the given splits so far.
    for part, own in {**_test_first(given), **ids}.items():
        reasons = {
            "a copy or a group of theirs is in a split that the data itself holds out": np.isin(
                group_of[own], taken
            ),
            "an earlier run has trained on them": is_seen[own] & (part != "train"),
            "an earlier run's mixing policy has read them": is_read[own] & (part == "test"),
        }
        for reason, leaks in reasons.items():
            if leaks.any():
                sentences.append(f"{part.title()} loses {leaks.sum():,} of its examples: {reason}.")
        ids[part] = own[~np.any([*reasons.values()], axis=0)]
        taken = np.append(taken, group_of[ids[part]]) if part in given else taken
    _check_none_is_emptied({**made, **given}, ids, sentences, bool(is_seen.any()))
    return Separated(ids, group_of, sentences)


def links_of(contents: np.ndarray, group_marks: np.ndarray, copies: str) -> np.ndarray:
    """The marks `[N, C]` that join examples: of groups and, by `data.copies`, of contents."""
    return np.column_stack([group_marks, contents] if copies == "together" else [group_marks])


def _test_first(given: Mapping[str, np.ndarray]) -> Ids:
    return dict(sorted(given.items(), key=lambda item: item[0] != "test"))


def _check_none_is_emptied(before: Ids, after: Ids, sentences: list[str], has_seen: bool) -> None:
    for part, own in after.items():
        if len(before[part]) and not len(own):
            remedy = (
                "Add examples that the earlier run has not trained on."
                if has_seen and part != "train"
                else "If equal inputs are independent examples, add --config.data.copies=apart. If "
                f"no column groups them, add --config.data.group_column={groups.NONE}."
            )
            raise InputError(
                " ".join([f"Nothing is left for the {part} split.", *sentences, remedy])
            )


@dataclasses.dataclass(frozen=True)
class Pool:
    """The examples that camix splits itself, and then each split that the data gives.

    Attributes:
        parts: those examples, in that order.
        made: a first draw of camix's splits.
        given: the places of the data's own.
    """

    parts: list[Split]
    made: Ids
    given: Ids

    @classmethod
    def of(cls, source: Source, made: Ids, given: Mapping[str, Split]) -> Self:
        """From the places in `source.train` of the `made` splits, and from the `given` ones."""
        used = np.sort(np.concatenate([*made.values()]))
        first = source.train if len(used) == len(source.train) else source.train.take(used)
        ends = np.cumsum([len(used), *map(len, given.values())])
        places = dict(zip(given, map(np.arange, ends[:-1], ends[1:]), strict=True))
        own = {part: np.searchsorted(used, ids) for part, ids in made.items()}
        return cls([first, *given.values()], own, places)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Every example's, `[N]`."""
        return np.concatenate([part.labels for part in self.parts])

    @functools.cached_property
    def group_marks(self) -> np.ndarray:
        """The mark `[N]` of the group that the data puts each example in, or 0."""
        return np.concatenate(
            [example_hashes.of_groups(part.groups, len(part)) for part in self.parts]
        )

    def gather(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        """What `function` gives for each part's inputs, as one array `[N, ...]`."""
        return np.concatenate([function(part.inputs) for part in self.parts])

    def with_inputs(self, inputs: list[np.ndarray]) -> Self:
        """The same examples, with other `inputs` for each part."""
        pairs = zip(self.parts, inputs, strict=True)
        return dataclasses.replace(self, parts=[dataclasses.replace(a, inputs=b) for a, b in pairs])

    def in_memory(self, framing: Framing) -> Self:
        """The same examples, with their images decoded and framed."""
        return self.with_inputs([images.to_array(part.inputs, framing) for part in self.parts])

    def separate(
        self, links: np.ndarray, known: np.ndarray, earlier: bytes, steered: bytes
    ) -> Separated:
        """The final splits, as `leaks.separate` makes them, for examples of the marks `known`."""
        is_seen, is_read = (
            example_hashes.are_among(known, example_hashes.of_bytes(x)) for x in (earlier, steered)
        )
        return separate(self.made, self.given, self.labels, links, is_seen, is_read)

    def splits(self, ids: Ids, found: Separated) -> dict[str, Split]:
        """The examples at `ids`. A split has `groups` if any of its examples belong together."""
        splits = {}
        for name, own in ids.items():
            is_given = name in self.given
            split = self.parts[1 + list(self.given).index(name) if is_given else 0]
            if not is_given or len(own) < len(split):
                split = split.take(own - (self.given[name][0] if is_given else 0))
            groups = found.groups[own]
            has_groups = len(np.unique(groups)) < len(groups)
            splits[name] = dataclasses.replace(split, groups=groups if has_groups else None)
        return splits
