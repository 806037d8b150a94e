"""This process: its settings, the memory that it has left, and its cores and GPUs.

The command makes the settings; `import camix` never does.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
import pooch
import psutil

from camix.errors import InputError

MOST_CPU_DEVICES = 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_GROWTH = 2**26  # Bytes. Less is not worth the page faults that follow a release.

_libc: Any = None
_last_end = 0


def configure(cores: int | None = None) -> None:
    """Tunes this process as the `camix` command does. Call it once, before any use of JAX.

    Call it before importing pandas too: a thread that starts earlier spoils the last setting.

    It turns on JAX's compilation cache, makes a CPU device of each of the `cores` (by default,
    all) and, on a host without an accelerator, has the allocator keep freed memory. What the user
    has set through JAX's own options stays as it is, and `CAMIX_KEEP_FREED_MEMORY=0` or `1`
    overrides the last.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", _own_cache())
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    devices_are_set = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 1 and not devices_are_set:
        # XLA spreads one convolution over cores poorly; a slice of the batch each does better.
        jax.config.update("jax_num_cpu_devices", min(cores or joblib.cpu_count(), MOST_CPU_DEVICES))
    if keeps_freed_memory():
        keep_freed_memory()


def keeps_freed_memory() -> bool:
    """Whether steps will run on the CPU. Beside an accelerator, one arena only slows decoding.

    Asking JAX would start its backend, after which the process could not join other hosts.
    """
    if choice := os.environ.get("CAMIX_KEEP_FREED_MEMORY"):
        return choice != "0"
    if platforms := jax.config.values["jax_platforms"]:
        return platforms.startswith("cpu")
    return not has_accelerator_plugin()


def has_accelerator_plugin() -> bool:
    """Whether JAX is installed for a GPU or TPU."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return bool(plugins or importlib.util.find_spec("libtpu"))


def drop_unshared_cache() -> None:
    """With several hosts, turns off the cache that `configure` put in each host's own home.

    JAX writes it from process 0 alone, and hosts that differ in what they must compile can hang.
    """
    if jax.process_count() > 1 and jax.config.values["jax_compilation_cache_dir"] == _own_cache():
        jax.config.update("jax_enable_compilation_cache", False)


def _own_cache() -> str:
    return str(pooch.os_cache("camix") / "compiled")


def keep_freed_memory() -> None:
    """Has glibc keep freed memory from now on. Other C libraries are left as they are.

    XLA frees a step's scratch memory when the step ends. By default glibc hands it back to the
    kernel, and the next step pays a page fault for every 4 KiB of it.
    """
    global _libc
    if platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.sbrk.restype = ctypes.c_size_t
        for option, value in [(_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)]:
            _libc.mallopt(option, value)


def release_if_grown() -> None:
    """Hands back the heap's free pages if it has grown since they were last handed back.

    An aligned request needs a few bytes more than the block that the same request left. So until
    such blocks have merged, each step puts its scratch at the heap's end and strands the last one.
    """
    global _last_end
    if _libc and (end := _libc.sbrk(0)) > _last_end + _GROWTH:
        _last_end = end
        _libc.malloc_trim(0)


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
        configure(cores=self.usable)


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
    if wants_cpu or not has_accelerator_plugin():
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
