"""The errors that camix raises on purpose."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can correct. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run that began well and could not go on."""


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, suggesting the nearest."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(choices)}." if len(choices) <= 15 or not nearest else ""
    return InputError(f"Unknown {what} {name!r}.{hint}{listing}")
