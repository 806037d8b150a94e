"""One network."""

import dataclasses

from camix.models.kinds.kind import Kind


@dataclasses.dataclass(frozen=True)
class Single(Kind):
    """An ordinary network, as an ensemble of M = 1."""

    title = "Single"

    def members(self, train: bool) -> int:
        """Always one."""
        return 1
