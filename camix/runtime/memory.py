"""How much memory is left. Asking first is quicker than failing, and failing can hang."""

import contextlib
from pathlib import Path

import psutil

from camix.errors import InputError


def available_bytes() -> int:
    """What this process can still allocate, under the machine's, its own and its group's limits."""
    process = psutil.Process()
    used = process.memory_info()
    # With `configure`, memory that this process has freed stays in its resident size.
    room = [psutil.virtual_memory().available + psutil.swap_memory().free + used.rss]
    if hasattr(process, "rlimit"):
        caps = [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]
        room += [cap - taken for kind, taken in caps if (cap := process.rlimit(kind)[0]) > 0]
    with contextlib.suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
        folder = Path("/sys/fs/cgroup", group)
        files = [each / "memory.max" for each in (folder, *folder.parents)]
        files.append(Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
        limits = [file.read_text().strip() for file in files if file.is_file()]
        room += [int(limit) for limit in limits if limit.isdigit()]
    return max(min(room), 0)


def check_fits(what: str, size: int, remedy: str, available: int | None = None) -> None:
    """Refuses `size` bytes that exceed what is `available`, by default on the host."""
    available = available_bytes() if available is None else available
    if size > available:
        raise InputError(
            f"{what} would take at least {size / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is available. {remedy}"
        )
