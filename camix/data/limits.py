"""The largest inputs that camix accepts. Each is checked before the memory is allocated."""

from camix.errors import InputError
from camix.runtime import memory

ARRAY_BYTES = 16 * 2**30
TABLE_BYTES = 4 * 2**30
IMAGE_PIXELS = 160_000_000
CLASSES = 100_000


def check_bytes(what: str, size: int, limit: int, remedy: str) -> None:
    """Refuses `size` bytes that are past `limit`, or more than the memory that is left."""
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB; "
            f"the limit is {limit / 2**30:g} GiB. {remedy}"
        )
    memory.check_fits(what, size, remedy)
