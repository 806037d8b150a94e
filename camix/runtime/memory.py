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
        room += group_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return max(min(room), 0)


def group_limits(membership: str, root: Path) -> list[int]:
    """The limits in bytes of a process's cgroup and of those above it, under cgroup v1 or v2.

    `membership` has lines such as "4:memory:/slurm/job_7" for v1, and "0::/job_7" for v2.
    """
    files = []
    for _, controllers, group in (line.split(":", 2) for line in membership.splitlines()):
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            files += [root / controllers / each / name for each in (own, *own.parents)]
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return [int(limit) for limit in limits if limit.isdigit()]


def check_fits(what: str, size: int, remedy: str, available: int | None = None) -> None:
    """Refuses `size` bytes that exceed what is `available`, by default on the host."""
    available = available_bytes() if available is None else available
    if size > available:
        raise InputError(
            f"{what} would take at least {size / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is available. {remedy}"
        )
