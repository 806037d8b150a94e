"""Keeps held-out examples apart from all that a model trains on, or has trained on before."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from camix.data import groups, splits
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
