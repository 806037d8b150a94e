"""Settings for the whole process. The command makes them; `import camix` never does."""

import ctypes
import os
import platform

import jax
import joblib
import pooch

MOST_CPU_DEVICES = 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def configure() -> None:
    """Tunes this process as the `camix` command does. Call it once, before any use of JAX.

    It turns on JAX's compilation cache, makes a CPU device of each core, and has the allocator
    keep freed memory. What the user has set through JAX's own options stays as it is.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(pooch.os_cache("camix") / "compiled"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    devices_are_set = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 1 and not devices_are_set:
        # XLA spreads one convolution over cores poorly; a share of the batch each does better.
        jax.config.update("jax_num_cpu_devices", min(joblib.cpu_count(), MOST_CPU_DEVICES))
    if platform.libc_ver()[0] == "glibc":
        # XLA frees its scratch memory after each step. By default glibc hands it back to the
        # kernel, and the next step pays a page fault for every 4 KiB of it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
