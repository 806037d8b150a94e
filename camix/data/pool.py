"""All the examples that a run uses, numbered in one sequence, before their splits are final."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from camix.data import images, leaks, marks
from camix.data.images import Framing
from camix.data.leaks import Ids, Separated
from camix.data.source import Source, Split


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
        return np.concatenate([marks.of_groups(part.groups, len(part)) for part in self.parts])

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
        is_seen, is_read = (marks.are_among(known, marks.of_bytes(x)) for x in (earlier, steered))
        return leaks.separate(self.made, self.given, self.labels, links, is_seen, is_read)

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
