"""What this host has: the memory that is left, and the cores and GPUs to divide among jobs."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import joblib
import numpy as np
import psutil

from camix.errors import InputError
from camix.runtime import process


def available_bytes() -> int:
    """What this process can still allocate, under the machine's, its own and its group's limits."""
    own = psutil.Process()
    used = own.memory_info()
    # With `configure`, memory that this process has freed stays in its resident size.
    room = [psutil.virtual_memory().available + psutil.swap_memory().free + used.rss]
    if hasattr(own, "rlimit"):
        caps = [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]
        room += [cap - taken for kind, taken in caps if (cap := own.rlimit(kind)[0]) > 0]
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
    """Refuses `size` bytes that exceed what is `available`, by default on the host.

    Asking first is quicker than failing, and failing can hang.
    """
    available = available_bytes() if available is None else available
    if size > available:
        raise InputError(
            f"{what} would take at least {size / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is available. {remedy}"
        )


class Share(NamedTuple):
    """One job's cores, and the variables that give it its GPUs."""

    cores: list[int]
    environment: dict[str, str]
    usable: int  # How many cores' time it has, which a container's quota can make fewer.

    def take(self) -> None:
        """Confines this process to the share. Call it before JAX first uses a device."""
        os.environ.update(self.environment)
        if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none.
            psutil.Process().cpu_affinity(self.cores)
        process.configure(cores=self.usable)


def divide(jobs: int, cores: list[int], gpus: list[str]) -> list[Share]:
    """Equal shares. Where there are more jobs than cores or GPUs, several jobs have the same."""

    def part(job: int, of: list) -> list:
        return np.array_split(of, min(jobs, len(of)))[job % len(of)].tolist()

    def cards(job: int) -> dict[str, str]:
        if not gpus:
            return {}
        own = {"CUDA_VISIBLE_DEVICES": ",".join(part(job, gpus)[: max(len(gpus) // jobs, 1)])}
        # Or the first job on a card would claim most of its memory.
        return own | ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if jobs > len(gpus) else {})

    most = max(joblib.cpu_count() // jobs, 1)
    parts = [part(job, cores) for job in range(jobs)]
    return [Share(own, cards(job), min(len(own), most)) for job, own in enumerate(parts)]


def of_this_host(jobs: int) -> list[Share]:
    """The shares of `jobs` jobs in what this process may use."""
    has_affinity = hasattr(psutil.Process, "cpu_affinity")
    cores = psutil.Process().cpu_affinity() if has_affinity else [*range(joblib.cpu_count())]
    wants_cpu = os.environ.get("JAX_PLATFORMS", "").startswith("cpu")
    if wants_cpu or not process.has_accelerator_plugin():
        return divide(jobs, cores, [])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        backend, count = pool.submit(_accelerators).result()  # This process must hold no card.
    if backend == "tpu":
        raise InputError("A TPU host trains one run at a time. Leave out --jobs.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return divide(jobs, cores, visible.split(",")[:count] if backend == "gpu" else [])


def _accelerators() -> tuple[str, int]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return jax.default_backend(), jax.local_device_count()
