"""XLA's GPU compiler for an H100, on a host that has no card. It needs `jax[cuda13]`."""

import functools
import importlib.metadata
from typing import Any

import jax
from jax.experimental import topologies

from camix.runtime.devices import Devices

JAX_VERSION = "0.11.2"  # The counts in the manual, and CI's budgets, are this compiler's.
BYTES_PER_SECOND = 3.0e12
FLOPS_PER_SECOND = {"bfloat16": 800e12, "float32": 400e12}  # Products in float32 use TF32.

# The card's figures are from openxla/xla#25919.
_CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84929347584
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 patch: 0 }
"""


class HostCallback(Exception):
    """A step has a `jax.debug.print` or another callback."""


def has_compiler() -> bool:
    """Whether JAX's plug-in for CUDA is installed."""
    return any("cuda" in each.name for each in importlib.metadata.entry_points(group="jax_plugins"))


@functools.cache
def devices(count: int = 1) -> Devices:
    """So many cards in one host, which can be compiled for and not run on."""
    jax.config.update("jax_platforms", "cpu")
    cards = topologies.get_topology_desc(
        platform="cuda", target_config=_CARD, topology=f"1x1x{count}"
    )
    return Devices(tuple(cards.devices))


def compile_for_card(traced: Any) -> Any:
    """The executable of a traced function. Autotuning is off, since it would run the kernels."""
    try:
        lowered = traced.lower()
    except RuntimeError as error:
        if "Unknown backend" not in str(error):
            raise
        # Only a callback needs the running backend in order to be lowered.
        raise HostCallback("The step calls back to the host, which stalls the card.") from None
    return lowered.compile(compiler_options={"xla_gpu_autotune_level": 0})
