"""How the config of a run from `camix combine` says what it is."""

import dataclasses
from typing import Any

from camix.errors import InputError
from camix.models import Kind
from camix.posterior.posterior import Posterior


@dataclasses.dataclass(frozen=True)
class Combined(Posterior):
    """The members of so many finished `runs`, which `differ_in` these settings and their seeds."""

    runs: int = 2
    differ_in: str = ""

    def check(self, kind: Kind, optimizer: Any, epochs: int) -> None:
        """Such a run is never trained."""
        raise InputError(
            "A run with posterior.method=combined is not trained. `camix combine RUN RUN... "
            "--workdir=DIR` makes it from finished runs."
        )
