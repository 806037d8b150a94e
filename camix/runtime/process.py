"""Settings for the whole process. The command makes them; `import camix` never does."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
from typing import Any

import jax
import joblib
import pooch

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
